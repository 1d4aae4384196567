//! A few activations that are far larger than the rest, and that add nothing to the result. A scale
//! that they share with their neighbours must not round those away.

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F32, U32};
use candle_core::{DType, Tensor};
use candle_moe_ops::{
    Activation, ExpertWeights, Experts, Format, MoeLayer, Router, Routing, mul_mat_id,
};
use candle_nn::Linear;
use support::compare::{nmse, same_bits, values};
use support::formats::{FORMATS, SOME_WITHOUT_ENCODER, block_len};
use support::reference;

use super::Case;
use crate::backend::Backend;
use crate::inputs::{INF, NAN, Random, Weights, in_batches, tensor};

/// The NMSE that `mul_mat_id` promises with outliers.
const BOUND: f64 = 1e-3;

/// With signed codes, with offsets, and with a scale for each 16 weights.
const SOME: [Format; 3] = [Format::Q8_0, Format::Q4K, Format::Q6K];

/// From one outlier to the next: spread over the row, in neighbouring blocks, and in one block.
const STRIDES: [usize; 3] = [250, 32, 2];

/// The sizes that a row's outliers take in turn, as multiples of the rest. The smaller ones lie on
/// either side of what 8 bits can bear, and the graded ones hide behind larger ones.
const SIZES: [&[f64]; 12] = [
    &[1000.0],
    &[],
    &[30.0, 300.0, 1000.0],
    &[16.0],
    &[24.0],
    &[300.0],
    &[32.0],
    &[],
    &[45.0],
    &[1000.0, 70.0, 70.0, 70.0],
    &[64.0],
    &[120.0],
];

pub fn cases() -> Vec<Vec<Case>> {
    let others =
        FORMATS.into_iter().filter(|format| block_len(*format) > 1 && !SOME.contains(format));
    vec![
        cases![Nothing, SOME; products, experts],
        cases![Speed, others; products],
        cases![Nothing, SOME_WITHOUT_ENCODER; products],
        cases![Nothing; long_rows, other_tokens_keep_their_bits, shared_expert],
        cases![BatchInvariance, SOME; prefill_equals_decode],
    ]
}

/// The channels of a row that may hold outliers.
///
/// They meet weights of zero in the formats whose quantiser keeps a zero. In the others an outlier
/// has a twin of the opposite sign in the next channel, and the two meet equal weights. With no
/// encoder to make those, the halves of a row have the same blocks, and the twin is in the other half.
#[derive(Clone, Copy)]
struct Channels {
    format: Format,
    len: usize,
}

impl Channels {
    fn has_twins(self) -> bool {
        use Format::{MXFP4, Q3K, Q4_0, Q5_0, Q6K, Q8_0};
        !matches!(self.format, Q8_0 | Q4_0 | Q5_0 | Q3K | Q6K | MXFP4)
    }

    fn twin(self, channel: usize) -> usize {
        if FORMATS.contains(&self.format) { channel + 1 } else { channel - self.len / 2 }
    }

    /// One channel in 256, twins counted, from the row's last block down.
    fn at(self, stride: usize) -> impl Iterator<Item = usize> {
        let count = self.len / if self.has_twins() { 512 } else { 256 };
        (0..count).map(move |index| self.len - 2 - index * stride)
    }

    /// Each outlier's channel and value.
    fn outliers(self, random: &mut Random, stride: usize, sizes: &[f64]) -> Vec<(usize, f64)> {
        let mut outliers = Vec::new();
        for (channel, size) in self.at(stride).zip(sizes.iter().cycle()) {
            let value = size * random.pick(&[-1.0, 1.0]);
            outliers.push((channel, value));
            outliers.extend(self.has_twins().then_some((self.twin(channel), -value)));
        }
        outliers
    }

    fn row(self, random: &mut Random, stride: usize, sizes: &[f64]) -> Vec<f64> {
        let mut row = random.normals(self.len, 1.0);
        for (channel, value) in self.outliers(random, stride, sizes) {
            row[channel] = value;
        }
        row
    }

    /// Token `t` has the sizes `SIZES[t % 12]`. Any 36 in a row have each of them at each stride.
    fn tokens(self, random: &mut Random, count: usize, dtype: DType) -> Result<Tensor> {
        let row = |t: usize| self.row(random, STRIDES[(t + t / 12) % 3], SIZES[t % 12]);
        tensor(&(0..count).flat_map(row).collect::<Vec<_>>(), (count, self.len), dtype)
    }

    /// Gaussian weights that take nothing from the outliers. Row `index` of the whole stack is zeros
    /// if `is_empty(index)`.
    fn weights(
        self,
        random: &mut Random,
        (experts, n): (usize, usize),
        is_empty: impl Fn(usize) -> bool,
    ) -> Result<Weights> {
        if !FORMATS.contains(&self.format) {
            let half =
                random.weights(self.format, (experts, n, self.len / 2))?.actual.to_bytes()?;
            let rows = half.chunks(half.len() / (experts * n)).flat_map(|half| half.repeat(2));
            let (bytes, dims) = (Vec::from_iter(rows), (experts, n, self.len));
            return Weights::new(ExpertWeights::from_bytes(
                &bytes,
                self.format,
                dims,
                &candle_core::Device::Cpu,
            )?);
        }
        let channels: Vec<_> = STRIDES.into_iter().flat_map(|stride| self.at(stride)).collect();
        let wanted = |row: &[f64], at: usize| if self.has_twins() { row[at + 1] } else { 0.0 };
        let mut floats = random.normals(experts * n * self.len, (self.len as f64).sqrt().recip());
        for (index, row) in floats.chunks_mut(self.len).enumerate() {
            channels.iter().for_each(|&at| row[at] = wanted(row, at));
            if is_empty(index) {
                row.fill(0.0);
            }
        }
        let floats = tensor(&floats, (experts, n, self.len), F32)?;
        let weights = Weights::new(ExpertWeights::quantize(&floats, self.format)?)?;
        let kept = |row: &[f64]| channels.iter().all(|&at| row[at] == wanted(row, at));
        ensure!(weights.expected.values.chunks(self.len).all(kept), "the outliers would count");
        Ok(weights)
    }
}

/// Holds each token to its own bound. Each has 256 results or more, so that its error is near the mean.
fn each_token(got: &Tensor, expected: &[f64], bound: impl Fn(usize) -> f64) -> Result<()> {
    expected.chunks(expected.len() / got.dim(0)?).enumerate().try_for_each(|(token, expected)| {
        nmse(&got.get(token)?, expected, bound(token)).with_context(|| format!("token {token}"))
    })
}

/// Tokens of three magnitudes, each to both of two experts, in calls of each of `batches` tokens.
fn check_products(
    backend: &Backend,
    channels: Channels,
    dtype: DType,
    batches: &[usize],
) -> Result<()> {
    let (mut random, tokens) = (Random::new(1), 36);
    let weights = channels.weights(&mut random, (2, 128), |_| false)?;
    let magnitudes = [1.0, 512.0, 1.0, 2f64.powi(-20)].repeat(tokens / 4);
    let magnitudes = tensor(&magnitudes, (tokens, 1), dtype)?;
    let xs = channels.tokens(&mut random, tokens, dtype)?.broadcast_mul(&magnitudes)?;
    let ids = [1.0, 0.0].repeat(tokens);
    let expected = weights.expected.mul_mat_id(&values(&xs)?, 1, &ids, 2);
    let (xs, ids) = (backend.put(&xs)?, backend.put(&tensor(&ids, (tokens, 2), U32)?)?);
    let actual = weights.on(backend)?;
    let bound = |token: usize| if SIZES[token % 12].is_empty() { weights.bound } else { BOUND };
    batches.iter().try_for_each(|&batch| {
        let ys = in_batches(tokens, batch, |first, len| {
            mul_mat_id(&actual, &xs.narrow(0, first, len)?, &ids.narrow(0, first, len)?)
        })?;
        each_token(&ys, &expected, bound)
            .with_context(|| format!("K {}, {dtype:?}, batches of {batch}", channels.len))
    })
}

/// The batches reach the matrix-vector kernels and each height of tile. Where the format allows it,
/// the longer rows end within a tile's step.
fn products(backend: &Backend, format: Format) -> Result<()> {
    let batches = backend.sizes(&[3, 12, 18, 36], &[1]);
    check_products(backend, Channels { format, len: 512 }, F32, &batches)?;
    let len = 1056usize
        .next_multiple_of(block_len(format) * if FORMATS.contains(&format) { 1 } else { 2 });
    check_products(backend, Channels { format, len }, BF16, &backend.sizes(&[36], &[1, 4]))
}

/// Here outliers fill half of one block, or lie in each of 16 neighbouring blocks.
fn long_rows(backend: &Backend) -> Result<()> {
    let channels = Channels { format: Format::Q4_0, len: 4096 };
    check_products(backend, channels, F32, &backend.sizes(&[6, 36], &[1]))
}

/// One token of a batch has outliers, and another is not finite. The rest do not notice.
fn other_tokens_keep_their_bits(backend: &Backend) -> Result<()> {
    let (mut random, channels) = (Random::new(2), Channels { format: Format::Q5_0, len: 512 });
    let weights = channels.weights(&mut random, (1, 256), |_| false)?;
    let actual = weights.on(backend)?;
    for (tokens, harmed, spoilt, value) in [(3, 1, 2, NAN), (66, 63, 65, INF), (66, 64, 5, NAN)] {
        let ids = backend.put(&random.ids(&[tokens, 1], 1, U32)?)?;
        let run = |rows: &[Vec<f64>]| -> Result<Tensor> {
            let xs = backend.put(&tensor(&rows.concat(), (tokens, channels.len), F32)?)?;
            Ok(mul_mat_id(&actual, &xs, &ids)?)
        };
        let mut rows: Vec<_> = (0..tokens).map(|_| random.normals(channels.len, 1.0)).collect();
        let before = run(&rows)?;
        for token in [harmed, spoilt] {
            rows[token] = channels.row(&mut random, STRIDES[0], &[1000.0]);
        }
        rows[spoilt][500] = value;
        let after = run(&rows)?;
        for (token, row) in rows.iter().enumerate() {
            let got = after.get(token)?;
            if token == spoilt {
                ensure!(values(&got)?.iter().all(|y| !y.is_finite()), "{value} gives {got}");
            } else if token == harmed {
                nmse(&got, &weights.expected.apply(0, row), BOUND).context("the outliers")?;
            } else {
                same_bits(&got, &before.get(token)?).with_context(|| format!("token {token}"))?;
            }
        }
    }
    Ok(())
}

/// Gated experts for tokens with outliers in `input`. Each has the hidden outliers of one entry of
/// `patterns`, a stride and sizes, which come from the biases of gate and up alone.
fn draw_experts(
    backend: &Backend,
    input: Channels,
    width: usize,
    patterns: &[(usize, &[f64])],
) -> Result<(Experts, reference::Experts)> {
    // The root mean square of SwiGLU on Gaussians, and a gate that SiLU leaves almost as it is.
    const REST: f64 = 0.6;
    const GATE: f64 = 16.0;
    let (mut random, count) = (Random::new(width as u64), patterns.len());
    let hidden = Channels { len: width, ..input };
    let mut outliers = vec![0.0; count * width];
    for (row, &(stride, sizes)) in outliers.chunks_mut(width).zip(patterns) {
        for (channel, value) in hidden.outliers(&mut random, stride, sizes) {
            row[channel] = REST * value;
        }
    }
    let mut biased = |bias: fn(f64) -> f64| -> Result<Weights> {
        let mut weights = input.weights(&mut random, (count, width), |at| outliers[at] != 0.0)?;
        let biases: Vec<_> = outliers.iter().map(|&outlier| bias(outlier)).collect();
        let biases = tensor(&biases, (count, width), F32)?;
        (weights.expected.bias, weights.actual) = (values(&biases)?, weights.actual.bias(&biases)?);
        Ok(weights)
    };
    let gate = biased(|outlier| if outlier == 0.0 { 0.0 } else { GATE })?;
    let up = biased(|outlier| outlier / GATE)?;
    let down = hidden.weights(&mut random, (count, input.len), |_| false)?;
    let actual = Experts::new(gate.on(backend)?, up.on(backend)?, down.on(backend)?)?;
    let (gate, up, down) = (Some(gate.expected), up.expected, down.expected);
    Ok((actual, reference::Experts { gate, up, down, activation: Activation::Silu }))
}

/// Three routed experts, of which the first has no hidden outliers, and tokens for them.
struct Routed {
    input: Channels,
    actual: Experts,
    expected: reference::Experts,
    xs: Tensor,
    routing: Routing,
}

impl Routed {
    fn new(backend: &Backend, format: Format, tokens: usize) -> Result<Self> {
        let (mut random, input) = (Random::new(3), Channels { format, len: 512 });
        let patterns: [(usize, &[f64]); 3] = [(2, &[]), (250, &[1000.0]), (32, &[100.0, 30.0])];
        let (actual, expected) = draw_experts(backend, input, 512, &patterns)?;
        let xs = backend.put(&input.tokens(&mut random, tokens, F32)?)?;
        let ids: Vec<_> = (0..tokens).flat_map(|t| [t % 3, t / 3 % 3].map(|e| e as f64)).collect();
        let ids = backend.put(&tensor(&ids, (tokens, 2), U32)?)?;
        let weights = backend.put(&(random.normal(&[tokens, 2], 0.1, F32)? + 0.5)?)?;
        Ok(Self { input, actual, expected, xs, routing: Routing::new(weights, ids)? })
    }

    fn expect(&self) -> Result<Vec<f64>> {
        let (weights, ids) = (values(self.routing.weights())?, values(self.routing.ids())?);
        Ok(self.expected.forward(&values(&self.xs)?, &weights, &ids, 2))
    }

    /// A layer of these experts and a wider shared one, and what that one stands for.
    fn with_shared(&self, backend: &Backend) -> Result<(MoeLayer, reference::Experts)> {
        let (shared, expected) = draw_experts(backend, self.input, 768, &[(32, &[300.0, 1000.0])])?;
        let gate = Linear::new(Tensor::zeros((3, self.input.len), F32, &backend.device)?, None);
        let layer = MoeLayer::new(gate, Router::top_k(2), self.actual.clone())?;
        Ok((layer.shared(shared, None)?, expected))
    }

    fn in_batches(
        &self,
        batch: usize,
        forward: impl Fn(&Tensor, &Routing) -> candle_core::Result<Tensor>,
    ) -> Result<Tensor> {
        in_batches(self.xs.dim(0)?, batch, |first, len| {
            let [xs, weights, ids] = [&self.xs, self.routing.weights(), self.routing.ids()]
                .map(|all| all.narrow(0, first, len));
            forward(&xs?, &Routing::new(weights?, ids?)?)
        })
    }

    fn check(
        &self,
        backend: &Backend,
        expected: &[f64],
        forward: impl Fn(&Tensor, &Routing) -> candle_core::Result<Tensor>,
    ) -> Result<()> {
        backend.sizes(&[3, self.xs.dim(0)?], &[1]).into_iter().try_for_each(|batch| {
            each_token(&self.in_batches(batch, &forward)?, expected, |_| 3.0 * BOUND)
                .with_context(|| format!("batches of {batch}"))
        })
    }
}

/// Outliers in the input, in the hidden activations, in both and in neither.
fn experts(backend: &Backend, format: Format) -> Result<()> {
    let routed = Routed::new(backend, format, if backend.emulated { 12 } else { 36 })?;
    routed.check(backend, &routed.expect()?, |xs, routing| routed.actual.forward(xs, routing))
}

fn shared_expert(backend: &Backend) -> Result<()> {
    let routed = Routed::new(backend, Format::Q4_0, 9)?;
    let (layer, shared) = routed.with_shared(backend)?;
    let xs = values(&routed.xs)?;
    let shared = xs.chunks(routed.input.len).flat_map(|x| shared.apply(0, x));
    let sums: Vec<_> = routed.expect()?.into_iter().zip(shared).map(|(a, b)| a + b).collect();
    routed.check(backend, &sums, |xs, routing| layer.forward_routed(xs, routing))
}

fn prefill_equals_decode(backend: &Backend, format: Format) -> Result<()> {
    let routed = Routed::new(backend, format, 72)?;
    let layer = routed.with_shared(backend)?.0;
    let weights = routed.input.weights(&mut Random::new(4), (3, 40), |_| false)?.on(backend)?;
    let run = |batch| -> Result<[Tensor; 2]> {
        Ok([
            routed.in_batches(batch, |xs, routing| mul_mat_id(&weights, xs, routing.ids()))?,
            routed.in_batches(batch, |xs, routing| layer.forward_routed(xs, routing))?,
        ])
    };
    let prefill = run(72)?;
    for batch in [1, 7] {
        for (decode, prefill) in run(batch)?.iter().zip(&prefill) {
            same_bits(decode, prefill).with_context(|| format!("batches of {batch}"))?;
        }
    }
    Ok(())
}
