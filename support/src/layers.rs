//! The layers that benchmarks time, and the checks that come before timing.

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Router};
use candle_nn::Linear;

use crate::formats::{FORMATS, random_weights};

/// Distinct rows in a stack. The rest are copies: speed does not depend on the values. A prime, so
/// that a row in the wrong place shows, and enough that one token's error is near its average.
const DISTINCT: usize = 1021;

#[derive(Clone, Copy)]
pub struct Shape {
    pub experts: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub intermediate: usize,
}

pub fn normal(deviation: f32, dims: &[usize]) -> Result<Tensor> {
    Ok(Tensor::randn(0f32, deviation, dims, &Device::Cpu)?)
}

/// Fails unless `got` is within a normalised mean squared error of `bound` of `expected`.
pub fn check(what: &str, got: &Tensor, expected: &Tensor, bound: f64) -> Result<()> {
    let wide = |tensor: &Tensor| tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64);
    let energy = |tensor: Tensor| tensor.sqr()?.sum_all()?.to_scalar::<f64>();
    let error = energy((wide(got)? - wide(expected)?)?)? / energy(wide(expected)?)?;
    ensure!(error <= bound, "{what} is wrong: NMSE {error:e}");
    Ok(())
}

/// Softmax, top-k and renormalisation in stock candle: weights and ids.
pub fn stock_router(logits: &Tensor, k: usize) -> candle_core::Result<(Tensor, Tensor)> {
    let scores = candle_nn::ops::softmax_last_dim(logits)?;
    let ids = scores.arg_sort_last_dim(false)?.narrow(D::Minus1, 0, k)?.contiguous()?;
    let weights = scores.gather(&ids, D::Minus1)?;
    Ok((weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?, ids))
}

/// A stack of random matrices, and the distinct rows in it as F32.
pub fn stack(
    format: Format,
    dims: (usize, usize, usize),
    device: &Device,
) -> Result<(ExpertWeights, Tensor)> {
    let distinct = match FORMATS.contains(&format) {
        true => ExpertWeights::quantize(&normal(0.02, &[1, DISTINCT, dims.2])?, format)?,
        false => random_weights(&mut rand::rng(), format, (1, DISTINCT, dims.2), 0.02)?,
    };
    let (bytes, rows) = (distinct.to_bytes()?, dims.0 * dims.1);
    let len = bytes.len() / DISTINCT * rows;
    let bytes = bytes.repeat(rows.div_ceil(DISTINCT));
    let stack = ExpertWeights::from_bytes(&bytes[..len], format, dims, device)?;
    Ok((stack, distinct.dequantize()?.squeeze(0)?))
}

pub struct Layer {
    pub layer: MoeLayer,
    pub router: Tensor,
    /// Gate, up and down.
    pub weights: [ExpertWeights; 3],
    top_k: usize,
    /// The distinct rows of gate, up and down, on the CPU.
    distinct: [Tensor; 3],
}

impl Layer {
    pub fn new(shape: Shape, format: Format, device: &Device) -> Result<Self> {
        let Shape { experts, top_k, hidden, intermediate } = shape;
        let gate = stack(format, (experts, intermediate, hidden), device)?;
        let up = stack(format, (experts, intermediate, hidden), device)?;
        let down = stack(format, (experts, hidden, intermediate), device)?;
        let router = normal(0.02, &[experts, hidden])?.to_device(device)?;
        let experts = Experts::new(gate.0.clone(), up.0.clone(), down.0.clone())?;
        let layer =
            MoeLayer::new(Linear::new(router.clone(), None), Router::top_k(top_k), experts)?;
        Ok(Self {
            layer,
            router,
            weights: [gate.0, up.0, down.0],
            top_k,
            distinct: [gate.1, up.1, down.1],
        })
    }

    /// The same experts behind the gate `router` `[E, H]`.
    pub fn with_gate(self, router: &Tensor) -> Result<Self> {
        let (gate, experts) = (Linear::new(router.clone(), None), self.layer.experts().clone());
        let layer = MoeLayer::new(gate, Router::top_k(self.top_k), experts)?;
        Ok(Self { layer, router: router.clone(), ..self })
    }

    /// Checks the last token of `ys`, the layer's output for `xs`, against plain candle.
    pub fn check(&self, xs: &Tensor, ys: &Tensor) -> Result<()> {
        let last = xs.dim(0)? - 1;
        let routing = self.layer.route(xs)?;
        let x = xs.narrow(0, last, 1)?.to_device(&Device::Cpu)?;
        let mut expected = x.zeros_like()?;
        let weights = routing.weights().get(last)?.to_vec1::<f32>()?;
        for (id, weight) in routing.ids().get(last)?.to_vec1::<u32>()?.into_iter().zip(weights) {
            let project = |stack: usize, x: &Tensor| {
                let n = self.weights[stack].dims().1;
                let rows = (0..n).map(|row| ((id as usize * n + row) % DISTINCT) as u32);
                let rows = Tensor::from_iter(rows, &Device::Cpu)?;
                x.matmul(&self.distinct[stack].t()?)?.index_select(&rows, 1)
            };
            let hidden = (project(0, &x)?.silu()? * project(1, &x)?)?;
            expected = (expected + (project(2, &hidden)? * f64::from(weight))?)?;
        }
        check("the layer", &ys.narrow(0, last, 1)?, &expected, 3e-4)
    }
}
