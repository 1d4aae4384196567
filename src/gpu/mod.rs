//! The GPU backends. `plan` makes every decision; an executor only runs what it is given.

pub mod family;
#[cfg(feature = "_test-hooks")]
pub(crate) mod host;
pub mod plan;
