//! Rotary position embeddings. The CPU has loops of its own, since candle's have no gradient and run on
//! another pool of threads. A GPU runs candle's kernels.

use candle_core::{D, DType, Result, Tensor, bail};
use candle_nn::rotary_emb;

use super::host_rows::{entries, tensor, value, with_rows};
use crate::cpu::rowwise::{self, Pairing};
use crate::spec::{ACTIVATION_TYPES, check_device, check_dims, check_dtype};
use crate::tensors::copy;

const OP: &str = "rope";

/// Rotary embeddings: turns entries `i` and `i + D / 2` of each head in `xs` `[B, heads, L, D]` by the
/// angles whose `cos` and `sin` are `[L, D / 2]` or `[B, L, D / 2]`. Rows past L are ignored.
///
/// Unlike `candle_nn::rotary_emb::rope`, it passes gradients. Each tensor may be in F32, F16 or BF16,
/// and in any layout. The result has the shape and type of `xs`.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let xs = Tensor::new(&[[[[1f32, 2., 3., 4.]]]], &Device::Cpu)?;
/// let [cos, sin] = [[0f32, 1.], [1., 0.]].map(|row| Tensor::new(&[row], &Device::Cpu));
/// let ys = candle_moe_ops::nn::rope(&xs, &cos?, &sin?)?;
/// assert_eq!(ys.flatten_all()?.to_vec1::<f32>()?, [-3., 2., 1., 4.]);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// If a shape, type or device does not fit.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, cos, sin, Pairing::Halves)
}

/// [`rope`], for heads in which entries `2 i` and `2 i + 1` turn together.
///
/// # Errors
/// As for `rope`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(xs, cos, sin, Pairing::Neighbours)
}

fn rotate(xs: &Tensor, cos: &Tensor, sin: &Tensor, pairing: Pairing) -> Result<Tensor> {
    for (what, tensor) in [("xs", xs), ("cos", cos), ("sin", sin)] {
        check_dtype(OP, what, tensor, ACTIVATION_TYPES)?;
        check_device(OP, what, tensor, xs)?;
    }
    let (batch, len, half) = match *xs.dims() {
        [batch, _, len, size] if size.is_multiple_of(2) => (batch, len, size / 2),
        _ => bail!("{OP}: expected xs [B, heads, L, D] with an even D, got {:?}", xs.dims()),
    };
    let table = cos.dims().strip_prefix(&[batch]).filter(|_| cos.rank() == 3).unwrap_or(cos.dims());
    if !matches!(*table, [rows, width] if rows >= len && width == half) {
        let got = cos.dims();
        bail!(
            "{OP}: expected cos of shape [{len}, {half}] or [{batch}, {len}, {half}], got {got:?}"
        )
    }
    check_dims(OP, "sin", sin, cos.dims())?;
    if xs.elem_count() == 0 {
        return Ok(xs.clone());
    }
    let (cos, sin) = (cos.narrow(D::Minus2, 0, len)?, sin.narrow(D::Minus2, 0, len)?);
    let ys = match (xs.device().is_cpu(), cos.track_op() || sin.track_op()) {
        (true, false) => on_cpu(xs, &cos, &sin, pairing),
        (false, false) if !xs.track_op() => fused(xs, &cos, &sin, pairing),
        _ => step_by_step(xs, &cos, &sin, pairing),
    };
    copy::to_dtype(&ys?, xs.dtype())
}

fn fused(xs: &Tensor, cos: &Tensor, sin: &Tensor, pairing: Pairing) -> Result<Tensor> {
    let [xs, cos, sin] = [xs, cos, sin].map(|tensor| tensor.to_dtype(xs.dtype())?.contiguous());
    match pairing {
        Pairing::Halves => rotary_emb::rope(&xs?, &cos?, &sin?),
        Pairing::Neighbours => rotary_emb::rope_i(&xs?, &cos?, &sin?),
    }
}

/// By ops that candle can differentiate.
fn step_by_step(xs: &Tensor, cos: &Tensor, sin: &Tensor, pairing: Pairing) -> Result<Tensor> {
    let (batch, heads, len, size) = xs.dims4()?;
    let (dims, axis) = match pairing {
        Pairing::Halves => ([batch, heads, len, 2, size / 2], 3),
        Pairing::Neighbours => ([batch, heads, len, size / 2, 2], 4),
    };
    let pairs = copy::contiguous(&copy::to_dtype(xs, DType::F32)?)?.reshape(&dims)?;
    let (x, y) = (pairs.narrow(axis, 0, 1)?, pairs.narrow(axis, 1, 1)?);
    let table = |table: &Tensor| {
        let table = table.to_dtype(DType::F32)?.reshape(((), 1, len, size / 2))?;
        table.unsqueeze(axis)?.broadcast_as(x.shape())
    };
    let (cos, sin) = (table(cos)?, table(sin)?);
    let turned = [((&x * &cos)? - (&y * &sin)?)?, ((&x * &sin)? + (&y * &cos)?)?];
    Tensor::cat(&turned, axis)?.reshape(xs.shape())
}

fn on_cpu(xs: &Tensor, cos: &Tensor, sin: &Tensor, pairing: Pairing) -> Result<Tensor> {
    let ((_, heads, len, _), tables) = (xs.dims4()?, usize::from(cos.rank() == 3));
    let position = move |row: usize| row / (heads * len) * tables * len + row % len;
    let turn = move |xs: &Tensor, cos: &[f32], sin: &[f32]| {
        with_rows(xs, |xs| rowwise::rotate(xs, pairing, [cos, sin], position))
    };
    let ys = turn(xs, &entries(cos)?, &entries(sin)?)?;
    if !xs.track_op() {
        return tensor(ys, xs.shape());
    }
    let (input, cos, sin) = (xs.clone(), cos.clone(), sin.clone());
    value(ys, xs.shape()).track(OP, [xs], move |_, grad, gradients| {
        let back = tensor(turn(grad, &entries(&cos)?, &entries(&sin.neg()?)?)?, grad.shape())?;
        gradients.add(&input, move || Ok(back));
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    /// Only a GPU takes this way by itself.
    #[test]
    fn candles_kernels_give_the_same_result() -> Result<()> {
        let counting = |len: u32| Tensor::arange(0, len, &Device::Cpu)?.to_dtype(DType::F32);
        let xs = counting(48)?.reshape((2, 3, 2, 4))?.transpose(1, 2)?;
        let cos = counting(12)?.reshape((2, 3, 2))?;
        let sin = (&cos - 5.)?.to_dtype(DType::F16)?;
        for pairing in [Pairing::Halves, Pairing::Neighbours] {
            let own = entries(&on_cpu(&xs, &cos, &sin, pairing)?)?;
            assert_eq!(entries(&fused(&xs, &cos, &sin, pairing)?)?, own);
        }
        Ok(())
    }
}
