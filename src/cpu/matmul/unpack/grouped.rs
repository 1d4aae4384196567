//! The unpackers of the grouped formats with integer codes: one for each width of code.

use super::{Codes, Header, Kept, PanelBlock, Unpack};
use crate::cpu::simd::{LANES, Simd};
use crate::format::Format;
use crate::format::description::Scalar;
use crate::format::grouped::GroupLayout;

/// Codes up to `MAX`, which is 15 or 255.
#[derive(Clone, Copy)]
pub(in crate::cpu::matmul) struct Integers<const MAX: u8>(pub GroupLayout);

#[inline(always)]
fn number<S: Simd>(b: PanelBlock<S>, scalar: Option<Scalar>, offset: usize) -> S::F {
    let s = b.s;
    match scalar {
        Some(Scalar::F16) => b.half(offset),
        Some(Scalar::BF16) => s.as_float(s.shl(s.widen_u16(b.field(offset)), 16)),
        _ => s.as_float(b.word(offset, 0)),
    }
}

impl<const MAX: u8> Unpack for Integers<MAX> {
    const FORMAT: Format = if MAX == 15 { Format::Int4G32F32Bias } else { Format::Int8G32F32Bias };
    type CodeClass = Codes<32, MAX>;
    type Header<S: Simd> = Header<S>;

    #[inline(always)]
    fn runs(self) -> usize {
        self.0.runs
    }

    #[inline(always)]
    fn bytes(self) -> usize {
        LANES * self.0.block_bytes
    }

    #[inline(always)]
    fn header<S: Simd>(self, b: PanelBlock<S>) -> Header<S> {
        let (s, GroupLayout { scale: scalar, header_bytes, .. }) = (b.s, self.0);
        let scale = number(b, scalar, 0);
        let offset = if self.0.has_zero_point {
            s.mul(scale, s.sub(s.splat(0.0), s.to_float(s.widen_u8(b.field(header_bytes - 1)))))
        } else {
            number(b, scalar, header_bytes / 2)
        };
        Header::new(s, scale, offset)
    }

    #[inline(always)]
    fn codes<S: Simd>(
        self,
        b: PanelBlock<S>,
        _: &Header<S>,
        run: usize,
        word: usize,
        _: &mut Kept<S>,
    ) -> S::I {
        if const { MAX == 15 } {
            b.nibbles(self.0.header_bytes + 16 * run, word)
        } else {
            b.word(self.0.header_bytes + 32 * run, word)
        }
    }

    #[inline(always)]
    fn scale<S: Simd>(
        self,
        _: PanelBlock<S>,
        header: &Header<S>,
        _: usize,
        _: usize,
    ) -> (S::F, S::F) {
        (header.scale, header.offset)
    }
}
