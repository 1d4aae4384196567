//! The worker threads, and how they find a call to help.
//!
//! A caller puts its call in a mailbox, works on it, closes the mailbox, and waits only for the workers
//! that are inside. No step takes a lock that a thread without a core could hold.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Jobs, Queue, cores};

/// How long a thread looks for work, or waits for a worker, before it sleeps.
const SPIN: Duration = Duration::from_micros(50);
/// Calls that workers can help at once. Any more run on their callers alone.
const MAILBOXES: usize = u32::BITS as usize;

struct SharedCall<'a> {
    queue: &'a Queue,
    body: &'a (dyn Fn(&Jobs) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    /// A `SharedCall`, which lives while the mailbox is open and until the workers inside have left.
    call: AtomicPtr<()>,
    /// Workers that are in the call, or are about to check that it is open.
    inside: AtomicUsize,
    /// The caller sleeps until `inside` is 0.
    waiting: AtomicBool,
    emptied: (Mutex<()>, Condvar),
}

impl Mailbox {
    fn leave(&self) {
        if self.inside.fetch_sub(1, SeqCst) == 1 && self.waiting.load(SeqCst) {
            drop(self.emptied.0.lock());
            self.emptied.1.notify_one();
        }
    }

    /// Sleeping frees this core for a worker that lost its own in mid-job.
    fn wait_until_empty(&self) {
        let is_empty = || self.inside.load(SeqCst) == 0;
        if !spin_until(is_empty) {
            let lock = self.emptied.0.lock().unwrap_or_else(PoisonError::into_inner);
            self.waiting.store(true, SeqCst);
            drop(self.emptied.1.wait_while(lock, |()| !is_empty()));
            self.waiting.store(false, SeqCst);
        }
    }
}

/// Whether `done` came to hold within [`SPIN`].
fn spin_until(done: impl Fn() -> bool) -> bool {
    let mut start = None;
    while !done() {
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
        std::hint::spin_loop();
    }
    true
}

#[derive(Default)]
struct Worker {
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

pub(super) struct Pool {
    /// A bit for each mailbox that a caller holds.
    held: AtomicU32,
    /// A bit for each mailbox whose call may have jobs left.
    open: AtomicU32,
    mailboxes: [Mailbox; MAILBOXES],
    workers: Box<[Worker]>,
}

/// A worker's place in a call.
pub(super) struct Seat {
    pool: &'static Pool,
    worker: usize,
    mailbox: usize,
}

impl Seat {
    /// The caller is thread 0.
    pub fn thread(&self) -> usize {
        self.worker + 1
    }

    /// Whether moving to another call would share the workers more evenly.
    pub fn is_needed_elsewhere(&self) -> bool {
        let Self { pool, mailbox, .. } = *self;
        let other = pool.least_helped(pool.open.load(Relaxed) & !(1 << mailbox));
        other.is_some_and(|other| pool.helpers(other) + 1 < pool.helpers(mailbox))
    }
}

impl Pool {
    /// A pool for calls of up to `threads` threads, which lasts as long as the process.
    pub fn start(threads: usize) -> &'static Self {
        let pool: &Self = Box::leak(Box::new(Self {
            held: AtomicU32::new(0),
            open: AtomicU32::new(0),
            mailboxes: Default::default(),
            workers: (1..threads).map(|_| Worker::default()).collect(),
        }));
        for worker in 0..pool.workers.len() {
            let builder = thread::Builder::new().name(format!("candle-moe-{worker}"));
            // Calls finish without the threads that the system refuses.
            drop(builder.spawn(move || pool.serve(worker)));
        }
        pool
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Runs `body` here and on any workers that come in time. A panic on any of them continues here.
    pub fn share(&self, queue: &Queue, body: &(dyn Fn(&Jobs) + Sync)) {
        let work = || body(&Jobs { queue, seat: None });
        let take_lowest = |held: u32| Some(held | held.checked_add(1)?);
        let held = self.held.fetch_update(SeqCst, SeqCst, take_lowest);
        let Ok(index) = held.map(u32::trailing_ones) else { return work() };
        let (mailbox, bit) = (&self.mailboxes[index as usize], 1 << index);

        let call = SharedCall { queue, body, panic: Mutex::new(None) };
        mailbox.call.store((&raw const call).cast_mut().cast(), SeqCst);
        self.open.fetch_or(bit, SeqCst);
        self.wake(1);
        let outcome = catch_unwind(AssertUnwindSafe(work));
        self.open.fetch_and(!bit, SeqCst);
        mailbox.wait_until_empty();
        self.held.fetch_and(!bit, SeqCst);

        if let Some(payload) = outcome.err().or(call.panic.into_inner().ok().flatten()) {
            resume_unwind(payload);
        }
    }

    /// Each wake is a system call, so a caller makes one, and each worker that finds jobs two more.
    fn wake(&self, count: usize) {
        let claim =
            |worker: &&Worker| worker.asleep.load(SeqCst) && worker.asleep.swap(false, SeqCst);
        let sleepers = self.workers.iter().filter(claim).take(count);
        sleepers.filter_map(|worker| worker.thread.get()).for_each(Thread::unpark);
    }

    fn helpers(&self, mailbox: usize) -> usize {
        self.mailboxes[mailbox].inside.load(Relaxed)
    }

    fn least_helped(&self, mailboxes: u32) -> Option<usize> {
        let all = 0..MAILBOXES - mailboxes.leading_zeros() as usize;
        all.filter(|mailbox| mailboxes >> mailbox & 1 == 1)
            .min_by_key(|&mailbox| self.helpers(mailbox))
    }

    fn serve(&'static self, worker: usize) {
        cores::place_worker();
        let Worker { asleep, thread } = &self.workers[worker];
        thread.get_or_init(thread::current);
        loop {
            match self.least_helped(self.open.load(SeqCst)) {
                // A model's calls follow each other closely. A worker that left between two of
                // them for a long call would be lost to that model for a whole job.
                Some(mailbox) => {
                    let seat = Seat { pool: self, worker, mailbox };
                    loop {
                        self.help(&seat);
                        let reopened = || self.open.load(Relaxed) >> mailbox & 1 == 1;
                        if reopened() || !spin_until(reopened) {
                            break;
                        }
                    }
                }
                None => {
                    asleep.store(true, SeqCst);
                    if self.open.load(SeqCst) == 0 {
                        thread::park();
                    }
                    asleep.store(false, SeqCst);
                }
            }
        }
    }

    fn help(&self, seat: &Seat) {
        let (mailbox, bit) = (&self.mailboxes[seat.mailbox], 1 << seat.mailbox);
        let earlier = mailbox.inside.fetch_add(1, SeqCst);
        if self.open.load(SeqCst) & bit != 0 {
            // SAFETY: the mailbox was open after this thread had counted itself in, so its caller has
            // stored its call, and stays in `share` until this thread leaves.
            let SharedCall { queue, body, panic } =
                unsafe { &*mailbox.call.load(SeqCst).cast::<SharedCall>() };
            if !queue.is_empty() {
                self.wake(queue.count.saturating_sub(earlier + 2).min(2));
                let jobs = Jobs { queue, seat: Some(seat) };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| body(&jobs))) {
                    panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
                }
            }
            if queue.is_empty() {
                self.open.fetch_and(!bit, SeqCst);
            }
        }
        mailbox.leave();
    }
}

#[cfg(test)]
mod tests;
