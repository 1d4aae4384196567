//! The `parallel` command: `generate`'s model, with each layer's experts split over MPI ranks.

mod job;
#[cfg(feature = "nccl")]
mod nccl;
mod sum;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_moe_ops::backend_name;
use clap::Parser;
use generate::model::{Model, Weights};
use generate::request::Request;
use generate::sampler::{Sampler, Sampling};
use generate::source::{self, Vocabulary};
use generate::stream::stream;
use support::cli::{self, note};
use support::resident;

use job::Job;
use sum::{AllReduce, SpreadLayer};

/// Continues a prompt with a model whose experts are split over the ranks of `mpirun`.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    request: Request,
    /// Save the logits after each token of the prompt, as the tensor `logits` in a safetensors file
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    /// Where to run; a machine's ranks take its CUDA devices in turn
    #[arg(long, value_enum, default_value = "cpu")]
    device: cli::DeviceName,
}

fn main() -> ExitCode {
    // SAFETY: no other thread has started.
    unsafe { job::share_cores() };
    generate::keep_freed_memory();
    cli::main(run)
}

/// What a rank has before it needs the others.
struct Inputs {
    device: Device,
    /// With this rank's share of each layer's experts.
    weights: Weights,
    vocabulary: Vocabulary,
    prompt: Vec<u32>,
}

fn run(args: Args) -> Result<()> {
    let job = Job::join()?;
    // One rank on each machine downloads the model, and the others then find it in the cache.
    let early = job.agree((job.local_rank == 0).then(|| open(&job, &args)).transpose());
    let inputs = job.agree(early.map_or_else(|| open(&job, &args), Ok));
    let all_reduce = Rc::new(job.or_abort(AllReduce::new(&job, &inputs.device))?);
    let (model, summary) = job.agree(load(&job, &inputs, &all_reduce));
    note(summary);
    job.or_abort(generate(&job, &args, &inputs, &model))
}

fn open(job: &Job, args: &Args) -> Result<Inputs> {
    let request = &args.request;
    request.check()?;
    // Each rank takes the machine's next CUDA device, and then the first again.
    let device = args.device.open(job.local_rank % cuda_devices().max(1))?;
    backend_name(&device)?;
    let source = source::open(&request.model)?;
    let vocabulary = source.vocabulary()?;
    let prompt = request.tokens(&*source, &vocabulary)?;
    // This fetches the files and reads no weight.
    let share = request.options().shard(job.rank, job.ranks);
    let weights = source.weights_with(share, request.format, &device)?;
    Ok(Inputs { device, weights, vocabulary, prompt })
}

/// The model with this rank's experts, and a line that describes it.
fn load(
    job: &Job,
    Inputs { device, weights, .. }: &Inputs,
    all_reduce: &Rc<AllReduce>,
) -> Result<(Model, String)> {
    let (checkpoint, mut shares) = (&weights.checkpoint, BTreeSet::new());
    let model = Model::load_with(weights, |layer| {
        let (shard, count) = (weights.feed_forward(layer)?, checkpoint.expert_count(layer)?);
        // Every rank has all of a dense MLP.
        if count == 0 {
            return Ok(shard);
        }
        shares.insert(format!("experts {:?} of {count}; ", checkpoint.expert_ids(layer)?));
        Ok(Box::new(SpreadLayer { shard, all_reduce: all_reduce.clone() }))
    })?;
    let memory = resident::bytes("RssAnon")
        .map(|bytes| format!("{} MB of host memory; ", bytes / 1_000_000));
    let summary = format!(
        "rank {} of {}: {}{}backend {}, summed by {}",
        job.rank,
        job.ranks,
        String::from_iter(shares),
        memory.unwrap_or_default(),
        backend_name(device)?,
        all_reduce.name()
    );
    Ok((model, summary))
}

fn generate(job: &Job, args: &Args, inputs: &Inputs, model: &Model) -> Result<()> {
    let (Inputs { vocabulary, prompt, .. }, is_first) = (inputs, job.rank == 0);
    if let Some(path) = &args.logits {
        let logits = model.forward(prompt, prompt.len(), &mut model.cache())?;
        if is_first {
            let saved = logits.save_safetensors("logits", path);
            saved.with_context(|| format!("cannot write {}", path.display()))?;
        }
    }
    // Machines may round differently, so rank 0 picks for all: they must stop at the same token.
    let mut greedy = Sampler::new(&Sampling::default())?;
    stream(model, vocabulary, prompt, args.request.max_tokens, is_first, |logits| {
        Ok(job.broadcast(greedy.pick(logits)?))
    })
}

fn cuda_devices() -> usize {
    #[cfg(feature = "cuda")]
    if let Ok(count) = candle_core::cuda::cudarc::driver::CudaContext::device_count() {
        return count as usize;
    }
    0
}
