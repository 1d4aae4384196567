//! The steps of a backward pass, and of the forward pass that keeps what it needs.
//!
//! Their operands come from a call that was validated, or are what earlier steps made of them.

use candle_core::DType;

use super::{Activation, Matrices, NonFinite, RouterSpec, Rows, SoftmaxSpec};

#[derive(Debug)]
pub(crate) enum GradientSpec {
    Softmax(SoftmaxGradientSpec),
    Router(RouterGradientSpec),
    Input(InputGradientSpec),
    Weight(WeightGradientSpec),
    Activation(ActivationSpec),
    SlotSum(SlotSumSpec),
}

impl GradientSpec {
    /// The type and element count of the result, and of a second one if there is one.
    pub fn outputs(&self) -> ((DType, usize), Option<(DType, usize)>) {
        let first = match self {
            Self::Softmax(spec) if spec.wanted.is_per_row() => (spec.out_dtype, spec.forward.rows),
            Self::Softmax(spec) => (spec.out_dtype, spec.forward.rows * spec.forward.len),
            Self::Router(spec) => (DType::F32, spec.forward.tokens * spec.forward.experts),
            Self::Input(spec) => (DType::F32, spec.pairs.tokens * spec.inputs * spec.weights.k),
            Self::Weight(spec) => (spec.out_dtype, spec.pairs.experts * spec.n * spec.k),
            Self::Activation(spec) => {
                let weights = spec.grads.as_ref().map(|_| (DType::F32, spec.pairs));
                return ((DType::F32, spec.pairs * spec.out_width()), weights);
            }
            Self::SlotSum(spec) => (spec.out_dtype, spec.pairs.tokens * spec.width),
        };
        (first, None)
    }
}

/// Which of a softmax's operands a gradient is for, in the order of the kernels' constants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SoftmaxOperand {
    Input,
    /// As if it had the input's shape.
    Mask,
    /// As if each row had its own, here and for sinks.
    Slopes,
    Sinks,
}

impl SoftmaxOperand {
    pub fn is_per_row(self) -> bool {
        matches!(self, Self::Slopes | Self::Sinks)
    }
}

/// An excluded entry, or one whose probability is 0, is a constant: it gets 0, and the gradient
/// that arrives for it is not used. So is every entry of a saturated row.
#[derive(Debug)]
pub(crate) struct SoftmaxGradientSpec {
    /// Its `out` also lays out a gradient that has the input's shape.
    pub forward: SoftmaxSpec,
    /// What `forward` gave, and the gradient of that.
    pub ys: Rows,
    pub grads: Rows,
    pub wanted: SoftmaxOperand,
    /// F64 exactly if the input is.
    pub out_dtype: DType,
}

impl SoftmaxGradientSpec {
    /// Whether a row without NaN needs more than `ys` and `grads`.
    pub fn needs_logits(&self) -> bool {
        self.forward.softcap.is_some()
            || self.forward.non_finite == NonFinite::Saturate
            || self.wanted == SoftmaxOperand::Sinks
    }
}

/// Gives the logits' gradient. A weight of 0 is a constant, and so are all the weights of a
/// softmax that a logit of `+inf` saturates.
#[derive(Debug)]
pub(crate) struct RouterGradientSpec {
    pub forward: RouterSpec,
    /// What `forward` gave, and the gradient of its weights.
    pub weights: Rows,
    pub ids: Rows,
    pub grads: Rows,
}

/// The matrix that each pair picks. A pair is one slot of one token; one whose id is out of range
/// adds nothing to any sum, whatever its rows hold.
#[derive(Debug)]
pub(crate) struct Pairs {
    /// `tokens` rows of `slots` ids. `None` is one slot that picks matrix 0.
    pub ids: Option<Rows>,
    pub tokens: usize,
    pub slots: usize,
    pub first_id: u32,
    pub experts: usize,
}

/// `per_token` rows for each token, which its slots take in turn.
#[derive(Debug)]
pub(crate) struct PairRows {
    pub rows: Rows,
    pub per_token: usize,
}

/// `out[t, c] = Σ scale[e] * W[e]ᵀ · grads[t, s]`, over the slots with `s % inputs = c`.
#[derive(Debug)]
pub(crate) struct InputGradientSpec {
    pub weights: Matrices,
    pub pairs: Pairs,
    pub grads: PairRows,
    pub inputs: usize,
}

/// `out[e] = scale[e] * Σ grads[t, s] ⊗ xs[t, s]`, `[n, k]`, over the pairs that picked `e`.
#[derive(Debug)]
pub(crate) struct WeightGradientSpec {
    pub pairs: Pairs,
    pub grads: PairRows,
    pub xs: PairRows,
    pub n: usize,
    pub k: usize,
    /// F32: one row of adjacent entries, one for each expert.
    pub scale: Option<Rows>,
    pub out_dtype: DType,
}

/// `out[p] = weights[p] * activation(gate[p], up[p])`. With `grads`, the gradient of that, it gives
/// the gradients of gate and up side by side, and then those of the weights. All rows are F32.
#[derive(Debug)]
pub(crate) struct ActivationSpec {
    pub activation: Activation,
    pub pairs: usize,
    pub width: usize,
    pub gate: Option<Rows>,
    pub up: Rows,
    /// A row of one entry for each pair.
    pub weights: Option<Rows>,
    pub grads: Option<Rows>,
}

impl ActivationSpec {
    pub fn out_width(&self) -> usize {
        if self.grads.is_some() && self.gate.is_some() { 2 * self.width } else { self.width }
    }
}

/// `out[t] = Σ weights[t, s] * terms[t, s]`, in slot order.
#[derive(Debug)]
pub(crate) struct SlotSumSpec {
    pub pairs: Pairs,
    /// F32: a row for each pair.
    pub terms: Rows,
    pub width: usize,
    /// `tokens` rows of `slots` entries.
    pub weights: Option<Rows>,
    pub out_dtype: DType,
}
