//! The parts of the public API that need no choice of backend: formats, constructors, errors,
//! limits, threads, CPU tiers, memory and training.

mod conversions;
mod errors;
mod inputs;
mod large;
mod limits;
mod memory;
mod threads;
mod tiers;
mod training;
mod types;
mod weights;
