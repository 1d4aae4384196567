//! Frozen LoRA adapters in a layer, and merging them.

use anyhow::{Result, ensure};
use candle_core::{DType, Module, Tensor};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Projection, Router, nn::Linear};
use support::compare::{nmse, same_bits, values};

use super::Case;
use crate::backend::Backend;
use crate::inputs::{ACTIVATION_TYPES, Random, VIEWS, in_batches, tensor};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, [Format::F32, Format::Q8_0]; matches_the_sum_of_the_matrices, merges],
        cases![Nothing; a_format_with_no_encoder_does_not_merge],
        cases![BatchInvariance; tokens_keep_their_bits_in_any_batch],
    ]
}

const HIDDEN: usize = 160;

/// A layer with a shared expert, whose gate, up and down have adapters of these `ranks`, and the same
/// layer in F32 with each adapter added in.
fn layers(
    backend: &Backend,
    format: Format,
    width: usize,
    ranks: [Option<usize>; 3],
) -> Result<[MoeLayer; 2]> {
    let mut random = Random::new(1);
    let mut pair =
        |format, dims @ (count, n, k), rank: Option<usize>| -> Result<[ExpertWeights; 2]> {
            let weights = random.weights(format, dims)?.scaled(&mut random)?.biased(&mut random)?;
            let scale = tensor(&weights.expected.scale, count, DType::F64)?;
            let mut sum = weights
                .actual
                .dequantize()?
                .to_dtype(DType::F64)?
                .broadcast_mul(&scale.reshape(((), 1, 1))?)?;
            let mut adapted = weights.on(backend)?;
            if let Some(rank) = rank {
                let (dtype, view) = (random.pick(&ACTIVATION_TYPES), random.pick(&VIEWS));
                let (a, b) = (
                    random.normal(&[count, rank, k], 0.1, dtype)?,
                    random.normal(&[count, n, rank], 0.2, dtype)?,
                );
                if rank == 0 {
                    adapted = adapted.adapter(&backend.put(&a)?, &backend.put(&b)?, 0.75)?;
                } else {
                    adapted =
                        adapted.adapter(&view.of(backend, &a)?, &view.of(backend, &b)?, 0.75)?;
                    sum = (sum + b.to_dtype(DType::F64)?.matmul(&a.to_dtype(DType::F64)?)? * 0.75)?;
                }
            }
            let bias = tensor(&weights.expected.bias, (count, n), DType::F32)?;
            let plain = ExpertWeights::from_tensor(&sum.to_dtype(DType::F32)?)?.bias(&bias)?;
            Ok([adapted, plain.to_device(&backend.device)?])
        };
    let gates = pair(Format::F32, (1, 3, HIDDEN), Some(2))?;
    let mut experts = |count| -> Result<[Result<Experts, _>; 2]> {
        let [gate, up] =
            [ranks[0], ranks[1]].map(|rank| pair(format, (count, width, HIDDEN), rank));
        let (gate, up, down) = (gate?, up?, pair(format, (count, HIDDEN, width), ranks[2])?);
        Ok([0, 1]
            .map(|side| Experts::new(gate[side].clone(), up[side].clone(), down[side].clone())))
    };
    let mut all =
        gates.into_iter().zip(experts(3)?).zip(experts(1)?).map(|((gate, routed), shared)| {
            MoeLayer::new(Linear::try_from(gate)?, Router::top_k(2), routed?)?.shared(shared?, None)
        });
    Ok([all.next().expect("two")?, all.next().expect("two")?])
}

fn inputs(backend: &Backend, tokens: usize) -> Result<Tensor> {
    backend.put(&Random::new(2).normal(&[tokens, HIDDEN], 1.0, DType::F32)?)
}

fn bound(format: Format) -> f64 {
    3.0 * support::compare::product_bound(format, false)
}

fn matches_the_sum_of_the_matrices(backend: &Backend, format: Format) -> Result<()> {
    let big = [(288, [Some(40), None, Some(16)], 200), (288, [None, Some(1), None], 1)];
    for (width, ranks, tokens) in backend.sizes(&[(32, [Some(0), Some(3), Some(17)], 3)], &big) {
        let ([adapted, plain], xs) =
            (layers(backend, format, width, ranks)?, inputs(backend, tokens)?);
        nmse(&adapted.forward(&xs)?, &values(&plain.forward(&xs)?)?, bound(format))?;
    }
    Ok(())
}

fn merges(backend: &Backend, format: Format) -> Result<()> {
    let ([adapted, plain], xs) =
        (layers(backend, format, 32, [Some(4), None, Some(2)])?, inputs(backend, 3)?);
    let merged = adapted.merge_adapters()?;
    // Rounding the sums to 8 bits costs as much again as rounding the activations.
    nmse(&merged.forward(&xs)?, &values(&plain.forward(&xs)?)?, 2.0 * bound(format))?;
    let [got, expected] = [&merged, &plain]
        .map(|layer| layer.experts().weights(Projection::Down).expect("it has one"));
    ensure!(got.format() == format, "the merged weights are {}", got.format());
    let matrices = ExpertWeights::quantize(&expected.dequantize()?, format)?;
    nmse(&got.dequantize()?, &values(&matrices.dequantize()?)?, 1e-7)
}

fn a_format_with_no_encoder_does_not_merge(backend: &Backend) -> Result<()> {
    let weights = Random::new(3).weights(Format::NVFP4, (1, 64, 64))?.on(backend)?;
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, &backend.device);
    let gate = Linear::new(zeros(&[1, 64])?, None);
    let layer = MoeLayer::new(gate, Router::top_k(1), Experts::ungated(weights.clone(), weights)?)?;
    layer.merge_adapters()?;
    let adapted = layer.adapter(Projection::Up, &zeros(&[1, 2, 64])?, &zeros(&[1, 64, 2])?, 1.0)?;
    let message = adapted.merge_adapters().err().map(|error| error.to_string()).unwrap_or_default();
    ensure!(message.contains("merge_adapters") && message.contains("nvfp4"), "got `{message}`");
    Ok(())
}

fn tokens_keep_their_bits_in_any_batch(backend: &Backend) -> Result<()> {
    let ([layer, _], xs) =
        (layers(backend, Format::Q4_0, 288, [Some(16), Some(5), Some(33)])?, inputs(backend, 30)?);
    let whole = layer.forward(&xs)?;
    for batch in [1, 7] {
        same_bits(
            &in_batches(30, batch, |first, len| layer.forward(&xs.narrow(0, first, len)?))?,
            &whole,
        )?;
    }
    Ok(())
}
