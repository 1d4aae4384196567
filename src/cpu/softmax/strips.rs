//! F64 rows as strips: tables in which every column belongs to one row.
//!
//! Each step of a kernel is then a plain loop over a line of the table, or over all its entries,
//! which the compiler vectorises for the tier.

use std::ops::Range;

use super::tiles::{self, MIN_INNER, Tile};
use crate::cpu::buffer::Buffer;
use crate::cpu::simd::Simd;
use crate::spec::{Rows, SoftmaxSpec};

/// The most rows that a strip has side by side.
const MAX_ROWS: usize = 64;
/// Fewer rows than this in a call are faster one by one.
const MIN_ROWS: usize = 8;
/// A row up to this long is one line by itself, and so is summed in the same order as beside others.
const ONE_LINE: usize = 64;
/// The width of a strip that is one longer row.
const ROW_WIDTH: usize = 32;
/// The most entries that a kernel holds at a time: 128 KiB, so that a few such stay in L2.
const SPAN_ENTRIES: usize = 16 << 10;
/// Entries in a tile of rows that go one by one.
const TILE_ENTRIES: usize = 4096;
/// Lines that [`Sums`] adds with no compensation.
const SUM_RUN: usize = 256;

/// Several rows with a column each, or one row that wraps around, whose last line may be short.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Strip {
    tile: Tile,
    /// The tile's rows before this strip.
    skip: usize,
    pub rows: usize,
    pub width: usize,
    entries: usize,
    /// The entries that a kernel holds at a time: whole lines, or all.
    pub span: usize,
}

impl Strip {
    /// The row that `column` belongs to.
    #[inline(always)]
    pub fn row(self, column: usize) -> usize {
        self.tile.row(self.skip + column.min(self.rows - 1))
    }

    /// Whether there is one span, which a kernel can keep from pass to pass.
    #[inline(always)]
    pub fn is_held(self) -> bool {
        self.span == self.entries
    }

    /// The entries of each span, numbered line by line.
    #[inline(always)]
    pub fn spans(self) -> impl Iterator<Item = Range<usize>> {
        let from = move |first: usize| first..self.entries.min(first + self.span);
        std::iter::successors(Some(from(0)), move |last| {
            (last.end < self.entries).then(|| from(last.end))
        })
    }

    /// Updates each of `values`, whose first starts a line, together with its column's state.
    #[inline(always)]
    pub fn by_column(
        self,
        values: &mut [f64],
        columns: &mut [f64],
        op: impl Fn(&mut f64, &mut f64),
    ) {
        for line in values.chunks_mut(self.width) {
            for (value, column) in line.iter_mut().zip(&mut *columns) {
                op(value, column);
            }
        }
    }

    /// Leaves in the first `rows` of `columns` the fold of each row's columns.
    #[inline(always)]
    pub fn join(self, columns: &mut [f64], op: impl Fn(f64, f64) -> f64) {
        if self.rows > 1 {
        } else if self.width == self.entries {
            columns[0] = columns[1..].iter().fold(columns[0], |joined, &next| op(joined, next));
        } else {
            let columns = &mut columns[..self.width];
            let mut half = columns.len() / 2;
            while half > 0 {
                (0..half).for_each(|at| columns[at] = op(columns[at], columns[at + half]));
                half /= 2;
            }
        }
    }

    /// Gives every column what the first of its row has.
    #[inline(always)]
    pub fn spread(self, columns: &mut [f64]) {
        if self.rows == 1 {
            let first = columns[0];
            columns.fill(first);
        }
    }
}

/// A sum for each column, whose error does not grow past that of one run of lines.
pub(in crate::cpu) struct Sums<'a> {
    run: &'a mut [f64],
    earlier: &'a mut [f64],
    lines: usize,
}

impl<'a> Sums<'a> {
    /// `scratch` has two lines.
    #[inline(always)]
    pub fn new(scratch: &'a mut [f64]) -> Self {
        scratch.fill(0.0);
        let (run, earlier) = scratch.split_at_mut(scratch.len() / 2);
        Self { run, earlier, lines: 0 }
    }

    #[inline(always)]
    pub fn add(&mut self, terms: &[f64]) {
        for line in terms.chunks(self.run.len()) {
            self.run.iter_mut().zip(line).for_each(|(run, term)| *run += term);
            self.lines += 1;
            if self.lines.is_multiple_of(SUM_RUN) {
                for (run, earlier) in self.run.iter_mut().zip(&mut *self.earlier) {
                    // What this addition rounds away starts the next run.
                    let total = *earlier + *run;
                    (*run, *earlier) = (*run - (total - *earlier), total);
                }
            }
        }
    }

    /// A line that starts with each row's sum.
    #[inline(always)]
    pub fn of_rows(self, strip: Strip) -> &'a mut [f64] {
        self.run.iter_mut().zip(self.earlier).for_each(|(run, earlier)| *run += *earlier);
        strip.join(self.run, |a, b| a + b);
        self.run
    }
}

/// A strip in a tensor's memory.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct View {
    start: *mut f64,
    /// The elements from one entry of a row to the next, and from one row to the next.
    step: usize,
    distance: usize,
}

/// # Safety
/// `from` is readable and `to` writable for `len` elements at their steps, and they do not overlap.
#[inline(always)]
unsafe fn copy(from: (*const f64, usize), to: (*mut f64, usize), len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if (from.1, to.1) == (1, 1) {
            return from.0.copy_to_nonoverlapping(to.0, len);
        }
        (0..len).for_each(|at| to.0.add(at * to.1).write(from.0.add(at * from.1).read()));
    }
}

impl View {
    /// Calls `body` with each evenly spaced run of `span`: its start and step, and its place in the
    /// span.
    #[inline(always)]
    fn runs(
        self,
        strip: Strip,
        span: &Range<usize>,
        body: impl Fn((*mut f64, usize), Range<usize>),
    ) {
        if strip.rows == 1 {
            return body(
                (self.start.wrapping_add(span.start * self.step), self.step),
                0..span.len(),
            );
        }
        let first = if span.start == 0 { 0 } else { span.start / strip.rows };
        let (mut start, mut at) = (self.start.wrapping_add(first * self.step), 0);
        while at < span.len() {
            body((start, self.distance), at..at + strip.rows);
            (start, at) = (start.wrapping_add(self.step), at + strip.rows);
        }
    }

    /// # Safety
    /// `span` is one of those of the view's strip, and its memory is live and written.
    #[inline(always)]
    pub unsafe fn load(self, strip: Strip, span: &Range<usize>, to: &mut [f64]) {
        let to = to[..span.len()].as_mut_ptr();
        self.runs(
            strip,
            span,
            #[inline(always)]
            // SAFETY: the caller's promise.
            |(from, step), at| unsafe { copy((from, step), (to.add(at.start), 1), at.len()) },
        );
    }

    /// # Safety
    /// `span` is one of those of the view's strip, and its memory is writable and this thread's alone.
    #[inline(always)]
    pub unsafe fn store(self, strip: Strip, span: &Range<usize>, from: &[f64]) {
        let from = from[..span.len()].as_ptr();
        self.runs(
            strip,
            span,
            #[inline(always)]
            // SAFETY: the caller's promise.
            |to, at| unsafe { copy((from.add(at.start), 1), to, at.len()) },
        );
    }
}

/// Calls `body`, an `#[inline(always)]` closure, with each strip, its place in each of `views`,
/// which hold F64, and scratch of `spans` spans and three lines.
pub(in crate::cpu) fn for_each<S: Simd, const N: usize>(
    s: S,
    spec: &SoftmaxSpec,
    (views, spans): ([(Buffer, &Rows); N], usize),
    body: impl Fn(Strip, [View; N], &mut [f64]) + Sync,
) {
    let len = spec.len;
    let is_across = if len <= ONE_LINE { spec.rows >= MIN_ROWS } else { spec.inner >= MIN_INNER };
    let tile_rows = if is_across { MAX_ROWS } else { TILE_ENTRIES.div_ceil(len) };
    tiles::share(spec, &views.map(|view| view.1), tile_rows, &|tiles| {
        let mut scratch = Vec::new();
        for tile in tiles {
            let (rows, width) = match (is_across, len) {
                (true, _) => (tile.count, tile.count),
                (false, ..=ONE_LINE) => (1, len),
                (false, _) => (1, ROW_WIDTH),
            };
            let entries = rows * len;
            let span = if entries <= SPAN_ENTRIES { entries } else { SPAN_ENTRIES / width * width };
            scratch.resize(spans * span + 3 * width, 0.0);
            let mut views = views.map(|(buffer, view)| View {
                start: buffer.address(view.start(tile.row(0))).cast(),
                step: view.step,
                distance: tile.distance(view),
            });
            s.run(
                #[inline(always)]
                || {
                    for skip in 0..=tile.count - rows {
                        body(Strip { tile, skip, rows, width, entries, span }, views, &mut scratch);
                        for view in &mut views {
                            view.start = view.start.wrapping_add(view.distance);
                        }
                    }
                },
            );
        }
    });
}
