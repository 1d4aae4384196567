//! The ranks of one `mpirun`, and how a failure in one of them ends them all.

use std::{env, panic, process, thread};

use anyhow::{Context, Result};
use candle_core::utils::get_num_threads;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use support::cli::{first_line, note};

/// This process's place in the job. Dropping it waits for every other rank to do the same.
pub struct Job {
    pub world: SimpleCommunicator,
    pub rank: usize,
    pub ranks: usize,
    /// The rank among those on this machine.
    pub local_rank: usize,
    _universe: Universe,
}

/// A process sizes its thread pool for all the cores that it may use, so ranks that share a machine
/// divide them.
///
/// # Safety
/// No other thread may be running: this sets an environment variable.
pub unsafe fn share_cores() {
    const THREADS: &str = "CANDLE_NUM_THREADS";
    let neighbours = env::var("OMPI_COMM_WORLD_LOCAL_SIZE").ok().and_then(|size| size.parse().ok());
    if let (None, Some(neighbours @ 1usize..)) = (env::var_os(THREADS), neighbours) {
        let bound_to = thread::available_parallelism().map_or(1, usize::from);
        let threads = (get_num_threads() / neighbours).clamp(1, bound_to);
        // SAFETY: the caller's promise.
        unsafe { env::set_var(THREADS, threads.to_string()) };
    }
}

impl Job {
    pub fn join() -> Result<Self> {
        // candle has threads, but only this one calls MPI.
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
            .context("MPI is already initialised")?;
        // Unwinding would drop the job, and so wait for ranks that are waiting for this one.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            process::abort();
        }));
        let world = universe.world();
        let (rank, ranks) = (world.rank() as usize, world.size() as usize);
        let local_rank = world.split_shared(world.rank()).rank() as usize;
        Ok(Self { world, rank, ranks, local_rank, _universe: universe })
    }

    /// Rank 0's `value`.
    pub fn broadcast(&self, mut value: u32) -> u32 {
        self.world.process_at_rank(0).broadcast_into(&mut value);
        value
    }

    /// Ends a step that every rank takes without the others. If any failed, the first of them says
    /// why and all exit, so a mistake that is the same everywhere is reported once.
    pub fn agree<T>(&self, result: Result<T>) -> T {
        let (mine, mut first) = (if result.is_ok() { i32::MAX } else { self.world.rank() }, 0);
        self.world.all_reduce_into(&mine, &mut first, SystemOperation::min());
        match result {
            Ok(value) if first == i32::MAX => return value,
            Err(error) if first == mine => self.report(&error),
            _ => {}
        }
        // SAFETY: every rank gets here, and makes no MPI call after it: `exit` runs no destructor.
        unsafe { mpi::ffi::MPI_Finalize() };
        process::exit(1)
    }

    /// Ends a step in which the other ranks may be waiting for this one. A failure kills them.
    pub fn or_abort<T>(&self, result: Result<T>) -> Result<T> {
        if let (Err(error), 2..) = (&result, self.ranks) {
            self.report(error);
            self.world.abort(1);
        }
        result
    }

    fn report(&self, error: &anyhow::Error) {
        note(format!("error: rank {}: {}", self.rank, first_line(error)));
    }
}
