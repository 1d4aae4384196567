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
    let mut offset = 0;
    for &field in format.description().fields {
        let mut copy = |unit: usize| {
            let (source, target) = places(offset, unit);
            to[target..][..unit].copy_from_slice(&from[source..][..unit]);
        };
        match field {
            Field::Byte => copy(1),
            Field::Half => copy(2),
            Field::HighBits => {
                let (source, target) = places(offset, 4);
                let bits = u32::from_le_bytes(from[source..].as_chunks().0[0]);
                let bits = if PACK { spread_high_bits(bits) } else { gather_high_bits(bits) };
                to[target..][..4].copy_from_slice(&bits.to_le_bytes());
            }
            // Words are most of a block, and these loops need no bounds checks.
            Field::Words(count) if PACK => {
                let lines = to[PANEL_ROWS * offset..]
                    .as_chunks_mut::<4>()
                    .0
                    .as_chunks_mut::<PANEL_ROWS>()
                    .0;
                for (line, word) in lines.iter_mut().zip(&from[offset..].as_chunks().0[..count]) {
                    line[lane % PANEL_ROWS] = *word;
                }
            }
            Field::Words(count) => {
                let lines =
                    from[PANEL_ROWS * offset..].as_chunks::<4>().0.as_chunks::<PANEL_ROWS>().0;
                for (line, word) in lines.iter().zip(&mut to[offset..].as_chunks_mut().0[..count]) {
                    *word = line[lane % PANEL_ROWS];
                }
            }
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
