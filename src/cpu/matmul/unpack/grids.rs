//! The unpacker of the IQ1, IQ2 and IQ3 formats, which follows their [`Grid`].
//!
//! Its cost is the look-ups, which are scalar loads: gather instructions are no faster on most
//! CPUs. An entry of eight weights is one word, so it serves two words of codes.

use std::mem::MaybeUninit;

use super::{
    Codes, Kept, PanelBlock, Unpack, byte_bits, code_table, level_step, max_code, zero_code,
};
use crate::cpu::simd::{LANES, Simd};
use crate::format::description::{self, Bits, Grid};
use crate::format::{Format, RUN_LEN};

/// Runs in a block.
const RUNS: usize = 8;
/// The bit of each nibble that a sign sets.
const SIGN_BITS: i32 = 0x8888_8888_u32 as i32;

/// One run of a block, from the block's first word on.
#[derive(Clone, Copy)]
struct GridRun<S> {
    b: PanelBlock<S>,
    words: usize,
    run: usize,
}

impl<S: Simd> GridRun<S> {
    /// Item `item` of `bits`, moved up by `to` bits.
    #[inline(always)]
    fn item(self, bits: Bits, item: usize, to: usize) -> S::I {
        let (s, place) = (self.b.s, bits.of_run(self.run));
        let items = s.shr(self.b.word(self.words, place / 32), place % 32);
        let moved = match (item * bits.item).checked_sub(to) {
            Some(down) => s.shr(items, down),
            None => s.shl(items, to - item * bits.item),
        };
        s.and(moved, s.splat_int(((u32::MAX >> (32 - bits.width)) << to) as i32))
    }

    /// The offset in the block of each row's low byte of index number `item`.
    #[inline(always)]
    fn low(self, grid: &Grid, item: usize) -> usize {
        self.words + grid.low.of_run(self.run) / 8 + item
    }

    /// Joins the two parts of each of the run's indices.
    #[inline(always)]
    fn write_indices(self, grid: &Grid, indices: &mut [MaybeUninit<[u16; LANES]>; 8]) {
        let (count, Bits { item: step, width, .. }) = (RUN_LEN / grid.entry_len, grid.high);
        let all = Bits { width: (count - 1) * step + width, ..grid.high };
        let high = self.b.s.narrow_u16(self.item(all, 0, 0));
        for (item, indices) in indices[..count].iter_mut().enumerate() {
            let (low, mut joined): ([u8; LANES], _) = (self.b.field(self.low(grid, item)), high);
            for (index, low) in joined.iter_mut().zip(low) {
                *index = (*index >> (item * step) & ((1 << width) - 1)) << 8 | u16::from(low);
            }
            indices.write(joined);
        }
    }

    /// The entries of each row's index number `item`.
    #[inline(always)]
    fn entries(self, grid: &Grid, header: &GridHeader<S>, item: usize) -> S::I {
        // SAFETY: low bytes are in the block, whose fields are aligned, and the completed header has
        // any longer indices. `unpackers!` asserts that every index has an entry.
        unsafe {
            match grid.high.width {
                0 => gather::<S, 8>(
                    self.b.s,
                    grid.entries,
                    self.b.address(self.low(grid, item)).cast(),
                ),
                _ => gather::<S, 16>(
                    self.b.s,
                    grid.entries,
                    header.indices[self.run % RUNS][item].as_ptr().cast(),
                ),
            }
        }
    }
}

/// The entries of 16 indices of `BITS` bits.
///
/// # Safety
/// The indices are readable and aligned, and each has an entry.
#[inline(always)]
unsafe fn gather<S: Simd, const BITS: usize>(s: S, entries: &[u32], indices: *const u32) -> S::I {
    let mut found = [0; LANES];
    // SAFETY: the caller's promise. Loads are the limit, and a volatile one is not split into one
    // for each index.
    unsafe {
        for (word, found) in found.chunks_exact_mut(32 / BITS).enumerate() {
            let word = indices.add(word).read_volatile();
            for (place, found) in found.iter_mut().enumerate() {
                *found =
                    *entries.get_unchecked((word >> (BITS * place) & ((1 << BITS) - 1)) as usize);
            }
        }
        s.read_int(found.as_ptr().cast())
    }
}

/// A block's scale, and each run's indices if they have more than eight bits. Those are joined a
/// block at a time, since a load waits long for a vector that has just been stored.
#[repr(C, align(64))]
pub(in crate::cpu::matmul) struct GridHeader<S: Simd> {
    indices: [[MaybeUninit<[u16; LANES]>; 8]; RUNS],
    scale: S::F,
}

/// A format with a grid.
pub(in crate::cpu::matmul) trait Gridded: Copy {
    const GRID_FORMAT: Format;
    type Class: super::CodeClass;

    const GRID: &Grid = match Self::GRID_FORMAT.codes() {
        description::Codes::Grid(grid) => grid,
        _ => panic!("the format has no grid"),
    };
    /// IQ1_M has no leading scale.
    const WORDS: usize = if matches!(Self::GRID_FORMAT, Format::IQ1M) { 0 } else { 2 };
    /// IQ1_S lowers a run as a whole, which its offset can do.
    const LOWERS_CODES: bool = Self::GRID.lowered.item != 0;
}

impl<G: Gridded> Unpack for G {
    const FORMAT: Format = G::GRID_FORMAT;
    type CodeClass = G::Class;
    type Header<S: Simd> = GridHeader<S>;

    const UNROLLS: bool = false;
    const DIRECT_TOKENS: usize = 1;

    #[inline(always)]
    fn header<S: Simd>(self, b: PanelBlock<S>) -> GridHeader<S> {
        let s = b.s;
        let scale = if const { G::WORDS == 0 } {
            let first = s.and(s.shr(b.word(48, 0), 12), s.splat_int(0x000f_000f));
            let nibbles = s.or(first, s.and(s.shr(b.word(48, 1), 4), s.splat_int(0x0f00_0f00)));
            let bits = s.and(s.or(nibbles, s.shr(nibbles, 12)), s.splat_int(0xffff));
            s.widen_f16(s.narrow_u16(bits))
        } else {
            b.half(0)
        };
        let unit = const { G::GRID.unit * level_step(G::FORMAT) as f32 };
        GridHeader {
            indices: [[MaybeUninit::uninit(); 8]; RUNS],
            scale: s.mul(scale, s.splat(unit)),
        }
    }

    #[inline(always)]
    fn complete<S: Simd>(self, b: PanelBlock<S>, header: &mut GridHeader<S>) {
        if const { G::GRID.high.width != 0 } {
            for (run, indices) in header.indices.iter_mut().enumerate() {
                GridRun { b, words: G::WORDS, run }.write_indices(const { G::GRID }, indices);
            }
        }
    }

    #[inline(always)]
    fn codes<S: Simd>(
        self,
        b: PanelBlock<S>,
        header: &GridHeader<S>,
        run: usize,
        word: usize,
        kept: &mut Kept<S>,
    ) -> S::I {
        let (s, grid, run) = (b.s, const { G::GRID }, GridRun { b, words: G::WORDS, run });
        let ([signs, nibbles], eight, is_first) = (kept, word / 2, word.is_multiple_of(2));
        if const { G::GRID.signs.width != 0 } && word == 0 {
            *signs = b.word(G::WORDS, grid.signs.of_run(run.run) / 32);
            if const { G::GRID.signs.width == 28 } {
                *signs = s.xor(s.and(*signs, s.splat_int(0x0fff_ffff)), s.shl(*signs, 4));
            }
        }
        let codes = if const { G::GRID.entry_len == 4 } {
            let signs = if is_first { s.shl(*signs, 3 - eight) } else { s.shr(*signs, 1 + eight) };
            s.or(run.entries(grid, header, word), s.and(signs, s.splat_int(0x0808_0808)))
        } else if is_first {
            *nibbles = run.entries(grid, header, eight);
            if const { G::GRID.signs.width != 0 } {
                *nibbles = s.or(*nibbles, s.and(s.shl(*signs, 3 - eight), s.splat_int(SIGN_BITS)));
            } else if const { G::LOWERS_CODES } {
                let raised = s.add_int(run.item(grid.lowered, eight, 0), s.splat_int(-1));
                *nibbles = s.or(*nibbles, s.and(raised, s.splat_int(0x1111_1111)));
            }
            byte_bits(s, *nibbles, 0, 4)
        } else {
            byte_bits(s, *nibbles, 4, 4)
        };
        // Without signs, the levels rise evenly with the codes.
        if const { G::GRID.signs.width == 0 } {
            return codes;
        }
        s.lookup(const { code_table(G::FORMAT) }, codes)
    }

    #[inline(always)]
    fn scale<S: Simd>(
        self,
        b: PanelBlock<S>,
        header: &GridHeader<S>,
        run: usize,
        group: usize,
    ) -> (S::F, S::F) {
        let (s, grid, run) = (b.s, const { G::GRID }, GridRun { b, words: G::WORDS, run });
        let doubled = s.to_float(run.item(grid.scales, group, 1));
        let scale = s.mul_add(doubled, header.scale, header.scale);
        let zero = const { zero_code(G::FORMAT) as f32 / level_step(G::FORMAT) as f32 };
        let shift = if const { G::GRID.lowered.width != 0 && !G::LOWERS_CODES } {
            s.sub(s.splat(1.0 - zero), s.to_float(run.item(grid.lowered, 0, 0)))
        } else {
            s.splat(-zero)
        };
        (scale, s.mul(scale, shift))
    }
}

macro_rules! unpackers {
    ($($name:ident)*) => {$(
        #[derive(Clone, Copy)]
        #[allow(clippy::upper_case_acronyms, reason = "named as in `Format`")]
        pub(in crate::cpu::matmul) struct $name;

        impl Gridded for $name {
            const GRID_FORMAT: Format = Format::$name;
            type Class = Codes<{ Format::$name.group_len() }, { max_code(Format::$name) }>;
        }

        const _: () = assert!($name::GRID.entries.len() == 256 << $name::GRID.high.width);
        const _: () = assert!(Format::$name.block_len() == RUNS * RUN_LEN);
    )*};
}

unpackers!(IQ1S IQ1M IQ2XXS IQ2XS IQ2S IQ3XXS IQ3S);
