use anyhow::{Context, Result, ensure};
use candle_core::{DType, DType::F32, Device, Module, Tensor};
use candle_moe_ops::{Format, GroupScore, MoeLayer, Scoring};
use candle_nn::Linear;
use support::compare::{self, exactly, nmse, same_bits, values};
use support::reference::{Matrices, Router as Options, sigmoid};

use super::{Case, router};
use crate::backend::Backend;
use crate::inputs::{ACTIVATION_TYPES, Random, VIEWS, View, in_batches};
use crate::sets::{ACTIVATIONS, Kind, Plan, Set};

const SOME: [Format; 4] = [Format::F32, Format::F16, Format::BF16, Format::Q5_0];

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, SOME; routed, shared_expert, gated_shared_expert, forward_routed, shards],
        cases![Nothing;
            logits_are_f32_whatever_the_types, shared_expert_of_another_kind, every_layout,
            no_tokens, moved_from_the_cpu,
        ],
        cases![Speed; many_tokens],
        cases![BatchInvariance, SOME.into_iter().chain([Format::Q4K]); prefill_equals_decode],
    ]
}

const EXPERTS: usize = 6;

/// A projection with a bias, and what it stands for.
fn linear(
    backend: &Backend,
    random: &mut Random,
    rows: usize,
    hidden: usize,
    dtype: DType,
) -> Result<(Linear, Matrices)> {
    let weight = random.normal(&[rows, hidden], (hidden as f64).sqrt().recip(), dtype)?;
    let bias = random.normal(&[rows], 0.2, dtype)?;
    let expected =
        Matrices { bias: values(&bias)?, ..Matrices::new((1, rows, hidden), values(&weight)?) };
    Ok((Linear::new(backend.put(&weight)?, Some(backend.put(&bias)?)), expected))
}

/// A layer's parts on a backend, beside what they stand for.
struct Layer {
    backend: Backend,
    gate: (Linear, Matrices),
    router: Options,
    routed: Set,
    shared: Option<Set>,
    shared_gate: Option<(Linear, Matrices)>,
}

impl Layer {
    fn new(backend: &Backend, format: Format) -> Result<Self> {
        Self::of(backend, Plan::of(format))
    }

    fn of(backend: &Backend, plan: Plan) -> Result<Self> {
        let mut random = Random::new(1);
        let routed = Plan { experts: EXPERTS, ..plan }.draw(backend, &mut random)?;
        let gate = linear(backend, &mut random, EXPERTS, routed.plan.hidden, F32)?;
        let (backend, router) = (backend.clone(), Options::top_k(3));
        Ok(Self { backend, gate, router, routed, shared: None, shared_gate: None })
    }

    fn shared(self, plan: Plan, gated: bool) -> Result<Self> {
        let (mut random, hidden) = (Random::new(2), self.routed.plan.hidden);
        let shared = Some(Plan { experts: 1, hidden, ..plan }.draw(&self.backend, &mut random)?);
        let shared_gate =
            gated.then(|| linear(&self.backend, &mut random, 1, hidden, F32)).transpose()?;
        Ok(Self { shared, shared_gate, ..self })
    }

    /// The layer with `len` of its experts from the `first` on.
    fn shard(&self, first: usize, len: usize) -> Result<MoeLayer> {
        let router = router::build(&self.backend, &self.router, View::Contiguous)?;
        let layer =
            MoeLayer::new(self.gate.0.clone(), router, self.routed.actual.shard(first, len)?)?;
        let Some(shared) = &self.shared else { return Ok(layer) };
        Ok(layer
            .shared(shared.actual.clone(), self.shared_gate.as_ref().map(|gate| gate.0.clone()))?)
    }

    fn build(&self) -> Result<MoeLayer> {
        self.shard(0, EXPERTS)
    }

    fn tokens(&self, count: usize) -> Result<Tensor> {
        Ok(self.routed.plan.inputs(&self.backend, count)?.0)
    }

    fn logits(&self, xs: &Tensor) -> Result<Vec<f64>> {
        Ok(values(xs)?
            .chunks(self.routed.plan.hidden)
            .flat_map(|x| self.gate.1.apply(0, x))
            .collect())
    }

    /// Checks `ys` against the routed experts' `sum` plus the shared expert.
    fn expect(&self, ys: &Tensor, xs: &Tensor, mut sum: Vec<f64>) -> Result<()> {
        compare::shape_and_type(ys, xs.dims(), xs.dtype())?;
        let (hidden, mut bound) = (self.routed.plan.hidden, self.routed.bound);
        if let Some(shared) = &self.shared {
            bound = bound.max(shared.bound);
            for (x, sum) in values(xs)?.chunks(hidden).zip(sum.chunks_mut(hidden)) {
                let weight =
                    self.shared_gate.as_ref().map_or(1.0, |gate| sigmoid(gate.1.apply(0, x)[0]));
                sum.iter_mut()
                    .zip(shared.expected.apply(0, x))
                    .for_each(|(sum, y)| *sum += weight * y);
            }
        }
        nmse(ys, &sum, bound).with_context(|| format!("xs {:?} {:?}", xs.dtype(), xs.dims()))
    }

    fn check_output(&self, ys: &Tensor, xs: &Tensor) -> Result<()> {
        let (weights, ids) = router::expected(&self.router, &self.logits(xs)?, EXPERTS)?;
        self.expect(
            ys,
            xs,
            self.routed.expected.forward(&values(xs)?, &weights, &ids, self.router.k),
        )
    }

    fn check(&self) -> Result<()> {
        let layer = self.build()?;
        self.backend.sizes(&[2, 21], &[1, 130]).into_iter().try_for_each(|tokens| {
            let xs = self.tokens(tokens)?;
            self.check_output(&layer.forward(&xs)?, &xs)
        })
    }
}

fn routed(backend: &Backend, format: Format) -> Result<()> {
    let layer = Layer::new(backend, format)?;
    layer.check()?;
    let router = Options {
        scoring: Scoring::Sigmoid,
        bias: Some(Random::new(3).normals(EXPERTS, 0.1)),
        groups: Some((3, 2, GroupScore::TopTwoSum)),
        scale: 2.5,
        ..Options::top_k(2)
    };
    Layer { router, ..layer }.check()
}

fn shared_expert(backend: &Backend, format: Format) -> Result<()> {
    Layer::new(backend, format)?.shared(Plan { width: 160, ..Plan::of(format) }, false)?.check()
}

fn gated_shared_expert(backend: &Backend, format: Format) -> Result<()> {
    Layer::new(backend, format)?.shared(Plan { width: 32, ..Plan::of(format) }, true)?.check()
}

fn shared_expert_of_another_kind(backend: &Backend) -> Result<()> {
    for (routed, format, kind, activation, exact) in [
        (Format::Q4_1, Format::F16, Kind::Ungated, 2, false),
        (Format::Q4_1, Format::Q8_0, Kind::Fused, 4, false),
        (Format::Q4_1, Format::Q5_0, Kind::Gated, 0, true),
        (Format::F32, Format::Q8_0, Kind::Gated, 0, false),
    ] {
        let plan = Plan {
            kind,
            activation: ACTIVATIONS[activation],
            exact,
            scales_and_biases: true,
            ..Plan::of(format)
        };
        let routed = Plan { formats: [routed; 3], ..Plan::of(Format::Q4_1) };
        Layer::of(backend, routed)?.shared(plan, true)?.check()?;
    }
    Ok(())
}

fn forward_routed(backend: &Backend, format: Format) -> Result<()> {
    let parts = Layer::new(backend, format)?.shared(Plan::of(format), true)?;
    let layer = parts.build()?;
    for tokens in [3, 20] {
        // Half of these ids name no expert.
        let (xs, routing) =
            Plan { experts: 2 * EXPERTS, ..parts.routed.plan }.inputs(backend, tokens)?;
        let routed = parts.routed.expect(&xs, &routing)?;
        nmse(&layer.experts().forward(&xs, &routing)?, &routed, parts.routed.bound)?;
        parts.expect(&layer.forward_routed(&xs, &routing)?, &xs, routed)?;
        same_bits(&layer.forward_routed(&xs, &layer.route(&xs)?)?, &layer.forward(&xs)?)?;
    }
    Ok(())
}

/// The shared expert is counted once.
fn shards(backend: &Backend, format: Format) -> Result<()> {
    let parts = Layer::new(backend, format)?.shared(Plan::of(format), true)?;
    [3, 20].into_iter().try_for_each(|tokens| {
        let xs = parts.tokens(tokens)?;
        let sum = (parts.shard(0, 2)?.forward(&xs)? + parts.shard(2, 4)?.forward(&xs)?)?;
        parts.check_output(&sum, &xs)
    })
}

fn logits_are_f32_whatever_the_types(backend: &Backend) -> Result<()> {
    let (mut parts, mut random) = (Layer::new(backend, Format::Q8_0)?, Random::new(4));
    let hidden = parts.routed.plan.hidden;
    for gate_type in ACTIVATION_TYPES {
        parts.gate = linear(backend, &mut random, EXPERTS, hidden, gate_type)?;
        for (dtype, tokens) in ACTIVATION_TYPES.into_iter().zip([20, 3, 9]) {
            let (layer, xs) =
                (parts.build()?, backend.put(&random.normal(&[tokens, hidden], 1.0, dtype)?)?);
            let (routing, logits) = (layer.route(&xs)?, parts.logits(&xs)?);
            let got = routing.logits().context("no logits")?;
            compare::shape_and_type(got, &[tokens, EXPERTS], F32)?;
            nmse(got, &logits, 1e-10).context(format!("{gate_type:?} gate, {dtype:?} xs"))?;
            exactly(routing.ids(), &router::expected(&parts.router, &logits, EXPERTS)?.1)?;
            parts.check_output(&layer.forward(&xs)?, &xs)?;
        }
    }
    Ok(())
}

fn every_layout(backend: &Backend) -> Result<()> {
    let parts = Layer::new(backend, Format::F32)?.shared(Plan::of(Format::F32), true)?;
    let (layer, mut random) = (parts.build()?, Random::new(5));
    for (view, leading) in VIEWS.into_iter().flat_map(|v| [&[][..], &[2, 7]].map(|l| (v, l))) {
        let xs = random.normal(&[leading, &[parts.routed.plan.hidden]].concat(), 1.0, F32)?;
        parts
            .check_output(&layer.forward(&view.of(backend, &xs)?)?, &xs)
            .context(format!("{view:?}"))?;
    }
    Ok(())
}

fn no_tokens(backend: &Backend) -> Result<()> {
    let parts = Layer::new(backend, Format::Q4_0)?.shared(Plan::of(Format::Q4_0), true)?;
    let xs = Tensor::zeros((2, 0, parts.routed.plan.hidden), DType::BF16, &backend.device)?;
    compare::shape_and_type(&parts.build()?.forward(&xs)?, xs.dims(), DType::BF16)
}

fn moved_from_the_cpu(backend: &Backend) -> Result<()> {
    let mut host = backend.clone();
    host.device = Device::Cpu;
    let plan = Plan { kind: Kind::Fused, scales_and_biases: true, ..Plan::of(Format::Q4_0) };
    let mut parts = Layer::new(&host, Format::Q5_1)?.shared(plan, true)?;
    parts.router.bias = Some(Random::new(6).normals(EXPERTS, 0.1));
    let (layer, xs) = (parts.build()?.to_device(&backend.device)?, parts.tokens(5)?);
    let ys = layer.forward(&backend.put(&xs)?)?;
    ensure!(ys.device().same_device(&backend.device), "the output is on {:?}", ys.device());
    parts.check_output(&ys, &xs)?;
    let weights = plan.draw(&host, &mut Random::new(7))?;
    let (xs, routing) = plan.inputs(backend, 5)?;
    let there_and_back = weights.actual.to_device(&backend.device)?.to_device(&Device::Cpu)?;
    let ys = there_and_back.to_device(&backend.device)?.forward(&xs, &routing)?;
    nmse(&ys, &weights.expect(&xs, &routing)?, weights.bound)
}

fn many_tokens(backend: &Backend) -> Result<()> {
    let parts = Layer::new(backend, Format::Q8_0)?
        .shared(Plan { width: 32, ..Plan::of(Format::F16) }, true)?;
    let xs = parts.tokens(4200)?;
    parts.check_output(&parts.build()?.forward(&xs)?, &xs)
}

fn prefill_equals_decode(backend: &Backend, format: Format) -> Result<()> {
    let parts = Layer::new(backend, format)?.shared(Plan::of(format), true)?;
    let layer = parts.build()?;
    for dtype in [F32, DType::BF16] {
        let xs = parts.tokens(150)?.to_dtype(dtype)?;
        let prefill = layer.forward(&xs)?;
        parts.check_output(&prefill, &xs)?;
        for batch in [1, 7] {
            let decode =
                in_batches(150, batch, |first, len| layer.forward(&xs.narrow(0, first, len)?))?;
            same_bits(&decode, &prefill).context(format!("{dtype:?} in batches of {batch}"))?;
        }
    }
    Ok(())
}
