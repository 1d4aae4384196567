//! Runs the command.

use anyhow::{Result, ensure};
use support::checks::{
    fails_in_one_line, refuses_common_mistakes, stdout_of, survives_a_closed_pipe, trial,
};
use support::own_binary::{command, test_unless_child};

const SMALL: [&str; 8] =
    ["--experts", "4", "--top-k", "2", "--hidden", "256", "--intermediate", "256"];
const THIN: [&str; 6] = ["--format", "f32", "--top-k", "1", "--hidden", "1"];
const MOST: &str = "1048576";

pub fn main() {
    // By default Linux refuses to promise more memory than it has. Other systems may not.
    let overcommit = std::fs::read_to_string("/proc/sys/vm/overcommit_memory");
    let promises_anything = !overcommit.is_ok_and(|mode| mode.trim() != "1");
    test_unless_child(vec![
        trial("the_chart_counts_every_slot", chart),
        trial("a_mistake_gets_one_line", mistakes),
        trial("a_zero_or_vast_size_gets_one_line", sizes),
        trial("so_do_vast_intermediates", vast_intermediates).with_ignored_flag(promises_anything),
        trial("a_closed_pipe_is_no_failure", || survives_a_closed_pipe(&mut command(&SMALL))),
    ]);
}

fn refuses(args: &[&str], cause: &str) -> Result<()> {
    fails_in_one_line(&mut command(args), cause)
}

fn chart() -> Result<()> {
    let report = stdout_of(command(&SMALL).args(["--tokens", "9"]))?;
    let rows = report.lines().skip_while(|line| !line.starts_with("expert "));
    let loads: Vec<usize> =
        rows.filter_map(|row| row.split_whitespace().nth(1)?.parse().ok()).collect();
    ensure!(loads.len() == 4 && loads.iter().sum::<usize>() == 9 * 2, "{report}");
    Ok(())
}

fn mistakes() -> Result<()> {
    refuses_common_mistakes(command)?;
    refuses(&["--format", "q9"], "q4_k")?;
    refuses(&["--experts", "4"], "--top-k 8 is more than --experts 4")?;
    refuses(&["--hidden", "32"], "block size 256")
}

fn sizes() -> Result<()> {
    for flag in ["--experts", "--top-k", "--hidden", "--intermediate", "--tokens"] {
        for size in ["0", "-1", "1048577", "99999999999999999999", "many"] {
            refuses(&[&format!("{flag}={size}")], flag)?;
        }
    }
    refuses(&["--experts", MOST, "--hidden", MOST, "--intermediate", MOST], "out of memory")?;
    stdout_of(command(&THIN).args(["--experts", "65537", "--intermediate", "1"])).map(drop)
}

/// Small weights and tokens, with terabytes between them.
fn vast_intermediates() -> Result<()> {
    let sizes = ["--experts", "1", "--intermediate", MOST, "--tokens", MOST];
    refuses(&[&THIN[..], &sizes].concat(), "out of memory")
}
