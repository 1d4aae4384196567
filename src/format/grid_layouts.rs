//! Where a panel's block of each IQ1, IQ2 and IQ3 format keeps what. The CPU's unpacker and the
//! device's decoder both follow these.
//!
//! `build.rs` includes this file, so it uses only `std`.

use super::description::{Bits, Grid};
use super::grids;

/// Codes from 8 on stand for the negatives of the first eight.
const fn signed(magnitudes: [i8; 8]) -> [i8; 16] {
    let (mut levels, mut code) = ([0; 16], 0);
    while code < 8 {
        (levels[code], levels[code + 8]) = (magnitudes[code], -magnitudes[code]);
        code += 1;
    }
    levels
}

/// Its weights are -1, 0 or 1, less or plus an eighth: in eighths, codes 0, 1, 4, 5, 8 and 9.
pub(super) const IQ1_S: Grid = Grid {
    entries: &grids::IQ1,
    entry_len: 8,
    levels: [-9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21],
    unit: 0.125,
    low: Bits::new(0, 32, 8, 8),
    high: Bits::new(256, 16, 3, 3),
    signs: Bits::NONE,
    lowered: Bits::new(271, 16, 0, 1),
    scales: Bits::new(268, 16, 0, 3),
};

/// The block's scale is in the top nibbles of its last four halves.
pub(super) const IQ1_M: Grid = Grid {
    high: Bits::new(256, 16, 4, 3),
    lowered: Bits::new(259, 16, 4, 1),
    scales: Bits { pair: 16, ..Bits::new(384, 6, 3, 3) },
    ..IQ1_S
};

pub(super) const IQ2_XXS: Grid = Grid {
    entries: &grids::IQ2_XXS,
    entry_len: 8,
    levels: signed([8, 25, 43, 0, 0, 0, 0, 0]),
    unit: 0.125,
    low: Bits::new(0, 64, 8, 8),
    high: Bits::NONE,
    signs: Bits::new(32, 64, 0, 28),
    lowered: Bits::NONE,
    scales: Bits::new(60, 64, 0, 4),
};

pub(super) const IQ2_XS: Grid = Grid {
    entries: &grids::IQ2_XS,
    high: Bits::new(60, 64, 1, 1),
    scales: Bits::new(512, 8, 4, 4),
    ..IQ2_XXS
};

pub(super) const IQ2_S: Grid = Grid {
    entries: &grids::IQ2_S,
    low: Bits::new(0, 32, 8, 8),
    high: Bits::new(512, 8, 2, 2),
    signs: Bits::new(256, 32, 0, 32),
    scales: Bits::new(576, 8, 4, 4),
    ..IQ2_XXS
};

pub(super) const IQ3_XXS: Grid = Grid {
    entries: &grids::IQ3_XXS,
    entry_len: 4,
    levels: signed([4, 12, 20, 28, 36, 44, 52, 62]),
    unit: 0.25,
    signs: Bits::new(512, 32, 0, 28),
    scales: Bits::new(540, 32, 0, 4),
    ..IQ2_XXS
};

pub(super) const IQ3_S: Grid = Grid {
    entries: &grids::IQ3_S,
    levels: signed([1, 3, 5, 7, 9, 11, 13, 15]),
    unit: 1.0,
    high: Bits::new(512, 8, 1, 1),
    signs: Bits::new(576, 32, 0, 32),
    scales: Bits::new(832, 4, 0, 4),
    ..IQ3_XXS
};
