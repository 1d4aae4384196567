//! The MoE layer: a gate projection, a router and experts. It owns no kernel.

use candle_core::{Device, Module, Result, Tensor, bail};
use candle_nn::Linear;

use crate::ops::experts::Experts;
use crate::ops::mul_mat_id::project;
use crate::ops::router::{Router, Routing};
use crate::ops::weights::ExpertWeights;
use crate::spec::check_device;

const OP: &str = "MoeLayer";

/// A whole MoE block. Its [`Module::forward`] takes `[.., H]` to `[.., H]`, in F32, F16 or BF16.
#[derive(Clone, Debug)]
pub struct MoeLayer {
    gate: ExpertWeights,
    router: Router,
    experts: Experts,
    shared: Option<(Experts, Option<ExpertWeights>)>,
}

/// A `Linear` for the crate's own dense kernel, which gives the same bits at any batch size.
fn projection(
    what: &str,
    linear: &Linear,
    hidden: usize,
    beside: &Tensor,
) -> Result<ExpertWeights> {
    let weight = linear.weight();
    if !matches!(*weight.dims(), [_, width] if width == hidden) {
        bail!("{OP}: expected {what} of shape [_, {hidden}], got {:?}", weight.dims())
    }
    check_device(OP, what, weight, beside)?;
    let weights = ExpertWeights::from_tensor(&weight.unsqueeze(0)?)?.exact_activations(true);
    match linear.bias() {
        Some(bias) => weights.bias(&bias.unsqueeze(0)?),
        None => Ok(weights),
    }
}

impl MoeLayer {
    /// A layer whose `gate` `[E, H]` gives the logits for `router`. `experts` are those E, or a
    /// [shard](Experts::shard) of them.
    ///
    /// # Errors
    /// If the shapes or devices disagree, or the router's options do not fit E experts.
    pub fn new(gate: Linear, router: Router, experts: Experts) -> Result<Self> {
        let up = experts.up();
        let gate = projection("a gate", &gate, up.dims().2, up.stored())?;
        let count = gate.dims().1;
        if experts.ids().end > count {
            bail!(
                "{OP}: expected a gate with a row for each of experts {:?}, got {count} rows",
                experts.ids()
            )
        }
        router.check(OP, count, up.stored())?;
        Ok(Self { gate, router, experts, shared: None })
    }

    /// Adds the output of one `expert` (E = 1) that every token passes through, times the sigmoid
    /// of `gate` `[1, H]` if there is one. Of a layer's shards, only the one with expert 0 adds it.
    ///
    /// # Errors
    /// If the shapes or devices disagree.
    pub fn shared(self, expert: Experts, gate: Option<Linear>) -> Result<Self> {
        let (hidden, beside) = (self.gate.dims().2, self.gate.stored());
        let dims = expert.up().dims();
        if (dims.0, dims.2) != (1, hidden) {
            bail!("{OP}: expected a shared expert with up of shape (1, _, {hidden}), got {dims:?}")
        }
        check_device(OP, "the shared expert", expert.up().stored(), beside)?;
        let gate =
            gate.map(|gate| projection("a shared gate", &gate, hidden, beside)).transpose()?;
        if let Some(rows) = gate.as_ref().map(|gate| gate.dims().1).filter(|&rows| rows != 1) {
            bail!("{OP}: expected a shared gate of shape [1, {hidden}], got [{rows}, {hidden}]")
        }
        Ok(Self { shared: Some((expert, gate)), ..self })
    }

    /// Projects `xs` `[.., H]` to F32 logits and routes them.
    ///
    /// # Errors
    /// If the shape, type or device of `xs` does not fit.
    pub fn route(&self, xs: &Tensor) -> Result<Routing> {
        self.router.route(&project(OP, &self.gate, xs)?)
    }

    /// The layer's output for a given `routing` `[.., k]`, shared expert included.
    ///
    /// # Errors
    /// If a shape, type or device does not fit.
    pub fn forward_routed(&self, xs: &Tensor, routing: &Routing) -> Result<Tensor> {
        let Some((expert, gate)) = self.shared.as_ref().filter(|_| self.experts.ids().contains(&0))
        else {
            return self.experts.forward(xs, routing);
        };
        let logits = gate.as_ref().map(|gate| project(OP, gate, xs)).transpose()?;
        self.experts.forward_with(xs, routing, Some((expert, logits.as_ref())))
    }

    /// The routed experts.
    pub fn experts(&self) -> &Experts {
        &self.experts
    }

    /// The same layer on `device`.
    ///
    /// # Errors
    /// If the copy fails.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let shared = self.shared.as_ref().map(|(expert, gate)| {
            let gate = gate.as_ref().map(|gate| gate.to_device(device)).transpose()?;
            Result::Ok((expert.to_device(device)?, gate))
        });
        Ok(Self {
            gate: self.gate.to_device(device)?,
            router: self.router.to_device(device)?,
            experts: self.experts.to_device(device)?,
            shared: shared.transpose()?,
        })
    }
}

impl Module for MoeLayer {
    fn forward(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward_routed(xs, &self.route(xs)?)
    }
}
