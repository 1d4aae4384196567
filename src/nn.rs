//! A linear layer on this crate's kernels. Its names and signatures are `candle_nn`'s, so a model
//! changes a `use` line.

use candle_core::{Error, Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::ops::mul_mat_id::project_to;
use crate::spec::{check_view, count_tokens};
use crate::weights::ExpertWeights;

const OP: &str = "Linear";

/// `xs · weightᵀ + bias`, from `[.., K]` to `[.., N]` in the type of `xs`. It is candle's `Linear`
/// and `QMatMul` in one: the weight may be in any [`Format`](crate::Format), and `xs` in F32, F16 or
/// BF16. Clones share the weight.
///
/// Errors and gradients are [`mul_mat_id`](crate::mul_mat_id)'s. On a GPU, float weights in the type
/// of `xs` are multiplied by candle's matmul, and so are F64 weights on any device.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// use candle_moe_ops::{ExpertWeights, Format, nn::Linear};
/// let weight = Tensor::randn(0f32, 0.1, (10, 64), &Device::Cpu)?;
/// let dense = Linear::new(weight.clone(), None);
/// let small = Linear::try_from(ExpertWeights::quantize(&weight.unsqueeze(0)?, Format::Q8_0)?)?;
/// let xs = Tensor::randn(0f32, 1.0, (2, 3, 64), &Device::Cpu)?;
/// assert_eq!(dense.forward(&xs)?.dims(), [2, 3, 10]);
/// assert_eq!(small.forward(&xs)?.dims(), [2, 3, 10]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear(Parameters);

#[derive(Clone, Debug)]
enum Parameters {
    /// A stack of one matrix.
    Matrix(ExpertWeights),
    /// What the kernels do not take. candle multiplies it, or says what is wrong with it.
    Other(candle_nn::Linear),
}

impl Linear {
    /// A layer with `weight` `[N, K]` and `bias` `[N]`. Neither is copied, so variables see each
    /// optimiser step. A shape that does not fit is an error of `forward`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        let matrix = || {
            let matrix = ExpertWeights::from_tensor(&weight.unsqueeze(0)?)?;
            bias.iter().try_fold(matrix, |matrix, bias| matrix.bias(&bias.unsqueeze(0)?))
        };
        Self(match matrix() {
            Ok(matrix) => Parameters::Matrix(matrix),
            Err(_) => Parameters::Other(candle_nn::Linear::new(weight, bias)),
        })
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(linear: candle_nn::Linear) -> Self {
        Self::new(linear.weight().clone(), linear.bias().cloned())
    }
}

/// Takes a stack of one matrix, with its scale, bias, LoRA adapter and `exact_activations`.
impl TryFrom<ExpertWeights> for Linear {
    type Error = Error;

    fn try_from(weights: ExpertWeights) -> Result<Self> {
        match weights.dims() {
            (1, ..) => Ok(Self(Parameters::Matrix(weights))),
            dims => bail!("{OP}: expected weights of shape (1, N, K), got {dims:?}"),
        }
    }
}

impl Module for Linear {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Parameters::Other(linear) => linear.forward(xs),
            Parameters::Matrix(matrix) if !xs.device().is_cpu() && suits_candle(matrix, xs) => {
                by_candle(matrix, xs)
            }
            Parameters::Matrix(matrix) => project_to(OP, matrix, xs, xs.dtype()),
        }
    }
}

/// Whether candle's matmul takes the product as it is. Its GPU kernels cannot take an empty tensor.
fn suits_candle(matrix: &ExpertWeights, xs: &Tensor) -> bool {
    let mut tensors = [matrix.stored()].into_iter().chain(matrix.biases());
    matrix.scales().is_none()
        && matrix.low_rank().is_none()
        && matrix.format().dtype().is_some()
        && matrix.stored().is_contiguous()
        && xs.elem_count() > 0
        && tensors.all(|tensor| tensor.dtype() == xs.dtype() && tensor.elem_count() > 0)
}

fn by_candle(matrix: &ExpertWeights, xs: &Tensor) -> Result<Tensor> {
    let (_, n, k) = matrix.dims();
    check_view(OP, "xs", xs)?;
    let rows = xs.reshape((count_tokens(OP, xs, k)?, k))?;
    let ys = rows.matmul(&matrix.stored().squeeze(0)?.t()?)?;
    let ys = matrix.biases().into_iter().try_fold(ys, |ys, bias| ys.broadcast_add(bias))?;
    ys.reshape([&xs.dims()[..xs.rank() - 1], &[n]].concat())
}

/// The layer `weight` and `bias` of `vb`, which a `VarMap` fills as `candle_nn::linear` does.
///
/// # Errors
/// If a tensor is missing or has another shape.
pub fn linear(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(inputs, outputs, true, vb)
}

/// [`linear`], with no bias.
///
/// # Errors
/// As for `linear`.
pub fn linear_no_bias(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(inputs, outputs, false, vb)
}

/// [`linear`], with a bias or without.
///
/// # Errors
/// As for `linear`.
pub fn linear_b(inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(inputs, outputs, bias, vb).map(Linear::from)
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;

    /// Only a GPU takes this way by itself.
    #[test]
    fn candles_matmul_gives_the_same_product_at_any_rank() -> Result<()> {
        let counting = |len: u32| Tensor::arange(0, len, &Device::Cpu)?.to_dtype(DType::F32)? - 5.0;
        let matrix = ExpertWeights::from_tensor(&counting(12)?.reshape((1, 3, 4))?)?;
        let matrix = matrix.bias(&counting(3)?.unsqueeze(0)?)?;
        for xs in [counting(4)?, counting(24)?.reshape((1, 2, 1, 4, 3))?.t()?] {
            assert!(suits_candle(&matrix, &xs));
            let (got, own) = (by_candle(&matrix, &xs)?, project_to(OP, &matrix, &xs, DType::F32)?);
            assert_eq!(got.dims(), own.dims());
            assert_eq!(got.flatten_all()?.to_vec1::<f32>()?, own.flatten_all()?.to_vec1::<f32>()?);
            assert!(!suits_candle(&matrix, &xs.to_dtype(DType::F16)?));
            assert!(!suits_candle(&matrix.clone().scale(&counting(1)?)?, &xs));
        }
        Ok(())
    }
}
