//! Runs the command.

use std::process::Command;

use anyhow::Result;
use support::checks::stdout_of;
use support::models::fixture;

/// The command, kept off the network.
pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    command.args(args).env("HF_HUB_OFFLINE", "1");
    command
}

/// What a run that must succeed prints.
pub fn stdout(args: &[&str]) -> Result<String> {
    stdout_of(&mut command(args))
}

/// The perplexity of the fixed text.
pub fn perplexity(args: &[&str]) -> Result<f64> {
    Ok(stdout(&[args, &["--perplexity", &fixture("prose.txt")]].concat())?.trim().parse()?)
}
