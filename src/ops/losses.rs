//! The auxiliary losses that keep a router's load even and its logits small.

use candle_core::{DType, Result, Tensor, bail};

use super::router::Routing;
use super::softmax::softmax;
use crate::spec::{check_device, check_view};
use crate::tensors::copy;

/// The loss that evens out the experts' load, as in transformers' Mixtral and its descendants:
/// E times the sum, over experts, of picks per token times mean softmax probability. Both are
/// averaged over all `layers` before they are multiplied. An even load gives k.
///
/// `mask` has an entry for each token of a layer, in any shape; those with 0 are padding. The result
/// is an F32 scalar, and 0 if no token counts. The picks are those that the router made, after any
/// selection bias and groups. Gradients reach the logits through the probabilities alone.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_moe_ops::{Router, load_balancing_loss};
/// let logits = Tensor::new(&[[9f32, 0.], [0., 9.]], &Device::Cpu)?;
/// let even = load_balancing_loss(&[Router::top_k(1).route(&logits)?], None)?;
/// assert!((even.to_scalar::<f32>()? - 1.).abs() < 1e-5);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// If `layers` is empty, one came from [`Routing::new`] and so has no logits, they differ in E or in
/// device, or `mask` does not fit.
pub fn load_balancing_loss(layers: &[Routing], mask: Option<&Tensor>) -> Result<Tensor> {
    let op = "load_balancing_loss";
    let (tokens, count) = Tokens::of(op, layers, mask)?;
    let Some(first) = tokens.first() else { return count.zeros_like() };
    let experts = first.logits.dim(1)?;
    let mut picks = Tensor::zeros(experts, DType::F32, count.device())?;
    let mut chances = picks.clone();
    for Tokens { logits, ids, counts } in &tokens {
        if logits.dim(1)? != experts {
            bail!("{op}: expected {experts} experts in every layer, got {}", logits.dim(1)?)
        }
        let slots = counts.broadcast_as(ids.shape())?.contiguous()?;
        picks = (picks + logits.zeros_like()?.scatter_add(ids, &slots, 1)?.sum(0)?)?;
        chances = (chances + softmax(logits, 1)?.broadcast_mul(counts)?.sum(0)?)?;
    }
    (picks.broadcast_div(&count)? * chances.broadcast_div(&count)?)?.sum_all()? * experts as f64
}

/// The loss that keeps router logits small, as in transformers' Switch Transformer: the mean, over
/// the tokens of all `layers`, of the squared log of the sum of `exp(logits)`.
///
/// `mask` and the result are as for [`load_balancing_loss`].
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_moe_ops::{Router, router_z_loss};
/// let logits = Tensor::new(&[[3f32, f32::NEG_INFINITY]], &Device::Cpu)?;
/// let loss = router_z_loss(&[Router::top_k(1).route(&logits)?], None)?;
/// assert_eq!(loss.to_scalar::<f32>()?, 9.);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// If `layers` is empty, one came from [`Routing::new`] and so has no logits, they differ in device,
/// or `mask` does not fit.
pub fn router_z_loss(layers: &[Routing], mask: Option<&Tensor>) -> Result<Tensor> {
    let (tokens, count) = Tokens::of("router_z_loss", layers, mask)?;
    let mut sum = count.zeros_like()?;
    for Tokens { logits, counts, .. } in &tokens {
        // The shift cancels, so it needs no gradient.
        let shift = logits.detach().max_keepdim(1)?;
        let log_sum = (logits.broadcast_sub(&shift)?.exp()?.sum_keepdim(1)?.log()? + shift)?;
        sum = (sum + (log_sum.sqr()? * counts)?.sum_all()?)?;
    }
    sum / count
}

/// One layer's routing, a row for each token.
struct Tokens {
    /// F32 `[T, E]`. Padding holds zeros, whatever it held.
    logits: Tensor,
    /// `[T, k]`.
    ids: Tensor,
    /// F32 `[T, 1]`: 0 for padding, and 1 otherwise.
    counts: Tensor,
}

impl Tokens {
    /// The layers that have tokens, and a scalar to divide by: how many count in all, or else 1.
    fn of(op: &str, layers: &[Routing], mask: Option<&Tensor>) -> Result<(Vec<Self>, Tensor)> {
        let Some(first) = layers.first() else { bail!("{op}: expected at least one layer") };
        let (beside, device) = (first.ids(), first.ids().device());
        let (mut all, mut count) = (Vec::new(), Tensor::zeros((), DType::F32, device)?);
        for layer in layers {
            let Some(logits) = layer.logits() else {
                bail!("{op}: expected routings from Router::route, got one with no logits")
            };
            check_device(op, "every layer", logits, beside)?;
            let (experts, k) =
                (logits.dims()[logits.rank() - 1], layer.ids().dim(logits.rank() - 1)?);
            let len = logits.elem_count() / experts;
            if let Some(mask) = mask {
                check_device(op, "the mask", mask, beside)?;
                check_view(op, "the mask", mask)?;
                if mask.elem_count() != len {
                    bail!("{op}: expected a mask for {len} tokens, got shape {:?}", mask.dims())
                }
            }
            // candle's GPU kernels cannot take an empty tensor.
            if len == 0 {
                continue;
            }
            let logits = copy::contiguous(&copy::to_dtype(logits, DType::F32)?)?;
            let mut logits = logits.reshape((len, experts))?;
            let mut counts = Tensor::ones((len, 1), DType::F32, device)?;
            if let Some(mask) = mask {
                let kept = mask.detach().reshape((len, 1))?.ne(0f32)?;
                counts = kept.to_dtype(DType::F32)?;
                let kept = kept.broadcast_as(logits.shape())?;
                logits = kept.where_cond(&logits, &logits.zeros_like()?)?;
            }
            count = (count + counts.sum_all()?)?;
            all.push(Self { logits, ids: layer.ids().reshape((len, k))?, counts });
        }
        Ok((all, count.maximum(1f32)?))
    }
}
