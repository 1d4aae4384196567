//! The kernels of the backward pass. Every sum has one order, whatever the number of threads.

mod activation;
mod block;
mod input;
mod router;
mod slot_sum;
mod softmax;
mod weight;

use std::ops::Range;

use candle_core::{CpuStorage, Result};

use super::buffer::{Buffer, Output, Strided, row_of};
use super::grouping::{Grouping, IdRange, Pair};
use super::pool;
use super::simd::{LANES, Lanes, Simd};
use crate::spec::{GradientSpec, PairRows, Pairs};

/// Entries of a row that a kernel holds at a time.
const PIECE: usize = 256;
type Piece = [Lanes; PIECE / LANES];
const BLANK: Piece = [Lanes::ZERO; PIECE / LANES];

/// Entries in a job of a kernel that goes row by row; one job runs without the pool.
const JOB_ENTRIES: usize = 16 << 10;

/// # Safety
/// `buffers` are the live storages that `spec` was made with.
pub(super) unsafe fn run<S: Simd>(
    s: S,
    spec: &GradientSpec,
    buffers: &[Buffer],
) -> Result<(CpuStorage, Option<CpuStorage>)> {
    let ((dtype, len), second) = spec.outputs();
    let first = Output::new(dtype, len)?;
    let second = second.map(|(dtype, len)| Output::new(dtype, len)).transpose()?;
    let out = first.buffer();
    // SAFETY: the caller's promise. Each output has the spec's size, and its kernel fills it.
    unsafe {
        match spec {
            _ if len == 0 && second.is_none() => {}
            GradientSpec::Activation(spec) => {
                activation::run(s, spec, buffers, out, second.as_ref().map(Output::buffer));
            }
            GradientSpec::Softmax(spec) => softmax::run(s, spec, buffers, out),
            GradientSpec::Router(spec) => router::run(s, spec, buffers, out),
            GradientSpec::Input(spec) => input::run(s, spec, buffers, out)?,
            GradientSpec::Weight(spec) => weight::run(s, spec, buffers, out)?,
            GradientSpec::SlotSum(spec) => slot_sum::run(s, spec, buffers, out),
        }
        Ok((first.finish(), second.map(|second| second.finish())))
    }
}

/// Shares out `count` rows of `len` entries among the threads.
fn for_rows(count: usize, len: usize, body: &(dyn Fn(Range<usize>) + Sync)) {
    let per_job = JOB_ENTRIES.div_ceil(len.max(1));
    pool::run(count.div_ceil(per_job), true, &|jobs| {
        jobs.shares(count, per_job).for_each(body);
    });
}

/// The start and the length of each span of at most `most` in `0..len`.
#[inline(always)]
fn spans(len: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(most).map(move |first| (first, most.min(len - first)))
}

/// `len` entries from `first` on, and `fill` to the end of the last vector.
///
/// # Safety
/// As [`Strided::read`].
#[inline(always)]
unsafe fn read<S: Simd>(
    s: S,
    row: Strided,
    (first, len): (usize, usize),
    fill: f32,
    to: &mut [Lanes],
) -> &mut [Lanes] {
    let to = &mut to[..len.div_ceil(LANES)];
    // SAFETY: the caller's promise.
    unsafe { row.skip(first).read(s, len, fill, to) };
    to
}

fn held_by(pairs: &Pairs) -> IdRange {
    IdRange { first_id: pairs.first_id, count: pairs.experts }
}

/// The pairs with valid ids, by expert, then token, then slot.
///
/// # Safety
/// The ids are a view of `buffers`.
unsafe fn sorted_pairs(pairs: &Pairs, buffers: &[Buffer]) -> Result<Vec<Pair>> {
    let Some(ids) = &pairs.ids else { return Ok(Grouping::everyone(pairs.tokens).pairs) };
    let all = (0..pairs.tokens, pairs.slots);
    // SAFETY: the caller's promise.
    Ok(unsafe { Grouping::by_id(buffers, ids, all, held_by(pairs), |_, _| {}) }?.pairs)
}

#[inline(always)]
fn row_for(buffers: &[Buffer], rows: &PairRows, pair: &Pair) -> Strided {
    row_of(buffers, &rows.rows, pair.token * rows.per_token + pair.slot % rows.per_token)
}
