//! The activations, and the one formula that kernels compute them by.

use candle_core::{Result, bail};

use super::check_finite;

/// What an expert computes from its gate projection `g` and its up projection `u`.
///
/// An ungated expert applies the part that depends on `g` alone to its up projection.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `g * sigmoid(g) * u`.
    #[default]
    Silu,
    /// GELU in its tanh form, times `u`.
    GeluTanh,
    /// `max(g, 0)² * u`.
    Relu2,
    /// `silu(min(g, limit)) * clamp(u, -limit, limit)`.
    ClampedSilu {
        /// Positive.
        limit: f64,
    },
    /// gpt-oss's: with `g` and `u` limited as in `ClampedSilu`, `g * sigmoid(alpha * g) * (u + 1)`.
    SwigluOai {
        /// Finite.
        alpha: f64,
        /// Positive.
        limit: f64,
    },
}

impl Activation {
    pub(crate) fn check(self, op: &str) -> Result<()> {
        if let Self::SwigluOai { alpha, .. } = self {
            check_finite(op, "activation alpha", alpha)?;
        }
        match self {
            Self::ClampedSilu { limit } | Self::SwigluOai { limit, .. }
                if limit.is_nan() || limit <= 0.0 =>
            {
                bail!("{op}: expected a positive activation limit, got {limit}")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn params(self) -> ActivationParams {
        let silu = ActivationParams { linear: 1.0, cubic: 0.0, limit: f32::INFINITY, shift: 0.0 };
        match self {
            Self::Silu | Self::Relu2 => silu,
            Self::GeluTanh => ActivationParams {
                linear: ActivationParams::GELU_LINEAR,
                cubic: ActivationParams::GELU_LINEAR * ActivationParams::GELU_BEND,
                ..silu
            },
            Self::ClampedSilu { limit } => ActivationParams { limit: limit as f32, ..silu },
            Self::SwigluOai { alpha, limit } => {
                ActivationParams { linear: alpha as f32, limit: limit as f32, shift: 1.0, ..silu }
            }
        }
    }
}

/// Every activation but `Relu2` is `g * sigmoid(g * (linear + cubic * g²)) * (u + shift)`, with `g`
/// and `|u|` at most `limit`.
#[derive(Clone, Copy)]
pub(crate) struct ActivationParams {
    pub linear: f32,
    pub cubic: f32,
    pub limit: f32,
    pub shift: f32,
}

impl ActivationParams {
    /// GELU's `linear`: twice the root of 2 / π, since `(1 + tanh(z)) / 2` is `sigmoid(2z)`.
    pub const GELU_LINEAR: f32 = 1.595_769_2;
    /// GELU's `cubic` over its `linear`.
    pub const GELU_BEND: f32 = 0.044715;
}
