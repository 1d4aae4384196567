//! Each refusal names the op, what it expected and what it got.

use candle_core::DType::{self, BF16, F32, F64, U8, U32};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, Module, Result, Tensor, Var};
use candle_moe_ops::{
    Activation, ExpertWeights, Experts, Format, GroupScore, MoeLayer, Projection, Router, Routing,
    Softmax, log_softmax, mul_mat_id, softmax, softmax_last_dim,
};
use candle_nn::Linear;
use support::formats::FORMATS;

use crate::inputs::{CPU, refused};

fn typed(dims: &[usize], dtype: DType) -> Tensor {
    Tensor::zeros(dims, dtype, CPU).unwrap()
}

fn zeros(dims: &[usize]) -> Tensor {
    typed(dims, F32)
}

/// Of any size, in the memory of one element.
fn vast(dims: &[usize], dtype: DType) -> Tensor {
    typed(&[], dtype).broadcast_as(dims).unwrap()
}

fn tracked(dims: &[usize]) -> Tensor {
    Var::zeros(dims, F32, CPU).unwrap().into_inner()
}

fn weights(experts: usize, n: usize, k: usize) -> ExpertWeights {
    ExpertWeights::from_tensor(&zeros(&[experts, n, k])).unwrap()
}

/// With H = 6 and F = 5.
fn experts(count: usize) -> Experts {
    Experts::ungated(weights(count, 5, 6), weights(count, 6, 5)).unwrap()
}

fn routing(dims: &[usize]) -> Routing {
    Routing::new(zeros(dims), typed(dims, U32)).unwrap()
}

fn linear(dims: &[usize]) -> Linear {
    Linear::new(zeros(dims), None)
}

fn layer() -> MoeLayer {
    MoeLayer::new(linear(&[4, 6]), Router::top_k(2), experts(4)).unwrap()
}

#[test]
fn softmax_inputs_and_options() {
    let (xs, op) = (zeros(&[2, 3, 4]), Softmax::new);
    refused(softmax(&xs, 3), &["softmax", "3", "[2, 3, 4]"]);
    refused(log_softmax(&xs, D::Minus(4)), &["log_softmax", "-4", "[2, 3, 4]"]);
    refused(softmax_last_dim(&zeros(&[])), &["softmax", "[]"]);
    refused(softmax(&typed(&[2], U32), 0), &["softmax: expected xs", "F32", "got U32"]);
    refused(log_softmax(&typed(&[2], U8), 0), &["log_softmax: expected xs", "got U8"]);
    for scale in [f64::NAN, f64::INFINITY, 1e39] {
        refused(
            op().scale(scale).apply(&xs, 2),
            &["softmax: expected a finite scale", &format!("{scale:e}")],
        );
    }
    for cap in [0.0, -1.0, f64::NAN, f64::INFINITY, 1e-50] {
        refused(
            op().softcap(cap).apply(&xs, 2),
            &["softmax: expected a positive", "softcap", &format!("{cap:e}")],
        );
    }
    refused(op().valid_len(5).apply(&xs, 2), &["softmax", "valid_len", "length 4", "got 5"]);
    refused(op().mask(&zeros(&[3])).apply(&xs, 2), &["softmax", "mask", "[2, 3, 4]", "got [3]"]);
    refused(
        op().mask(&zeros(&[1, 2, 3, 4])).apply(&xs, 2),
        &["softmax", "mask", "got [1, 2, 3, 4]"],
    );
    refused(op().mask(&typed(&[4], U8)).apply(&xs, 2), &["softmax: expected mask", "got U8"]);
    refused(
        op().causal().apply(&xs, 1),
        &["softmax", "last dimension", "dimension 1 of [2, 3, 4]"],
    );
    refused(op().causal().apply(&zeros(&[4]), 0), &["softmax", "causal", "[4]"]);
    for (what, with) in
        [("alibi slopes", Softmax::alibi as fn(_, &_) -> _), ("sinks", Softmax::sinks)]
    {
        refused(with(op(), &zeros(&[3])).apply(&xs, 2), &["softmax", what, "[2]", "got [3]"]);
        refused(with(op(), &typed(&[2], U32)).apply(&xs, 2), &["softmax", what, "got U32"]);
        refused(
            with(op(), &zeros(&[1])).apply(&zeros(&[3, 4]), 1),
            &["softmax", "heads", "[3, 4]"],
        );
    }
}

#[test]
fn softmax_in_place() -> Result<()> {
    let (xs, op) = (zeros(&[2, 3, 4]), Softmax::new);
    refused(
        op().apply_in_place(&vast(&[2, 3], F32), 1),
        &["softmax", "in place", "[2, 3]", "overlap"],
    );
    refused(op().apply_in_place(&zeros(&[8]).unfold(0, 4, 2)?, 1), &["in place", "overlap"]);
    refused(op().mask(&xs).apply_in_place(&xs, 2), &["in place", "storage", "mask"]);
    let slopes = xs.flatten_all()?.narrow(0, 0, 2)?;
    refused(op().alibi(&slopes).apply_in_place(&xs, 2), &["in place", "storage", "alibi slopes"]);
    refused(op().apply_in_place(&tracked(&[4]), 0), &["softmax", "in place", "gradients"]);
    refused(op().mask(&tracked(&[4])).apply_in_place(&xs, 2), &["in place", "gradients"]);
    Ok(())
}

#[test]
fn router_inputs_and_options() {
    let (logits, top) = (zeros(&[3, 8]), Router::top_k);
    let grouped = |k, count, keep| top(k).groups(count, keep, GroupScore::Max).route(&logits);
    refused(top(0).route(&logits), &["router: expected k from 1 to the 8", "got 0"]);
    refused(top(9).route(&logits), &["router: expected k from 1 to the 8", "got 9"]);
    refused(top(1).route(&zeros(&[3, 0])), &["router", "0 eligible", "got 1"]);
    refused(top(1).route(&zeros(&[])), &["router", "[.., E]", "scalar"]);
    refused(top(1).route(&typed(&[8], U32)), &["router: expected logits", "got U32"]);
    refused(top(1).route(&vast(&[1_048_577], F32)), &["router", "1048576", "got 1048577"]);
    refused(top(1).scale(f64::NAN).route(&logits), &["router: expected a finite scale", "NaN"]);
    refused(grouped(1, 3, 1), &["router", "divides 8", "got 3"]);
    refused(grouped(1, 0, 0), &["router", "divides 8", "got 0"]);
    refused(grouped(1, 4, 0), &["router", "keep 1 to 4", "got 0"]);
    refused(grouped(1, 4, 5), &["router", "keep 1 to 4", "got 5"]);
    refused(grouped(5, 4, 2), &["router", "4 eligible", "got 5"]);
    refused(
        top(1).selection_bias(&zeros(&[7])).route(&logits),
        &["router", "bias", "[8]", "got [7]"],
    );
    refused(top(1).selection_bias(&typed(&[8], U8)).route(&logits), &["router", "bias", "got U8"]);
}

#[test]
fn custom_routings() {
    let ids = typed(&[3, 2], U32);
    refused(Routing::new(ids.clone(), ids.clone()), &["Routing::new: expected weights", "got U32"]);
    refused(
        Routing::new(zeros(&[3, 2]), zeros(&[3, 2])),
        &["Routing::new: expected ids", "got F32"],
    );
    refused(Routing::new(zeros(&[2, 3]), ids), &["Routing::new", "[2, 3]", "got [3, 2]"]);
    refused(Routing::new(zeros(&[]), typed(&[], U32)), &["Routing::new", "[.., k]", "scalars"]);
}

#[test]
fn weight_constructors() -> Result<()> {
    use ExpertWeights as W;
    refused(W::from_tensor(&zeros(&[3, 4])), &["from_tensor", "[E, N, K]", "got [3, 4]"]);
    refused(W::from_tensor(&typed(&[1, 3, 4], F64)), &["from_tensor", "BF16", "got F64"]);
    refused(W::quantize(&zeros(&[3, 32]), Format::Q8_0), &["quantize", "[E, N, K]", "got [3, 32]"]);
    refused(W::quantize(&typed(&[1, 1, 32], U8), Format::Q8_0), &["quantize", "got U8"]);
    refused(
        W::quantize(&zeros(&[1, 2, 100]), Format::Q4_0),
        &["quantize", "K = 100", "block size 32", "f16"],
    );
    refused(W::quantize(&zeros(&[1, 2, 704]), Format::Q4K), &["K = 704", "block size 256", "q4_0"]);
    refused(
        W::from_bytes(&[], Format::Q4_0, (1, 2, 100), CPU),
        &["from_bytes", "K = 100", "block size 32"],
    );
    refused(
        W::from_bytes(&[0; 35], Format::Q4_0, (1, 2, 32), CPU),
        &["from_bytes", "36 bytes", "got 35"],
    );
    let qtensor = |dims: &[usize], dtype| QTensor::quantize(&zeros(dims), dtype);
    refused(W::from_qtensor(&qtensor(&[32], GgmlDType::Q8_0)?), &["from_qtensor", "got [32]"]);
    refused(W::from_qtensor(&qtensor(&[1, 256], GgmlDType::Q8K)?), &["from_qtensor", "got Q8K"]);
    Ok(())
}

#[test]
fn weights_that_a_format_cannot_hold() -> Result<()> {
    for format in FORMATS {
        let too_large = (!matches!(format, Format::F32 | Format::MXFP4)).then_some(f32::MAX);
        for value in [f32::NAN, f32::NEG_INFINITY].into_iter().chain(too_large) {
            let mut values = vec![0.5; 2 * 256];
            values[300] = value;
            let weights =
                ExpertWeights::quantize(&Tensor::from_vec(values, (2, 1, 256), CPU)?, format);
            refused(
                weights,
                &["quantize: expected finite weights", &format.to_string(), "expert 1"],
            );
        }
    }
    Ok(())
}

#[test]
fn weight_options() {
    let weights = || weights(2, 3, 4);
    refused(weights().scale(&zeros(&[3])), &["ExpertWeights::scale", "[2]", "got [3]"]);
    refused(weights().scale(&typed(&[2], U32)), &["ExpertWeights::scale", "got U32"]);
    refused(weights().bias(&zeros(&[3])), &["ExpertWeights::bias", "[2, 3]", "got [3]"]);
    refused(weights().bias(&typed(&[2, 3], U8)), &["ExpertWeights::bias", "got U8"]);
    refused(weights().narrow(1, 2), &["ExpertWeights::narrow", "2 experts", "2 from 1"]);
    refused(weights().narrow(usize::MAX, 2), &["ExpertWeights::narrow", "2 experts"]);
}

#[test]
fn mul_mat_id_inputs() {
    let (weights, ids) = (weights(2, 3, 4), typed(&[5, 2], U32));
    for dims in [&[5, 3][..], &[4], &[5, 0, 4], &[5, 1, 1, 4], &[]] {
        refused(
            mul_mat_id(&weights, &zeros(dims), &ids),
            &["mul_mat_id", "[T, 4]", &format!("got {dims:?}")],
        );
    }
    for dims in [&[4, 2][..], &[5], &[5, 2, 1]] {
        let result = mul_mat_id(&weights, &zeros(&[5, 4]), &typed(dims, U32));
        refused(result, &["mul_mat_id", "[5, k]", &format!("got {dims:?}")]);
    }
    refused(
        mul_mat_id(&weights, &typed(&[5, 4], F64), &ids),
        &["mul_mat_id: expected xs", "got F64"],
    );
    refused(
        mul_mat_id(&weights, &zeros(&[5, 4]), &typed(&[5, 2], U8)),
        &["mul_mat_id: expected ids", "got U8"],
    );
}

#[test]
fn experts_shapes_and_options() {
    let (up, down) = (|| weights(2, 5, 6), || weights(2, 6, 5));
    refused(
        Experts::new(weights(2, 4, 6), up(), down()),
        &["Experts", "gate", "(2, 5, 6)", "got (2, 4, 6)"],
    );
    refused(Experts::new(up(), up(), up()), &["Experts", "down", "(2, 6, 5)", "got (2, 5, 6)"]);
    refused(Experts::ungated(up(), weights(3, 6, 5)), &["Experts", "down", "got (3, 6, 5)"]);
    refused(
        Experts::from_fused(weights(2, 11, 6), down()),
        &["Experts", "(2, 10, 6)", "got (2, 11, 6)"],
    );
    refused(experts(2).shard(1, 2), &["2 experts", "2 from 1"]);
    refused(
        experts(2).first_id(u32::MAX).shard(1, 1),
        &["Experts::shard", "U32", "4294967295 + 1"],
    );

    let (xs, slots) = (zeros(&[3, 6]), routing(&[3, 2]));
    refused(experts(2).forward(&zeros(&[3, 5]), &slots), &["Experts", "[.., 6]", "got [3, 5]"]);
    refused(experts(2).forward(&zeros(&[]), &slots), &["Experts", "[.., 6]", "got []"]);
    refused(experts(2).forward(&typed(&[3, 6], F64), &slots), &["Experts: expected xs", "got F64"]);
    refused(
        experts(2).forward(&xs, &routing(&[4, 2])),
        &["Experts", "routing", "[3]", "got [4, 2]"],
    );
    let with = |activation| experts(2).activation(activation).forward(&xs, &slots);
    refused(
        with(Activation::ClampedSilu { limit: 0.0 }),
        &["Experts", "positive", "limit", "got 0"],
    );
    refused(
        with(Activation::SwigluOai { alpha: 1.0, limit: f64::NAN }),
        &["Experts", "limit", "got NaN"],
    );
    refused(with(Activation::SiluThenClamp { limit: 0.0 }), &["Experts", "limit", "got 0"]);
    refused(with(Activation::Situ { gate_cap: 4.0, up_cap: -1.0 }), &["limit", "got -1"]);
    refused(
        with(Activation::SwigluOai { alpha: f64::INFINITY, limit: 7.0 }),
        &["Experts", "alpha", "got inf"],
    );
}

#[test]
fn sparsemixer_options() {
    let (logits, mixer) = (zeros(&[3, 4]), Router::sparsemixer(0.01));
    refused(Router::sparsemixer(-1.0).route(&logits), &["jitter", "got -1"]);
    refused(Router::sparsemixer(f64::NAN).route(&logits), &["jitter", "got NaN"]);
    refused(mixer.route(&zeros(&[3, 1])), &["1 eligible", "got 2"]);
    for router in [mixer.clone().renormalize(true), mixer.selection_bias(&zeros(&[4]))] {
        refused(router.route(&logits), &["sparsemixer", "scale"]);
    }
}

#[test]
fn layer_shapes_and_options() -> Result<()> {
    let new = |gate, k| MoeLayer::new(gate, Router::top_k(k), experts(4));
    refused(new(linear(&[4, 5]), 2), &["MoeLayer", "gate", "[_, 6]", "got [4, 5]"]);
    refused(new(linear(&[6]), 2), &["MoeLayer", "gate", "got [6]"]);
    refused(new(linear(&[3, 6]), 2), &["MoeLayer", "0..4", "got 3 rows"]);
    refused(new(linear(&[4, 6]), 5), &["MoeLayer", "4 eligible", "got 5"]);
    refused(new(Linear::new(typed(&[4, 6], F64), None), 2), &["BF16", "got F64"]);
    refused(new(Linear::new(zeros(&[4, 6]), Some(zeros(&[3]))), 2), &["bias", "4]", "3]"]);
    refused(layer().shared(experts(2), None), &["MoeLayer", "shared expert", "got (2, 5, 6)"]);
    let narrow = Experts::ungated(weights(1, 5, 4), weights(1, 4, 5))?;
    refused(layer().shared(narrow, None), &["MoeLayer", "(1, _, 6)", "got (1, 5, 4)"]);
    refused(
        layer().shared(experts(1), Some(linear(&[2, 6]))),
        &["MoeLayer", "[1, 6]", "got [2, 6]"],
    );
    refused(
        layer().shared(experts(1), Some(linear(&[1, 5]))),
        &["MoeLayer", "shared gate", "got [1, 5]"],
    );
    refused(layer().forward(&zeros(&[3, 5])), &["MoeLayer", "[.., 6]", "got [3, 5]"]);
    refused(layer().route(&typed(&[3, 6], U32)), &["MoeLayer: expected xs", "got U32"]);
    refused(layer().forward_routed(&zeros(&[3, 6]), &routing(&[2, 2])), &["routing", "got [2, 2]"]);
    Ok(())
}

#[test]
fn too_few_experts_must_be_a_shard() -> Result<()> {
    let new = |experts| MoeLayer::new(linear(&[16, 6]), Router::top_k(2), experts);
    let (xs, wide) = (zeros(&[3, 6]), Router::top_k(2).route(&zeros(&[3, 16]))?);
    let cut = Experts::ungated(weights(16, 5, 6).narrow(0, 8)?, weights(16, 6, 5).narrow(0, 8)?)?;
    for few in [experts(8), cut] {
        refused(few.forward(&xs, &wide), &["Experts", "16 experts", "logits", "got 8", "shard"]);
        refused(new(few), &["MoeLayer", "16 experts", "gate", "got 8", "first_id"]);
    }
    for shard in [experts(8).first_id(0), experts(8).first_id(8), experts(16).shard(0, 8)?] {
        let shard = shard.to_device(CPU)?.exact_activations(true);
        shard.forward(&xs, &wide)?;
        new(shard)?.forward(&xs)?;
    }
    let half = MoeLayer::new(linear(&[4, 6]), Router::top_k(2), experts(2).first_id(0))?;
    for layer in [layer(), half] {
        refused(layer.forward_routed(&xs, &wide), &["MoeLayer", "among 4", "logits for 16"]);
    }
    Ok(())
}

#[test]
fn sizes_that_overflow_or_cannot_be_allocated() {
    const BIG: usize = 1 << 28;
    let from_bytes = |dims| ExpertWeights::from_bytes(&[], Format::Q8_0, dims, CPU);
    refused(from_bytes((1 << 32, 1 << 32, 32)), &["from_bytes", "overflows"]);
    refused(from_bytes((0, usize::MAX, 32)), &["from_bytes", "overflows"]);
    refused(softmax(&vast(&[1 << 31, 1 << 31], F32), 1), &["softmax", "overflows"]);
    refused(log_softmax(&vast(&[1 << 31, 1 << 31], F32), 0), &["log_softmax", "overflows"]);
    refused(softmax(&vast(&[BIG, BIG], F32), 1), &["out of memory"]);
    refused(Router::top_k(4).route(&vast(&[1 << 60, 4], F32)), &["router", "overflows"]);
    refused(Router::top_k(4).route(&vast(&[BIG, BIG, 4], BF16)), &["out of memory"]);
    refused(
        ExpertWeights::quantize(&vast(&[BIG, 1 << 20, 256], F32), Format::Q4K),
        &["out of memory"],
    );
    refused(
        ExpertWeights::from_tensor(&vast(&[1 << 21, 1 << 21, 1 << 21], F32)),
        &["from_tensor", "overflows"],
    );
    let product = |tokens, slots| {
        mul_mat_id(&weights(1, 8, 4), &vast(&[tokens, 4], F32), &vast(&[tokens, slots], U32))
    };
    refused(product(1 << 29, 1 << 29), &["mul_mat_id", "overflows"]);
    refused(product(BIG, BIG), &["out of memory"]);
    let mix = |tokens: usize| {
        let routing = Routing::new(vast(&[tokens, 1], F32), vast(&[tokens, 1], U32))?;
        experts(2).forward(&vast(&[tokens, 6], F32), &routing)
    };
    refused(mix(1 << 59), &["Experts", "overflows"]);
    refused(mix(BIG * BIG), &["out of memory"]);
    refused(layer().forward(&vast(&[1 << 30, 1 << 30, 6], F32)), &["MoeLayer", "overflows"]);
    refused(layer().forward(&vast(&[BIG, BIG, 6], F32)), &["out of memory"]);
    refused(
        ExpertWeights::from_tensor(&vast(&[1 << 18, 1 << 18, 1 << 18], F32)).unwrap().to_bytes(),
        &["out of memory"],
    );
    let rows = zeros(&[1, 1, 4]).to_dtype(BF16).and_then(|row| row.broadcast_as((BIG, BIG, 4)));
    let rows = ExpertWeights::from_tensor(&rows.unwrap()).unwrap();
    refused(rows.dequantize(), &["out of memory"]);
    let (rows, ids) = (rows.bias(&vast(&[BIG, BIG], F32)).unwrap(), vast(&[BIG, 1], U32));
    refused(mul_mat_id(&rows, &vast(&[BIG, 4], F32), &ids), &["out of memory"]);
    for slots in [1 << 50, 1 << 59] {
        let routing = Routing::new(vast(&[1, slots], F32), vast(&[1, slots], U32)).unwrap();
        refused(layer().forward_routed(&zeros(&[1, 6]), &routing), &["out of memory"]);
    }
}

#[test]
fn adapters() -> Result<()> {
    let adapt = |a: &Tensor, b: &Tensor, scale| weights(2, 5, 6).adapter(a, b, scale);
    let (op, a, b) = ("ExpertWeights::adapter", zeros(&[2, 3, 6]), zeros(&[2, 5, 3]));
    refused(adapt(&zeros(&[3, 6]), &b, 1.0), &[op, "a of shape [2, r, 6]", "got [3, 6]"]);
    refused(adapt(&b, &a, 1.0), &[op, "a of shape [2, r, 6]", "got [2, 5, 3]"]);
    refused(adapt(&a, &zeros(&[2, 5, 4]), 1.0), &[op, "b of shape [2, 5, 3]", "got [2, 5, 4]"]);
    refused(adapt(&typed(&[2, 3, 6], U32), &b, 1.0), &[op, "expected a in", "got U32"]);
    refused(adapt(&a, &b, f64::NAN), &[op, "finite scale"]);
    let ungated = Experts::ungated(weights(2, 5, 6), weights(2, 6, 5))?;
    refused(
        ungated.adapter(Projection::Gate, &a, &b, 1.0),
        &["Experts::adapter", "ungated", "Gate"],
    );
    Ok(())
}

#[test]
fn inputs_that_track_gradients_are_checked_alike() {
    let (xs, slots) = (tracked(&[3, 6]), routing(&[3, 2]));
    refused(
        mul_mat_id(&weights(2, 5, 7), &xs, slots.ids()),
        &["mul_mat_id", "[T, 7]", "got [3, 6]"],
    );
    refused(mul_mat_id(&weights(2, 5, 6), &xs, slots.weights()), &["mul_mat_id", "ids", "got F32"]);
    refused(experts(2).forward(&xs, &routing(&[4, 2])), &["Experts", "routing", "got [4, 2]"]);
    let unlimited = experts(2).activation(Activation::ClampedSilu { limit: 0.0 });
    refused(unlimited.forward(&xs, &slots), &["Experts", "positive activation limit"]);
    refused(layer().forward(&tracked(&[3, 7])), &["MoeLayer", "[.., 6]", "got [3, 7]"]);
    refused(
        layer().forward_routed(
            &xs,
            &Routing::new(vast(&[3, 1 << 50], F32), vast(&[3, 1 << 50], U32)).unwrap(),
        ),
        &["out of memory"],
    );
}

/// Needs a second device.
#[test]
#[cfg_attr(not(any(feature = "cuda", feature = "metal")), ignore = "needs a GPU")]
fn operands_on_different_devices() -> Result<()> {
    use candle_core::Device;
    let gpu = if cfg!(feature = "cuda") { Device::new_cuda(0) } else { Device::new_metal(0) }?;
    let far = |dims: &[usize]| zeros(dims).to_device(&gpu);
    let (xs, slots) = (zeros(&[3, 6]), routing(&[3, 2]));
    let far_up = weights(2, 5, 6).to_device(&gpu)?;
    refused(Softmax::new().mask(&far(&[6])?).apply(&xs, 1), &["softmax: expected mask on Cpu"]);
    refused(Router::top_k(1).selection_bias(&far(&[6])?).route(&xs), &["router", "bias on Cpu"]);
    refused(Routing::new(far(&[3, 2])?, slots.ids().clone()), &["Routing::new", "got Cpu"]);
    refused(mul_mat_id(&far_up, &xs, slots.ids()), &["mul_mat_id", "weights on Cpu"]);
    refused(far_up.clone().scale(&zeros(&[2])), &["ExpertWeights::scale", "got Cpu"]);
    refused(Experts::ungated(far_up, weights(2, 6, 5)), &["Experts", "down", "got Cpu"]);
    refused(layer().forward(&far(&[3, 6])?), &["MoeLayer", "got Cpu"]);
    Ok(())
}
