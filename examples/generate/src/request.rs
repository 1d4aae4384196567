//! The flags that `generate` and `parallel` share.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_moe_ops::{Checkpoint, CheckpointOptions, Format};
use jiff::Timestamp;
use support::cli;

use crate::chat::Message;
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
    /// A system message to send before the prompt; it implies --chat
    #[arg(long, allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Stop after this many tokens, if the model has not stopped
    #[arg(long, default_value_t = 128)]
    pub max_tokens: usize,
    /// Convert safetensors weights: f32, f16, bf16, q8_0, q4_k and so on [default: as stored]
    #[arg(long, value_parser = cli::format)]
    pub format: Option<Format>,
    /// A LoRA adapter's folder, as PEFT or finetune saves it
    #[arg(long, value_name = "FOLDER")]
    pub adapter: Option<PathBuf>,
}

impl Request {
    /// Refuses what is wrong whatever the model.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.prompt.is_empty(), "the prompt is empty");
        Ok(())
    }

    /// How to open the checkpoint.
    pub fn options(&self) -> CheckpointOptions {
        self.adapter.iter().fold(Checkpoint::options(), CheckpointOptions::adapter)
    }

    /// The prompt's tokens, if the model can continue them.
    pub fn tokens(&self, source: &dyn Source, vocabulary: &Vocabulary) -> Result<Vec<u32>> {
        let is_chat = self.chat || self.system.is_some();
        let system = self.system.iter().map(|text| Message::new("system", text));
        let messages: Vec<_> = system.chain([Message::new("user", &self.prompt)]).collect();
        let text = match is_chat {
            true => &source.chat_template()?.render(&messages, true, Timestamp::now())?,
            false => &self.prompt,
        };
        // A chat template writes its own special tokens.
        let tokens = vocabulary.encode(text, !is_chat)?;
        let (len, limit) = (tokens.len(), source.config().context);
        ensure!(len > 0, "the prompt has no tokens");
        ensure!(len <= limit, "the prompt has {len} tokens; {limit} fit");
        Ok(tokens)
    }
}
