//! The norm, the residual sum and the rotary embedding. On the CPU they are plain loops: candle's
//! own use rayon, or allocate where these work in place.

use anyhow::ensure;
use candle_core::{
    CpuStorage, CustomOp2, InplaceOp2, InplaceOp3, Layout, Module, Result, Shape, Tensor, bail,
};

use super::Weights;

/// Independent running sums, so that the compiler can keep them in vectors.
const LANES: usize = 16;

fn range(layout: &Layout) -> Result<std::ops::Range<usize>> {
    let Some((start, end)) = layout.contiguous_offsets() else {
        bail!("expected a contiguous tensor, got {layout:?}")
    };
    Ok(start..end)
}

/// Normalises the last dimension of a contiguous F32 tensor.
pub struct RmsNorm {
    weight: Tensor,
    epsilon: f32,
}

impl RmsNorm {
    pub fn load(
        weights: &dyn Weights,
        name: &str,
        width: usize,
        epsilon: f64,
    ) -> anyhow::Result<Self> {
        let weight = weights.vector(&format!("{name}.weight"))?;
        ensure!(
            weight.dims() == [width],
            "expected {name} to be [{width}], got {:?}",
            weight.dims()
        );
        Ok(Self { weight, epsilon: epsilon as f32 })
    }
}

impl Module for RmsNorm {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        if xs.device().is_cpu() {
            return xs.apply_op2_no_bwd(&self.weight, self);
        }
        candle_nn::ops::rms_norm(xs, &self.weight, self.epsilon)
    }
}

impl CustomOp2 for RmsNorm {
    fn name(&self) -> &'static str {
        "rms-norm"
    }

    fn cpu_fwd(
        &self,
        xs: &CpuStorage,
        layout: &Layout,
        weight: &CpuStorage,
        weight_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let xs = &xs.as_slice::<f32>()?[range(layout)?];
        let weight = &weight.as_slice::<f32>()?[range(weight_layout)?];
        let mut ys = Vec::with_capacity(xs.len());
        for row in xs.chunks_exact(weight.len()) {
            let (chunks, tail) = row.as_chunks::<LANES>();
            let mut sums = [0f32; LANES];
            for chunk in chunks {
                sums.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x * x);
            }
            let sum = sums.iter().sum::<f32>() + tail.iter().map(|x| x * x).sum::<f32>();
            let scale = (sum / row.len() as f32 + self.epsilon).sqrt().recip();
            ys.extend(row.iter().zip(weight).map(|(x, weight)| x * scale * weight));
        }
        Ok((CpuStorage::F32(ys), layout.shape().clone()))
    }
}

/// `xs + ys * scale`, for contiguous F32 tensors of one shape. It may overwrite `xs`.
pub fn add_scaled(xs: Tensor, ys: &Tensor, scale: f64) -> Result<Tensor> {
    if xs.device().is_cpu() && xs.shape() == ys.shape() {
        xs.inplace_op2(ys, &AddScaled(scale as f32))?;
        return Ok(xs);
    }
    xs + (ys * scale)?
}

struct AddScaled(f32);

impl InplaceOp2 for AddScaled {
    fn name(&self) -> &'static str {
        "add-scaled"
    }

    fn cpu_fwd(
        &self,
        xs: &mut CpuStorage,
        layout: &Layout,
        ys: &CpuStorage,
        ys_layout: &Layout,
    ) -> Result<()> {
        let CpuStorage::F32(xs) = xs else { bail!("add-scaled: expected F32") };
        let ys = &ys.as_slice::<f32>()?[range(ys_layout)?];
        xs[range(layout)?].iter_mut().zip(ys).for_each(|(x, y)| *x += y * self.0);
        Ok(())
    }
}

/// Rotates entries `i` and `i + D / 2` of each head in `xs` `[T, heads, D]` by the angles whose `cos`
/// and `sin` are `[T, D / 2]`. It may overwrite `xs`.
pub fn rotate(xs: Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    if xs.device().is_cpu() {
        xs.inplace_op3(cos, sin, &Rotate)?;
        return Ok(xs);
    }
    candle_nn::rotary_emb::rope_thd(&xs.unsqueeze(0)?, cos, sin)?.squeeze(0)
}

struct Rotate;

impl InplaceOp3 for Rotate {
    fn name(&self) -> &'static str {
        "rotate"
    }

    fn cpu_fwd(
        &self,
        xs: &mut CpuStorage,
        layout: &Layout,
        cos: &CpuStorage,
        cos_layout: &Layout,
        sin: &CpuStorage,
        sin_layout: &Layout,
    ) -> Result<()> {
        let CpuStorage::F32(xs) = xs else { bail!("rotate: expected F32") };
        let (_, heads, size) = layout.shape().dims3()?;
        let cos = cos.as_slice::<f32>()?[range(cos_layout)?].chunks_exact(size / 2);
        let sin = sin.as_slice::<f32>()?[range(sin_layout)?].chunks_exact(size / 2);
        for (token, (cos, sin)) in xs[range(layout)?].chunks_mut(heads * size).zip(cos.zip(sin)) {
            for head in token.chunks_exact_mut(size) {
                let (xs, ys) = head.split_at_mut(size / 2);
                for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cos.iter().zip(sin)) {
                    (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
                }
            }
        }
        Ok(())
    }
}
