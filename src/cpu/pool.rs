//! Jobs on candle's thread pool.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use candle_core::utils::barrier_pool;

pub(crate) fn threads() -> usize {
    barrier_pool().n_workers() + 1
}

/// Jobs for each thread, at the end, that none claims early: that would unbalance the threads.
const UNCLAIMED_JOBS: usize = 3;

/// Hands out each number below a count once.
pub(crate) struct Jobs {
    next: AtomicUsize,
    count: usize,
}

impl Jobs {
    /// Each job's share of `0..len`, when that is cut into runs of `per_job`.
    #[inline(always)]
    pub fn shares(&self, len: usize, per_job: usize) -> impl Iterator<Item = Range<usize>> {
        self.map(move |job| job * per_job..len.min((job + 1) * per_job))
    }

    /// Each job with the one that this thread will run after it, so that its data can be
    /// prefetched.
    pub fn with_next(mut self: &Self) -> impl Iterator<Item = (usize, Option<usize>)> {
        let (reserve, mut claimed) = (UNCLAIMED_JOBS * threads(), None);
        std::iter::from_fn(move || {
            let job = claimed.take().or_else(|| self.next())?;
            if job + reserve < self.count {
                claimed = self.next();
            }
            Some((job, claimed))
        })
    }
}

impl Iterator for &Jobs {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        Some(self.next.fetch_add(1, Relaxed)).filter(|&job| job < self.count)
    }
}

/// Runs `worker` on every thread, or on this one alone if there is one job or `parallel` is false.
/// It takes jobs until none is left. It must call no tensor op: the pool cannot nest.
pub(crate) fn run(count: usize, parallel: bool, worker: &(dyn Fn(&Jobs) + Sync)) {
    let jobs = Jobs { next: AtomicUsize::new(0), count };
    if !parallel || count <= 1 {
        return worker(&jobs);
    }
    on_each_thread(&|_| worker(&jobs));
}

/// Runs `count` jobs, each number always on the same thread, so that a second pass finds its data
/// in that thread's cache.
pub(crate) fn run_pinned(count: usize, job: &(dyn Fn(usize) + Sync)) {
    if count <= 1 {
        return (0..count).for_each(job);
    }
    on_each_thread(&|thread| (thread..count).step_by(threads()).for_each(job));
}

fn on_each_thread(body: &(dyn Fn(usize) + Sync)) {
    // A panic that crossed the pool would poison it for the rest of the process.
    let panic = Mutex::new(None);
    barrier_pool().execute(|thread| {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| body(thread))) {
            *panic.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) = Some(payload);
        }
    });
    if let Ok(Some(payload)) = panic.into_inner() {
        resume_unwind(payload);
    }
}

/// Calls `body` on all threads with each chunk of `values`, and its number.
pub(crate) fn for_each_chunk<T: Send>(
    values: &mut [T],
    len: usize,
    body: impl Fn(usize, &mut [T]) + Sync,
) {
    if values.is_empty() {
        return;
    }
    let chunks = values.chunks_mut(len);
    let count = chunks.len();
    let chunks = Mutex::new(chunks.enumerate());
    run(count, true, &|_| {
        while let Some((index, chunk)) = chunks.lock().ok().and_then(|mut chunks| chunks.next()) {
            body(index, chunk);
        }
    });
}
