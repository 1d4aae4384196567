//! The weighted sum of a token's slots.

use super::{BLANK, PIECE, for_rows, held_by, read, spans};
use crate::cpu::buffer::{Buffer, row_of};
use crate::cpu::simd::Simd;
use crate::spec::SlotSumSpec;

/// # Safety
/// `buffers` are the live storages of `spec`. `out` is writable, of the spec's size, and no one
/// else uses it.
pub(super) unsafe fn run<S: Simd>(s: S, spec: &SlotSumSpec, buffers: &[Buffer], out: Buffer) {
    let (pairs, width) = (&spec.pairs, spec.width);
    // SAFETY: the ids and the weights have an entry for each slot of each token.
    let weight_of = |token: usize, slot: usize| unsafe {
        let id = pairs.ids.as_ref().map(|ids| row_of(buffers, ids, token).id(slot));
        let is_valid = id.is_none_or(|id| held_by(pairs).expert(id).is_some());
        let weight = spec.weights.as_ref().map(|rows| row_of(buffers, rows, token).get(slot));
        is_valid.then_some(weight.unwrap_or(1.0) as f32)
    };
    for_rows(pairs.tokens, pairs.slots * width, &|tokens| {
        s.run(
            #[inline(always)]
            || {
                let mut terms = BLANK;
                for token in tokens {
                    for (first, len) in spans(width, PIECE) {
                        let mut sums = BLANK;
                        for slot in 0..pairs.slots {
                            let Some(weight) = weight_of(token, slot) else { continue };
                            let row = row_of(buffers, &spec.terms, token * pairs.slots + slot);
                            // SAFETY: each pair has a row of `width` terms.
                            let terms = unsafe { read(s, row, (first, len), 0.0, &mut terms) };
                            for (sum, term) in sums.iter_mut().zip(terms) {
                                s.store(sum, s.mul_add(s.load(term), s.splat(weight), s.load(sum)));
                            }
                        }
                        // SAFETY: the caller's promise; this job alone has the token.
                        unsafe { out.strided(token * width + first, 1).write(s, len, &sums, 1.0) };
                    }
                }
            },
        );
    });
}
