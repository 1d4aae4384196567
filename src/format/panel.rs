//! The layout of quantised weights on every backend: panels of 16 interleaved rows.
//!
//! A panel holds its rows' first blocks, then their second blocks, and so on. Within a block,
//! the unit (byte, f16 or 4-byte word) at GGUF offset `o` of row `r` lies at
//! `16 * o + r * size_of(unit)`. One 64-byte load therefore gives the same four bytes of 16 rows,
//! and a multiply against four broadcast activations advances 16 outputs with no horizontal sum.
//! A few words have their bits in another order; see [`shuffle`].
//! Rows past the end of a matrix are zero bytes, which every format decodes to zero.

use super::description::Field;
pub(crate) use super::description::PANEL_ROWS;
use super::{Format, shuffle};

/// Copies `count` units from `offset` on into (`PACK`) or out of lane `lane`. They are most of a
/// block, and these loops need no bounds checks.
#[inline(always)]
fn move_units<const PACK: bool, const SIZE: usize>(
    (offset, count): (usize, usize),
    lane: usize,
    from: &[u8],
    to: &mut [u8],
) {
    if PACK {
        let lines = to[PANEL_ROWS * offset..].as_chunks_mut::<SIZE>().0;
        let lines = lines.as_chunks_mut::<PANEL_ROWS>().0;
        for (line, unit) in lines.iter_mut().zip(&from[offset..].as_chunks().0[..count]) {
            line[lane % PANEL_ROWS] = *unit;
        }
    } else {
        let lines = from[PANEL_ROWS * offset..].as_chunks::<SIZE>().0.as_chunks::<PANEL_ROWS>().0;
        for (line, unit) in lines.iter().zip(&mut to[offset..].as_chunks_mut().0[..count]) {
            *unit = line[lane % PANEL_ROWS];
        }
    }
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
            Field::Number(scalar) if scalar.bytes() == 2 => copy(2),
            Field::Number(_) => copy(4),
            Field::Bytes(count) => move_units::<PACK, 1>((offset, count), lane, from, to),
            Field::Halves(count) => move_units::<PACK, 2>((offset, count), lane, from, to),
            Field::Words(count) => move_units::<PACK, 4>((offset, count), lane, from, to),
            Field::Shuffled(order, count) => {
                let size = 4 * order.words();
                for at in (offset..).step_by(size).take(count) {
                    let (mut unit, in_panel) = ([0; 8], PANEL_ROWS * at);
                    let fields = [(0, size - 4), (size - 4, 1)];
                    if PACK {
                        unit[..size].copy_from_slice(&from[at..][..size]);
                        let unit = shuffle::to_panel(order, unit);
                        move_units::<true, 1>(fields[0], lane, &unit, &mut to[in_panel..]);
                        move_units::<true, 4>(fields[1], lane, &unit, &mut to[in_panel..]);
                    } else {
                        move_units::<false, 1>(fields[0], lane, &from[in_panel..], &mut unit);
                        move_units::<false, 4>(fields[1], lane, &from[in_panel..], &mut unit);
                        to[at..][..size].copy_from_slice(&shuffle::from_panel(order, unit)[..size]);
                    }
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
