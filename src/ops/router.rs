//! The fused router: from logits to each token's experts and weights.

use candle_core::{Device, Result, Tensor, bail};

use super::backward::{self, node::Value};
use super::call::Call;
use crate::spec::{
    FLOAT_TYPES, GroupScore, Groups, ID_TYPES, Operands, RouterOptions, RouterSpec, Scoring, Spec,
    TokenLookup, check_device, check_dims, check_dtype,
};

/// Scores experts, picks the best k for each token and weighs them, in one kernel.
///
/// Ids are distinct, in range and best first; a tie goes to the lower id. Weights are always
/// finite. A NaN logit counts as `-inf`, and a row of only `-inf` gives ids `0..k` with zero weights.
///
/// A row may have up to 2^20 logits, so this is also a top-k over a vocabulary, for any k.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// let logits = Tensor::new(&[[1f32, 3., 0., 3.]], &Device::Cpu)?;
/// let routing = candle_moe_ops::Router::top_k(2).route(&logits)?;
/// assert_eq!(routing.ids().to_vec2::<u32>()?, [[1, 3]]);
/// assert_eq!(routing.weights().to_vec2::<f32>()?, [[0.5, 0.5]]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Router(RouterOptions);

impl Router {
    /// Picks `k` experts by softmax scores, and renormalises their weights to sum to 1.
    pub fn top_k(k: usize) -> Self {
        Self(RouterOptions {
            k,
            scoring: Scoring::Softmax,
            renormalize: true,
            bias: None,
            groups: None,
            scale: 1.0,
            sparsemixer_jitter: None,
        })
    }

    /// PhiMoE's sparsemixer, as at inference: it picks the best two logits in turn.
    ///
    /// The weight of a pick with logit `m` is its softmax share among those logits `s`, not picked
    /// before, for which `(m - s) / max(|s|, m)` is at most `2 * jitter`. The only other option
    /// that it takes is [`scale`](Self::scale).
    pub fn sparsemixer(jitter: f64) -> Self {
        Self(RouterOptions {
            sparsemixer_jitter: Some(jitter),
            ..Self::top_k(2).renormalize(false).0
        })
    }

    /// Chooses how logits become scores.
    pub fn scoring(mut self, scoring: Scoring) -> Self {
        self.0.scoring = scoring;
        self
    }

    /// Whether the picked scores are divided by their sum.
    pub fn renormalize(mut self, renormalize: bool) -> Self {
        self.0.renormalize = renormalize;
        self
    }

    /// Adds `bias` `[E]` to the scores when picking. The weights do not include it, so it has no
    /// gradient.
    pub fn selection_bias(mut self, bias: &Tensor) -> Self {
        self.0.bias = Some(bias.clone());
        self
    }

    /// Splits the experts into `count` equal runs and picks only from the best `keep` of them.
    pub fn groups(mut self, count: usize, keep: usize, score: GroupScore) -> Self {
        self.0.groups = Some(Groups { count, keep, score });
        self
    }

    /// Multiplies the weights by a finite `scale`, last.
    pub fn scale(mut self, scale: f64) -> Self {
        self.0.scale = scale;
        self
    }

    /// Routes float logits `[.., E]` to F32 weights and U32 ids, both `[.., k]`.
    ///
    /// # Errors
    /// If k is 0 or exceeds the experts in the kept groups, the groups do not divide E, E exceeds
    /// 2^20, or a type, shape or device does not fit.
    pub fn route(&self, logits: &Tensor) -> Result<Routing> {
        self.route_by(logits, None)
    }

    /// [`route`](Self::route), where a `lookup` with a token id for each row gives the experts.
    pub(crate) fn route_by(&self, logits: &Tensor, lookup: Option<TokenLookup>) -> Result<Routing> {
        let mut operands = Operands::new("router", logits);
        let mut spec = RouterSpec::new(&mut operands, &self.0, logits)?;
        lookup.iter().try_for_each(|lookup| spec.look_up(&mut operands, lookup))?;
        let mut dims = logits.dims().to_vec();
        dims[logits.rank() - 1] = self.0.k;
        let call = Call::new(Spec::Router(spec), operands, dims[..].into());
        let (weights, ids) = if logits.track_op() {
            let (weights, ids) = (Value::of(&call)?, call.second(dims.into())?);
            (backward::router::track(weights, (self.0.clone(), lookup), logits, ids.clone())?, ids)
        } else {
            (call.run()?, call.second(dims.into())?)
        };
        Ok(Routing { weights, ids, logits: Some(logits.clone()) })
    }

    /// Checks that this router can route logits for `experts` experts on `beside`'s device.
    pub(crate) fn check(&self, op: &str, experts: usize, beside: &Tensor) -> Result<()> {
        self.0.check(op, experts)?;
        self.0.bias.iter().try_for_each(|bias| check_device(op, "the selection bias", bias, beside))
    }

    pub(crate) fn check_table(&self, op: &str, table: &Tensor) -> Result<()> {
        self.0.check_table(op, table)
    }

    pub(crate) fn to_device(&self, device: &Device) -> Result<Self> {
        let bias = self.0.bias.as_ref().map(|bias| bias.to_device(device)).transpose()?;
        Ok(Self(RouterOptions { bias, ..self.0.clone() }))
    }
}

/// Which experts each token goes to, and with what weights.
#[derive(Clone, Debug)]
pub struct Routing {
    weights: Tensor,
    ids: Tensor,
    logits: Option<Tensor>,
}

impl Routing {
    /// A routing from a router of your own: float `weights` and U32, I32 or I64 `ids`, both
    /// `[.., k]`. Ids may repeat, and one that is out of range adds nothing.
    ///
    /// # Errors
    /// If the two differ in shape or device, or a type does not fit.
    pub fn new(weights: Tensor, ids: Tensor) -> Result<Self> {
        let op = "Routing::new";
        check_dtype(op, "weights", &weights, FLOAT_TYPES)?;
        check_dtype(op, "ids", &ids, ID_TYPES)?;
        check_dims(op, "ids", &ids, weights.dims())?;
        check_device(op, "ids", &ids, &weights)?;
        if weights.rank() == 0 {
            bail!("{op}: expected weights and ids of shape [.., k], got scalars")
        }
        Ok(Self { weights, ids: ids.detach(), logits: None })
    }

    /// `[.., k]`; F32 when it comes from [`Router::route`].
    pub fn weights(&self) -> &Tensor {
        &self.weights
    }

    /// `[.., k]`; U32 when it comes from [`Router::route`].
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    /// What [`Router::route`] was given; `None` after [`Routing::new`].
    pub fn logits(&self) -> Option<&Tensor> {
        self.logits.as_ref()
    }

    /// How many experts the router chose from, if that is known.
    pub(crate) fn choices(&self) -> Option<usize> {
        self.logits.as_ref()?.dims().last().copied()
    }
}
