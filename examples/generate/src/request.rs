//! The flags that `generate` and `parallel` share.

use anyhow::{Result, ensure};
use candle_moe_ops::Format;
use jiff::Timestamp;
use support::cli;

use crate::source::{Source, Vocabulary};

/// Which model is to continue what.
#[derive(clap::Args)]
pub struct Request {
    /// A Hugging Face model id, a folder of safetensors, or a .gguf file
    #[arg(long, default_value = crate::DEFAULT_MODEL)]
    pub model: String,
    /// The text to continue
    #[arg(long, default_value = "The capital of France is", allow_hyphen_values = true)]
    pub prompt: String,
    /// Send the prompt as a user's message, through the model's chat template
    #[arg(long)]
    pub chat: bool,
    /// Stop after this many tokens, if the model has not stopped
    #[arg(long, default_value_t = 128)]
    pub max_tokens: usize,
    /// Convert safetensors weights: f32, f16, bf16, q8_0, q4_k and so on [default: as stored]
    #[arg(long, value_parser = cli::format)]
    pub format: Option<Format>,
}

impl Request {
    /// Refuses what is wrong whatever the model.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.prompt.is_empty(), "the prompt is empty");
        Ok(())
    }

    /// The prompt's tokens, if the model can continue them.
    pub fn tokens(&self, source: &dyn Source, vocabulary: &Vocabulary) -> Result<Vec<u32>> {
        let text = match self.chat {
            true => &source.chat_template()?.render(&self.prompt, Timestamp::now())?,
            false => &self.prompt,
        };
        // A chat template writes its own special tokens.
        let tokens = vocabulary.encode(text, !self.chat)?;
        let (len, limit) = (tokens.len(), source.config().context);
        ensure!(len > 0, "the prompt has no tokens");
        ensure!(len <= limit, "the prompt has {len} tokens; {limit} fit");
        Ok(tokens)
    }
}
