//! Interleaved rounds of this crate and its peers.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

/// What a peer exits with when it cannot repack a format.
const UNSUPPORTED: i32 = 3;

/// A program with the command line of `benches/peers/ggml_peer.cpp`.
#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub program: PathBuf,
}

impl Peer {
    /// Microseconds, or `None` if the peer does not do this case.
    fn time(&self, arguments: &str, seconds: f64) -> Result<Option<f64>> {
        let output = Command::new(&self.program)
            .args(arguments.split(' '))
            .env("PEER_SECONDS", seconds.to_string())
            .output()
            .with_context(|| format!("cannot run {}", self.program.display()))?;
        match output.status.code() {
            Some(0) => Ok(Some(String::from_utf8(output.stdout)?.trim().parse()?)),
            Some(UNSUPPORTED) => Ok(None),
            _ => bail!(
                "{} {arguments} failed: {}",
                self.name,
                String::from_utf8_lossy(&output.stderr)
            ),
        }
    }
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// The median call in microseconds, by the peer's rules: at least seven calls, the first two
/// dropped, and `prepare` untimed.
pub fn time<I, O>(
    seconds: f64,
    mut prepare: impl FnMut() -> Result<I>,
    mut call: impl FnMut(&I) -> candle_core::Result<O>,
) -> Result<f64> {
    let (mut times, mut spent) = (Vec::new(), 0.0);
    while times.len() < 7 || (spent < seconds && times.len() < 5000) {
        let input = prepare()?;
        let start = Instant::now();
        drop(std::hint::black_box(call(&input)?));
        times.push(start.elapsed().as_secs_f64() * 1e6);
        spent += times[times.len() - 1] / 1e6;
    }
    median(times.split_off(2)).context("no call was timed")
}

pub struct Rounds {
    pub peers: Vec<Peer>,
    pub count: usize,
    pub seconds: f64,
}

impl Rounds {
    /// The median over rounds of `ours`, and of each peer on the `variants` of its arguments.
    /// The first round finds each peer's fastest variant, and later rounds run that one.
    pub fn run(
        &self,
        variants: &[String],
        mut ours: impl FnMut() -> Result<f64>,
    ) -> Result<(f64, Vec<Option<f64>>)> {
        let mut own = Vec::new();
        let mut peers = vec![(variants, Vec::new()); self.peers.len()];
        for _ in 0..self.count {
            own.push(ours()?);
            for (peer, (variants, times)) in self.peers.iter().zip(&mut peers) {
                // Our pool spins for a while after its last job, and would take a peer's core.
                std::thread::sleep(Duration::from_millis(20));
                let mut best: Option<(f64, &String)> = None;
                for variant in *variants {
                    let time = peer.time(variant, self.seconds)?;
                    if let Some(time) = time.filter(|&time| best.is_none_or(|best| time < best.0)) {
                        best = Some((time, variant));
                    }
                }
                *variants = best.map_or(&[], |best| std::slice::from_ref(best.1));
                times.extend(best.map(|best| best.0));
            }
        }
        let own = median(own).context("--rounds must be at least 1")?;
        Ok((own, peers.into_iter().map(|peer| median(peer.1)).collect()))
    }
}
