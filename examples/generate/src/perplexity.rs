//! Perplexity, scored on the same tokens as `llama-perplexity` scores.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_moe_ops::log_softmax;
use indicatif::ProgressIterator;

use crate::model::Model;

/// Rows of logits held at once: a row can take 600 kB.
const ROWS: usize = 128;

pub struct Score {
    pub perplexity: f64,
    /// Tokens in the windows.
    pub read: usize,
    /// Tokens whose likelihood counted.
    pub scored: usize,
}

/// Cuts `tokens` into whole windows, or one shorter one, and scores each one's second half, where
/// every token has half a window of context.
pub fn perplexity(model: &Model, tokens: &[u32], window: usize) -> Result<Score> {
    let window = window.min(tokens.len());
    ensure!(window >= 3, "a window of {window} tokens has none to score");
    let (mut surprise, mut scored) = (0., 0);
    for tokens in tokens.chunks_exact(window).progress() {
        let mut cache = model.cache();
        let mut end = window / 2;
        for targets in tokens[end + 1..].chunks(ROWS) {
            end += targets.len();
            let logits =
                model.forward(&tokens[cache.position()..end], targets.len(), &mut cache)?;
            let targets = Tensor::new(targets, logits.device())?.unsqueeze(1)?;
            let likelihoods = log_softmax(&logits, 1)?.gather(&targets, 1)?.squeeze(1)?;
            surprise -= likelihoods.to_vec1::<f32>()?.into_iter().map(f64::from).sum::<f64>();
            scored += targets.elem_count();
        }
    }
    let read = tokens.len() / window * window;
    Ok(Score { perplexity: (surprise / scored as f64).exp(), read, scored })
}
