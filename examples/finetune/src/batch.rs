//! Batches of sequences, and their loss.

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_moe_ops::log_softmax;
use generate::model::Model;

/// Tokens, each with whether the model is to learn to predict it.
pub type Sequence = Vec<(u32, bool)>;

/// Cuts `sequence` into pieces that have at most `window` tokens to read. Each starts with the last one's
/// last token, so that every token is predicted once. Pieces with nothing to learn are left out.
pub fn windows(sequence: &Sequence, window: usize) -> impl Iterator<Item = Sequence> {
    let starts = (0..sequence.len().saturating_sub(1)).step_by(window);
    let pieces = starts.map(move |start| &sequence[start..sequence.len().min(start + window + 1)]);
    pieces.filter(|piece| piece[1..].iter().any(|token| token.1)).map(<[_]>::to_vec)
}

/// Sequences that go through the model together, padded on the right to the longest.
pub struct Batch<'a>(pub &'a [Sequence]);

/// Cuts `sequences` into the longest batches of at most `tokens`, padding included, or of one sequence.
pub fn batches(mut sequences: &[Sequence], tokens: usize) -> impl Iterator<Item = Batch<'_>> {
    std::iter::from_fn(move || {
        let fits = |count: &usize| count * Batch(&sequences[..*count]).len() <= tokens;
        let count = (1..=sequences.len()).take_while(fits).last().unwrap_or(1);
        sequences.split_off(..count).map(Batch)
    })
}

impl Batch<'_> {
    /// Tokens that the model reads of each sequence.
    fn len(&self) -> usize {
        self.0.iter().map(|sequence| sequence.len() - 1).max().unwrap_or(0)
    }

    /// Tokens that the model reads, less the padding.
    pub fn tokens(&self) -> usize {
        self.0.iter().map(|sequence| sequence.len() - 1).sum()
    }

    /// The mean cross-entropy of the tokens to learn, and their number.
    pub fn loss(&self, model: &Model, device: &Device) -> Result<(Tensor, usize)> {
        let len = self.len();
        let (mut ids, mut rows, mut targets) =
            (vec![0; self.0.len() * len], Vec::new(), Vec::new());
        for (index, sequence) in self.0.iter().enumerate() {
            for (row, &[(token, _), (next, is_learnt)]) in
                (index * len..).zip(sequence.array_windows())
            {
                ids[row] = token;
                if is_learnt {
                    rows.push(row as u32);
                    targets.push(next);
                }
            }
        }
        let ids = Tensor::from_vec(ids, (self.0.len(), len), device)?;
        let states = model.hidden_states(&ids, len, &mut model.cache())?.flatten_to(1)?;
        let logits = model.logits(&states.index_select(&Tensor::new(&*rows, device)?, 0)?)?;
        let loss = candle_nn::loss::nll(&log_softmax(&logits, 1)?, &Tensor::new(targets, device)?)?;
        Ok((loss, rows.len()))
    }
}
