//! Tests of the `generate` command and its parts.

mod command;
mod errors;
mod real;
mod tiny;

use libtest_mimic::{Arguments, Trial};

/// A test that fails by an error or a panic.
fn trial(name: String, test: impl FnOnce() -> anyhow::Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || Ok(test().map_err(|error| format!("{error:#}"))?))
}

fn main() {
    let mut arguments = Arguments::from_args();
    // Each run of the command uses every core.
    arguments.test_threads.get_or_insert(1);
    let trials = [tiny::trials(), errors::trials(), real::trials()];
    libtest_mimic::run(&arguments, trials.into_iter().flatten().collect()).exit()
}
