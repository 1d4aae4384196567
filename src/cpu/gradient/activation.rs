//! An expert's activation as a step of its own, forward and backward.

use super::{BLANK, PIECE, for_rows, read, spans};
use crate::cpu::activation::{activate, derivatives};
use crate::cpu::buffer::{Buffer, row_of};
use crate::cpu::simd::{LANES, Simd};
use crate::spec::ActivationSpec;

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
                let (is_gated, params) = (spec.gate.is_some(), spec.activation.params());
                for pair in pairs {
                    let row = |rows| row_of(buffers, rows, pair);
                    let (out, mut dot) = (out.strided(pair * spec.out_width(), 1), s.splat(0.0));
                    // SAFETY: each operand has a row for the pair, and this job alone its outputs.
                    unsafe {
                        let weight =
                            spec.weights.as_ref().map_or(1.0, |rows| row(rows).get(0)) as f32;
                        for (first, len) in spans(spec.width, PIECE) {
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
                                let (grad, [value, by_gate, by_up]) =
                                    (s.load(&grads[at]), derivatives(s, params, gate, up));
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
                            of_weights.strided(pair, 1).set(0, s.reduce_sum(dot));
                        }
                    }
                }
            },
        );
    });
}
