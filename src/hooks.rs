//! Backend selection for this repository's tests. No part of the public API.

use crate::cpu::Tier;
pub use crate::gpu::host::{Executor, with_executor};
pub use crate::gpu::{family, plan};

/// Each CPU tier's name, and whether this machine can run it.
pub fn cpu_tiers() -> Vec<(&'static str, bool)> {
    Tier::NAMES.iter().map(|&name| (name, Tier::named(name).is_ok())).collect()
}

/// Runs `body` with this thread's CPU ops on the tier `name`.
///
/// # Panics
/// If this machine cannot run that tier.
pub fn with_cpu_tier<R>(name: &str, body: impl FnOnce() -> R) -> R {
    Tier::named(name).expect("the tier runs here").scoped(body)
}
