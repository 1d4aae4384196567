//! Softmax and log-softmax.

use candle_core::{D, Result, Tensor, bail, shape::Dim};

use super::backward::{node::Value, softmax::Forward};
use super::call::Call;
use crate::spec::{NonFinite, Operands, SoftmaxOptions, SoftmaxSpec, Spec};

/// The softmax of `xs` along `dim`: a drop-in replacement for `candle_nn::ops::softmax`.
///
/// `xs` is F32, F16, BF16 or F64, in any layout; the result has its shape and type.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[0f32, 0.], [0., f32::NEG_INFINITY]], &Device::Cpu)?;
/// let ys = candle_moe_ops::softmax(&xs, 1)?;
/// assert_eq!(ys.to_vec2::<f32>()?, [[0.5, 0.5], [1., 0.]]);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// If `dim` is out of range or `xs` has another type.
pub fn softmax(xs: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Softmax::new().apply(xs, dim)
}

/// [`softmax`] along the last dimension.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let ys = candle_moe_ops::softmax_last_dim(&Tensor::new(&[[7f32, 7.]], &Device::Cpu)?)?;
/// assert_eq!(ys.to_vec2::<f32>()?, [[0.5, 0.5]]);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// As [`softmax`].
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// The logarithm of [`softmax`], accurate where the softmax underflows.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let ys = candle_moe_ops::log_softmax(&Tensor::new(&[0f32, -500.], &Device::Cpu)?, 0)?;
/// assert_eq!(ys.to_vec1::<f32>()?, [0., -500.]);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// As [`softmax`].
pub fn log_softmax(xs: &Tensor, dim: impl Dim) -> Result<Tensor> {
    Softmax(SoftmaxOptions { log: true, ..Default::default() }).apply(xs, dim)
}

/// `softmax(softcap(xs * scale) + mask)` in one op.
///
/// An entry is excluded, and gives exactly 0, if its input or mask is `-inf` or it lies past
/// [`valid_len`](Self::valid_len) or the [`causal`](Self::causal) limit. Its gradient is exactly 0
/// too. Gradients reach the input, the mask, the slopes and the sinks.
///
/// ```
/// # use candle_core::{D, DType, Device, Tensor};
/// let scores = Tensor::zeros((2, 2), DType::F32, &Device::Cpu)?;
/// let ys = candle_moe_ops::Softmax::new().scale(0.125).causal().apply(&scores, D::Minus1)?;
/// assert_eq!(ys.to_vec2::<f32>()?, [[1., 0.], [0.5, 0.5]]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Softmax(SoftmaxOptions);

impl Softmax {
    /// A plain softmax.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the input by a finite `scale` first.
    pub fn scale(mut self, scale: f64) -> Self {
        self.0.scale = Some(scale);
        self
    }

    /// Adds a mask of any float type that broadcasts to the input. It is never expanded.
    pub fn mask(mut self, additive: &Tensor) -> Self {
        self.0.mask = Some(additive.clone());
        self
    }

    /// Treats entries from index `len` on as padding. `len` is at most the row length.
    pub fn valid_len(mut self, len: usize) -> Self {
        self.0.valid_len = Some(len);
        self
    }

    /// Chooses what rows with NaN, `+inf` or nothing included give.
    pub fn non_finite(mut self, policy: NonFinite) -> Self {
        self.0.non_finite = policy;
        self
    }

    /// Replaces each scaled input `x` with `cap * tanh(x / cap)`, for a positive `cap`.
    pub fn softcap(mut self, cap: f64) -> Self {
        self.0.softcap = Some(cap);
        self
    }

    /// For scores `[.., queries, keys]`: the last query sees every key, and each query before it
    /// one key fewer. `valid_len` does not move this limit.
    pub fn causal(mut self) -> Self {
        self.0.causal = true;
        self
    }

    /// For scores `[.., heads, queries, keys]` and slopes `[heads]`: adds `-slope * distance`,
    /// with the last query standing at the last key.
    pub fn alibi(mut self, slopes: &Tensor) -> Self {
        self.0.slopes = Some(slopes.clone());
        self
    }

    /// For scores `[.., heads, queries, keys]` and logits `[heads]`: each row gains one more
    /// entry, neither scaled nor masked, that joins the denominator only.
    pub fn sinks(mut self, logits: &Tensor) -> Self {
        self.0.sinks = Some(logits.clone());
        self
    }

    /// The softmax along `dim`, with the shape and type of `xs`.
    ///
    /// # Errors
    /// If `dim`, a type, a shape, a device or an option does not fit.
    pub fn apply(&self, xs: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let dim = dim.to_index(xs.shape(), self.op())?;
        let call = self.call(xs, dim, false)?;
        if !self.inputs(xs).any(Tensor::track_op) {
            return call.run();
        }
        Forward { op: self.op(), options: self.0.clone(), xs: xs.clone(), dim }
            .track(Value::of(&call)?)
    }

    /// Overwrites `xs` with the bits that [`apply`](Self::apply) would give.
    ///
    /// # Errors
    /// As `apply`, and if the elements of `xs` overlap, it shares storage with another operand,
    /// or any operand tracks gradients. `xs` is then unchanged.
    pub fn apply_in_place(&self, xs: &Tensor, dim: impl Dim) -> Result<()> {
        if self.inputs(xs).any(Tensor::track_op) {
            bail!("softmax: cannot write in place: an operand tracks gradients")
        }
        self.call(xs, dim.to_index(xs.shape(), self.op())?, true)?.run_in_place()
    }

    fn inputs<'a>(&'a self, xs: &'a Tensor) -> impl Iterator<Item = &'a Tensor> {
        [&self.0.mask, &self.0.slopes, &self.0.sinks].into_iter().flatten().chain([xs])
    }

    fn op(&self) -> &'static str {
        if self.0.log { "log_softmax" } else { "softmax" }
    }

    fn call(&self, xs: &Tensor, dim: usize, in_place: bool) -> Result<Call> {
        let mut operands = Operands::new(self.op(), xs);
        let spec = SoftmaxSpec::new(&mut operands, &self.0, xs, dim, in_place)?;
        Ok(Call::new(Spec::Softmax(spec), operands, xs.shape().clone()))
    }
}
