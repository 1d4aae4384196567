//! Quantised weights times unrounded activations: a chunk of a panel is decoded to f32 in L1, a
//! row to a lane, and multiplied by broadcast activations.

use super::unpack::{CodeClass, PanelBlock, Unpack};
use super::{Product, for_each_tile};
use crate::cpu::simd::{Lanes, Simd};
use crate::format::assert_quantised;

const CHUNK: usize = 256;
assert_quantised!(|format| CHUNK.is_multiple_of(format.block_len()), "a chunk is whole blocks");

/// # Safety
/// `product`'s panels of `U` are readable, and its `xs` are rows of `Inputs` in `InputEncoding::F32`.
#[inline(never)]
pub(super) unsafe fn multiply<S: Simd, U: Unpack>(s: S, product: Product, out: &mut [Lanes]) {
    out.fill(Lanes::ZERO);
    let (panels, xs) = (product.panels(), product.xs);
    let mut decoded = [Lanes::ZERO; CHUNK];
    for panel in 0..panels {
        for first in (0..product.k).step_by(CHUNK) {
            let decoded = &mut decoded[..CHUNK.min(product.k - first)];
            let start = panel * product.stride + first / U::FORMAT.block_len() * U::BYTES;
            // SAFETY: the caller's promise; the chunk is whole blocks of the panel.
            unsafe {
                decode::<S, U>(s, product.weights.add(start), decoded);
                for_each_tile!(xs.len(), S::PANEL_TOKENS, |T, token| {
                    tile::<S, T>(
                        s,
                        decoded,
                        (&xs[token..], first),
                        &mut out[token * panels + panel..],
                        panels,
                    );
                });
            }
        }
    }
}

/// # Safety
/// `decoded.len()` weights from `start` on are whole blocks of `U` within a panel.
pub(super) unsafe fn decode<S: Simd, U: Unpack>(s: S, start: *const u8, decoded: &mut [Lanes]) {
    s.run(
        #[inline(always)]
        move || {
            for (index, weights) in decoded.chunks_exact_mut(U::FORMAT.block_len()).enumerate() {
                // SAFETY: the caller's promise.
                let block = unsafe { PanelBlock::new(s, start.add(index * U::BYTES)) };
                let header = U::header(block);
                for (group, weights) in weights.chunks_exact_mut(U::CodeClass::GROUP).enumerate() {
                    let (scale, offset) = U::scale(s, &header, group);
                    for (word, weights) in
                        (group * U::CodeClass::GROUP / 4..).zip(weights.as_chunks_mut::<4>().0)
                    {
                        let codes = U::codes(block, word / 8, word % 8);
                        for (byte, lanes) in weights.iter_mut().enumerate() {
                            let code = s.to_float(s.and(s.shr(codes, 8 * byte), s.splat_int(255)));
                            s.store(lanes, s.mul_add(code, scale, offset));
                        }
                    }
                }
            }
        },
    );
}

/// Adds the products with the first `T` of `xs` to every `stride`-th vector of `out`.
///
/// # Safety
/// Each of `xs` has `decoded.len()` f32 from entry `first` on.
unsafe fn tile<S: Simd, const T: usize>(
    s: S,
    decoded: &[Lanes],
    (xs, first): (&[*const u8], usize),
    out: &mut [Lanes],
    stride: usize,
) {
    let xs: [_; T] = std::array::from_fn(|t| xs[t].cast::<f32>().wrapping_add(first));
    s.run(
        #[inline(always)]
        move || {
            let mut sums = [s.splat(0.0); T];
            for (index, weights) in decoded.iter().enumerate() {
                for t in 0..T {
                    // SAFETY: the caller's promise.
                    let x = unsafe { xs[t].add(index).read() };
                    sums[t] = s.mul_add(s.load(weights), s.splat(x), sums[t]);
                }
            }
            for t in 0..T {
                let total = s.add(s.load(&out[t * stride]), sums[t]);
                s.store(&mut out[t * stride], total);
            }
        },
    );
}
