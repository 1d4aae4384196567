//! The `finetune` command: trains LoRA adapters over a frozen, quantised model.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_moe_ops::{Adapter, Format, LoraConfig, backend_name};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use clap::{Parser, value_parser};
use finetune::batch::{Sequence, batches};
use finetune::data::Data;
use generate::model::Model;
use generate::source;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use support::cli::{self, note};

/// The most examples that are held out, so that measuring takes little of the time.
const MOST_HELD_OUT: usize = 32;

/// Fine-tunes a Granite MoE, Qwen3-MoE or gpt-oss model with QLoRA, and saves a PEFT adapter.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
struct Args {
    /// A Hugging Face model id, a folder of safetensors, or a .gguf file
    #[arg(long, default_value = generate::DEFAULT_MODEL)]
    model: String,
    /// Convert safetensors weights [default: q4_k, or as stored if they are quantised]
    #[arg(long, value_parser = cli::format)]
    format: Option<Format>,
    /// A text file, or a .jsonl file of `text`, `messages`, or `prompt` and `completion` [default: a small sample]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Where to save the adapter
    #[arg(long, value_name = "FOLDER", default_value = "adapter")]
    output: PathBuf,
    /// Replace an adapter that is there already
    #[arg(long)]
    overwrite: bool,
    /// Passes through the data
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    epochs: u32,
    /// Stop after this many steps, if the epochs have not ended
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    max_steps: Option<u32>,
    /// Measure the held-out loss and save after every so many steps, and after the last
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    save_every: u32,
    /// The most tokens in a step; memory grows with it. A longer example is cut into pieces
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u32).range(1..))]
    batch_tokens: u32,
    /// AdamW's
    #[arg(long, default_value_t = 2e-4)]
    learning_rate: f64,
    /// Of each adapter
    #[arg(long, default_value_t = 16)]
    rank: usize,
    /// PEFT's lora_alpha [default: twice the rank]
    #[arg(long)]
    alpha: Option<f64>,
    /// Any of experts, shared_expert, router and linear layers' names [default: attention and all experts]
    #[arg(long, value_delimiter = ',')]
    targets: Option<Vec<String>>,
    /// Seeds the adapters and the order of the examples
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where to run
    #[arg(long, value_enum, default_value = "cpu")]
    device: cli::DeviceName,
}

fn main() -> ExitCode {
    generate::keep_freed_memory();
    cli::main(run)
}

fn run(args: Args) -> Result<()> {
    // Everything that can be refused without the weights is, before they download.
    let (rate, output) = (args.learning_rate, args.output.display());
    ensure!(rate > 0. && rate.is_finite(), "--learning-rate must be above 0, got {rate}");
    let files = ["adapter_config.json", "adapter_model.safetensors"];
    ensure!(
        args.overwrite || !files.iter().any(|name| args.output.join(name).exists()),
        "{output} has an adapter already: choose another --output, or pass --overwrite"
    );
    let device = args.device.open(0)?;
    let backend = backend_name(&device)?;
    let data = args.data.as_deref().map_or_else(Data::sample, Data::read)?;
    let source = source::open(&args.model)?;
    let mut examples =
        data.tokens(&*source, source.config().context.min(args.batch_tokens as usize))?;
    ensure!(
        examples.len() >= 2,
        "the data has too little to train on and to hold out: add to it, or lower --batch-tokens"
    );
    let mut random = StdRng::seed_from_u64(args.seed);
    examples.shuffle(&mut random);
    let training = examples.split_off((examples.len() / 10).clamp(1, MOST_HELD_OUT)).concat();

    let mut lora = LoraConfig::new(args.rank).seed(args.seed);
    lora = args.alpha.into_iter().fold(lora, LoraConfig::alpha);
    lora = args.targets.iter().fold(lora, LoraConfig::targets);
    let format = args.format.or((!source.is_quantised()).then_some(Format::Q4K));
    let start = Instant::now();
    let (model, adapter) = finetune::with_lora(source.weights(format, &device)?, &lora)?;
    std::fs::create_dir_all(&args.output)
        .with_context(|| format!("cannot make the folder {output}"))?;
    let count: usize = adapter.vars().iter().map(|variable| variable.elem_count()).sum();
    let seconds = start.elapsed().as_secs_f64();
    note(format!("loaded in {seconds:.1} s; backend {backend}; {count} weights to train"));

    let mut order = Vec::new();
    for _ in 0..args.epochs {
        let mut epoch = training.clone();
        epoch.shuffle(&mut random);
        order.extend(epoch);
    }
    train(&args, (&model, &adapter), [&order, &examples.concat()], &device)
}

fn train(
    args: &Args,
    (model, adapter): (&Model, &Adapter),
    [training, held_out]: [&[Sequence]; 2],
    device: &Device,
) -> Result<()> {
    let tokens = args.batch_tokens as usize;
    let measure = || {
        let (mut sum, mut count) = (0., 0);
        for batch in batches(held_out, tokens) {
            let (loss, learnt) = batch.loss(model, device)?;
            (sum, count) = (sum + loss.to_scalar::<f32>()? * learnt as f32, count + learnt);
        }
        anyhow::Ok(sum / count as f32)
    };
    note(format!("held-out loss {:.4}", measure()?));
    let settings = ParamsAdamW { lr: args.learning_rate, weight_decay: 0., ..Default::default() };
    let mut optimiser = AdamW::new(adapter.vars(), settings)?;
    let most = args.max_steps.map_or(usize::MAX, |steps| steps as usize);
    let steps = Vec::from_iter(batches(training, tokens).take(most));
    for (step, batch) in (1..).zip(&steps) {
        let start = Instant::now();
        let (loss, gradients) = {
            let (loss, _) = batch.loss(model, device)?;
            (loss.to_scalar::<f32>()?, candle_moe_ops::backward(&loss)?)
        };
        ensure!(loss.is_finite(), "the loss is {loss} at step {step}: lower --learning-rate");
        optimiser.step(&gradients)?;
        let speed = batch.tokens() as f64 / start.elapsed().as_secs_f64();
        note(format!("step {step} of {}: loss {loss:.4}, {speed:.0} tokens/s", steps.len()));
        if step % args.save_every as usize == 0 || step == steps.len() {
            let loss = measure()?;
            ensure!(loss.is_finite(), "the held-out loss is {loss}: lower --learning-rate");
            adapter.save(&args.output)?;
            note(format!("held-out loss {loss:.4}; saved in {}", args.output.display()));
        }
    }
    Ok(())
}
