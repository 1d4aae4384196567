//! An expert's activation on vectors, and its derivatives.

use super::math;
use super::simd::Simd;
use crate::spec::{Activation, ActivationParams, ActivationShape, finite_cap};

/// Each activation takes only its own steps: the general [`ActivationParams`] would add some to every one.
#[inline(always)]
pub(super) fn activate<S: Simd>(
    s: S,
    activation: Activation,
    gate: S::F,
    up: Option<S::F>,
) -> S::F {
    let (mut gate, mut factor) = (gate, up.unwrap_or(gate));
    if let Activation::ClampedSilu { limit } | Activation::SwigluOai { limit, .. } = activation {
        gate = s.min(s.splat(limit as f32), gate);
        factor = math::clamp(s, factor, limit as f32);
    }
    let value = match activation {
        Activation::Silu | Activation::ClampedSilu { .. } => math::times_sigmoid(s, gate, gate),
        Activation::GeluTanh => {
            let cubic =
                s.mul_add(s.mul(gate, gate), s.splat(ActivationParams::GELU_BEND), s.splat(1.0));
            math::times_sigmoid(
                s,
                gate,
                s.mul(s.mul(gate, s.splat(ActivationParams::GELU_LINEAR)), cubic),
            )
        }
        Activation::Relu2 => {
            let positive = s.max(s.splat(0.0), gate);
            s.mul(positive, positive)
        }
        Activation::SwigluOai { alpha, .. } => {
            factor = s.add(factor, s.splat(1.0));
            math::times_sigmoid(s, gate, s.mul(gate, s.splat(alpha as f32)))
        }
        Activation::Gelu => s.mul(gate, math::normal(s, gate).0),
        Activation::SiluThenClamp { limit } => {
            factor = math::clamp(s, factor, limit as f32);
            s.min(s.splat(limit as f32), math::times_sigmoid(s, gate, gate))
        }
        Activation::Situ { gate_cap, up_cap } => {
            factor = math::softcap(s, factor, finite_cap(up_cap));
            math::times_sigmoid(s, math::softcap(s, gate, finite_cap(gate_cap)), gate)
        }
    };
    if up.is_some() { s.mul(value, factor) } else { value }
}

/// The activation, and its derivatives by `gate` and by `up`. A value on its limit counts as within.
#[inline(always)]
pub(super) fn derivatives<S: Simd>(
    s: S,
    params: ActivationParams,
    gate: S::F,
    up: Option<S::F>,
) -> [S::F; 3] {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let ActivationParams { shape, linear, cubic, gate_limit, up_limit, shift } = params;
    if shape == ActivationShape::SoftCapped {
        let ((g, by_g), sigmoid) = (capped(s, gate, gate_limit), math::times_sigmoid(s, one, gate));
        let value = s.mul(g, sigmoid);
        let slope = s.mul_add(value, s.sub(one, sigmoid), s.mul(by_g, sigmoid));
        let Some(up) = up else { return [value, slope, zero] };
        let (factor, by_u) = capped(s, up, up_limit);
        return [s.mul(value, factor), s.mul(slope, factor), s.mul(value, by_u)];
    }
    let g = s.min(s.splat(gate_limit), gate);
    let (value, slope) = if shape == ActivationShape::Relu2 {
        let positive = s.max(zero, g);
        (s.mul(positive, positive), s.add(positive, positive))
    } else if shape == ActivationShape::Gelu {
        let (share, density) = math::normal(s, g);
        (s.mul(g, share), s.mul_add(g, density, share))
    } else {
        let bend = s.mul(s.mul(g, s.splat(cubic)), g);
        let sigmoid = math::times_sigmoid(s, one, s.mul(g, s.add(bend, s.splat(linear))));
        let (value, rate) = (s.mul(g, sigmoid), s.mul_add(bend, s.splat(3.0), s.splat(linear)));
        (value, s.mul_add(s.mul(value, s.sub(one, sigmoid)), rate, sigmoid))
    };
    let slope = s.select(s.gt(gate, s.splat(gate_limit)), zero, slope);
    let Some(up) = up else { return [value, slope, zero] };
    let factor = s.add(math::clamp(s, up, up_limit), s.splat(shift));
    let by_up = s.select(s.gt(math::abs(s, up), s.splat(up_limit)), zero, value);
    [s.mul(value, factor), s.mul(slope, factor), by_up]
}

/// `cap * tanh(x / cap)`, and its derivative.
#[inline(always)]
fn capped<S: Simd>(s: S, x: S::F, cap: f32) -> (S::F, S::F) {
    let value = math::softcap(s, x, cap);
    let tanh = s.div(value, s.splat(cap));
    (value, s.sub(s.splat(1.0), s.mul(tanh, tanh)))
}
