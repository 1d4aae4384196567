//! One call of one op, drawn from bytes and checked against the reference. The fuzzer runs this too.

mod draw;

use anyhow::{Context, Result, ensure};
use candle_core::DType::{self, BF16, F16, F32, F64, I32, I64, U32};
use candle_core::{Device, Tensor};
use candle_moe_ops::{
    Activation, ExpertWeights, Experts, Format, GroupScore, NonFinite, Router, Routing, Scoring,
    Softmax, hooks, log_softmax, mul_mat_id,
};
use rand::Rng;

use self::draw::{Draw, Operand};
use crate::compare::{self, values};
use crate::formats::{FORMATS, block_len, random_blocks};
use crate::reference::{self, Matrices};

const INF: f64 = f64::INFINITY;
const NON_FINITE: &[f64] = &[-INF, INF, f64::NAN];
const EXTREMES: &[f64] = &[-INF, INF, f64::NAN, 3e4, -3e4, 1e30, 0.0];
const FLOATS: &[DType] = &[F32, F16, BF16, F64];
const ACTIVATIONS: &[DType] = &[F32, F16, BF16];

/// Draws the call and its CPU tier.
pub fn check(bytes: &[u8]) -> Result<()> {
    let mut draw = Draw::new(bytes);
    let tiers: Vec<_> = hooks::cpu_tiers().into_iter().filter(|tier| tier.1).collect();
    let tier = draw.pick(&tiers).0;
    let ops: [fn(&mut Draw) -> Result<()>; 4] = [softmax, router, product, experts];
    let op = draw.pick(&ops);
    hooks::with_cpu_tier(tier, || op(&mut draw)).context(tier)
}

fn softmax(draw: &mut Draw) -> Result<()> {
    let mut dims: Vec<_> = (0..1 + draw.up_to(3)).map(|_| draw.size(3, 4)).collect();
    let (rank, long) = (dims.len(), draw.up_to(dims.len() - 1));
    let others = dims.iter().product::<usize>().max(1);
    dims[long] = draw.size(70, 18_000 / others);
    let dim = if draw.one_in(3) { draw.up_to(rank - 1) } else { long };
    let (xs, entries) = draw.floats(&dims, FLOATS, 8.0, EXTREMES)?;
    let (mut op, mut options) = (Softmax::new(), reference::Softmax::default());
    let (asked_dim, is_log) = (draw.or_spoilt(dim, &[rank, usize::MAX]), draw.one_in(5));
    let mut mask = None;
    if !is_log {
        (op, options) = softmax_options(draw, &dims, dim)?;
        if draw.one_in(2) {
            let kept = dims[draw.up_to(rank)..].iter();
            let shape: Vec<_> = kept.map(|&size| if draw.one_in(3) { 1 } else { size }).collect();
            let additive = draw.floats(&shape, FLOATS, 4.0, NON_FINITE)?.0;
            (op, mask) = (op.mask(&additive), Some(additive));
        }
    }
    let ys = if is_log { log_softmax(&xs, asked_dim) } else { op.apply(&xs, asked_dim) };
    let Some(ys) = draw.outcome(ys)? else { return Ok(()) };
    compare::shape_and_type(&ys, &dims, xs.dtype())?;
    let mask = match mask.filter(|_| !entries.is_empty()) {
        Some(mask) => values(&mask.broadcast_as(&dims[..])?)?,
        None => vec![0.0; entries.len()],
    };
    let logs = options.log(&entries, &mask, &dims, dim, xs.dtype() == F64);
    match is_log {
        true => compare::log_probabilities(&ys, &logs),
        false => compare::probabilities(&ys, &Vec::from_iter(logs.into_iter().map(reference::exp))),
    }
    .with_context(|| format!("softmax of {:?} along {dim}, {options:?}", xs.layout()))?;

    let overlaps = xs.stride().iter().zip(&dims).any(|(&stride, &size)| stride == 0 && size > 1);
    if !(is_log || overlaps || draw.tracks_gradients() || entries.is_empty()) {
        op.apply_in_place(&xs, dim)?;
        compare::same_bits(&xs, &ys).context("in place")?;
    }
    draw.backward(&ys)
}

fn softmax_options(
    draw: &mut Draw,
    dims: &[usize],
    dim: usize,
) -> Result<(Softmax, reference::Softmax)> {
    let non_finite = draw.pick(&[NonFinite::Propagate, NonFinite::Saturate]);
    let mut options = reference::Softmax { non_finite, ..Default::default() };
    let mut op = Softmax::new().non_finite(non_finite);
    if draw.one_in(3) {
        let scale = *options.scale.insert(draw.pick(&[0.125, -1.0, 3.0, 0.0, 1e30]));
        op = op.scale(draw.or_spoilt(scale, NON_FINITE));
    }
    if draw.one_in(4) {
        let cap = *options.softcap.insert(draw.pick(&[0.5, 8.0]));
        op = op.softcap(draw.or_spoilt(cap, &[0.0, -1.0, 1e-37, 1e38, INF]));
    }
    if draw.one_in(4) {
        let len = *options.valid_len.insert(draw.up_to(dims[dim]));
        op = op.valid_len(draw.or_spoilt(len, &[dims[dim] + 1, usize::MAX]));
    }
    let attention_rank = if dim + 1 == dims.len() { dims.len() } else { 0 };
    let attention_rank = draw.or_spoilt(attention_rank, &[3]);
    if attention_rank >= 2 && draw.one_in(2) {
        (op, options.causal) = (op.causal(), true);
    }
    let heads = [dims[dims.len().saturating_sub(3)]];
    if attention_rank >= 3 && draw.one_in(2) {
        // A large bias would magnify the softcap's rounding past the bound.
        let slopes = draw.floats(&heads, ACTIVATIONS, 8.0 / (dims[dim] + 32) as f64, &[])?;
        (op, options.slopes) = (op.alibi(&slopes.0), Some(slopes.1));
    }
    if attention_rank >= 3 && draw.one_in(2) {
        let sinks = draw.floats(&heads, ACTIVATIONS, 4.0, NON_FINITE)?;
        (op, options.sinks) = (op.sinks(&sinks.0), Some(sinks.1));
    }
    Ok((op, options))
}

fn router(draw: &mut Draw) -> Result<()> {
    let (count, size) = (1 + draw.up_to(5), draw.size(20, 200).max(1));
    let (experts, keep) = (count * size, 1 + draw.up_to(count - 1));
    let groups = draw.one_in(2).then(|| draw.pick(&[GroupScore::Max, GroupScore::TopTwoSum]));
    let eligible = if groups.is_some() { keep * size } else { experts };
    let mut options = reference::Router {
        scoring: draw.pick(&[Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus]),
        renormalize: draw.one_in(2),
        scale: draw.pick(&[1.0, 2.5, -0.5]),
        groups: groups.map(|score| (count, keep, score)),
        ..reference::Router::top_k(draw.size(8, eligible).clamp(1, eligible))
    };
    let mut router = Router::top_k(draw.or_spoilt(options.k, &[0, eligible + 1, usize::MAX]))
        .scoring(options.scoring)
        .renormalize(options.renormalize)
        .scale(draw.or_spoilt(options.scale, &[0.0, 3e38, INF]));
    if let Some(score) = groups {
        let wrong = [0, experts, usize::MAX];
        router = router.groups(draw.or_spoilt(count, &wrong), draw.or_spoilt(keep, &wrong), score);
    }
    if draw.one_in(2) {
        let bias = draw.frozen(|draw| draw.floats(&[experts], ACTIVATIONS, 0.2, NON_FINITE))?;
        (router, options.bias) = (router.selection_bias(&bias.0), Some(bias.1));
    }
    let leading: Vec<_> = (0..draw.up_to(2)).map(|_| draw.size(3, 4)).collect();
    let (logits, entries) =
        draw.floats(&[&leading[..], &[experts]].concat(), FLOATS, 6., EXTREMES)?;
    let Some(routing) = draw.outcome(router.route(&logits))? else { return Ok(()) };
    compare::shape_and_type(routing.ids(), &[&leading[..], &[options.k]].concat(), U32)?;

    let (weights, ids) = (routing.weights().flatten_all()?, values(routing.ids())?);
    ensure!(values(&weights)?.iter().all(|weight| weight.is_finite()), "a weight is not finite");
    for (token, (row, ids)) in entries.chunks(experts).zip(ids.chunks(options.k)).enumerate() {
        let ids: Vec<_> = ids.iter().map(|&id| id as usize).collect();
        let distinct =
            std::collections::BTreeSet::from_iter(ids.iter().filter(|&&id| id < experts));
        ensure!(distinct.len() == options.k, "ids {ids:?} of {experts} experts");
        // The reference neither saturates nor underflows as f32 does.
        let is_tame = row.iter().all(|&x| x == -INF || x.is_nan() || x.abs() < 10.0);
        let is_tame = is_tame && !options.bias.iter().flatten().any(|&bias| bias == INF);
        if let Some(picks) = is_tame.then(|| options.route(row)).filter(|picks| !picks.too_close) {
            ensure!(ids == picks.ids, "got {ids:?}, not {:?}: {options:?}, {row:?}", picks.ids);
            let weights = weights.narrow(0, token * options.k, options.k)?;
            compare::probabilities(&weights, &picks.weights)?;
        }
    }
    draw.backward(routing.weights())
}

/// A row length that each of `formats` takes.
fn row_len(draw: &mut Draw, formats: &[Format]) -> usize {
    match formats.iter().copied().map(block_len).max().unwrap_or(1) {
        1 => draw.size(70, 800),
        32 => 32 * draw.size(3, 9),
        block => block * draw.size(1, 2),
    }
}

/// Weights that give outputs of about their inputs' size, or at most ten times that.
fn matrices(
    draw: &mut Draw,
    format: Format,
    (experts, n, k): (usize, usize, usize),
) -> Result<Option<(ExpertWeights, Matrices)>> {
    let dtype = [(Format::F32, F32), (Format::F16, F16), (Format::BF16, BF16)];
    let (weights, entries) = match dtype.into_iter().find(|pair| pair.0 == format) {
        Some((_, dtype)) => {
            let (stack, entries) = draw.floats(&[experts, n, k], &[dtype], 1.0, &[])?;
            (ExpertWeights::from_tensor(&stack), entries)
        }
        None => {
            let blocks = random_blocks(&mut draw.rng, format, experts * n * k);
            let weights =
                ExpertWeights::from_bytes(&blocks, format, (experts, n, k), &Device::Cpu)?;
            let entries = weights.dequantize()?.flatten_all()?.to_vec1::<f32>()?;
            (Ok(weights), entries.into_iter().map(f64::from).collect())
        }
    };
    let mut expected = Matrices::new((experts, n, k), entries);
    let largest = expected.values.iter().fold(1e-3, |largest, w| w.abs().max(largest));
    let gain = 1.0 / (largest * (k.max(1) as f64).sqrt());
    let mut weights = weights;
    if gain < 0.2 || draw.one_in(2) {
        let scale = draw.floats(&[experts], &[F32, BF16], gain, &[])?;
        (weights, expected.scale) = (weights.and_then(|weights| weights.scale(&scale.0)), scale.1);
    }
    if draw.one_in(2) {
        let bias = draw.floats(&[experts, n], ACTIVATIONS, 1.0, &[])?;
        (weights, expected.bias) = (weights.and_then(|weights| weights.bias(&bias.0)), bias.1);
    }
    Ok(draw.outcome(weights)?.map(|weights| (weights, expected)))
}

/// Mostly in range.
fn ids(draw: &mut Draw, dims: &[usize], experts: usize) -> Result<Operand> {
    let rate = draw.pick(&[0.0, 0.2]);
    let wrong = [-1.0, experts as f64, 2f64.powi(32), i64::MIN as f64, i64::MAX as f64];
    draw.tensor(dims, &[U32, I32, I64], |rng| match rng.random_bool(rate) {
        true => wrong[rng.random_range(0..wrong.len())],
        false => rng.random_range(0..experts.max(1)) as f64,
    })
}

/// Each entry is within `slack` and one rounding to its type.
fn close(got: &Tensor, expected: &[f64], slack: f64) -> Result<()> {
    let rounding = if got.dtype() == F32 { 0.0 } else { 2f64.powi(-8) };
    for (at, (got, expected)) in values(got)?.into_iter().zip(expected).enumerate() {
        let bound = slack + rounding * expected.abs();
        ensure!((got - expected).abs() <= bound, "entry {at}: got {got}, expected {expected}");
    }
    Ok(())
}

fn product(draw: &mut Draw) -> Result<()> {
    let format = draw.pick(&FORMATS);
    let k = row_len(draw, &[format]);
    let dims = (draw.size(2, 3), draw.size(20, 8192 / k.max(32)), k);
    let Some((weights, expected)) = matrices(draw, format, dims)? else { return Ok(()) };
    let (tokens, slots, inputs) = (draw.size(5, 20), draw.size(3, 6), 1 + draw.up_to(2));
    let shape =
        if inputs == 1 && draw.one_in(2) { vec![tokens, k] } else { vec![tokens, inputs, k] };
    // Rounding to 8 bits or to BF16 keeps these three values, so one tight bound serves all formats.
    let xs = draw.tensor(&shape, ACTIVATIONS, |rng| f64::from(rng.random_range(-1..=1)))?;
    let ids = ids(draw, &[tokens, slots], dims.0)?;
    let ys = mul_mat_id(&weights.exact_activations(draw.one_in(4)), &xs.0, &ids.0);
    let Some(ys) = draw.outcome(ys)? else { return Ok(()) };
    compare::shape_and_type(&ys, &[tokens, slots, dims.1], xs.0.dtype())?;
    close(&ys, &expected.mul_mat_id(&xs.1, inputs, &ids.1, slots), 2e-4)
        .with_context(|| format!("{format} {dims:?} by {:?}", xs.0.layout()))?;
    draw.backward(&ys)
}

fn experts(draw: &mut Draw) -> Result<()> {
    // Blocks of 256 on both sides would make a call slow, and add no path.
    let [gate, up, down] = [(); 3].map(|()| draw.pick(&FORMATS));
    let is_wide = [gate, up].map(block_len).contains(&256) && block_len(down) == 256;
    let down = if is_wide { Format::F16 } else { down };
    let (count, hidden) = (draw.size(2, 3), row_len(draw, &[gate, up]));
    let width =
        row_len(draw, &[down]).min((4096 / hidden.max(1)).next_multiple_of(block_len(down)));
    let (kind, is_exact) = (draw.up_to(2), draw.one_in(2));
    let rows = if kind == 1 { 2 * width } else { width };
    let mut parts = vec![(up, (count, rows, hidden)), (down, (count, hidden, width))];
    parts.extend((kind == 2).then_some((gate, (count, width, hidden))));
    let (mut actual, mut expected) = (Vec::new(), Vec::new());
    for (format, dims) in parts.iter().copied() {
        let Some((weights, matrices)) = matrices(draw, format, dims)? else { return Ok(()) };
        actual.push(weights.exact_activations(is_exact));
        expected.push(matrices);
    }
    let (up, down) = (actual[0].clone(), actual[1].clone());
    let set = match kind {
        0 => Experts::ungated(up, down),
        1 => Experts::from_fused(up, down),
        _ => Experts::new(actual[2].clone(), up, down),
    };
    let activation = draw.pick(&[
        Activation::Silu,
        Activation::GeluTanh,
        Activation::Relu2,
        Activation::ClampedSilu { limit: 0.5 },
        Activation::SwigluOai { alpha: 1.702, limit: 0.5 },
        Activation::Gelu,
        Activation::SiluThenClamp { limit: 0.5 },
        Activation::Situ { gate_cap: 0.5, up_cap: f64::INFINITY },
    ]);
    let set = set?.activation(activation);
    let (gate, up, down) = (expected.get(2).cloned(), expected[0].clone(), expected[1].clone());
    let expected = reference::Experts { gate, up, down, activation };

    let (tokens, slots) = (draw.size(5, 12), draw.size(3, 5));
    let xs = draw.floats(&[tokens, hidden], ACTIVATIONS, 0.5, &[])?;
    let (weights, ids) =
        (draw.floats(&[tokens, slots], FLOATS, 1.0, &[])?, ids(draw, &[tokens, slots], count)?);
    let forward = |xs: &Tensor, weights: Tensor, ids| set.forward(xs, &Routing::new(weights, ids)?);
    let ys = forward(&xs.0, weights.0.clone(), ids.0.clone());
    let Some(ys) = draw.outcome(ys)? else { return Ok(()) };
    compare::shape_and_type(&ys, &[tokens, hidden], xs.0.dtype())?;
    let describe = || format!("{parts:?}, {activation:?}, by {:?}", xs.0.layout());
    if is_exact && hidden > 0 {
        let expected = expected.forward(&xs.1, &weights.1, &ids.1, slots);
        let largest = expected.iter().fold(1.0, |largest, y| y.abs().max(largest));
        close(&ys, &expected, 2e-4 * largest).with_context(describe)?;
    }
    if tokens > 0 {
        let token = draw.up_to(tokens - 1);
        let one = |rows: &Tensor| rows.narrow(0, token, 1);
        let alone = forward(&one(&xs.0)?, one(&weights.0)?, one(&ids.0)?)?;
        compare::same_bits(&alone, &one(&ys)?).with_context(describe)?;
    }
    draw.backward(&ys)
}
