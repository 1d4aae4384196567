//! The layout of quantised weights on every backend: panels of 16 interleaved rows.
//!
//! A panel holds its rows' first blocks, then their second blocks, and so on. Within a block,
//! the unit (byte, f16 or 4-byte word) at GGUF offset `o` of row `r` lies at
//! `16 * o + r * size_of(unit)`. One 64-byte load therefore gives the same four bytes of 16 rows,
//! and a multiply against four broadcast activations advances 16 outputs with no horizontal sum.
//! Rows past the end of a matrix are zero bytes, which every format decodes to zero.

use super::Format;
use super::table::Field;
pub(crate) use super::table::PANEL_ROWS;

/// Moves bit `4 * w + b` to bit `8 * b + w`.
fn spread_high_bits(bits: u32) -> u32 {
    (0..8).fold(0, |out, w| out | (((bits >> (4 * w) & 15) * 0x0020_4081) & 0x0101_0101) << w)
}

fn gather_high_bits(bits: u32) -> u32 {
    (0..8).fold(0, |out, w| {
        out | ((bits >> w & 0x0101_0101).wrapping_mul(0x1020_4080) >> 28) << (4 * w)
    })
}

/// Copies one row's block into (`PACK`) or out of lane `lane` of a panel's block.
#[inline(always)]
fn move_block<const PACK: bool>(format: Format, lane: usize, from: &[u8], to: &mut [u8]) {
    let places = |offset: usize, unit: usize| {
        let in_panel = PANEL_ROWS * offset + lane * unit;
        if PACK { (offset, in_panel) } else { (in_panel, offset) }
    };
    let mut copy = |offset: usize, unit: usize, high_bits: bool| {
        let (source, target) = places(offset, unit);
        let (from, to) = (&from[source..source + unit], &mut to[target..target + unit]);
        if high_bits {
            let bits = u32::from_le_bytes([from[0], from[1], from[2], from[3]]);
            let bits = if PACK { spread_high_bits(bits) } else { gather_high_bits(bits) };
            to.copy_from_slice(&bits.to_le_bytes());
        } else {
            to.copy_from_slice(from);
        }
    };
    let mut offset = 0;
    for &field in format.description().fields {
        match field {
            Field::Byte => copy(offset, 1, false),
            Field::Half => copy(offset, 2, false),
            Field::HighBits => copy(offset, 4, true),
            Field::Words(count) => (0..count).for_each(|word| copy(offset + 4 * word, 4, false)),
        }
        offset += field.bytes();
    }
}

/// Interleaves up to 16 `rows` in GGUF's layout into a zeroed `panel`.
pub(crate) fn pack(format: Format, rows: &[u8], panel: &mut [u8]) {
    let size = format.block_bytes();
    for (lane, row) in rows.chunks_exact(panel.len() / PANEL_ROWS).enumerate() {
        for (from, to) in row.chunks_exact(size).zip(panel.chunks_exact_mut(PANEL_ROWS * size)) {
            move_block::<true>(format, lane, from, to);
        }
    }
}

/// The inverse of [`pack`], for as many rows as `rows` holds.
pub(crate) fn unpack(format: Format, panel: &[u8], rows: &mut [u8]) {
    let size = format.block_bytes();
    for (lane, row) in rows.chunks_exact_mut(panel.len() / PANEL_ROWS).enumerate() {
        for (from, to) in panel.chunks_exact(PANEL_ROWS * size).zip(row.chunks_exact_mut(size)) {
            move_block::<false>(format, lane, from, to);
        }
    }
}
