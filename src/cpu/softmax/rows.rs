//! Softmax with vectors along the row: shares rows and their chunks out among the threads.

use std::ops::Range;
use std::sync::Mutex;

use super::Call;
use super::chunk::{CHUNK, CHUNK_VECTORS, Chunk, Mass, NO_MASS, Norm};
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
    fn new(call: Call, vectors: usize) -> Self {
        let masks = if call.spec.mask.is_some() { vectors.min(CHUNK_VECTORS) } else { 0 };
        Self { values: vec![Lanes::ZERO; vectors], masks: vec![Lanes::ZERO; masks] }
    }

    fn holds_row(&self, call: Call) -> bool {
        self.values.len() * LANES >= call.spec.len
    }
}

/// The jobs that a call should have, at least.
fn wanted_jobs(call: Call) -> usize {
    if call.parallel() && pool::threads() > 1 { pool::threads() * JOBS_PER_THREAD } else { 1 }
}

/// Rows in a job.
pub(super) fn per_job(call: Call) -> usize {
    call.spec.rows.div_ceil(wanted_jobs(call)).min(JOB_ENTRIES.div_ceil(call.spec.len))
}

/// Rows of one chunk that go through each step together.
pub(super) fn batch(spec: &SoftmaxSpec) -> usize {
    (CHUNK_VECTORS / spec.len.div_ceil(LANES)).clamp(1, BATCH_ROWS).min(spec.rows)
}

pub(super) fn run<S: Simd>(s: S, call: Call) {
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
        let mut masses = vec![NO_MASS; chunks];
        for row in shares.flatten() {
            weigh_chunks(s, call, row, 0, &mut masses, &mut scratch);
            emit_chunks(s, call, row, 0, &masses, Norm::of(call, row, &masses), &mut scratch);
        }
    });
}

/// Rows of one chunk.
pub(super) fn short_rows<S: Simd>(s: S, call: Call, rows: Range<usize>) {
    let (batch, stride) = (batch(call.spec), call.spec.len.div_ceil(LANES));
    let mut scratch = Scratch::new(call, batch * stride);
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            let mut masses = [NO_MASS; BATCH_ROWS];
            for first in rows.clone().step_by(batch) {
                let masses = &mut masses[..batch.min(rows.end - first)];
                for (i, mass) in masses.iter_mut().enumerate() {
                    mass.max = Chunk::new(call, first + i, 0).load(
                        s,
                        call,
                        &mut values[i * stride..],
                        masks,
                    );
                }
                for (i, mass) in masses.iter_mut().enumerate() {
                    let chunk = Chunk::new(call, first + i, 0);
                    let ahead = chunk.ahead(call, batch * chunk.len);
                    *mass =
                        chunk.weigh(s, call, mass.max, (&mut values[i * stride..], masks), ahead);
                }
                for (i, &mass) in masses.iter().enumerate() {
                    let norm = Norm::of(call, first + i, &[mass]);
                    Chunk::new(call, first + i, 0).emit(
                        s,
                        call,
                        mass,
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
fn parks(call: Call) -> bool {
    !call.spec.log && call.out.row(&call.spec.out, 0).adjacent_f32().is_some()
}

/// Finds the masses of `row`'s chunks from number `first` on.
fn weigh_chunks<S: Simd>(
    s: S,
    call: Call,
    row: usize,
    first: usize,
    masses: &mut [Mass],
    scratch: &mut Scratch,
) {
    let kept = scratch.holds_row(call);
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            for (index, mass) in (first..).zip(masses) {
                let chunk = Chunk::new(call, row, index);
                let values = &mut values[if kept { index * CHUNK_VECTORS } else { 0 }..];
                let max = chunk.load(s, call, values, masks);
                *mass = chunk.weigh(s, call, max, (values, masks), chunk.ahead(call, chunk.len));
                if parks(call) {
                    chunk.write(s, call, values, 1.0);
                }
            }
        },
    );
}

fn emit_chunks<S: Simd>(
    s: S,
    call: Call,
    row: usize,
    first: usize,
    masses: &[Mass],
    norm: Norm,
    scratch: &mut Scratch,
) {
    let kept = scratch.holds_row(call);
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            for (index, &mass) in (first..).zip(masses) {
                let chunk = Chunk::new(call, row, index);
                let values = &mut values[if kept { index * CHUNK_VECTORS } else { 0 }..];
                let out = call.out.row(&call.spec.out, row).skip(chunk.first);
                if let Some(parked) = out.adjacent_f32().filter(|_| parks(call)) {
                    let factor = norm.factor(mass);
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
                chunk.emit(s, call, mass, norm, values);
            }
        },
    );
}

/// One row on all threads, each with a share of `per_job` chunks.
fn shared_row<S: Simd>(s: S, call: Call, row: usize, per_job: usize) {
    let mut masses = vec![NO_MASS; call.spec.len.div_ceil(CHUNK)];
    let shares: Vec<_> = masses.chunks_mut(per_job).map(Mutex::new).collect();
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
    let norm = Norm::of(call, row, &masses);
    pool::run_pinned(masses.len().div_ceil(per_job), &|job| {
        let share = &masses[job * per_job..masses.len().min((job + 1) * per_job)];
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
