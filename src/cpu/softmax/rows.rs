//! Softmax with vectors along the row.
//!
//! A row is cut into fixed chunks. Each is read once into L1 and weighed against its own maximum;
//! the chunks' sums are then combined in f64. That bounds the rounding error at any length, and
//! lets threads share one long row with no change in the bits.

use std::sync::Mutex;

use super::Call;
use crate::cpu::buffer::row_of;
use crate::cpu::simd::{CACHE_LINE, LANES, Lanes, Simd};
use crate::cpu::{math, pool};

/// Each lane adds 128 weights, which errs by 8e-6 at the very worst.
const CHUNK: usize = 2048;
const CHUNK_VECTORS: usize = CHUNK / LANES;
/// Short rows go through each step together, to overlap the latency of their reductions.
const BATCH_ROWS: usize = 8;
/// Entries in a job, where that leaves enough jobs. Threads that write to one fresh huge page
/// would wait for each other's fault.
const JOB_ENTRIES: usize = 1 << 20;
const JOBS_PER_THREAD: usize = 4;

/// A chunk's weights are `exp(logit - max)`. If `max` is `+inf`, they are 1 for each NaN or `+inf`
/// and 0 elsewhere.
#[derive(Clone, Copy)]
struct Mass {
    max: f32,
    sum: f32,
}

const NO_MASS: Mass = Mass { max: f32::MIN, sum: 0.0 };

/// A whole row's mass. `total` is NaN if the row is.
#[derive(Clone, Copy)]
struct Norm {
    max: f32,
    total: f64,
}

impl Norm {
    #[inline(always)]
    fn of(call: Call, row: usize, chunks: &[Mass]) -> Self {
        let (max, total) = match (chunks, &call.spec.sinks) {
            ([only], None) => (only.max, only.sum.into()),
            _ => Self::combine(call, row, chunks),
        };
        let total = match call.saturates() {
            false if max == f32::INFINITY || total == 0.0 => f64::NAN,
            true if total == 0.0 => 1.0,
            _ => total,
        };
        Self { max, total }
    }

    fn combine(call: Call, row: usize, chunks: &[Mass]) -> (f32, f64) {
        let sink = call.sink(row).map_or(NO_MASS, |sink| match sink as f32 {
            f32::NEG_INFINITY => NO_MASS,
            max => Mass { max: if max.is_nan() { f32::INFINITY } else { max }, sum: 1.0 },
        });
        let max = chunks.iter().fold(sink.max, |max, chunk| max.max(chunk.max));
        let all = chunks.iter().chain([&sink]);
        (max, all.map(|mass| f64::from(mass.sum) * relative(mass.max, max)).sum())
    }

    /// Turns `chunk`'s weights into results.
    #[inline(always)]
    fn factor(self, chunk: Mass) -> f32 {
        (relative(chunk.max, self.max) / self.total) as f32
    }
}

#[inline(always)]
fn relative(logit: f32, max: f32) -> f64 {
    if logit == max { 1.0 } else { (f64::from(logit) - f64::from(max)).exp() }
}

/// Entries `first..first + len` of `row`, of which the first `included` lie within its limit.
#[derive(Clone, Copy)]
struct Chunk {
    row: usize,
    first: usize,
    len: usize,
    included: usize,
}

impl Chunk {
    #[inline(always)]
    fn new(call: Call, row: usize, index: usize) -> Self {
        let first = index * CHUNK;
        let len = CHUNK.min(call.spec.len - first);
        Self { row, first, len, included: len.min(call.spec.limit(row).saturating_sub(first)) }
    }

    #[inline(always)]
    fn vectors(self) -> usize {
        self.included.div_ceil(LANES)
    }

    /// Fills `values` with the logits, padded with `-inf`, and returns their maximum.
    #[inline(always)]
    fn load<S: Simd>(self, s: S, call: Call, values: &mut [Lanes], masks: &mut [Lanes]) -> f32 {
        let (spec, values) = (call.spec, &mut values[..self.vectors()]);
        let xs = row_of(call.buffers, &spec.xs, self.row).skip(self.first);
        // SAFETY: the chunk lies within its row.
        let max = unsafe { xs.read(s, self.included, f32::NEG_INFINITY, values) };
        if call.is_plain() {
            return s.reduce_max(max);
        }
        s.run(
            #[inline(always)]
            move || {
                let masks = &mut masks[..if spec.mask.is_some() { values.len() } else { 0 }];
                if let Some(mask) = &spec.mask {
                    let mask = row_of(call.buffers, mask, self.row).skip(self.first);
                    // SAFETY: the mask has the shape of `xs`.
                    unsafe { mask.read(s, self.included, 0.0, masks) };
                }
                let ahead = || spec.position(self.row) - self.first as i64;
                let alibi = call.slope(self.row).map(|slope| (slope as f32, ahead()));
                s.reduce_max(call.to_logits(s, values, masks, alibi))
            },
        )
    }

    /// Replaces the logits with their weights, unless this is a log-softmax. Meanwhile it asks
    /// for as many bytes from `ahead` on, since memory would otherwise stand idle.
    #[inline(always)]
    fn weigh<S: Simd>(
        self,
        s: S,
        call: Call,
        max: f32,
        (values, masks): (&mut [Lanes], &mut [Lanes]),
        ahead: [*const u8; 2],
    ) -> Mass {
        let mut sums = s.splat(0.0);
        let line =
            if call.spec.xs.dtype.size_in_bytes() == 4 { CACHE_LINE } else { CACHE_LINE / 2 };
        for (index, lanes) in values[..self.vectors()].iter_mut().enumerate() {
            s.prefetch(ahead[0].wrapping_add(index * line));
            s.prefetch(ahead[1].wrapping_add(index * line));
            let weights = math::exp(s, s.sub(s.load(lanes), s.splat(max)));
            sums = s.add(sums, weights);
            if !call.spec.log {
                s.store(lanes, weights);
            }
        }
        let sum = s.reduce_sum(sums);
        if !sum.is_nan() {
            return Mass { max, sum };
        }
        s.run(
            #[inline(always)]
            move || {
                self.load(s, call, values, masks);
                let mut sums = s.splat(0.0);
                for lanes in &mut values[..self.vectors()] {
                    let finite = s.gt(s.splat(f32::INFINITY), s.load(lanes));
                    s.store(lanes, s.select(finite, s.splat(0.0), s.splat(1.0)));
                    sums = s.add(sums, s.load(lanes));
                }
                Mass { max: f32::INFINITY, sum: s.reduce_sum(sums) }
            },
        )
    }

    /// Where the chunk's input and output would start, `entries` further on in memory.
    #[inline(always)]
    fn ahead(self, call: Call, entries: usize) -> [*const u8; 2] {
        let (spec, skip) = (call.spec, self.first + entries);
        let xs = call.buffers[spec.xs.buffer].address(spec.xs.start(self.row) + skip);
        [xs, call.out.address(spec.out.start(self.row) + self.first)]
    }

    /// Writes the results from what [`weigh`](Self::weigh) left in `values`.
    #[inline(always)]
    fn emit<S: Simd>(self, s: S, call: Call, mass: Mass, norm: Norm, values: &mut [Lanes]) {
        let mut factor = 1.0;
        if call.spec.log {
            let log_total = s.splat(norm.total.ln() as f32);
            for lanes in &mut values[..self.vectors()] {
                s.store(lanes, s.sub(s.sub(s.load(lanes), s.splat(norm.max)), log_total));
            }
        } else {
            factor = norm.factor(mass);
        }
        self.write(s, call, values, factor);
    }

    /// Writes `values * factor`, and `0 * factor` past the limit.
    #[inline(always)]
    fn write<S: Simd>(self, s: S, call: Call, values: &[Lanes], factor: f32) {
        let out = call.out.row(&call.spec.out, self.row).skip(self.first);
        let written = self.len.min(self.vectors() * LANES);
        // SAFETY: the chunk lies within its row, and one job has it.
        unsafe {
            out.write(s, written, values, factor);
            if written < self.len {
                out.skip(written).fill(self.len - written, 0.0 * factor);
            }
        }
    }
}

struct Scratch {
    values: Vec<Lanes>,
    masks: Vec<Lanes>,
}

impl Scratch {
    fn new(call: Call, vectors: usize) -> Self {
        let masks = if call.spec.mask.is_some() { CHUNK_VECTORS } else { 0 };
        Self { values: vec![Lanes::ZERO; vectors], masks: vec![Lanes::ZERO; masks] }
    }
}

pub(super) fn run<S: Simd>(s: S, call: Call) {
    let (rows, len) = (call.spec.rows, call.spec.len);
    let chunks = len.div_ceil(CHUNK);
    let threads = if call.parallel() { pool::threads() } else { 1 };
    let wanted = if threads > 1 { threads * JOBS_PER_THREAD } else { 1 };
    if chunks > 1 && rows < wanted && chunks >= JOBS_PER_THREAD * 2 {
        return (0..rows).for_each(|row| shared_row(s, call, row, chunks.div_ceil(threads)));
    }
    let per_job = rows.div_ceil(wanted).min(JOB_ENTRIES.div_ceil(len));
    pool::run(rows.div_ceil(per_job), threads > 1, &|jobs| {
        let batch = (CHUNK_VECTORS / len.div_ceil(LANES)).clamp(1, BATCH_ROWS).min(rows);
        let mut scratch = Scratch::new(call, batch * len.min(CHUNK).div_ceil(LANES));
        let mut masses = vec![NO_MASS; if chunks > 1 { chunks } else { 0 }];
        for rows in jobs.map(|job| job * per_job..rows.min((job + 1) * per_job)) {
            if chunks == 1 {
                short_rows(s, call, rows, batch, &mut scratch);
                continue;
            }
            for row in rows {
                weigh_chunks(s, call, row, 0, &mut masses, &mut scratch);
                emit_chunks(s, call, row, 0, &masses, Norm::of(call, row, &masses), &mut scratch);
            }
        }
    });
}

fn short_rows<S: Simd>(
    s: S,
    call: Call,
    rows: std::ops::Range<usize>,
    batch: usize,
    scratch: &mut Scratch,
) {
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            let stride = call.spec.len.div_ceil(LANES);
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
/// are computed again.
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
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            for (index, mass) in (first..).zip(masses) {
                let chunk = Chunk::new(call, row, index);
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
    let (values, masks) = (&mut scratch.values[..], &mut scratch.masks[..]);
    s.run(
        #[inline(always)]
        move || {
            for (index, &mass) in (first..).zip(masses) {
                let chunk = Chunk::new(call, row, index);
                let out = call.out.row(&call.spec.out, row).skip(chunk.first);
                if let Some(parked) = out.adjacent_f32().filter(|_| parks(call)) {
                    let factor = norm.factor(mass);
                    // SAFETY: the chunk lies within its row, has been written, and one job has it.
                    let parked = unsafe { std::slice::from_raw_parts_mut(parked, chunk.len) };
                    parked.iter_mut().for_each(|weight| *weight *= factor);
                    continue;
                }
                let max = chunk.load(s, call, values, masks);
                if !call.spec.log {
                    chunk.weigh(s, call, max, (values, masks), chunk.ahead(call, chunk.len));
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
