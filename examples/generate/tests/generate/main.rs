//! Tests of the `generate` command and its parts.

mod adapters;
mod command;
mod errors;
mod real;
mod tiny;

use support::checks;

fn main() {
    let trials = [tiny::trials(), adapters::trials(), errors::trials(), real::trials()];
    checks::run_trials(trials.into_iter().flatten().collect())
}
