//! Trains in this process, and runs the command.

use anyhow::{Result, ensure};
use clap::Parser;
use support::checks::{
    fails_in_one_line, refuses_common_mistakes, stdout_of, survives_a_closed_pipe, trial,
};
use support::own_binary::{command, test_unless_child};

use crate::{Args, train};

pub fn main() {
    test_unless_child(vec![
        trial("the_loss_falls_and_the_load_evens_out", || learns(&[])),
        trial("so_they_do_with_adapters_over_q4_k", || learns(&["--adapters"])),
        trial("the_table_has_the_first_and_the_last_step", table),
        trial("a_mistake_gets_one_line", mistakes),
        trial("a_closed_pipe_is_no_failure", || survives_a_closed_pipe(&mut command(&[]))),
    ]);
}

fn learns(flags: &[&str]) -> Result<()> {
    let args = Args::try_parse_from([&["train"], flags].concat())?;
    let scores = train(&args, &mut std::io::sink())?;
    let (first, last) = (&scores[0], &scores[scores.len() - 1]);
    ensure!(first.loss > 1. && last.loss < 0.25, "{scores:?}");
    ensure!(first.busiest() > 2. && last.busiest() < 1.2, "{scores:?}");
    Ok(())
}

fn table() -> Result<()> {
    let report = stdout_of(&mut command(&["--adapters", "--steps", "1"]))?;
    let rows = report.lines().filter(|line| line.starts_with(' '));
    let steps: Vec<_> = rows.filter_map(|row| row.split_whitespace().next()).collect();
    ensure!(steps == ["step", "0", "1"], "{report}");
    Ok(())
}

fn mistakes() -> Result<()> {
    refuses_common_mistakes(command)?;
    for (flag, values) in [
        ("--steps", &["0", "-1", "1073741825", "many"][..]),
        ("--balance", &["-1", "1e9", "inf", "NaN", ""]),
        ("--seed", &["-1", "99999999999999999999"]),
    ] {
        for value in values {
            fails_in_one_line(&mut command(&[&format!("{flag}={value}")]), flag)?;
        }
    }
    Ok(())
}
