//! Cuts a call into jobs that the caller and any idle worker claim.
//!
//! A call ends when its jobs are done, even if the caller did them all. So it never waits for a
//! thread that has no core, other than to finish a job, and calls may nest or overlap freely.

mod cores;
mod workers;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use workers::{Pool, Seat};

static POOL: OnceLock<&Pool> = OnceLock::new();

fn pool() -> &'static Pool {
    POOL.get_or_init(|| Pool::start(cores::thread_count()))
}

/// The most threads that work on one call, its caller included.
pub(crate) fn threads() -> usize {
    pool().threads()
}

/// Starts the pool with `threads` threads, whatever the machine has, unless it has started.
#[cfg(feature = "_test-hooks")]
pub(crate) fn start(threads: usize) {
    POOL.get_or_init(|| Pool::start(threads));
}

/// Jobs for each thread, at the end, that none claims early: that would unbalance the threads.
const UNCLAIMED_JOBS: usize = 3;

/// Hands out each number below a count once. On a cache line of its own.
#[repr(align(128))]
struct Queue {
    next: AtomicUsize,
    count: usize,
}

impl Queue {
    fn new(count: usize) -> Self {
        Self { next: AtomicUsize::new(0), count }
    }

    fn is_empty(&self) -> bool {
        self.next.load(Relaxed) >= self.count
    }
}

/// One thread's way to a call's jobs. A worker's may end early, to let it help another call.
pub(crate) struct Jobs<'a> {
    queue: &'a Queue,
    /// `None` on the caller.
    seat: Option<&'a Seat>,
}

impl Jobs<'_> {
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
            if job + reserve < self.queue.count {
                claimed = self.next();
            }
            Some((job, claimed))
        })
    }
}

impl Iterator for &Jobs<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if self.seat.is_some_and(Seat::is_needed_elsewhere) {
            return None;
        }
        Some(self.queue.next.fetch_add(1, Relaxed)).filter(|&job| job < self.queue.count)
    }
}

/// Runs `body` on this thread and, if `parallel`, on any workers that are free. It must take jobs
/// until it gets none, and may run more than once on a worker.
pub(crate) fn run(count: usize, parallel: bool, body: &(dyn Fn(&Jobs) + Sync)) {
    let queue = &Queue::new(count);
    if parallel && count > 1 {
        pool().share(queue, body)
    } else {
        body(&Jobs { queue, seat: None })
    }
}

/// Runs `count` jobs. Each thread starts at the job of its own number, so that a second pass mostly
/// finds its data in that thread's cache.
pub(crate) fn run_pinned(count: usize, job: &(dyn Fn(usize) + Sync)) {
    let taken: Vec<_> = (0..count).map(|_| AtomicBool::new(false)).collect();
    run(count, true, &|jobs| {
        let own = jobs.seat.map_or(0, Seat::thread).min(count);
        let free = (own..count).chain(0..own).filter(|&index| !taken[index].swap(true, Relaxed));
        jobs.zip(free).for_each(|(_, index)| job(index));
    });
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
    run(count, true, &|jobs| {
        for (index, chunk) in jobs.filter_map(|_| chunks.lock().ok()?.next()) {
            body(index, chunk);
        }
    });
}
