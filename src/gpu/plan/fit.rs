//! Fits a plan to kernels whose largest block is known only once they are built.
//!
//! A Metal pipeline allows fewer threads the more registers its kernel takes.

use candle_core::{Result, bail};

use super::{Kernel, Launch, Plan, Target};
use crate::spec::Spec;

impl Plan {
    /// The plan with the largest blocks that its kernels can run. `allowed` gives the most threads
    /// in a block of a kernel, and is told how many are wanted.
    pub(crate) fn fitted(
        op: &str,
        spec: &Spec,
        mut target: Target,
        allowed: impl Fn(&Kernel, u32) -> Result<u32>,
    ) -> Result<Self> {
        // Smaller blocks can mean other kernels, which have limits of their own.
        loop {
            let plan = Self::new(op, spec, &target)?;
            let planned = target.max_threads;
            for Launch { kernel, threads, .. } in &plan.launches {
                let mut most = allowed(kernel, *threads)?;
                if let Some(twin) = kernel.twin {
                    let twin = Kernel::new(kernel.set, kernel.variant, twin);
                    most = most.min(allowed(&twin, *threads)?);
                }
                if most >= *threads {
                    continue;
                }
                if most < Target::TILE_THREADS {
                    bail!(
                        "{op}: expected a GPU that runs {} in blocks of {} threads, got at most {most}",
                        kernel.name,
                        Target::TILE_THREADS.min(*threads)
                    )
                }
                target.max_threads = target.max_threads.min(1 << most.ilog2());
            }
            if target.max_threads == planned {
                return Ok(plan);
            }
        }
    }
}
