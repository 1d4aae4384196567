//! Softmax with vectors along the row: shares rows and their chunks out among the threads.

use std::ops::Range;
use std::sync::Mutex;

use super::SoftmaxCall;
use super::chunk::{CHUNK, CHUNK_VECTORS, Chunk, MaxAndSum, NO_ENTRIES, Normalizer};
use crate::cpu::pool;
use crate::cpu::simd::{LANES, Lanes, Simd};
use crate::spec::SoftmaxSpec;

/// Short rows go through each step together, to overlap the latency of their reductions.
pub(super) const BATCH_ROWS: usize = 8;
/// Entries in a job, where that leaves enough jobs. Threads that write to one fresh huge page
/// would wait for each other's fault.
const JOB_ENTRIES: usize = 1 << 20;
const JOBS_PER_THREAD: usize = 4;
/// The longest row whose weights one thread keeps until its total is known: 256 KiB, to stay in L2.
const KEPT_CHUNKS: usize = 32;

struct Scratch {
    values: Vec<Lanes>,
    masks: Vec<Lanes>,
}

impl Scratch {
    fn new(call: SoftmaxCall, vectors: usize) -> Self {
        let masks = if call.spec.mask.is_some() { vectors.min(CHUNK_VECTORS) } else { 0 };
        Self { values: vec![Lanes::ZERO; vectors], masks: vec![Lanes::ZERO; masks] }
    }

    fn holds_row(&self, call: SoftmaxCall) -> bool {
        self.values.len() * LANES >= call.spec.len
    }
}

/// The jobs that a call should have, at least.
fn wanted_jobs(call: SoftmaxCall) -> usize {
    if call.parallel() && pool::threads() > 1 { pool::threads() * JOBS_PER_THREAD } else { 1 }
}

/// Rows in a job.
pub(super) fn per_job(call: SoftmaxCall) -> usize {
    call.spec.rows.div_ceil(wanted_jobs(call)).min(JOB_ENTRIES.div_ceil(call.spec.len))
}

/// Rows of one chunk that go through each step together.
pub(super) fn batch(spec: &SoftmaxSpec) -> usize {
    (CHUNK_VECTORS / spec.len.div_ceil(LANES)).clamp(1, BATCH_ROWS).min(spec.rows)
}

pub(super) fn run<S: Simd>(s: S, call: SoftmaxCall) {
    let (rows, len) = (call.spec.rows, call.spec.len);
    let chunks = len.div_ceil(CHUNK);
    if rows < wanted_jobs(call) && chunks >= JOBS_PER_THREAD * 2 {
        let per_job = chunks.div_ceil(pool::threads());
        return (0..rows).for_each(|row| shared_row(s, call, row, per_job));
    }
    let per_job = per_job(call);
    pool::run(rows.div_ceil(per_job), call.parallel(), &|jobs| {
        let shares = jobs.shares(rows, per_job);
        if chunks == 1 {
            return shares.for_each(|rows| short_rows(s, call, rows));
        }
        let keeps = chunks <= KEPT_CHUNKS && !parks(call) && !call.spec.log;
        let mut scratch = Scratch::new(call, if keeps { len } else { CHUNK }.div_ceil(LANES));
        let mut partials = vec![NO_ENTRIES; chunks];
        for row in shares.flatten() {
            weigh_chunks(s, call, row, 0, &mut partials, &mut scratch);
            emit_chunks(
                s,
                call,
                row,
                0,
                &partials,
                Normalizer::of(call, row, &partials),
                &mut scratch,
            );
        }
    });
}

/// Rows of one chunk.
pub(super) fn short_rows<S: Simd>(s: S, call: SoftmaxCall, rows: Range<usize>) {
    let (batch, stride) = (batch(call.spec), call.spec.len.div_ceil(LANES));
    let mut scratch = Scratch::new(call, batch * stride);
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            let mut partials = [NO_ENTRIES; BATCH_ROWS];
            for first in rows.clone().step_by(batch) {
                let partials = &mut partials[..batch.min(rows.end - first)];
                for (i, partial) in partials.iter_mut().enumerate() {
                    partial.max = Chunk::new(call, first + i, 0).load(
                        s,
                        call,
                        &mut values[i * stride..],
                        masks,
                    );
                }
                for (i, partial) in partials.iter_mut().enumerate() {
                    let chunk = Chunk::new(call, first + i, 0);
                    let ahead = chunk.ahead(call, batch * chunk.len);
                    *partial = chunk.weigh(
                        s,
                        call,
                        partial.max,
                        (&mut values[i * stride..], masks),
                        ahead,
                    );
                }
                for (i, &partial) in partials.iter().enumerate() {
                    let norm = Normalizer::of(call, first + i, &[partial]);
                    Chunk::new(call, first + i, 0).emit(
                        s,
                        call,
                        partial,
                        norm,
                        &mut values[i * stride..],
                    );
                }
            }
        },
    );
}

/// Whether a long row's weights can wait in the output until its total is known. If not, they
/// wait in a scratch that holds the whole row, or are computed again.
fn parks(call: SoftmaxCall) -> bool {
    !call.spec.log && call.out.row(&call.spec.out, 0).adjacent_f32().is_some()
}

/// Finds the maximum and the sum of each of `row`'s chunks from number `first` on.
fn weigh_chunks<S: Simd>(
    s: S,
    call: SoftmaxCall,
    row: usize,
    first: usize,
    partials: &mut [MaxAndSum],
    scratch: &mut Scratch,
) {
    let kept = scratch.holds_row(call);
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            for (index, partial) in (first..).zip(partials) {
                let chunk = Chunk::new(call, row, index);
                let values = &mut values[if kept { index * CHUNK_VECTORS } else { 0 }..];
                let max = chunk.load(s, call, values, masks);
                *partial = chunk.weigh(s, call, max, (values, masks), chunk.ahead(call, chunk.len));
                if parks(call) {
                    chunk.write(s, call, values, 1.0);
                }
            }
        },
    );
}

fn emit_chunks<S: Simd>(
    s: S,
    call: SoftmaxCall,
    row: usize,
    first: usize,
    partials: &[MaxAndSum],
    norm: Normalizer,
    scratch: &mut Scratch,
) {
    let kept = scratch.holds_row(call);
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            for (index, &partial) in (first..).zip(partials) {
                let chunk = Chunk::new(call, row, index);
                let values = &mut values[if kept { index * CHUNK_VECTORS } else { 0 }..];
                let out = call.out.row(&call.spec.out, row).skip(chunk.first);
                if let Some(parked) = out.adjacent_f32().filter(|_| parks(call)) {
                    let factor = norm.factor(partial);
                    // SAFETY: the chunk lies within its row, has been written, and one job has it.
                    let parked = unsafe { std::slice::from_raw_parts_mut(parked, chunk.len) };
                    parked.iter_mut().for_each(|weight| *weight *= factor);
                    continue;
                }
                if !kept {
                    let max = chunk.load(s, call, values, masks);
                    if !call.spec.log {
                        chunk.weigh(s, call, max, (values, masks), chunk.ahead(call, chunk.len));
                    }
                }
                chunk.emit(s, call, partial, norm, values);
            }
        },
    );
}

/// One row on all threads, each with a share of `per_job` chunks.
fn shared_row<S: Simd>(s: S, call: SoftmaxCall, row: usize, per_job: usize) {
    let mut partials = vec![NO_ENTRIES; call.spec.len.div_ceil(CHUNK)];
    let shares: Vec<_> = partials.chunks_mut(per_job).map(Mutex::new).collect();
    pool::run_pinned(shares.len(), &|job| {
        let mut share = shares[job].lock().expect("one job has each share");
        weigh_chunks(
            s,
            call,
            row,
            job * per_job,
            &mut share,
            &mut Scratch::new(call, CHUNK_VECTORS),
        );
    });
    drop(shares);
    let norm = Normalizer::of(call, row, &partials);
    pool::run_pinned(partials.len().div_ceil(per_job), &|job| {
        let share = &partials[job * per_job..partials.len().min((job + 1) * per_job)];
        emit_chunks(
            s,
            call,
            row,
            job * per_job,
            share,
            norm,
            &mut Scratch::new(call, CHUNK_VECTORS),
        );
    });
}
