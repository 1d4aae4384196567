//! How many threads the pool has, and where they may run.

use candle_core::utils;

/// What was asked for, up to the cores that a worker may use. More threads would only take turns.
pub(super) fn thread_count() -> usize {
    wanted().min(usable())
}

/// As candle chooses: `CANDLE_NUM_THREADS`, `RAYON_NUM_THREADS`, or the fast physical cores.
fn wanted() -> usize {
    let asked = std::env::var("CANDLE_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    asked.filter(|&count| count > 0).unwrap_or_else(utils::get_num_threads)
}

/// What a worker's affinity and the cgroup's quota allow.
fn usable() -> usize {
    let probe = std::thread::Builder::new().spawn(|| {
        place_worker();
        std::thread::available_parallelism().map_or(usize::MAX, usize::from)
    });
    probe.ok().and_then(|probe| probe.join().ok()).unwrap_or(1)
}

/// Lets this new thread run where the first caller or the main thread may, since a program may
/// bind either to one core. candle's settings, if any, choose its cores instead.
pub(super) fn place_worker() {
    #[cfg(all(target_os = "linux", not(miri)))]
    // SAFETY: an empty set is all zeros, and each call gets a whole one with its size.
    unsafe {
        let [mut cores, main] = [0, libc::getpid()].map(|thread| {
            let mut cores: libc::cpu_set_t = std::mem::zeroed();
            libc::sched_getaffinity(thread, size_of_val(&cores), &mut cores);
            cores
        });
        let of_main = (0..8 * size_of_val(&main)).filter(|&core| libc::CPU_ISSET(core, &main));
        of_main.for_each(|core| libc::CPU_SET(core, &mut cores));
        libc::sched_setaffinity(0, size_of_val(&cores), &cores);
    }
    utils::set_thread_affinity();
}
