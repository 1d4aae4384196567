//! An expert's activation as a step of its own, and its derivatives.

use super::{BLANK, PIECE, for_rows, read, runs};
use crate::cpu::buffer::{Buffer, row_of};
use crate::cpu::experts::activate;
use crate::cpu::math;
use crate::cpu::simd::{LANES, Simd};
use crate::spec::{Activation, ActivationSpec, Curve};

/// # Safety
/// `buffers` are the live storages of `spec`. The outputs are writable, of the spec's sizes, and no
/// one else uses them.
pub(super) unsafe fn run<S: Simd>(
    s: S,
    spec: &ActivationSpec,
    buffers: &[Buffer],
    out: Buffer,
    of_weights: Option<Buffer>,
) {
    for_rows(spec.pairs, spec.width, &|pairs| {
        s.run(
            #[inline(always)]
            || {
                let [mut gates, mut ups, mut grads] = [BLANK; 3];
                let (is_gated, curve) = (spec.gate.is_some(), spec.activation.curve());
                for pair in pairs {
                    let row = |rows| row_of(buffers, rows, pair);
                    let (out, mut dot) = (out.run(pair * spec.out_width(), 1), s.splat(0.0));
                    // SAFETY: each operand has a row for the pair, and this job alone its outputs.
                    unsafe {
                        let weight =
                            spec.weights.as_ref().map_or(1.0, |rows| row(rows).get(0)) as f32;
                        for (first, len) in runs(spec.width, PIECE) {
                            read(
                                s,
                                row(spec.gate.as_ref().unwrap_or(&spec.up)),
                                (first, len),
                                0.0,
                                &mut gates,
                            );
                            read(s, row(&spec.up), (first, len), 0.0, &mut ups);
                            if let Some(rows) = &spec.grads {
                                read(s, row(rows), (first, len), 0.0, &mut grads);
                            }
                            for at in 0..len.div_ceil(LANES) {
                                let (gate, up) =
                                    (s.load(&gates[at]), is_gated.then_some(s.load(&ups[at])));
                                if spec.grads.is_none() {
                                    s.store(&mut gates[at], activate(s, spec.activation, gate, up));
                                    continue;
                                }
                                let (grad, [value, by_gate, by_up]) = (
                                    s.load(&grads[at]),
                                    derivatives(s, (spec.activation, curve), gate, up),
                                );
                                dot = s.mul_add(grad, value, dot);
                                s.store(&mut gates[at], s.mul(grad, by_gate));
                                s.store(&mut ups[at], s.mul(grad, by_up));
                            }
                            out.skip(first).write(s, len, &gates, weight);
                            if is_gated && spec.grads.is_some() {
                                out.skip(spec.width + first).write(s, len, &ups, weight);
                            }
                        }
                        if let Some(of_weights) = of_weights {
                            of_weights.run(pair, 1).set(0, s.reduce_sum(dot));
                        }
                    }
                }
            },
        );
    });
}

/// The activation, and its derivatives by `gate` and by `up`. A value on its limit counts as within.
#[inline(always)]
fn derivatives<S: Simd>(
    s: S,
    (activation, curve): (Activation, Curve),
    gate: S::F,
    up: Option<S::F>,
) -> [S::F; 3] {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let Curve { linear, cubic, limit, shift } = curve;
    let g = s.min(s.splat(limit), gate);
    let (value, slope) = if activation == Activation::Relu2 {
        let positive = s.max(zero, g);
        (s.mul(positive, positive), s.add(positive, positive))
    } else {
        let bend = s.mul(s.mul(g, s.splat(cubic)), g);
        let sigmoid = math::times_sigmoid(s, one, s.mul(g, s.add(bend, s.splat(linear))));
        let (value, rate) = (s.mul(g, sigmoid), s.mul_add(bend, s.splat(3.0), s.splat(linear)));
        (value, s.mul_add(s.mul(value, s.sub(one, sigmoid)), rate, sigmoid))
    };
    let slope = s.select(s.gt(gate, s.splat(limit)), zero, slope);
    let Some(up) = up else { return [value, slope, zero] };
    let factor = s.add(math::clamp(s, up, limit), s.splat(shift));
    let by_up = s.select(s.gt(math::abs(s, up), s.splat(limit)), zero, value);
    [s.mul(value, factor), s.mul(slope, factor), by_up]
}
