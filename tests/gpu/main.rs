//! What only the GPU backends need tested. Their results are checked by `tests/table`.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod chunks;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod faults;
#[cfg(feature = "cuda")]
mod graph;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod instructions;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod paths;
mod plans;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod small_blocks;

use candle_moe_ops::Format;
use libtest_mimic::Arguments;
use support::checks::trial;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
use support::emulator;

/// A test that needs the emulator, and is ignored with the reason if that cannot run.
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn emulated(
    name: String,
    body: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
) -> libtest_mimic::Trial {
    let reason = emulator::unavailable();
    trial(name, body).with_ignored_flag(reason.is_some()).with_kind(reason.unwrap_or_default())
}

fn main() {
    let mut trials = plans::trials();
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    trials.extend(
        [
            faults::trials(),
            instructions::trials(),
            paths::trials(),
            chunks::trials(),
            small_blocks::trials(),
        ]
        .into_iter()
        .flatten(),
    );
    for (format, tokens) in
        [(Format::Q4K, 1), (Format::Q4K, 300), (Format::BF16, 1), (Format::BF16, 300)]
    {
        let name = format!("cuda::graph::{format}_{tokens}_tokens");
        #[cfg(feature = "cuda")]
        trials.push(trial(name, move || graph::replays(format, tokens)));
        #[cfg(not(feature = "cuda"))]
        trials
            .push(trial(name, || anyhow::bail!("needs the feature cuda")).with_ignored_flag(true));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
