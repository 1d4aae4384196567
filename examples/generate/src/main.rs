//! The `generate` command: continues a prompt, or scores a text.

#[path = "../../shared/cli.rs"]
mod cli;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use candle_moe_ops::{Format, backend_name};
use clap::Parser;
use generate::model::Model;
use generate::perplexity::perplexity;
use generate::sampler::Sampler;
use generate::source::{self, Vocabulary};

/// The most of `--max-tokens` that the KV cache makes room for before they are generated.
const RESERVED_TOKENS: usize = 1024;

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

/// glibc returns freed memory to the system, so each layer would fault its activations in afresh.
/// It keeps twice as much as the largest block that it has seen freed, up to a block of 32 MiB.
fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(31 << 20)));
}

/// A line on stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
fn note(line: String) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn run(args: Args) -> Result<()> {
    // Everything that can be refused without the weights is, before they download.
    ensure!(!args.prompt.is_empty(), "the prompt is empty");
    ensure!(args.window >= 3, "--window must be 3 or more, got {}", args.window);
    let sampler = Sampler::new(args.temperature, args.seed)?;
    let device = args.device.open()?;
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
        ensure!(!tokens.is_empty(), "the prompt has no tokens");
        ensure!(tokens.len() <= limit, "the prompt has {} tokens; {limit} fit", tokens.len());
    }
    let model = Model::load(source.config(), &*source.weights(args.format, &device)?, &device)?;
    note(format!("loaded in {:.1} s; backend {backend}", start.elapsed().as_secs_f64()));

    if args.perplexity.is_none() {
        return stream(&model, &vocabulary, tokens, sampler, args.max_tokens);
    }
    let start = Instant::now();
    let score = perplexity(&model, tokens, args.window)?;
    writeln!(io::stdout(), "{:.4}", score.perplexity)?;
    note(format!("scored {} of {}", score.scored, speed(score.read, start.elapsed())));
    Ok(())
}

fn stream(
    model: &Model,
    vocabulary: &Vocabulary,
    prompt: &[u32],
    mut sampler: Sampler,
    max_tokens: usize,
) -> Result<()> {
    let max_tokens = max_tokens.min(model.config().context + 1 - prompt.len());
    let mut out = io::stdout().lock();
    let mut cache = model.cache(prompt.len() + max_tokens.min(RESERVED_TOKENS));
    let start = Instant::now();
    let mut token = sampler.pick(&model.forward(prompt, 1, &mut cache)?)?;
    note(format!("prompt: {}", speed(prompt.len(), start.elapsed())));

    let start = Instant::now();
    // It holds back tokens that end inside a character, until the rest arrives.
    let mut decoder = vocabulary.tokenizer.decode_stream(false);
    let mut held = Vec::new();
    for count in 1..=max_tokens {
        if vocabulary.stop.contains(&token) {
            break;
        }
        held.push(token);
        if let Some(text) = decoder.step(token).map_err(Error::msg)? {
            held.clear();
            out.write_all(text.as_bytes())?;
            out.flush()?;
        }
        if count < max_tokens {
            token = sampler.pick(&model.forward(&[token], 1, &mut cache)?)?;
        }
    }
    out.write_all(vocabulary.tokenizer.decode(&held, false).map_err(Error::msg)?.as_bytes())?;
    out.flush()?;
    if out.is_terminal() {
        writeln!(out)?;
    }
    // The first token came with the prompt, so only the later ones are timed.
    let steps = cache.position() - prompt.len();
    if steps > 0 {
        note(format!("decode: {}", speed(steps, start.elapsed())));
    }
    Ok(())
}

fn speed(tokens: usize, time: Duration) -> String {
    format!("{tokens} tokens, {:.1} tokens/s", tokens as f64 / time.as_secs_f64())
}
