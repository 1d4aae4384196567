//! A Markdown table of times and speed-ups, printed as its rows come.

use crate::timing::{Peer, Rival, Times};

pub struct Table {
    peers: usize,
    ratios: Vec<(String, Vec<Option<f64>>)>,
}

impl Table {
    pub fn new(title: &str, last: &str, peers: &[Peer]) -> Self {
        let names: String =
            peers.iter().map(|peer| format!(" {} | speed-up |", peer.name)).collect();
        println!("\n| {title} | ours |{names} {last} |\n|{}", "---|".repeat(3 + 2 * peers.len()));
        Self { peers: peers.len(), ratios: Vec::new() }
    }

    /// Times are shown in `unit` microseconds.
    pub fn row(&mut self, case: String, Times { ours, peers }: Times, unit: f64, last: &str) {
        let cell = |peer: &Option<Rival>| match peer {
            Some(Rival { time, speed_up, spread: (least, most) }) => {
                format!(" {:.2} | {speed_up:.2} ({least:.2} to {most:.2}) |", time / unit)
            }
            None => " | |".into(),
        };
        let cells: String = peers.iter().map(cell).collect();
        println!("| {case} | {:.2} |{cells} {last} |", ours / unit);
        self.ratios.push((case, peers.iter().map(|peer| peer.map(|peer| peer.speed_up)).collect()));
    }

    /// The geometric mean of the speed-ups of the cases that end in `suffix`.
    pub fn mean(&self, suffix: &str) {
        let mean = |speed_up: &dyn Fn(&[Option<f64>]) -> Option<f64>| {
            let cases = self.ratios.iter().filter(|row| row.0.ends_with(suffix));
            let logs: Vec<_> = cases.filter_map(|row| speed_up(&row.1)).map(f64::ln).collect();
            (!logs.is_empty()).then(|| (logs.iter().sum::<f64>() / logs.len() as f64).exp())
        };
        let cell = |peer: usize| {
            mean(&|row| row[peer]).map_or(" | |".into(), |mean| format!(" | {mean:.2} |"))
        };
        if self.peers > 0 {
            let cells: String = (0..self.peers).map(cell).collect();
            let fastest = mean(&|row| row.iter().flatten().copied().reduce(f64::min));
            let fastest = fastest
                .filter(|_| self.peers > 1)
                .map(|mean| format!("{mean:.2} over the fastest peer "));
            println!("| geometric mean{suffix} | |{cells} {}|", fastest.unwrap_or_default());
        }
    }
}
