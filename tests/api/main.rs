//! The parts of the public API that need no choice of backend: formats, constructors, errors,
//! limits, threads, memory and training.

mod conversions;
mod errors;
#[path = "../table/formats.rs"]
mod formats;
mod large;
mod limits;
mod memory;
mod support;
mod threads;
mod training;
mod types;
mod weights;
