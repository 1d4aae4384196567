use anyhow::{Context, Result};
use candle_core::DType::{self, F32, I64, U32};
use candle_core::Tensor;
use candle_moe_ops::{Activation, Experts, Format, Routing};
use support::compare::{nmse, same_bits, values};
use support::formats::block_len;
use support::reference;

use super::Case;
use super::checks::{all_zero, check, compare, gradients};
use super::stack::Stack;
use crate::backend::Backend;
use crate::inputs::{ACTIVATION_TYPES, NAN, Random, VIEWS, View, tensor};
use crate::sets::{ACTIVATIONS, Kind};

const KINDS: [Kind; 3] = [Kind::Gated, Kind::Fused, Kind::Ungated];

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, [Format::BF16, Format::Q8_0, Format::Q4K]; experts_with_adapters_over],
        cases![Nothing;
            experts_with_every_activation, experts_in_every_type_and_layout, experts_that_are_wide,
            experts_with_one_input_trained, experts_in_shards, experts_ignore_invalid_ids, experts_of_nothing,
        ],
        cases![Speed; experts_of_many_tokens],
    ]
}

/// Experts whose inputs are `xs`, the routing's weights, then the parts of each stack.
struct Mlp {
    kind: Kind,
    activation: Activation,
    stacks: Vec<Stack>,
    inputs: Vec<Tensor>,
    ids: Tensor,
    seed: Tensor,
}

/// Three experts.
#[derive(Clone, Copy, Debug)]
struct Plan {
    kind: Kind,
    activation: Activation,
    hidden: usize,
    width: usize,
    tokens: usize,
    slots: usize,
    extras: bool,
    /// The format of frozen matrices, and whether their activations are exact.
    frozen: Option<(Format, bool)>,
    dtype: DType,
}

const SMALL: Plan = Plan {
    kind: Kind::Fused,
    activation: Activation::Silu,
    hidden: 9,
    width: 6,
    tokens: 5,
    slots: 2,
    extras: true,
    frozen: None,
    dtype: F32,
};

impl Plan {
    fn draw(self) -> Result<Mlp> {
        let Self { kind, activation, hidden, width, tokens, slots, extras, dtype, .. } = self;
        let mut random = Random::new(1);
        let rows: &[usize] = match kind {
            Kind::Gated => &[width, width],
            Kind::Fused => &[2 * width],
            Kind::Ungated => &[width],
        };
        let mut inputs = vec![
            random.normal(&[tokens, hidden], 1.0, dtype)?,
            random.normal(&[tokens, slots], 1.0, dtype)?,
        ];
        let mut stacks = Vec::new();
        for dims in rows.iter().map(|&n| (3, n, hidden)).chain([(3, hidden, width)]) {
            let frozen = self
                .frozen
                .map(|(format, exact)| random.weights(format, dims).map(|all| all.exact(exact)));
            let stack = Stack { dims, frozen: frozen.transpose()?, extras };
            inputs.extend(stack.draw(&mut random, dtype)?);
            stacks.push(stack);
        }
        let (ids, seed) =
            (random.ids(&[tokens, slots], 3, U32)?, random.normal(&[tokens, hidden], 1.0, dtype)?);
        Ok(Mlp { kind, activation, stacks, inputs, ids, seed })
    }

    fn check(self, backend: &Backend, view: View) -> Result<()> {
        self.draw()?.check(backend, view).map(drop).context(format!("{self:?}, {view:?}"))
    }
}

impl Mlp {
    fn parts(&self, backend: &Backend, inputs: &[Tensor]) -> Result<(Experts, Routing)> {
        let (mut parts, mut stacks) = (inputs[2..].iter(), self.stacks.iter());
        let mut next = || stacks.next().context("too few stacks")?.actual(backend, &mut parts);
        let experts = match self.kind {
            Kind::Gated => Experts::new(next()?, next()?, next()?)?,
            Kind::Fused => Experts::from_fused(next()?, next()?)?,
            Kind::Ungated => Experts::ungated(next()?, next()?)?,
        };
        Ok((
            experts.activation(self.activation),
            Routing::new(inputs[1].clone(), backend.put(&self.ids)?)?,
        ))
    }

    fn op(&self, backend: &Backend, inputs: &[Tensor]) -> Result<Tensor> {
        let (experts, routing) = self.parts(backend, inputs)?;
        Ok(experts.forward(&inputs[0], &routing)?)
    }

    fn expected(&self) -> Result<impl Fn(&[Vec<f64>]) -> Vec<f64>> {
        let (ids, slots) = (values(&self.ids)?, self.ids.dim(1)?);
        Ok(move |v: &[Vec<f64>]| {
            let mut parts = v[2..].iter();
            let mut all: Vec<_> =
                self.stacks.iter().map(|stack| stack.expected(&mut parts)).collect();
            let (down, up) = (all.pop().expect("down"), all.pop().expect("up"));
            reference::Experts { gate: all.pop(), up, down, activation: self.activation }
                .forward(&v[0], &v[1], &ids, slots)
        })
    }

    fn on(&self, backend: &Backend) -> Result<Vec<Tensor>> {
        self.inputs.iter().map(|input| backend.put(input)).collect()
    }

    /// The result, with no input tracking gradients.
    fn check_forward(&self, backend: &Backend, bound: f64) -> Result<()> {
        let expected =
            self.expected()?(&self.inputs.iter().map(values).collect::<Result<Vec<_>>>()?);
        nmse(&self.op(backend, &self.on(backend)?)?, &expected, bound).context("the result")
    }

    fn check(&self, backend: &Backend, view: View) -> Result<Vec<Tensor>> {
        self.check_forward(backend, 3e-10)?;
        check(
            backend,
            view,
            &self.inputs,
            (&|t| self.op(backend, t), &self.expected()?),
            &self.seed,
        )
    }
}

fn experts_with_every_activation(backend: &Backend) -> Result<()> {
    for (index, activation) in ACTIVATIONS.into_iter().enumerate() {
        for (turn, kind) in KINDS.into_iter().enumerate() {
            Plan { kind, activation, extras: (index + turn) % 3 == 0, ..SMALL }
                .check(backend, View::Contiguous)?;
        }
    }
    Ok(())
}

fn experts_in_every_type_and_layout(backend: &Backend) -> Result<()> {
    for (index, view) in VIEWS.into_iter().enumerate() {
        for (turn, dtype) in ACTIVATION_TYPES.into_iter().enumerate() {
            Plan { kind: KINDS[(index + turn) % 3], dtype, extras: index == turn, ..SMALL }
                .check(backend, view)?;
        }
    }
    Ok(())
}

fn experts_that_are_wide(backend: &Backend) -> Result<()> {
    Plan { width: 301, extras: false, ..SMALL }.check(backend, View::Contiguous)?;
    Plan { hidden: 301, extras: false, ..SMALL }.check(backend, View::Contiguous)
}

fn experts_of_many_tokens(backend: &Backend) -> Result<()> {
    Plan { hidden: 136, width: 72, tokens: 400, slots: 3, extras: false, ..SMALL }
        .check(backend, View::Contiguous)?;
    Plan { tokens: 2500, ..SMALL }.draw()?.check_forward(backend, 3e-10)
}

fn experts_with_adapters_over(backend: &Backend, format: Format) -> Result<()> {
    let size = 24usize.next_multiple_of(block_len(format));
    let plan = Plan { hidden: size, width: size, tokens: 3, ..SMALL };
    Plan { frozen: Some((format, true)), ..plan }.check(backend, View::Contiguous)?;

    // Rounded activations move the point at which the derivatives are taken.
    let mlp = Plan { frozen: Some((format, false)), kind: Kind::Gated, ..plan }.draw()?;
    mlp.check_forward(backend, 3e-4)?;
    let exact = Plan { frozen: Some((format, true)), kind: Kind::Gated, ..plan }.draw()?;
    let run = |mlp: &Mlp| {
        gradients(backend, View::Contiguous, &mlp.inputs, &|t| mlp.op(backend, t), &mlp.seed)
    };
    run(&mlp)?
        .iter()
        .zip(run(&exact)?)
        .try_for_each(|(got, exact)| nmse(got, &values(&exact)?, 1e-3))
}

/// What is skipped for inputs that track nothing changes no other gradient.
fn experts_with_one_input_trained(backend: &Backend) -> Result<()> {
    let mlp = SMALL.draw()?;
    let all = mlp.check(backend, View::Contiguous)?;
    for (index, expected) in all.iter().enumerate() {
        let op = |t: &[Tensor]| {
            let mut inputs = mlp.on(backend)?;
            inputs[index] = t[0].clone();
            mlp.op(backend, &inputs)
        };
        let got = gradients(backend, View::Contiguous, &mlp.inputs[index..=index], &op, &mlp.seed)?;
        nmse(&got[0], &values(expected)?, 1e-11).context(format!("input {index}"))?;
    }
    Ok(())
}

fn experts_in_shards(backend: &Backend) -> Result<()> {
    for kind in KINDS {
        let mlp = Plan { kind, extras: kind == Kind::Fused, ..SMALL }.draw()?;
        let op = |t: &[Tensor]| {
            let (experts, routing) = mlp.parts(backend, t)?;
            let (first, rest) = (experts.shard(0, 1)?, experts.shard(1, 2)?);
            Ok((first.forward(&t[0], &routing)? + rest.forward(&t[0], &routing)?)?)
        };
        check(backend, View::Contiguous, &mlp.inputs, (&op, &mlp.expected()?), &mlp.seed)
            .context(format!("{kind:?}"))?;
    }
    Ok(())
}

/// Even with NaN for a weight. Expert 1 is idle, and the last token has one expert twice.
fn experts_ignore_invalid_ids(backend: &Backend) -> Result<()> {
    let mut mlp = Plan { tokens: 3, ..SMALL }.draw()?;
    mlp.ids = tensor(&[0., -1., 3., -7., 2., 2.], (3, 2), I64)?;
    mlp.inputs[1] = tensor(&[0.5, NAN, NAN, 1., -1., 0.25], (3, 2), F32)?;
    let got = mlp.check(backend, View::Contiguous)?;
    all_zero(&got[1].flatten_all()?.narrow(0, 1, 3)?)?;
    got.iter().try_for_each(|gradient| all_zero(&gradient.get(1)?))?;
    let again =
        gradients(backend, View::Contiguous, &mlp.inputs, &|t| mlp.op(backend, t), &mlp.seed)?;
    again.iter().zip(&got).try_for_each(|(again, first)| same_bits(again, first))
}

fn experts_of_nothing(backend: &Backend) -> Result<()> {
    let small = Plan { kind: Kind::Gated, ..SMALL };
    for plan in [
        Plan { tokens: 0, ..small },
        Plan { slots: 0, ..small },
        Plan { width: 0, ..small },
        Plan { hidden: 0, ..small },
    ] {
        let mlp = plan.draw()?;
        let got =
            gradients(backend, View::Contiguous, &mlp.inputs, &|t| mlp.op(backend, t), &mlp.seed);
        compare(
            &got.context(format!("{plan:?}"))?,
            &mlp.inputs,
            &mlp.expected()?,
            &mlp.seed,
            3e-10,
        )?;
    }
    Ok(())
}
