//! The `generate` command: continues a prompt, or scores a text.

#[path = "../../shared/cli.rs"]
mod cli;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use candle_moe_ops::{Format, backend_name};
use clap::Parser;
use generate::model::Model;
use generate::perplexity::perplexity;
use generate::sampler::Sampler;
use generate::source;
use generate::stream::{check_prompt, keep_freed_memory, note, speed, stream};

/// Continues a prompt with a Granite MoE or Qwen3-MoE model. Only the continuation goes to stdout.
#[derive(Parser)]
struct Args {
    /// A Hugging Face model id, a folder of safetensors, or a .gguf file
    #[arg(long, default_value = generate::DEFAULT_MODEL)]
    model: String,
    /// The text to continue
    #[arg(long, default_value = "The capital of France is", allow_hyphen_values = true)]
    prompt: String,
    /// Send the prompt as a user's message, through the model's chat template
    #[arg(long)]
    chat: bool,
    /// Stop after this many tokens, if the model has not stopped
    #[arg(long, default_value_t = 128)]
    max_tokens: usize,
    /// Convert safetensors weights: f32, f16, bf16, q8_0, q4_k and so on [default: as stored]
    #[arg(long, value_parser = cli::format)]
    format: Option<Format>,
    /// 0 always picks the likeliest token
    #[arg(long, default_value_t = 0., allow_negative_numbers = true)]
    temperature: f64,
    /// Seeds the sampling when the temperature is above 0
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Print the model's perplexity on this text instead of generating
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "chat"])]
    perplexity: Option<PathBuf>,
    /// Tokens in each window of --perplexity, which scores a window's second half
    #[arg(long, default_value_t = 512, requires = "perplexity")]
    window: usize,
    /// Where to run
    #[arg(long, value_enum, default_value = "cpu")]
    device: cli::DeviceName,
}

fn main() -> ExitCode {
    keep_freed_memory();
    cli::main(run)
}

fn run(args: Args) -> Result<()> {
    // Everything that can be refused without the weights is, before they download.
    ensure!(!args.prompt.is_empty(), "the prompt is empty");
    ensure!(args.window >= 3, "--window must be 3 or more, got {}", args.window);
    let mut sampler = Sampler::new(args.temperature, args.seed)?;
    let device = args.device.open(0)?;
    let backend = backend_name(&device)?;
    let mut text = match &args.perplexity {
        Some(path) => std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?,
        None => args.prompt,
    };

    let start = Instant::now();
    let source = source::open(&args.model)?;
    let vocabulary = source.vocabulary()?;
    if args.chat {
        text = source.chat_template()?.render(&text)?;
    }
    // A chat template writes its own special tokens.
    let encoding = vocabulary.tokenizer.encode(text, !args.chat).map_err(Error::msg)?;
    let tokens = encoding.get_ids();
    let limit = source.config().context;
    if args.perplexity.is_some() {
        let window = args.window.min(tokens.len());
        ensure!(window <= limit, "--window is {window} tokens; {limit} fit");
        ensure!(tokens.len() >= 3, "the text has {} tokens: too few to score", tokens.len());
    } else {
        check_prompt(source.config(), tokens)?;
    }
    let model = Model::load(source.config(), &*source.weights(args.format, &device)?, &device)?;
    note(format!("loaded in {:.1} s; backend {backend}", start.elapsed().as_secs_f64()));

    if args.perplexity.is_none() {
        return stream(&model, &vocabulary, tokens, args.max_tokens, true, |logits| {
            sampler.pick(logits)
        });
    }
    let start = Instant::now();
    let score = perplexity(&model, tokens, args.window)?;
    writeln!(io::stdout(), "{:.4}", score.perplexity)?;
    note(format!("scored {} of {}", score.scored, speed(score.read, start.elapsed())));
    Ok(())
}
