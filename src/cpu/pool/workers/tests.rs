//! Each test has a pool of its own. A wait that never ends fails at a deadline.

use std::collections::HashSet;
use std::sync::mpsc;

use super::*;

fn wait_for(what: &str, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "never saw that {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

fn each_job(pool: &Pool, count: usize, job: impl Fn(usize) + Sync) {
    pool.share(&Queue::new(count), &|jobs| jobs.for_each(&job));
}

fn check_each_job_runs_once(pool: &Pool, count: usize) {
    let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
    each_job(pool, count, |job| _ = runs[job].fetch_add(1, Relaxed));
    assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{runs:?}");
}

/// A call with a job for each thread, none of which ends before all have begun and `then` holds.
fn occupy(pool: &Pool, begun: &AtomicUsize, then: impl Fn() -> bool + Sync) {
    each_job(pool, pool.threads(), |_| {
        begun.fetch_add(1, SeqCst);
        wait_for("every thread took a job", || begun.load(SeqCst) == pool.threads() && then());
    });
}

#[test]
fn each_job_runs_once_with_more_callers_than_slots() {
    let pool = Pool::start(4);
    let (callers, all_in) = (MAILBOXES + 8, &std::sync::Barrier::new(MAILBOXES + 8));
    thread::scope(|scope| {
        for _ in 0..callers {
            scope.spawn(move || {
                pool.share(&Queue::new(2), &|jobs| {
                    if jobs.seat.is_none() {
                        all_in.wait();
                    }
                    jobs.for_each(|_| check_each_job_runs_once(pool, 5));
                });
                (0..100).for_each(|count| check_each_job_runs_once(pool, count));
            });
        }
    });
}

#[test]
fn idle_workers_sleep_and_all_wake_for_a_call() {
    let pool = Pool::start(9);
    for _ in 0..3 {
        wait_for("all workers slept", || pool.workers.iter().all(|one| one.asleep.load(SeqCst)));
        occupy(pool, &AtomicUsize::new(0), || true);
    }
}

#[test]
fn a_call_ends_while_every_worker_is_held_up() {
    let (pool, begun, ended) = (Pool::start(3), AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| occupy(pool, &begun, || ended.load(SeqCst)));
        wait_for("the workers were busy", || begun.load(SeqCst) == 3);
        check_each_job_runs_once(pool, 50);
        ended.store(true, SeqCst);
    });
}

#[test]
fn a_long_call_gives_up_workers_to_another() {
    let (pool, ended) = (Pool::start(5), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            each_job(pool, 1 << 20, |_| {
                if !ended.load(SeqCst) {
                    thread::sleep(Duration::from_micros(200));
                }
            });
        });
        wait_for("all workers joined the first call", || pool.helpers(0) == 4);
        let threads = Mutex::new(HashSet::new());
        each_job(pool, 3, |_| {
            threads.lock().unwrap().insert(thread::current().id());
            wait_for("two workers moved", || threads.lock().unwrap().len() == 3);
        });
        ended.store(true, SeqCst);
    });
}

#[test]
fn a_panic_on_any_thread_reaches_the_caller_after_the_other_jobs() {
    let pool = Pool::start(2);
    for on_worker in [false, true] {
        let (begun, (sender, finished)) = (AtomicUsize::new(0), mpsc::channel());
        let caller = thread::current().id();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            each_job(pool, 2, |_| {
                begun.fetch_add(1, SeqCst);
                wait_for("both threads took a job", || begun.load(SeqCst) == 2);
                if (thread::current().id() != caller) == on_worker {
                    resume_unwind(Box::new("a job failed"));
                }
                thread::sleep(100 * SPIN);
                sender.send(()).unwrap();
            });
        }));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"a job failed"));
        assert_eq!(finished.try_recv(), Ok(()));
        check_each_job_runs_once(pool, 20);
    }
}
