//! Random sets of experts, beside what they stand for.

use anyhow::{Context, Result};
use candle_core::DType::{F32, U32};
use candle_core::Tensor;
use candle_moe_ops::{Activation, Experts, Format, Routing};
use support::compare::{self, nmse, values};
use support::formats::block_len;
use support::reference;

use crate::backend::Backend;
use crate::inputs::{Random, Weights};

pub const ACTIVATIONS: [Activation; 8] = [
    Activation::Silu,
    Activation::GeluTanh,
    Activation::Relu2,
    Activation::ClampedSilu { limit: 1.25 },
    Activation::SwigluOai { alpha: 1.702, limit: 1.25 },
    Activation::Gelu,
    Activation::SiluThenClamp { limit: 0.75 },
    Activation::Situ { gate_cap: 0.75, up_cap: 1.5 },
];

/// The names of those that PyTorch's fixtures have. The models' fixtures have the rest.
pub const ACTIVATION_NAMES: [&str; 5] =
    ["silu", "gelu_tanh", "relu2", "clamped_silu", "swiglu_oai"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Gated,
    Fused,
    Ungated,
}

/// A set of experts to draw.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub kind: Kind,
    /// Of gate, up and down.
    pub formats: [Format; 3],
    pub experts: usize,
    pub hidden: usize,
    pub width: usize,
    pub activation: Activation,
    pub exact: bool,
    pub scales_and_biases: bool,
}

/// Experts on a backend, beside what they stand for.
pub struct Set {
    pub plan: Plan,
    pub actual: Experts,
    pub expected: reference::Experts,
    pub bound: f64,
}

impl Plan {
    /// Three small gated experts.
    pub fn of(format: Format) -> Self {
        let (hidden, width) = match block_len(format) {
            1 => (70, 45),
            32 => (64, 96),
            64 => (128, 192),
            len => (len, len),
        };
        Self {
            kind: Kind::Gated,
            formats: [format; 3],
            experts: 3,
            hidden,
            width,
            activation: Activation::Silu,
            exact: false,
            scales_and_biases: false,
        }
    }

    pub fn draw(self, backend: &Backend, random: &mut Random) -> Result<Set> {
        let mut bound = 0f64;
        let mut draw = |format: Format, n: usize, k: usize| -> Result<Weights> {
            let weights = random.weights(format, (self.experts, n, k))?.exact(self.exact);
            bound = bound.max(3.0 * weights.bound);
            if self.scales_and_biases {
                weights.scaled(random)?.biased(random)
            } else {
                Ok(weights)
            }
        };
        let gate =
            (self.kind == Kind::Gated).then(|| draw(self.formats[0], self.width, self.hidden));
        let gate = gate.transpose()?;
        let rows = if self.kind == Kind::Fused { 2 * self.width } else { self.width };
        let up = draw(self.formats[1], rows, self.hidden)?;
        let down = draw(self.formats[2], self.hidden, self.width)?;
        let actual = match &gate {
            Some(gate) => Experts::new(gate.on(backend)?, up.on(backend)?, down.on(backend)?),
            None if self.kind == Kind::Fused => {
                Experts::from_fused(up.on(backend)?, down.on(backend)?)
            }
            None => Experts::ungated(up.on(backend)?, down.on(backend)?),
        };
        let (activation, gate) = (self.activation, gate.map(|gate| gate.expected));
        let expected =
            reference::Experts { gate, up: up.expected, down: down.expected, activation };
        Ok(Set { plan: self, actual: actual?.activation(activation), expected, bound })
    }

    /// Gaussian tokens, and two random slots for each.
    pub fn inputs(&self, backend: &Backend, tokens: usize) -> Result<(Tensor, Routing)> {
        let mut random = Random::new(tokens as u64);
        let weights = (random.normal(&[tokens, 2], 0.1, F32)? + 0.5)?;
        let ids = random.ids(&[tokens, 2], self.experts, U32)?;
        let xs = backend.put(&random.normal(&[tokens, self.hidden], 1.0, F32)?)?;
        Ok((xs, Routing::new(backend.put(&weights)?, backend.put(&ids)?)?))
    }

    /// A few tokens, and enough for tiles.
    pub fn check(self, backend: &Backend) -> Result<()> {
        let set = self.draw(backend, &mut Random::new(1))?;
        backend.sizes(&[3, 18], &[1, 110]).into_iter().try_for_each(|tokens| {
            let (xs, routing) = self.inputs(backend, tokens)?;
            set.check(&xs, &routing).map(drop)
        })
    }
}

impl Set {
    pub fn expect(&self, xs: &Tensor, routing: &Routing) -> Result<Vec<f64>> {
        let (weights, ids) = (values(routing.weights())?, values(routing.ids())?);
        let slots = routing.ids().dim(candle_core::D::Minus1)?;
        Ok(self.expected.forward(&values(xs)?, &weights, &ids, slots))
    }

    pub fn check(&self, xs: &Tensor, routing: &Routing) -> Result<Tensor> {
        let run = || -> Result<Tensor> {
            let ys = self.actual.forward(xs, routing)?;
            compare::shape_and_type(&ys, xs.dims(), xs.dtype())?;
            nmse(&ys, &self.expect(xs, routing)?, self.bound)?;
            Ok(ys)
        };
        run().with_context(|| {
            let (dtype, dims, strides) = (xs.dtype(), xs.dims(), xs.stride());
            format!(
                "{:?}, xs {dtype:?} {dims:?} strides {strides:?}, ids {:?}",
                self.plan,
                routing.ids().dims()
            )
        })
    }
}
