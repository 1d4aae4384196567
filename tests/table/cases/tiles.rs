//! Shapes that reach each tiled GPU kernel and its edges. Dense rows here are a multiple of 8
//! long, as tensor cores need.

use anyhow::{Context, Result, ensure};
use candle_core::DType::{BF16, F16, F32, I32, U32};
use candle_core::Tensor;
use candle_moe_ops::{
    Activation, ExpertWeights, Experts, Format, MoeConfig, MoeLayer, Router, Routing,
};
use candle_nn::{Linear, VarBuilder};
use support::compare::{nmse, values};
use support::formats::{self, block_len};
use support::reference;

use super::Case;
use super::mul_mat_id::{DENSE, check, check_placed};
use crate::backend::Backend;
use crate::inputs::{ACTIVATION_TYPES, INF, NAN, Random, VIEWS, tensor};
use crate::sets::{ACTIVATIONS, Kind, Plan};

const HALVES: [Format; 2] = [Format::F16, Format::BF16];
/// For each kind of tile; Q2_K has a scale for each 16 weights.
const KINDS: [Format; 5] = [Format::F32, Format::F16, Format::BF16, Format::Q4_1, Format::Q2K];

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, formats::unpackers(); stages_wrap_around],
        cases![Nothing, KINDS; full_and_partial_tiles, fused_tiles, inputs_in_every_layout],
        cases![Speed, KINDS; more_tiles_than_multiprocessors],
        cases![Nothing, HALVES; activations_of_every_size, non_finite_rows],
        cases![Nothing, DENSE; weights_on_the_input, gate_projections],
        cases![Nothing;
            weighted_sums, products_cancel_before_rounding, relu2_of_minus_infinity,
            gate_up_and_down_of_different_kinds,
        ],
    ]
}

/// More steps than stages, and a partial last step where the format allows one.
fn stages_wrap_around(backend: &Backend, format: Format) -> Result<()> {
    let k = match block_len(format) {
        1 => 328,
        32 => 608,
        256 => 768,
        _ => 640,
    };
    let mut random = Random::new(1);
    let weights = random.weights(format, (1, 131, k))?;
    check(backend, &weights, &random.normal(&[19, k], 1.0, F32)?, &random.ids(&[19, 1], 1, U32)?)?;
    Ok(())
}

/// Experts whose average gives each tile height, and who get one pair more or less than a tile,
/// exactly two, one pair, and none. Three pairs have no expert.
fn full_and_partial_tiles(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(2), block_len(format).max(96));
    let weights = random.weights(format, (5, 130, k))?.scaled(&mut random)?.biased(&mut random)?;
    for height in [16, 32, 64, 96, 128, 144] {
        let counts = [3, height - 1, 0, 2 * height, 1, height + 1];
        let sorted: Vec<_> =
            (-1..).zip(counts).flat_map(|(id, count)| vec![f64::from(id); count]).collect();
        let tokens = sorted.len();
        let ids: Vec<_> = (0..tokens).map(|token| sorted[token * 7 % tokens]).collect();
        let xs = random.normal(&[tokens, k], 1.0, F32)?;
        check(backend, &weights, &xs, &tensor(&ids, (tokens, 1), I32)?)?;
    }
    Ok(())
}

/// Hundreds of small experts, gaps between them, and one that gets a quarter of the pairs.
fn more_tiles_than_multiprocessors(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, experts, tokens, k) = (Random::new(9), 900, 800, 512);
    let weights = random.weights(format, (experts, 12, k))?.biased(&mut random)?;
    let mut ids = values(&random.ids(&[tokens, 4], experts + 9, U32)?)?;
    ids.iter_mut().step_by(4).for_each(|id| *id = 450.0);
    let xs = random.normal(&[tokens, k], 1.0, F32)?;
    check(backend, &weights, &xs, &tensor(&ids, (tokens, 4), U32)?).map(drop)
}

/// The logits of a layer, with partial tiles in both directions and rows that lanes share unevenly.
fn gate_projections(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, experts, hidden, tokens) = (Random::new(10), 21, 328, 19);
    let gate = random.weights(format, (1, experts, hidden))?;
    let weight = backend
        .put(&gate.actual.dequantize()?.squeeze(0)?.to_dtype(format.to_string().parse()?)?)?;
    let mut zeros = |dims| {
        ExpertWeights::from_tensor(&backend.put(&random.normal(dims, 0.0, F32)?)?)
            .map_err(anyhow::Error::from)
    };
    let (up, down) = ([experts, 1, hidden], [experts, hidden, 1]);
    let experts = Experts::ungated(zeros(&up)?, zeros(&down)?)?;
    let layer = MoeLayer::new(Linear::new(weight, None), Router::top_k(1), experts)?;
    ACTIVATION_TYPES.into_iter().try_for_each(|dtype| {
        let xs = random.normal(&[tokens, hidden], 1.0, dtype)?;
        let expected: Vec<_> =
            values(&xs)?.chunks(hidden).flat_map(|x| gate.expected.apply(0, x)).collect();
        nmse(layer.route(&backend.put(&xs)?)?.logits().context("no logits")?, &expected, 1e-10)
    })
}

/// More slots than a warp has lanes, and rows that end within a vector, in F32 and in BF16.
fn weighted_sums(backend: &Backend) -> Result<()> {
    let mut random = Random::new(11);
    for hidden in [43, 48] {
        let plan = Plan { hidden, width: 16, ..Plan::of(Format::BF16) };
        let set = plan.draw(backend, &mut random)?;
        let weights = backend.put(&random.normal(&[9, 35], 1.0, F32)?)?;
        let routing = Routing::new(weights, backend.put(&random.ids(&[9, 35], 4, U32)?)?)?;
        for dtype in [F32, BF16] {
            set.check(&backend.put(&random.normal(&[9, hidden], 1.0, dtype)?)?, &routing)?;
        }
    }
    Ok(())
}

/// Two BF16 matrices that hold only `weight`, with these biases for their eight rows.
fn biased_pair(backend: &Backend, weight: f64, biases: [f64; 2]) -> Result<ExpertWeights> {
    let weights = backend.put(&tensor(&[weight; 128], (2, 8, 8), BF16)?)?;
    let biases = tensor(&biases.map(|bias| [bias; 8]).concat(), (2, 8), F32)?;
    Ok(ExpertWeights::from_tensor(&weights)?.bias(&backend.put(&biases)?)?)
}

/// Checks that BF16 tokens which take both of `experts` in equal shares give `expected` throughout.
fn halves_of_each_give(backend: &Backend, experts: &Experts, expected: f64) -> Result<()> {
    for tokens in [1, 9] {
        let weights = backend.put(&tensor(&vec![0.5; 2 * tokens], (tokens, 2), F32)?)?;
        let ids = backend.put(&tensor(&[0.0, 1.0].repeat(tokens), (tokens, 2), U32)?)?;
        let xs = backend.put(&tensor(&vec![1.0; 8 * tokens], (tokens, 8), BF16)?)?;
        let got = values(&experts.forward(&xs, &Routing::new(weights, ids)?)?)?;
        ensure!(got == vec![expected; 8 * tokens], "{tokens} tokens give {got:?}");
    }
    Ok(())
}

/// In BF16, 100.25 would round to 100.
fn products_cancel_before_rounding(backend: &Backend) -> Result<()> {
    let (up, down) =
        (biased_pair(backend, 1.0, [0.0; 2])?, biased_pair(backend, 0.0, [100.25, -100.0])?);
    halves_of_each_give(backend, &Experts::ungated(up, down)?, 0.125)
}

fn relu2_of_minus_infinity(backend: &Backend) -> Result<()> {
    let (up, down) = (biased_pair(backend, 1.0, [-INF; 2])?, biased_pair(backend, 1.0, [2.0; 2])?);
    halves_of_each_give(backend, &Experts::ungated(up, down)?.activation(Activation::Relu2), 2.0)
}

/// Gate and up in one tile at each height, and up alone, with inputs in the weights' own type.
fn fused_tiles(backend: &Backend, format: Format) -> Result<()> {
    let mut plan = Plan { experts: 2, scales_and_biases: true, ..Plan::of(format) };
    if block_len(format) == 1 {
        (plan.hidden, plan.width) = (136, 72);
    }
    let dtype = if format == Format::F16 { F16 } else { BF16 };
    let kinds = [Kind::Gated, Kind::Ungated, Kind::Fused, Kind::Gated, Kind::Fused];
    for ((tokens, kind), activation) in [70, 30, 12, 50, 25].into_iter().zip(kinds).zip(ACTIVATIONS)
    {
        let set = Plan { kind, activation, ..plan }.draw(backend, &mut Random::new(3))?;
        let (xs, routing) = plan.inputs(backend, tokens)?;
        set.check(&xs.to_dtype(if tokens % 10 == 0 { dtype } else { F32 })?, &routing)?;
    }
    Ok(())
}

/// Fewer, as many and more input rows than slots.
fn inputs_in_every_layout(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(4), block_len(format).max(64));
    let weights = random.weights(format, (2, 20, k))?;
    for (index, (view, dtype)) in
        VIEWS.iter().flat_map(|v| ACTIVATION_TYPES.map(|t| (v, t))).enumerate()
    {
        let xs = view.of(backend, &random.normal(&[10, 1 + index % 4, k], 1.0, dtype)?)?;
        check_placed(backend, &weights, &xs, &backend.put(&random.ids(&[10, 3], 2, U32)?)?, 10)?;
    }
    Ok(())
}

/// Rows far outside f16's range in one call, each held to the bound on its own.
fn activations_of_every_size(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(5), 64);
    let weights = random.weights(format, (1, 200, k))?;
    let sizes = [3e5, 1e-9, 0.0, 1.0, 1e-25].repeat(2);
    let rows: Vec<_> = sizes.iter().flat_map(|&size| random.normals(k, size)).collect();
    let (xs, ids) = (tensor(&rows, (10, k), F32)?, random.ids(&[10, 1], 1, U32)?);
    let ys = check(backend, &weights, &xs, &ids)?;
    for (token, x) in values(&xs)?.chunks(k).enumerate() {
        nmse(&ys.get(token)?, &weights.expected.apply(0, x), weights.bound)
            .with_context(|| format!("a row of size {:e}", sizes[token]))?;
    }
    Ok(())
}

/// With a partial step, whose padding must not come from the next row.
fn non_finite_rows(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, tokens, k, n) = (Random::new(6), 12, 72, 20);
    let weights = random.weights(format, (1, n, k))?.on(backend)?;
    let ids = backend.put(&random.ids(&[tokens, 1], 1, U32)?)?;
    let clean = random.normals(tokens * k, 1.0);
    let mut spoilt = clean.clone();
    (spoilt[3 * k], spoilt[tokens * k - 1]) = (NAN, INF);
    for dtype in ACTIVATION_TYPES {
        let run = |xs: &[f64]| {
            let xs = backend.put(&tensor(xs, (tokens, k), dtype)?)?;
            values(&candle_moe_ops::mul_mat_id(&weights, &xs, &ids)?)
        };
        for (token, (got, clean)) in run(&spoilt)?.chunks(n).zip(run(&clean)?.chunks(n)).enumerate()
        {
            let hit = token == 3 || token == tokens - 1;
            let fine = if hit { got.iter().all(|y| !y.is_finite()) } else { got == clean };
            ensure!(fine, "{dtype:?}, token {token}: {got:?}, was {clean:?}");
        }
    }
    Ok(())
}

/// Each projection may need its own kernel, tile height and form of input.
fn gate_up_and_down_of_different_kinds(backend: &Backend) -> Result<()> {
    let kinds = [Format::F32, Format::F16, Format::BF16, Format::Q4_1, Format::Q8_0];
    for (gate, up) in (0..5).flat_map(|gate| (0..5).map(move |up| (gate, up))) {
        let formats = [kinds[gate], kinds[up], kinds[(gate + 2 * up) % 5]];
        let plan = Plan { formats, scales_and_biases: true, ..Plan::of(Format::Q4_1) };
        let (xs, routing) = plan.inputs(backend, 14)?;
        plan.draw(backend, &mut Random::new(7))?.check(&xs, &routing)?;
    }
    Ok(())
}

/// Llama 4's routing weights, which only a loader can ask for.
fn weights_on_the_input(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, experts, hidden, width) = (Random::new(8), 3, 72, 40);
    let gate_up = random.weights(format, (experts, 2 * width, hidden))?;
    let down = random.weights(format, (experts, hidden, width))?;
    let mut tensors = vec![
        ("experts.gate_up_proj", gate_up.actual.dequantize()?.t()?.contiguous()?),
        ("experts.down_proj", down.actual.dequantize()?.t()?.contiguous()?),
    ];
    for (name, dims) in [
        ("router.weight", (experts, hidden)),
        ("shared_expert.gate_proj.weight", (width, hidden)),
        ("shared_expert.up_proj.weight", (width, hidden)),
        ("shared_expert.down_proj.weight", (hidden, width)),
    ] {
        tensors.push((name, Tensor::zeros(dims, F32, &candle_core::Device::Cpu)?));
    }
    let config = serde_json::json!({
        "model_type": "llama4_text", "hidden_act": "silu", "hidden_size": hidden,
        "intermediate_size": width, "num_local_experts": experts, "num_experts_per_tok": 2,
        "num_hidden_layers": 1, "moe_layers": [0],
    });
    let config = MoeConfig::from_json(&config.to_string())?.layer(0).context("a dense layer")?;
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect();
    let vb = VarBuilder::from_tensors(tensors, format.to_string().parse()?, &backend.device);
    let layer = MoeLayer::load(&config, vb)?;

    let (bound, activation) = (3.0 * down.bound, Activation::Silu);
    let expected =
        reference::Experts { gate: None, up: gate_up.expected, down: down.expected, activation };
    [3, 20].into_iter().try_for_each(|tokens| {
        let (xs, routing) = Plan { experts, hidden, ..Plan::of(format) }.inputs(backend, tokens)?;
        let (rows, ids) = (values(&xs)?, values(routing.ids())?);
        let mut sums = vec![0.0; rows.len()];
        for (pair, weight) in values(routing.weights())?.into_iter().enumerate() {
            let token = pair / 2 * hidden..(pair / 2 + 1) * hidden;
            let x: Vec<_> = rows[token.clone()].iter().map(|x| weight * x).collect();
            let y = expected.apply(ids[pair] as usize, &x);
            sums[token].iter_mut().zip(y).for_each(|(sum, y)| *sum += y);
        }
        nmse(&layer.experts().forward(&xs, &routing)?, &sums, bound)
    })
}
