//! One table of cases, run on every backend against one f64 reference.
//!
//! Trials are named `backend::area::case`, so `cargo test --test table avx2::router` picks some.

mod backend;
mod cases;
mod inputs;
mod sets;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
use support::emulator;

fn main() -> ExitCode {
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    let unemulated = emulator::unavailable();
    #[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
    let unemulated = Some("the emulator needs x86-64 Linux");
    if let Some(reason) = unemulated {
        eprintln!("the emulated GPUs' cases are ignored: {reason}");
    }
    let mut trials = Vec::new();
    for backend in backend::all() {
        for (area, cases) in cases::all() {
            for case in cases {
                let name = format!("{}::{area}::{}", backend.name, case.name);
                let (ignored, backend) = (!backend.offers(case.needs), backend.clone());
                let run = move || backend.run(&case.body).map_err(|e| format!("{e:#}").into());
                trials.push(Trial::test(name, run).with_ignored_flag(ignored));
            }
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
