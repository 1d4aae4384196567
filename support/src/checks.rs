//! What the examples' tests share: how every command must answer mistakes and closed pipes.

use std::process::Command;

use anyhow::{Result, ensure};
use candle_core::utils;
use libtest_mimic::{Arguments, Trial};

/// A test that fails by an error or a panic.
pub fn trial(name: impl Into<String>, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || Ok(test().map_err(|error| format!("{error:#}"))?))
}

/// Runs `trials` one at a time, since each command uses every core.
pub fn run_trials(trials: Vec<Trial>) -> ! {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(1);
    libtest_mimic::run(&arguments, trials).exit()
}

/// What a command that must succeed prints.
pub fn stdout_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// The command must fail with one line that contains `cause`.
pub fn fails_in_one_line(command: &mut Command, cause: &str) -> Result<()> {
    let output = command.env("RUST_BACKTRACE", "1").output()?;
    let (stderr, args) = (String::from_utf8(output.stderr)?, Vec::from_iter(command.get_args()));
    ensure!(matches!(output.status.code(), Some(1 | 2)), "{args:?}: {}: {stderr}", output.status);
    ensure!(output.stdout.is_empty(), "{args:?} wrote to stdout");
    ensure!(stderr.starts_with("error: ") && stderr.lines().count() == 1, "{args:?}: {stderr}");
    ensure!(!stderr.contains("Error::bt"), "{args:?}: a backtrace in {stderr}");
    ensure!(stderr.contains(cause), "{args:?}: no `{cause}` in {stderr}");
    Ok(())
}

/// The mistakes that every example can be given. `command` starts it with some arguments.
pub fn refuses_common_mistakes(command: fn(&[&str]) -> Command) -> Result<()> {
    fails_in_one_line(&mut command(&["--no-such-flag"]), "--no-such-flag")?;
    fails_in_one_line(&mut command(&["--device", "tpu"]), "cpu, cuda, metal")?;
    fails_in_one_line(command(&[]).env("CANDLE_MOE_ISA", "sse9"), "portable")?;
    if !utils::cuda_is_available() {
        fails_in_one_line(&mut command(&["--device", "cuda"]), "--features cuda")?;
    }
    if !utils::metal_is_available() {
        fails_in_one_line(&mut command(&["--device", "metal"]), "--features metal")?;
    }
    Ok(())
}

/// The command must succeed though no one reads its stdout or its stderr.
pub fn survives_a_closed_pipe(command: &mut Command) -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let status = command.stdout(writer.try_clone()?).stderr(writer).status()?;
    ensure!(status.success(), "{command:?}: {status}");
    Ok(())
}
