//! A set of expert MLPs, fused into two passes.

use candle_core::{Device, Result, Tensor, bail};

use super::call::{Call, refuse_gradients};
use super::router::Routing;
use super::weights::ExpertWeights;
use crate::spec::{Activation, ExpertsSpec, Mlp, Operands, Shared, Spec, check_device};

/// E experts, each `down(activation(gate(x)) * up(x))`, and the weighted sum of their outputs.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// use candle_moe_ops::{ExpertWeights, Experts, Format, Router};
/// let random = |dims: &[usize]| Tensor::randn(0f32, 0.1, dims, &Device::Cpu);
/// let gate_up = ExpertWeights::quantize(&random(&[8, 64, 96])?, Format::Q8_0)?;
/// let down = ExpertWeights::quantize(&random(&[8, 96, 32])?, Format::Q4_0)?;
/// let routing = Router::top_k(2).route(&random(&[5, 8])?)?;
/// let ys = Experts::from_fused(gate_up, down)?.forward(&random(&[5, 96])?, &routing)?;
/// assert_eq!(ys.dims(), [5, 96]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Experts {
    gate: Option<ExpertWeights>,
    up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    first_id: u32,
    weigh_input: bool,
}

/// One expert for every token, and the F32 logits `[.., 1]` whose sigmoid weighs it.
pub(crate) type SharedExpert<'a> = (&'a Experts, Option<&'a Tensor>);

impl Experts {
    /// Gated experts from `gate` and `up` `[E, F, H]` and `down` `[E, H, F]`, each in any format.
    ///
    /// # Errors
    /// If the shapes or devices disagree.
    pub fn new(gate: ExpertWeights, up: ExpertWeights, down: ExpertWeights) -> Result<Self> {
        if gate.dims() != up.dims() {
            bail!(
                "Experts: expected gate to have up's shape {:?}, got {:?}",
                up.dims(),
                gate.dims()
            )
        }
        check_device("Experts", "gate", gate.stored(), up.stored())?;
        Ok(Self { gate: Some(gate), ..Self::ungated(up, down)? })
    }

    /// Gated experts from `gate_up` `[E, 2F, H]`, gate rows first, and `down` `[E, H, F]`.
    ///
    /// # Errors
    /// If the shapes or devices disagree.
    pub fn from_fused(gate_up: ExpertWeights, down: ExpertWeights) -> Result<Self> {
        let (experts, hidden, width) = down.dims();
        if gate_up.dims() != (experts, 2 * width, hidden) {
            bail!(
                "Experts: expected gate_up of shape {:?} for down {:?}, got {:?}",
                (experts, 2 * width, hidden),
                down.dims(),
                gate_up.dims()
            )
        }
        Self::new(gate_up.rows(0, width)?, gate_up.rows(width, width)?, down)
    }

    /// Experts that compute `down(activation(up(x)))`.
    ///
    /// # Errors
    /// If the shapes or devices disagree.
    pub fn ungated(up: ExpertWeights, down: ExpertWeights) -> Result<Self> {
        let (experts, width, hidden) = up.dims();
        if down.dims() != (experts, hidden, width) {
            bail!(
                "Experts: expected down of shape {:?} for up {:?}, got {:?}",
                (experts, hidden, width),
                up.dims(),
                down.dims()
            )
        }
        check_device("Experts", "down", down.stored(), up.stored())?;
        let activation = Activation::default();
        Ok(Self { gate: None, up, down, activation, first_id: 0, weigh_input: false })
    }

    /// Replaces the default, SiLU.
    #[must_use]
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// `len` of these experts from the `first` on, sharing their storage. They keep their ids, and
    /// other ids add zero, so the outputs of shards that cover a set sum to the set's.
    ///
    /// # Errors
    /// If the range passes the last expert.
    pub fn shard(&self, first: usize, len: usize) -> Result<Self> {
        let shard = self.map(|weights| weights.narrow(first, len))?;
        match u32::try_from(first).ok().and_then(|first| self.first_id.checked_add(first)) {
            Some(first_id) => Ok(shard.first_id(first_id)),
            None => {
                bail!("Experts::shard: expected ids that fit U32, got {} + {first}", self.first_id)
            }
        }
    }

    /// Gives the first of these experts the id `id`, for a shard that was loaded on its own.
    #[must_use]
    pub fn first_id(self, id: u32) -> Self {
        Self { first_id: id, ..self }
    }

    /// The same experts on `device`.
    ///
    /// # Errors
    /// If the copy fails.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        self.map(|weights| weights.to_device(device))
    }

    /// Sends each token of `xs` `[.., H]` through the experts that `routing` `[.., k]` picks, and
    /// sums their weighted outputs. The result has the shape and type of `xs`: F32, F16 or BF16.
    ///
    /// # Errors
    /// If a shape, type, device or activation parameter does not fit.
    pub fn forward(&self, xs: &Tensor, routing: &Routing) -> Result<Tensor> {
        self.forward_with(xs, routing, None)
    }

    /// [`forward`](Self::forward), plus a shared expert of the same hidden size.
    pub(crate) fn forward_with(
        &self,
        xs: &Tensor,
        routing: &Routing,
        shared: Option<SharedExpert>,
    ) -> Result<Tensor> {
        let sets = [self].into_iter().chain(shared.map(|shared| shared.0));
        let weights = sets.flat_map(Self::projections).flat_map(ExpertWeights::tensors);
        let inputs = [xs, routing.weights()].into_iter().chain(shared.and_then(|shared| shared.1));
        refuse_gradients("Experts", weights.chain(inputs))?;

        let mut operands = Operands::new("Experts", xs);
        let routed = self.mlp(&mut operands)?;
        let mut spec =
            ExpertsSpec::new(&mut operands, routed, xs, routing.weights(), routing.ids())?;
        (spec.first_id, spec.weigh_input) = (self.first_id, self.weigh_input);
        if let Some((expert, logits)) = shared {
            let logits = operands.optional_rows("the shared expert's gate", logits)?;
            spec.shared = Some(Shared { mlp: expert.mlp(&mut operands)?, logits });
        }
        Call::new(Spec::Experts(Box::new(spec)), operands, xs.shape().clone()).run()
    }

    /// Makes routing weights multiply an expert's input, as in Llama 4, and not its output.
    pub(crate) fn weigh_input(self) -> Self {
        Self { weigh_input: true, ..self }
    }

    /// The ids that these experts answer to.
    pub(crate) fn ids(&self) -> std::ops::Range<usize> {
        self.first_id as usize..self.first_id as usize + self.up.dims().0
    }

    pub(crate) fn up(&self) -> &ExpertWeights {
        &self.up
    }

    fn projections(&self) -> impl Iterator<Item = &ExpertWeights> {
        self.gate.iter().chain([&self.up, &self.down])
    }

    fn map(&self, change: impl Fn(&ExpertWeights) -> Result<ExpertWeights>) -> Result<Self> {
        let gate = self.gate.as_ref().map(&change).transpose()?;
        Ok(Self { gate, up: change(&self.up)?, down: change(&self.down)?, ..*self })
    }

    fn mlp(&self, operands: &mut Operands) -> Result<Mlp> {
        self.activation.check(operands.op)?;
        Ok(Mlp {
            gate: self.gate.as_ref().map(|gate| gate.matrices(operands)).transpose()?,
            up: self.up.matrices(operands)?,
            down: self.down.matrices(operands)?,
            activation: self.activation,
        })
    }
}
