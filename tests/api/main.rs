//! The parts of the public API that need no choice of backend: formats, constructors, errors,
//! limits, threads, CPU tiers, memory and training.

mod conversions;
mod errors;
#[path = "../table/formats.rs"]
mod formats;
#[path = "../../benches/common/heap.rs"]
mod heap;
mod large;
mod limits;
mod memory;
mod support;
mod threads;
mod tiers;
mod training;
mod types;
mod weights;
