//! Cargo builds an example that has tests only as its test binary. That binary is therefore both:
//! it runs the tests, and they start it again as the example.

use std::process::Command;

use libtest_mimic::Trial;

use super::checks::run_trials;

const AS_EXAMPLE: &str = "CANDLE_MOE_TEST_AS_EXAMPLE";

/// Runs `trials` and exits, unless [`command`] started this process.
pub fn test_unless_child(trials: Vec<Trial>) {
    if std::env::var_os(AS_EXAMPLE).is_none() {
        run_trials(trials)
    }
}

/// The example, with `args`.
pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().expect("the test binary has a path"));
    command.args(args).env(AS_EXAMPLE, "1");
    command
}
