//! Runs the command, and finds the fixtures.

use std::process::Command;

use anyhow::{Result, ensure};

pub fn fixture(name: &str) -> String {
    format!("{}/../../tests/fixtures/generate/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// The command, kept off the network.
pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    command.args(args).env("HF_HUB_OFFLINE", "1");
    command
}

/// What a run that must succeed prints.
pub fn stdout(args: &[&str]) -> Result<String> {
    let output = command(args).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The perplexity of the fixed text.
pub fn perplexity(args: &[&str]) -> Result<f64> {
    Ok(stdout(&[args, &["--perplexity", &fixture("prose.txt")]].concat())?.trim().parse()?)
}
