//! What only the GPU backends need tested. Their results are checked by `tests/table`.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[path = "../emulator/mod.rs"]
mod emulator;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod faults;

use libtest_mimic::{Arguments, Trial};

fn trial(
    name: impl Into<String>,
    body: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
) -> Trial {
    Trial::test(name, move || body().map_err(|error| format!("{error:#}").into()))
}

/// A test that needs the emulator, and is ignored with the reason if that cannot run.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn emulated(name: String, body: impl FnOnce() -> anyhow::Result<()> + Send + 'static) -> Trial {
    let reason = emulator::unavailable();
    trial(name, body).with_ignored_flag(reason.is_some()).with_kind(reason.unwrap_or_default())
}

fn main() {
    let mut trials = Vec::new();
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    trials.extend(faults::trials());
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
