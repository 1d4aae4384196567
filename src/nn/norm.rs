//! RMS normalisation as a layer.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::ops::norm;

/// `xs / sqrt(mean(xs²) + eps) * weight` over the last dimension, in the type of `xs`.
///
/// Unlike candle's, it passes gradients to `xs` and to the weight. Both may be in F32, F16 or BF16,
/// and in any layout.
///
/// ```
/// # use candle_core::{Device, Module, Tensor};
/// let norm = candle_moe_ops::nn::RmsNorm::new(Tensor::new(&[1f32, 3.], &Device::Cpu)?, 0.);
/// let ys = norm.forward(&Tensor::new(&[2f32, -2.], &Device::Cpu)?)?;
/// assert_eq!(ys.to_vec1::<f32>()?, [1., -3.]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct RmsNorm {
    weight: Tensor,
    eps: f64,
}

impl RmsNorm {
    /// A layer with `weight` `[H]`, which is not copied. One that does not fit is an error of `forward`.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self { weight, eps }
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        norm::rms_norm(xs, &self.weight, self.eps)
    }
}

/// The layer `weight` of `vb`, which a `VarMap` fills with ones.
///
/// # Errors
/// If the tensor is missing or has another shape.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    Ok(RmsNorm::new(vb.get_with_hints(size, "weight", Init::Const(1.))?, eps))
}
