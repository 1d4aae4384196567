use anyhow::{Context, Result, ensure};
use candle_core::DType::{F32, I32, I64, U32};
use candle_core::Tensor;
use candle_moe_ops::{Format, Routing};
use support::compare::{self, nmse, same_bits, values};
use support::formats::{self, FORMATS, block_len};

use super::{Case, for_seeds};
use crate::backend::Backend;
use crate::inputs::{
    ACTIVATION_TYPES, ID_TYPES, INF, NAN, Random, VIEWS, in_batches, leave_garbage, tensor,
};
use crate::sets::{ACTIVATIONS, Kind, Plan};

const SOME: [Format; 3] = [Format::F32, Format::BF16, Format::Q4_1];

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, formats::unpackers(); gated],
        cases![Nothing, FORMATS; exact_activations, mixed_formats],
        cases![Nothing; float8_beside_integers],
        cases![Nothing, SOME;
            every_activation, ungated, fused_gate_and_up, scales_and_biases, shards_sum_to_the_whole,
            invalid_ids_add_nothing, every_type_and_layout, empty_inputs, large_intermediates,
            non_finite_tokens_spoil_no_others, repeats_bit_for_bit,
        ],
        cases![Nothing; slots_add_in_f32, calls_from_many_threads, random_shapes_and_layouts],
        cases![Speed, SOME; many_tokens, wide_experts],
        cases![BatchInvariance, FORMATS; prefill_equals_decode],
    ]
}

fn gated(backend: &Backend, format: Format) -> Result<()> {
    Plan::of(format).check(backend)
}

fn exact_activations(backend: &Backend, format: Format) -> Result<()> {
    Plan { exact: true, experts: 2, ..Plan::of(format) }.check(backend)
}

/// Over all formats, each is gate, up and down once, beside ones that take other activations.
fn mixed_formats(backend: &Backend, format: Format) -> Result<()> {
    let formats = [0, 7, 13].map(|step| FORMATS[(format as usize + step) % FORMATS.len()]);
    let [gate, up, down] = formats.map(|format| block_len(format).max(64));
    Plan { formats, experts: 2, hidden: gate.max(up), width: down, ..Plan::of(format) }
        .check(backend)
}

/// FP8 takes unrounded activations, where the others in its launch would take rounded ones.
fn float8_beside_integers(backend: &Backend) -> Result<()> {
    let mut formats = [Format::F8G64, Format::NVFP4, Format::Int4G32F16Zero];
    (0..3).try_for_each(|_| {
        formats.rotate_left(1);
        Plan { formats, experts: 2, ..Plan::of(Format::Q4K) }.check(backend)
    })
}

fn every_activation(backend: &Backend, format: Format) -> Result<()> {
    ACTIVATIONS
        .into_iter()
        .try_for_each(|activation| Plan { activation, ..Plan::of(format) }.check(backend))
}

fn ungated(backend: &Backend, format: Format) -> Result<()> {
    let plan = Plan { kind: Kind::Ungated, ..Plan::of(format) };
    ACTIVATIONS.into_iter().try_for_each(|activation| Plan { activation, ..plan }.check(backend))
}

fn fused_gate_and_up(backend: &Backend, format: Format) -> Result<()> {
    let plan = Plan { kind: Kind::Fused, scales_and_biases: true, ..Plan::of(format) };
    plan.check(backend)?;
    let formats = [format, format, Format::F32];
    [9, 24, 41, 48].into_iter().try_for_each(|width| Plan { width, formats, ..plan }.check(backend))
}

fn scales_and_biases(backend: &Backend, format: Format) -> Result<()> {
    let plan = Plan { scales_and_biases: true, ..Plan::of(format) };
    Plan { activation: ACTIVATIONS[4], ..plan }.check(backend)?;
    Plan { kind: Kind::Ungated, ..plan }.check(backend)
}

fn shards_sum_to_the_whole(backend: &Backend, format: Format) -> Result<()> {
    let plan = Plan { experts: 6, kind: Kind::Fused, scales_and_biases: true, ..Plan::of(format) };
    let set = plan.draw(backend, &mut Random::new(2))?;
    let rest = set.actual.shard(1, 5)?;
    let shards = [set.actual.shard(0, 1)?, rest.shard(0, 2)?, rest.shard(2, 3)?, rest.shard(5, 0)?];
    for tokens in [3, 30] {
        let (xs, routing) = plan.inputs(backend, tokens)?;
        let (weights, ids) = (values(routing.weights())?, values(routing.ids())?);
        let mut sum = tensor(&vec![0.; xs.elem_count()], xs.shape(), F32)?;
        for (shard, own) in shards.iter().zip([0.0..1.0, 1.0..3.0, 3.0..6.0, 6.0..6.0]) {
            let ys = shard.forward(&xs, &routing)?.to_device(sum.device())?;
            let ids: Vec<_> =
                ids.iter().map(|id| if own.contains(id) { *id } else { -1. }).collect();
            nmse(&ys, &set.expected.forward(&values(&xs)?, &weights, &ids, 2), set.bound)?;
            sum = (sum + ys)?;
        }
        let whole = set.check(&xs, &routing)?;
        nmse(&sum, &values(&whole)?, set.bound)?;

        for first in [100, u32::MAX - 2] {
            let moved: Vec<_> = ids.iter().map(|id| id + f64::from(first)).collect();
            let moved = backend.put(&tensor(&moved, (tokens, 2), I64)?)?;
            let experts = set.actual.shard(0, 3)?.first_id(first);
            let ys = experts.forward(&xs, &Routing::new(routing.weights().clone(), moved)?)?;
            same_bits(&ys, &set.actual.shard(0, 3)?.forward(&xs, &routing)?).context("first_id")?;
        }
    }
    Ok(())
}

fn invalid_ids_add_nothing(backend: &Backend, format: Format) -> Result<()> {
    let plan = Plan { scales_and_biases: true, ..Plan::of(format) };
    let set = plan.draw(backend, &mut Random::new(3))?;
    for pairs in [1, 12] {
        let ids = tensor(&[-1., 2., 3., 2., -1., 3., -7., 1e9].repeat(pairs), (2 * pairs, 4), I32)?;
        let weights =
            tensor(&[NAN, 0.5, INF, 0.25, 1., NAN, -INF, 1.].repeat(pairs), ids.shape(), F32)?;
        let xs = plan.inputs(backend, 2 * pairs)?.0;
        let routing = Routing::new(backend.put(&weights)?, backend.put(&ids)?)?;
        leave_garbage(backend, xs.elem_count())?;
        set.check(&xs, &routing)?;
    }
    Ok(())
}

fn every_type_and_layout(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(4);
    // The bounds are averages: one token alone needs this many intermediates to be near its own.
    let set = Plan { width: 224, ..Plan::of(format) }.draw(backend, &mut random)?;
    for (index, (view, dtype)) in
        VIEWS.iter().flat_map(|v| ACTIVATION_TYPES.map(|t| (v, t))).enumerate()
    {
        let leading = [&[][..], &[3], &[2, 7], &[2, 1, 2]][index % 4];
        let xs = random.normal(&[leading, &[set.plan.hidden]].concat(), 1.0, dtype)?;
        // A routing may also be flat.
        let dims =
            if index < 8 { [leading, &[3]].concat() } else { vec![leading.iter().product(), 3] };
        let weight_type = random.pick(backend.float_types());
        let weights = random.pick(&VIEWS).of(backend, &random.normal(&dims, 1.0, weight_type)?)?;
        let ids = VIEWS[index % 5].of(backend, &random.ids(&dims, 3, ID_TYPES[index / 5])?)?;
        set.check(&view.of(backend, &xs)?, &Routing::new(weights, ids)?)?;
    }
    let (xs, routing) = set.plan.inputs(backend, 1)?;
    let repeat = |row: &Tensor| row.broadcast_as((12, row.dim(1)?));
    set.check(&repeat(&xs)?, &Routing::new(repeat(routing.weights())?, repeat(routing.ids())?)?)
        .map(drop)
}

fn empty_inputs(backend: &Backend, format: Format) -> Result<()> {
    let plan = Plan { scales_and_biases: true, ..Plan::of(format) };
    let (hidden, width) = (plan.hidden, plan.width);
    for [tokens, slots, hidden, width] in
        [[0, 2, hidden, width], [3, 0, hidden, width], [3, 2, 0, width], [3, 2, hidden, 0]]
    {
        let set = Plan { hidden, width, ..plan }.draw(backend, &mut Random::new(5))?;
        let ones = |len: usize, dtype| {
            backend.put(&Tensor::ones((tokens, len), dtype, &candle_core::Device::Cpu)?)
        };
        let ys = set
            .actual
            .forward(&ones(hidden, F32)?, &Routing::new(ones(slots, F32)?, ones(slots, U32)?)?)?;
        compare::shape_and_type(&ys, &[tokens, hidden], F32)?;
        if ys.elem_count() > 0 {
            let (xs, slot_values) = (vec![1.; tokens * hidden], vec![1.; tokens * slots]);
            nmse(&ys, &set.expected.forward(&xs, &slot_values, &slot_values, slots), set.bound)?;
        }
    }
    Ok(())
}

/// Gates far into both tails of each activation, and products that no f16 could hold.
fn large_intermediates(backend: &Backend, format: Format) -> Result<()> {
    for (activation, tokens) in ACTIVATIONS.into_iter().zip([4, 20].into_iter().cycle()) {
        // Past a clamp, only the few values near zero matter, and rounding moves those far.
        let exact = !ACTIVATIONS[..3].contains(&activation);
        let set =
            Plan { activation, exact, ..Plan::of(format) }.draw(backend, &mut Random::new(6))?;
        let (xs, routing) = set.plan.inputs(backend, tokens)?;
        set.check(&(xs * if exact { 40.0 } else { 2e5 })?, &routing)?;
    }
    Ok(())
}

fn non_finite_tokens_spoil_no_others(backend: &Backend, format: Format) -> Result<()> {
    for (activation, tokens) in ACTIVATIONS.into_iter().flat_map(|a| [(a, 4), (a, 20)]) {
        let set = Plan { activation, ..Plan::of(format) }.draw(backend, &mut Random::new(7))?;
        let ((xs, routing), hidden) = (set.plan.inputs(backend, tokens)?, set.plan.hidden);
        let clean = values(&set.actual.forward(&xs, &routing)?)?;
        let mut spoilt = values(&xs)?;
        (spoilt[hidden], spoilt[3 * hidden - 1]) = (NAN, INF);
        let ys = set.actual.forward(&backend.put(&tensor(&spoilt, xs.shape(), F32)?)?, &routing)?;
        for (token, (got, clean)) in
            values(&ys)?.chunks(hidden).zip(clean.chunks(hidden)).enumerate()
        {
            let fine = match token {
                1 => got.iter().all(|y| y.is_nan()),
                // A clamp may make an infinity finite again.
                2 => true,
                _ => got == clean,
            };
            ensure!(fine, "{activation:?}, token {token} of {tokens}: {got:?}, was {clean:?}");
        }
    }
    Ok(())
}

/// Slots that nearly cancel, and whose terms pass f16's range, with an f16 output.
fn slots_add_in_f32(backend: &Backend) -> Result<()> {
    let set = Plan::of(Format::F32).draw(backend, &mut Random::new(8))?;
    [2, 20].into_iter().try_for_each(|tokens| {
        let xs = set.plan.inputs(backend, tokens)?.0.to_dtype(candle_core::DType::F16)?;
        let weights = tensor(&[262_144., -258_048.].repeat(tokens), (tokens, 2), F32)?;
        let ids = tensor(&vec![1.; 2 * tokens], (tokens, 2), U32)?;
        set.check(&xs, &Routing::new(backend.put(&weights)?, backend.put(&ids)?)?).map(drop)
    })
}

fn many_tokens(backend: &Backend, format: Format) -> Result<()> {
    let set =
        Plan { hidden: 32, width: 32, ..Plan::of(format) }.draw(backend, &mut Random::new(9))?;
    let (xs, routing) = set.plan.inputs(backend, 9001)?;
    set.check(&xs, &routing).map(drop)
}

fn wide_experts(backend: &Backend, format: Format) -> Result<()> {
    Plan { experts: 2, hidden: 4128, width: 64, ..Plan::of(format) }.check(backend)?;
    Plan { experts: 2, hidden: 64, width: 4128, ..Plan::of(format) }.check(backend)
}

fn check_batches(backend: &Backend, plan: Plan, tokens: usize, batches: &[usize]) -> Result<()> {
    let set = plan.draw(backend, &mut Random::new(10))?;
    let (xs, routing) = plan.inputs(backend, tokens)?;
    let forward = |first: usize, len: usize| {
        let part = |tensor: &Tensor| tensor.narrow(0, first, len);
        set.actual
            .forward(&part(&xs)?, &Routing::new(part(routing.weights())?, part(routing.ids())?)?)
    };
    let whole = forward(0, tokens)?;
    ensure!(values(&whole)?.iter().all(|y| y.is_finite()), "the output is not finite");
    batches.iter().try_for_each(|&batch| {
        same_bits(&in_batches(tokens, batch, forward)?, &whole)
            .context(format!("batches of {batch}"))
    })
}

fn repeats_bit_for_bit(backend: &Backend, format: Format) -> Result<()> {
    [3, 40]
        .into_iter()
        .try_for_each(|tokens| check_batches(backend, Plan::of(format), tokens, &[tokens]))
}

fn prefill_equals_decode(backend: &Backend, format: Format) -> Result<()> {
    check_batches(backend, Plan { scales_and_biases: true, ..Plan::of(format) }, 120, &[1, 5, 33])
}

fn calls_from_many_threads(backend: &Backend) -> Result<()> {
    let set = Plan::of(Format::Q8_0).draw(backend, &mut Random::new(11))?;
    backend.device.synchronize()?;
    let call = |backend: &Backend, tokens: usize| {
        let (xs, routing) = set.plan.inputs(backend, tokens)?;
        set.check(&xs, &routing).map(drop)
    };
    std::thread::scope(|scope| {
        let spawn = |tokens| scope.spawn(move || backend.run(&|backend| call(backend, tokens)));
        let threads = [2, 3, 17, 40].map(spawn);
        threads.into_iter().try_for_each(|thread| thread.join().expect("no call panics"))
    })
}

fn random_shapes_and_layouts(backend: &Backend) -> Result<()> {
    let narrow: Vec<_> = FORMATS.into_iter().filter(|&format| block_len(format) <= 32).collect();
    for_seeds(backend, 100, |random| {
        let formats = [(); 3].map(|()| random.pick(&narrow));
        let mut size = |block: usize| random.between(20, 100).next_multiple_of(block);
        let hidden = size(block_len(formats[0]).max(block_len(formats[1])));
        let width = size(block_len(formats[2]));
        let (tokens, slots) = (random.between(1, 24), random.between(1, 5));
        let plan = Plan {
            kind: random.pick(&[Kind::Gated, Kind::Fused, Kind::Ungated]),
            formats,
            experts: random.between(1, 6),
            hidden,
            width,
            activation: random.pick(&ACTIVATIONS),
            // The bounds are averages, and a handful of intermediates dominate a token's output.
            exact: tokens < 8 || random.chance(0.2),
            scales_and_biases: random.chance(0.4),
        };
        let (dtype, id_type) = (random.pick(&ACTIVATION_TYPES), random.pick(&ID_TYPES));
        let xs = random.pick(&VIEWS).of(backend, &random.normal(&[tokens, hidden], 1.0, dtype)?)?;
        let weights = (random.normal(&[tokens, slots], 0.1, F32)? + 0.5)?;
        let ids = random.ids(&[tokens, slots], plan.experts + 1, id_type)?;
        let routing = Routing::new(
            random.pick(&VIEWS).of(backend, &weights)?,
            random.pick(&VIEWS).of(backend, &ids)?,
        )?;
        plan.draw(backend, random)?.check(&xs, &routing).map(drop)
    })
}
