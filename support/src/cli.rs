//! What the examples' command lines share: `--device`, `--format` and one-line errors.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, utils};
use candle_moe_ops::Format;
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceName {
    Cpu,
    Cuda,
    Metal,
}

impl DeviceName {
    /// `ordinal` picks among CUDA devices.
    pub fn open(self, ordinal: usize) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::Cpu),
            Self::Cuda => {
                ensure!(utils::cuda_is_available(), "--device cuda needs `--features cuda`");
                Device::new_cuda(ordinal).context("cannot open the CUDA device")
            }
            Self::Metal => {
                ensure!(utils::metal_is_available(), "--device metal needs `--features metal`");
                Device::new_metal(0).context("cannot open the Metal device")
            }
        }
    }
}

pub fn format(name: &str) -> Result<Format, String> {
    name.parse().map_err(first_line)
}

/// candle appends a backtrace to its errors when `RUST_BACKTRACE` is set.
pub fn first_line(error: impl Display) -> String {
    format!("{error:#}").lines().take(1).collect()
}

/// A line on stderr. Unlike `eprintln!`, it does not panic if stderr is closed, and it is one
/// write, so lines from several processes do not mix.
pub fn note(line: String) {
    let _ = io::stderr().write_all((line + "\n").as_bytes());
}

/// Runs `program` on the command line's arguments. A reader that closes the pipe is no failure.
pub fn main<Args: Parser>(program: fn(Args) -> Result<()>) -> ExitCode {
    let (message, code) = match Args::try_parse().map(program) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) if is_closed_pipe(&error) => return ExitCode::SUCCESS,
        Ok(Err(error)) => (format!("error: {}", first_line(error)), 1),
        Err(help) if !help.use_stderr() => help.exit(),
        Err(usage) => {
            let usage = usage.to_string();
            let cause = usage.lines().map(str::trim).take_while(|line| !line.is_empty());
            (cause.collect::<Vec<_>>().join(" "), 2)
        }
    };
    note(message);
    ExitCode::from(code)
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}
