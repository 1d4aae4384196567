//! RMS normalisation. The CPU has loops of its own, since candle's have no gradient and run on another
//! pool of threads. A GPU runs candle's kernels.

use candle_core::{DType, Result, Tensor, bail};

use super::host_rows::{entries, tensor, value, with_rows};
use crate::cpu::rowwise;
use crate::spec::{ACTIVATION_TYPES, check_device, check_dims, check_dtype};
use crate::tensors::copy;

const OP: &str = "RmsNorm";

pub(crate) fn rms_norm(xs: &Tensor, weight: &Tensor, eps: f64) -> Result<Tensor> {
    check_dtype(OP, "xs", xs, ACTIVATION_TYPES)?;
    check_dtype(OP, "a weight", weight, ACTIVATION_TYPES)?;
    check_device(OP, "the weight", weight, xs)?;
    let Some(&width) = xs.dims().last() else { bail!("{OP}: expected xs [.., H], got a scalar") };
    check_dims(OP, "a weight", weight, &[width])?;
    if !(0.0..=f32::MAX.into()).contains(&eps) {
        bail!("{OP}: expected a finite eps of 0 or more, got {eps:e}")
    }
    let on_device = if xs.device().is_cpu() { on_cpu } else { by_candle };
    copy::to_dtype(&on_device(xs, weight, eps as f32)?, xs.dtype())
}

fn by_candle(xs: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    if xs.track_op() || weight.track_op() || xs.dtype() != weight.dtype() {
        let (xs, weight) = (xs.to_dtype(DType::F32)?, weight.to_dtype(DType::F32)?);
        return candle_nn::ops::rms_norm_slow(&xs, &weight, eps);
    }
    candle_nn::ops::rms_norm(&xs.contiguous()?, &weight.contiguous()?, eps)
}

fn on_cpu(xs: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    let weights = entries(weight)?;
    let ys = with_rows(xs, |xs| rowwise::rms_norm(xs, &weights, eps))?;
    if !(xs.track_op() || weight.track_op()) {
        return tensor(ys, xs.shape());
    }
    let inputs = [xs.clone(), weight.clone()];
    value(ys, xs.shape()).track(OP, [xs, weight], move |_, grad, gradients| {
        let kept = || (inputs[0].detach(), grad.clone(), weights.clone());
        let (xs, grad, weights) = kept();
        gradients.add(&inputs[0], move || {
            let values = with_rows(&grad, |grads| {
                with_rows(&xs, |xs| rowwise::rms_norm_gradient(xs, &weights, eps, grads))
            });
            tensor(values?, xs.shape())
        });
        let (xs, grad, mut ones) = kept();
        gradients.add(&inputs[1], move || {
            ones.fill(1.0);
            let normed =
                tensor(with_rows(&xs, |xs| rowwise::rms_norm(xs, &ones, eps))?, xs.shape());
            (normed? * grad)?.sum(Vec::from_iter(0..xs.rank() - 1))
        });
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Var};

    use super::*;

    /// Only a GPU takes this way by itself.
    #[test]
    fn candles_ops_give_the_same_result_and_keep_gradients() -> Result<()> {
        let xs = Var::new(&[[2f32, 8.], [-2., 8.]], &Device::Cpu)?;
        let weight = Tensor::new(&[1f32, 3.], &Device::Cpu)?;
        for xs in [xs.t()?, xs.t()?.detach()] {
            let ys = by_candle(&xs, &weight, 0.)?;
            assert_eq!(ys.to_vec2::<f32>()?, [[1., -3.], [1., 3.]]);
            assert_eq!(ys.track_op(), xs.track_op());
        }
        Ok(())
    }
}
