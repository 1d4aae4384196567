//! The search for the scale and offset that round a group of weights with the least squared error.
//!
//! Each trial stretches the group over the levels a little differently, rounds it, and solves for
//! the line that best maps those levels back to the weights. The loops keep a sum for each lane
//! and call no library function, so they vectorise on any target. `black_box` hides each loop's
//! last step across lanes, which otherwise leads LLVM to vectorise the wrong way.

use std::array;
use std::hint::{black_box, select_unpredictable};

use super::Format;
use super::description::Offset;

const LANES: usize = 4;

/// Groups that span less than this are constant: no f16 scale could tell their weights apart.
const NEGLIGIBLE: f32 = 1e-20;

/// The values that a format's codes stand for.
pub(super) trait Levels: Copy {
    /// The lowest and the highest level.
    fn range(self) -> (f32, f32);
    fn nearest(self, x: f32) -> f32;
    /// The code of the nearest level.
    fn code(self, x: f32) -> u8;
}

/// Unlike `f32::min`, these two are one instruction.
#[inline(always)]
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Adding this to a small float leaves the nearest integer in its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// The integers `low..=high`; a level's code is the level plus `zero`, modulo 256.
#[derive(Clone, Copy)]
pub(super) struct Integers {
    pub low: f32,
    pub high: f32,
    pub zero: u8,
}

impl Integers {
    /// The levels of a format without a lookup table. Signed bytes leave -128 out, as ggml's do.
    pub fn of(format: Format) -> Self {
        let (low, high) = format.codes().range();
        Self { low: low.max(-127).into(), high: high.into(), zero: format.codes().zero() }
    }
}

impl Levels for Integers {
    fn range(self) -> (f32, f32) {
        (self.low, self.high)
    }

    #[inline(always)]
    fn nearest(self, x: f32) -> f32 {
        lesser(greater(x, self.low), self.high) + ROUNDER - ROUNDER
    }

    #[inline(always)]
    fn code(self, x: f32) -> u8 {
        ((lesser(greater(x, self.low), self.high) + ROUNDER).to_bits() as u8)
            .wrapping_add(self.zero)
    }
}

/// Uneven integer levels. Their midpoints are multiples of a half, so a table with an
/// entry for each half from -128 to 128 finds the nearest.
pub(super) struct Grid {
    codes: [u8; 512],
    levels: [f32; 512],
}

pub(super) static IQ4: Grid = Grid::new(Format::IQ4NL.codes().table());
pub(super) static MXFP4: Grid = Grid::new(Format::MXFP4.codes().table());

impl Grid {
    const fn new(grid: &[i8]) -> Self {
        let mut table = Self { codes: [0; 512], levels: [0.0; 512] };
        let mut cell = 0;
        while cell < 512 {
            let centre = cell as f32 / 2.0 - 127.75;
            let (mut best, mut code) = (0, 1);
            while code < grid.len() {
                if (grid[code] as f32 - centre).abs() < (grid[best] as f32 - centre).abs() {
                    best = code;
                }
                code += 1;
            }
            (table.codes[cell], table.levels[cell]) = (best as u8, grid[best] as f32);
            cell += 1;
        }
        table
    }

    #[inline(always)]
    fn cell(x: f32) -> usize {
        (lesser(greater(2.0 * x + 255.5, 0.0), 511.0) + ROUNDER).to_bits() as usize % 512
    }
}

impl Levels for &Grid {
    fn range(self) -> (f32, f32) {
        (self.levels[0], self.levels[511])
    }

    #[inline(always)]
    fn nearest(self, x: f32) -> f32 {
        self.levels[Grid::cell(x)]
    }

    #[inline(always)]
    fn code(self, x: f32) -> u8 {
        self.codes[Grid::cell(x)]
    }
}

/// `weight = scale * level + offset`.
#[derive(Clone, Copy, Default)]
pub(super) struct Line {
    pub scale: f32,
    pub offset: f32,
}

impl Line {
    fn inverse_scale(self) -> f32 {
        if self.scale.is_normal() { 1.0 / self.scale } else { 0.0 }
    }

    #[inline(always)]
    pub fn squared_error<const LEN: usize>(self, group: &[f32; LEN], levels: impl Levels) -> f32 {
        let inverse = self.inverse_scale();
        let [error] = sums(group, |x| {
            let error = x - self.offset - self.scale * levels.nearest((x - self.offset) * inverse);
            [error * error]
        });
        error
    }

    #[inline(always)]
    pub fn round<const LEN: usize>(self, group: &[f32; LEN], levels: impl Levels) -> [u8; LEN] {
        let inverse = self.inverse_scale();
        let mut codes = [0; LEN];
        for (code, x) in codes.iter_mut().zip(group) {
            *code = levels.code((x - self.offset) * inverse);
        }
        codes
    }
}

#[inline(always)]
fn reduce<const LEN: usize>(values: &[f32; LEN], join: impl Fn(f32, f32) -> f32) -> f32 {
    let chunks = values.as_chunks::<LANES>().0;
    let mut lanes = chunks[0];
    for chunk in &chunks[1..] {
        lanes = array::from_fn(|lane| join(lanes[lane], chunk[lane]));
    }
    let lanes = black_box(lanes);
    join(join(lanes[0], lanes[2]), join(lanes[1], lanes[3]))
}

/// The sum of each of the `terms` over `values`.
#[inline(always)]
fn sums<const COUNT: usize>(values: &[f32], terms: impl Fn(f32) -> [f32; COUNT]) -> [f32; COUNT] {
    let mut lanes = [[0.0; LANES]; COUNT];
    for chunk in values.as_chunks::<LANES>().0 {
        for (lane, &x) in chunk.iter().enumerate() {
            for (lanes, term) in lanes.iter_mut().zip(terms(x)) {
                lanes[lane] += term;
            }
        }
    }
    black_box(lanes).map(|[a, b, c, d]| (a + c) + (b + d))
}

/// The value of the greatest magnitude.
#[inline(always)]
pub(super) fn peak<const LEN: usize>(values: &[f32; LEN]) -> f32 {
    let (low, high) = (reduce(values, lesser), reduce(values, greater));
    select_unpredictable(-low > high, low, high)
}

/// The best line among the `trials`. Without an offset, a trial is the level at which the peak
/// lands. With one, it is how many levels wider than their range the group is stretched.
#[inline(always)]
pub(super) fn fit<const LEN: usize>(
    group: &[f32; LEN],
    levels: impl Levels,
    offset: Offset,
    trials: &[f32],
) -> Line {
    let (origin, span) = if offset == Offset::Zero {
        (0.0, peak(group))
    } else {
        let ceiling = if offset == Offset::Any { f32::MAX } else { 0.0 };
        let low = lesser(reduce(group, lesser), ceiling);
        (low, reduce(group, greater) - low)
    };
    if span.abs() < NEGLIGIBLE || span.is_infinite() {
        return Line { scale: span, offset: origin };
    }
    // Within -1..=1, no sum below can overflow or underflow.
    let inverse = 1.0 / span;
    let mut xs = *group;
    xs.iter_mut().for_each(|x| *x = (*x - origin) * inverse);
    let (count, [sum_x]) = (LEN as f32, sums(&xs, |x| [x]));
    let (mut best, mut least) = (Line::default(), f32::INFINITY);
    for &trial in trials {
        let (gain, shift) = match offset {
            Offset::Zero => (trial, 0.0),
            _ => (levels.range().1 + trial, if origin == 0.0 { 0.0 } else { -0.5 * trial }),
        };
        let [sum_q, sum_qq, sum_xq] = sums(&xs, |x| {
            let q = levels.nearest(x * gain + shift);
            [q, q * q, x * q]
        });
        // `error` leaves out the sum of the squared weights, which every trial shares.
        let (line, error) = if offset == Offset::Zero {
            let scale = sum_xq / sum_qq;
            (Line { scale, offset: 0.0 }, -scale * sum_xq)
        } else {
            let spread = count * sum_qq - sum_q * sum_q;
            let free = if spread > 0.0 { (sum_qq * sum_x - sum_q * sum_xq) / spread } else { 0.0 };
            let base = if offset == Offset::Any { free } else { lesser(free, -origin * inverse) };
            let scale = (sum_xq - base * sum_q) / sum_qq;
            let error = scale * (base * sum_q - sum_xq) + base * (count * base - 2.0 * sum_x);
            (Line { scale, offset: base }, error)
        };
        best = select_unpredictable(error < least, line, best);
        least = lesser(error, least);
    }
    Line { scale: best.scale * span, offset: best.offset * span + origin }
}
