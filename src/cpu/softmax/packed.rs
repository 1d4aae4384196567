//! Softmax of short rows that lie end to end and have no options, where the row kernel's choices for
//! each row would cost as much as the arithmetic. The bits are the row kernel's.

use std::ops::Range;

use super::SoftmaxCall;
use super::chunk::{CHUNK, exponentiate};
use super::rows::{self, BATCH_ROWS};
use crate::cpu::buffer::Strided;
use crate::cpu::scratch::Vectors;
use crate::cpu::simd::{LANES, Lanes, Simd, floats, floats_mut};
use crate::cpu::{math, pool};
use crate::spec::{Rows, SoftmaxSpec};

/// Entries in a batch of rows that are shorter than a vector.
const BATCH_ENTRIES: usize = 320;

pub(super) fn suits(call: SoftmaxCall) -> bool {
    let spec = call.spec;
    let is_packed =
        |view: &Rows| view.step == 1 && view.axes.iter().all(|axis| *axis == (spec.rows, spec.len));
    (spec.len < LANES || (spec.len <= CHUNK && !spec.log))
        && call.is_plain()
        && !spec.causal
        && spec.sinks.is_none()
        && spec.valid_len == spec.len
        && is_packed(&spec.xs)
        && is_packed(&spec.out)
}

pub(super) fn run<S: Simd>(s: S, call: SoftmaxCall) {
    if !call.parallel() {
        return share(s, call, 0..call.spec.rows);
    }
    let (rows, per_job) = (call.spec.rows, rows::per_job(call));
    pool::run(rows.div_ceil(per_job), true, &|jobs| {
        jobs.shares(rows, per_job).for_each(|rows| share(s, call, rows));
    });
}

fn share<S: Simd>(s: S, call: SoftmaxCall, rows: Range<usize>) {
    let (spec, len) = (call.spec, call.spec.len);
    let batch = match rows.len() {
        1 => 1,
        count if len < LANES => count.min(BATCH_ENTRIES / len),
        _ => rows::batch(spec),
    };
    let is_flat = len < LANES && (batch > 1 || spec.log);
    let vectors =
        if is_flat { 3 * ((batch * len).div_ceil(LANES) + 1) } else { batch * len.div_ceil(LANES) };
    let mut scratch = Vectors::new();
    let scratch = scratch.zeroed(vectors);
    let starts = [call.buffers[spec.xs.buffer].row(&spec.xs, 0), call.out.row(&spec.out, 0)];
    // SAFETY: the rows are the call's, and this job alone has them.
    let done = unsafe {
        match is_flat {
            true => s.run(
                #[inline(always)]
                || flat(s, spec, starts, rows.clone(), batch, scratch),
            ),
            false => s.run(
                #[inline(always)]
                || row_by_row(s, spec, starts, rows.clone(), batch, scratch),
            ),
        }
    };
    if done < rows.end {
        rows::short_rows(s, call, done..rows.end);
    }
}

/// Stops at a batch with a row that needs the non-finite policy, and returns the first row that it
/// has not written.
///
/// # Safety
/// `xs` and `out` start the spec's views, in which `rows` are this thread's alone.
#[inline(always)]
unsafe fn row_by_row<S: Simd>(
    s: S,
    spec: &SoftmaxSpec,
    [xs, out]: [Strided; 2],
    rows: Range<usize>,
    batch: usize,
    values: &mut [Lanes],
) -> usize {
    let (len, stride, mut first) = (spec.len, spec.len.div_ceil(LANES), rows.start);
    let step = LANES * spec.xs.dtype.size_in_bytes();
    while first < rows.end {
        let (count, mut totals) = (batch.min(rows.end - first), [0.0; BATCH_ROWS]);
        let at = |start: Strided, i: usize| start.adjacent().skip((first + i) * len);
        for (i, max) in totals[..count].iter_mut().enumerate() {
            let logits = &mut values[i * stride..][..stride];
            // SAFETY: the caller's promise.
            *max = s.reduce_max(unsafe { at(xs, i).read(s, len, f32::NEG_INFINITY, logits) });
        }
        for (i, total) in totals[..count].iter_mut().enumerate() {
            let ahead = [at(xs, i + batch).address(), at(out, i).address()];
            let logits = &mut values[i * stride..][..stride];
            *total = exponentiate(s, logits, *total, true, (ahead, step));
        }
        if !totals[..count].iter().all(|&total| total > 0.0) {
            break;
        }
        for (i, total) in totals[..count].iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { at(out, i).write(s, len, &values[i * stride..], 1.0 / total) };
        }
        first += count;
    }
    first
}

/// [`row_by_row`] for rows that are shorter than a vector. They stay end to end, so that every
/// step but the two reductions works on full vectors.
///
/// # Safety
/// As [`row_by_row`].
#[inline(always)]
unsafe fn flat<S: Simd>(
    s: S,
    spec: &SoftmaxSpec,
    [xs, out]: [Strided; 2],
    rows: Range<usize>,
    batch: usize,
    scratch: &mut [Lanes],
) -> usize {
    let (len, log, mut first) = (spec.len, spec.log, rows.start);
    let (logits, rest) = scratch.split_at_mut(scratch.len() / 3);
    let (weights, of_row) = rest.split_at_mut(logits.len());
    while first < rows.end {
        let count = batch.min(rows.end - first);
        let (entries, vectors) = (count * len, (count * len).div_ceil(LANES));
        // SAFETY: the caller's promise.
        unsafe { xs.adjacent().skip(first * len).read(s, entries, 0.0, &mut logits[..vectors]) };
        spread(
            s,
            (logits, of_row),
            (count, len, f32::MIN),
            #[inline(always)]
            |row| s.reduce_max(row),
        );
        for ((logits, weights), max) in
            logits[..vectors].iter_mut().zip(&mut *weights).zip(&*of_row)
        {
            let shifted = s.sub(s.load(logits), s.load(max));
            s.store(logits, shifted);
            s.store(weights, math::exp(s, shifted));
        }
        let mut is_finite = true;
        spread(
            s,
            (weights, of_row),
            (count, len, 0.0),
            #[inline(always)]
            |row| {
                let total = s.reduce_sum(row);
                is_finite &= total > 0.0;
                if log { total.ln() } else { 1.0 / total }
            },
        );
        if !is_finite {
            break;
        }
        for ((logits, weights), norm) in logits[..vectors].iter_mut().zip(&*weights).zip(&*of_row) {
            let result = match log {
                true => s.sub(s.load(logits), s.load(norm)),
                false => s.mul(s.load(weights), s.load(norm)),
            };
            s.store(logits, result);
        }
        // SAFETY: the caller's promise.
        unsafe { out.adjacent().skip(first * len).write(s, entries, logits, 1.0) };
        first += count;
    }
    first
}

/// Sets each entry of `to` to the reduction of its row in `from`, padded with `fill`. Both hold
/// `count` rows of `len` end to end, and a vector to spare.
#[inline(always)]
fn spread<S: Simd>(
    s: S,
    (from, to): (&[Lanes], &mut [Lanes]),
    (count, len, fill): (usize, usize, f32),
    mut reduce: impl FnMut(S::F) -> f32,
) {
    let reach = (count - 1) * len + LANES;
    let (from, to) = (floats(from)[..reach].as_ptr(), floats_mut(to)[..reach].as_mut_ptr());
    let within = s.gt(s.splat(len as f32), math::lane_numbers(s));
    for row in 0..count {
        // SAFETY: the vector at each row's start lies within `reach`.
        unsafe {
            let reduced = reduce(s.select(within, s.read(from.add(row * len)), s.splat(fill)));
            // The next row overwrites the excess.
            s.write(to.add(row * len), s.splat(reduced));
        }
    }
}
