//! The GPU backends. `plan` makes every decision; an executor only runs what it is given.

pub mod family;
pub mod plan;
