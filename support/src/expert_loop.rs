//! An MoE block in stock candle, as its models write one: a loop over the experts, each with an
//! `index_select`, three matrix products and an `index_add`.

use candle_core::quantized::{GgmlDType, QMatMul, ggml_file::qtensor_from_ggml};
use candle_core::{Device, Module, Result, Tensor};
use candle_moe_ops::{ExpertWeights, Format};

/// candle's own quantised type for `format`, if it has one.
pub fn candle_type(format: Format) -> Option<GgmlDType> {
    Some(match format {
        Format::Q8_0 => GgmlDType::Q8_0,
        Format::Q4_0 => GgmlDType::Q4_0,
        Format::Q4_1 => GgmlDType::Q4_1,
        Format::Q5_0 => GgmlDType::Q5_0,
        Format::Q5_1 => GgmlDType::Q5_1,
        Format::Q2K => GgmlDType::Q2K,
        Format::Q3K => GgmlDType::Q3K,
        Format::Q4K => GgmlDType::Q4K,
        Format::Q5K => GgmlDType::Q5K,
        Format::Q6K => GgmlDType::Q6K,
        _ => return None,
    })
}

/// SiLU-gated experts behind a renormalised softmax router. Takes F32 `[T, H]` to `[T, H]`.
pub struct ExpertLoop {
    router: Tensor,
    top_k: usize,
    /// Gate, up and down.
    experts: Vec<[QMatMul; 3]>,
}

impl ExpertLoop {
    /// Copies the gate, up and down `weights` to the device of `router` `[E, H]`. They stay
    /// quantised if `quantized` is set and candle has their format, and become F32 otherwise.
    pub fn new(
        router: &Tensor,
        top_k: usize,
        weights: &[ExpertWeights; 3],
        quantized: bool,
    ) -> Result<Self> {
        let experts = (0..weights[0].dims().0).map(|expert| {
            let matrix = |i: usize| {
                candle_matrix(&weights[i].narrow(expert, 1)?, quantized, router.device())
            };
            Ok([matrix(0)?, matrix(1)?, matrix(2)?])
        });
        Ok(Self { router: router.clone(), top_k, experts: experts.collect::<Result<_>>()? })
    }

    /// Each expert's tokens, and their weights.
    fn route(&self, xs: &Tensor) -> Result<Vec<(Vec<u32>, Vec<f32>)>> {
        let scores = candle_nn::ops::softmax_last_dim(&xs.matmul(&self.router.t()?)?)?;
        let mut work = vec![(Vec::new(), Vec::new()); self.experts.len()];
        for (token, scores) in scores.to_vec2::<f32>()?.iter().enumerate() {
            let mut best: Vec<usize> = (0..scores.len()).collect();
            best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            best.truncate(self.top_k);
            let sum: f32 = best.iter().map(|&expert| scores[expert]).sum();
            for expert in best {
                work[expert].0.push(token as u32);
                work[expert].1.push(scores[expert] / sum);
            }
        }
        Ok(work)
    }
}

/// One matrix as candle's models hold it.
pub fn candle_matrix(matrix: &ExpertWeights, quantized: bool, device: &Device) -> Result<QMatMul> {
    let (_, n, k) = matrix.dims();
    match candle_type(matrix.format()).filter(|_| quantized) {
        Some(dtype) => QMatMul::from_qtensor(qtensor_from_ggml(
            dtype,
            &matrix.to_bytes()?,
            vec![n, k],
            device,
        )?),
        None => Ok(QMatMul::Tensor(matrix.dequantize()?.squeeze(0)?.to_device(device)?)),
    }
}

impl Module for ExpertLoop {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        let mut ys = xs.zeros_like()?;
        for ([gate, up, down], (tokens, weights)) in self.experts.iter().zip(self.route(xs)?) {
            if tokens.is_empty() {
                continue;
            }
            let tokens = Tensor::new(tokens, xs.device())?;
            let weights = Tensor::new(weights, xs.device())?.unsqueeze(1)?;
            let inputs = xs.index_select(&tokens, 0)?;
            let hidden = (gate.forward(&inputs)?.silu()? * up.forward(&inputs)?)?;
            ys = ys.index_add(&tokens, &down.forward(&hidden)?.broadcast_mul(&weights)?, 0)?;
        }
        Ok(ys)
    }
}
