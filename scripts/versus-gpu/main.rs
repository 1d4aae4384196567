//! Times this crate against stock candle on a GPU, each result checked first. `torch_peer.py` prints
//! PyTorch's rows for the same work, and `scripts/check-gpu` runs both.

mod timer;

use anyhow::{Result, ensure};
use candle_core::quantized::{GgmlDType, QTensor, ggml_file::qtensor_from_ggml};
use candle_core::{DType, Device, Module, Tensor};
use candle_moe_ops::{
    ExpertWeights, Experts, Format, MoeLayer, Router, Routing, Softmax, softmax_last_dim,
};
use candle_nn::Linear;
use candle_nn::moe::{moe_gemm, moe_gemm_gguf};
use clap::{Parser, ValueEnum};

use timer::Timer;

const TOP_K: usize = 8;

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Cpu,
    Cuda,
    Metal,
}

#[derive(Parser)]
struct Options {
    /// Without it, nothing is timed.
    #[arg(long)]
    device: Option<Kind>,
    /// Tiny sizes, to check the benchmark itself.
    #[arg(long)]
    quick: bool,
    /// Some of `softmax`, `router` and the formats' names.
    #[arg(long, value_delimiter = ',', default_value = "softmax,router,q4_k,bf16")]
    only: Vec<String>,
    /// The sizes of the experts' batches.
    #[arg(long, value_delimiter = ',', default_value = "1,16,32,512,4096")]
    tokens: Vec<usize>,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn normal(deviation: f32, dims: &[usize], device: &Device) -> Result<Tensor> {
    Ok(Tensor::randn(0f32, deviation, dims, device)?)
}

/// Fails unless `got` is within a normalised mean squared error of `bound` of `expected`.
fn check(what: &str, got: &Tensor, expected: &Tensor, bound: f64) -> Result<()> {
    let wide =
        |tensor: &Tensor| tensor.force_contiguous()?.to_device(&Device::Cpu)?.to_dtype(DType::F64);
    let energy = |tensor: Tensor| tensor.sqr()?.sum_all()?.to_scalar::<f64>();
    let error = energy((wide(got)? - wide(expected)?)?)? / energy(wide(expected)?)?;
    ensure!(error <= bound, "{what} is wrong: NMSE {error:e}");
    Ok(())
}

/// The last row, on the CPU.
fn last(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.narrow(0, tensor.dim(0)? - 1, 1)?.force_contiguous()?.to_device(&Device::Cpu)?)
}

/// `amount` is in bytes or floating-point operations. A peer that fails its check gets no time.
fn report(work: &str, who: &str, time: Result<f64>, (amount, unit): (usize, &str)) {
    match time {
        Ok(time) => println!(
            "{work:<34} {who:<14} {time:>10.1} us {:>8.3} {unit}",
            amount as f64 / time / 1e6
        ),
        Err(error) => println!("{work:<34} {who:<12} not timed: {error:#}"),
    }
}

fn softmax(timer: &Timer, dtype: DType, len: usize, bytes: usize) -> Result<()> {
    let rows = (bytes / dtype.size_in_bytes() / len).max(1);
    let xs = normal(3.0, &[rows, len], &timer.device)?.to_dtype(dtype)?;
    let (work, moved) = (
        format!("softmax {} {rows}x{len}", dtype.as_str()),
        (2 * rows * len * dtype.size_in_bytes(), "TB/s"),
    );
    let expected = candle_nn::ops::softmax(&last(&xs)?.to_dtype(DType::F64)?, 1)?;
    let time = |op: fn(&Tensor) -> candle_core::Result<Tensor>, bound| {
        check("the softmax", &last(&op(&xs)?)?, &expected, bound)?;
        timer.time(|| Ok(op(&xs)?))
    };
    report(&work, "copy", timer.time(|| Ok(xs.force_contiguous()?)), moved);
    report(&work, "this crate", Ok(time(softmax_last_dim, 2e-5)?), moved);
    let scaled = Softmax::new().scale(0.5);
    let halved = candle_nn::ops::softmax(&(last(&xs)?.to_dtype(DType::F64)? * 0.5)?, 1)?;
    check("the scaled softmax", &last(&scaled.apply(&xs, 1)?)?, &halved, 2e-5)?;
    report(&work, "with a scale", Ok(timer.time(|| Ok(scaled.apply(&xs, 1)?))?), moved);
    report(&work, "candle", time(candle_nn::ops::softmax_last_dim, 1e-2), moved);
    Ok(())
}

fn router(timer: &Timer, tokens: usize, experts: usize) -> Result<()> {
    let logits = normal(2.0, &[tokens, experts], &timer.device)?;
    let stock = || -> Result<Tensor> {
        let scores = candle_nn::ops::softmax_last_dim(&logits)?;
        let ids = scores.arg_sort_last_dim(false)?.narrow(1, 0, TOP_K)?.contiguous()?;
        let weights = scores.gather(&ids, 1)?;
        Ok(weights.broadcast_div(&weights.sum_keepdim(1)?)?)
    };
    let ours = || Ok(Router::top_k(TOP_K).route(&logits)?);
    check("the router", ours()?.weights(), &stock()?, 1e-9)?;
    let (work, read) = (format!("router {tokens}x{experts}"), (4 * tokens * experts, "TB/s"));
    report(&work, "this crate", Ok(timer.time(ours)?), read);
    report(&work, "candle", timer.time(stock), read);
    Ok(())
}

/// One projection's weights as candle's MoE kernels take them.
enum Stock {
    Dense(Tensor),
    Quantised(Box<QTensor>),
    None,
}

/// Copies of three random matrices: speed does not depend on the values.
fn stack(
    format: Format,
    (experts, n, k): (usize, usize, usize),
    device: &Device,
) -> Result<(ExpertWeights, Stock)> {
    let bytes =
        ExpertWeights::quantize(&normal(0.02, &[3, n, k], &Device::Cpu)?, format)?.to_bytes()?;
    let bytes = &bytes.repeat(experts.div_ceil(3))[..bytes.len() / 3 * experts];
    let blocks = match format {
        Format::Q4K => Some(GgmlDType::Q4K),
        Format::Q6K => Some(GgmlDType::Q6K),
        Format::Q8_0 => Some(GgmlDType::Q8_0),
        _ => None,
    };
    let stock = match (format, blocks) {
        (Format::BF16, _) => {
            Stock::Dense(Tensor::from_raw_buffer(bytes, DType::BF16, &[experts, n, k], device)?)
        }
        (_, Some(blocks)) => {
            Stock::Quantised(qtensor_from_ggml(blocks, bytes, vec![experts, n, k], device)?.into())
        }
        (_, None) => Stock::None,
    };
    Ok((ExpertWeights::from_bytes(bytes, format, (experts, n, k), &Device::Cpu)?, stock))
}

/// candle's kernels need the slots sorted by expert. They get that for free, as its sort fails on
/// long rows; this crate's time includes its grouping.
fn stock_experts<'a>(
    weights: &'a [Stock; 3],
    xs: &'a Tensor,
    routing: &'a Routing,
) -> Result<impl Fn() -> Result<Tensor> + 'a> {
    let mut pairs: Vec<(u32, u32)> =
        routing.ids().flatten_all()?.to_vec1()?.into_iter().zip(0..).collect();
    pairs.sort_unstable();
    let ids = Tensor::from_iter(pairs.iter().map(|pair| pair.0), xs.device())?;
    let slots = Tensor::from_iter(pairs.iter().map(|pair| pair.1), xs.device())?;
    let (tokens, hidden) = xs.dims2()?;
    Ok(move || {
        let project = |index: usize, xs: &Tensor, shares: Option<Tensor>| match &weights[index] {
            Stock::Dense(weights) => {
                moe_gemm(xs, weights, &shares, &slots, &ids, TOP_K, tokens > 1)
            }
            Stock::Quantised(weights) => {
                moe_gemm_gguf(xs, weights, &shares, &slots, &ids, TOP_K, tokens > 1, DType::F16)
            }
            Stock::None => candle_core::bail!("the benchmark gives candle no such weights"),
        };
        let inner = (project(0, xs, None)?.silu()? * project(1, xs, None)?)?;
        Ok(project(2, &inner, Some(routing.weights().clone()))?
            .reshape((tokens, TOP_K, hidden))?
            .sum(1)?)
    })
}

fn experts(
    timer: &Timer,
    format: Format,
    batches: &[usize],
    (count, hidden, width): (usize, usize, usize),
) -> Result<()> {
    let device = &timer.device;
    let (gate, up) = (
        stack(format, (count, width, hidden), device)?,
        stack(format, (count, width, hidden), device)?,
    );
    let down = stack(format, (count, hidden, width), device)?;
    let (on_host, stock) = (Experts::new(gate.0, up.0, down.0)?, [gate.1, up.1, down.1]);
    let experts = on_host.to_device(device)?;
    for &tokens in batches {
        let dtype = if format == Format::BF16 { DType::BF16 } else { DType::F32 };
        let xs = normal(1.0, &[tokens, hidden], device)?.to_dtype(dtype)?;
        let routing = Router::top_k(TOP_K).route(&normal(1.0, &[tokens, count], device)?)?;
        let expected = on_host
            .forward(&last(&xs)?, &Routing::new(last(routing.weights())?, last(routing.ids())?)?)?;
        let ours = || Ok(experts.forward(&xs, &routing)?);
        check("the experts", &last(&ours()?)?, &expected, 1e-3)?;

        let work = format!("experts {format} {tokens} tokens");
        let operations = (6 * tokens * TOP_K * hidden * width, "TFLOP/s");
        report(&work, "this crate", Ok(timer.time(ours)?), operations);
        #[cfg(feature = "cuda")]
        if device.is_cuda() && tokens <= 8 {
            report(&work, "in a graph", Ok(timer.time_graph(ours)?), operations);
        }
        if device.is_cuda() {
            let theirs = stock_experts(&stock, &xs, &routing)?;
            let checked =
                theirs().and_then(|ys| check("candle's result", &last(&ys)?, &expected, 1e-2));
            #[cfg(feature = "cuda")]
            if checked.is_ok() && tokens <= 8 {
                report(&work, "candle, graph", timer.time_graph(&theirs), operations);
            }
            report(&work, "candle", checked.and_then(|()| timer.time(&theirs)), operations);
        }

        // The same experts behind a gate projection and the router.
        let gate = normal(0.02, &[count, hidden], &Device::Cpu)?.to_dtype(dtype)?;
        let build = |gate, experts: &Experts| {
            MoeLayer::new(Linear::new(gate, None), Router::top_k(TOP_K), experts.clone())
        };
        let layer = build(gate.to_device(device)?, &experts)?;
        let whole = || Ok(layer.forward(&xs)?);
        let expected = build(gate, &on_host)?.forward(&last(&xs)?)?;
        check("the layer", &last(&whole()?)?, &expected, 1e-3)?;
        let work = format!("layer {format} {tokens} tokens");
        report(&work, "this crate", Ok(timer.time(whole)?), operations);
        #[cfg(feature = "cuda")]
        if device.is_cuda() && tokens <= 8 {
            report(&work, "in a graph", Ok(timer.time_graph(whole)?), operations);
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let Options { device, quick, only, tokens, .. } = Options::parse();
    let device = match device {
        None => {
            println!("versus-gpu: skipped; pass --device cuda or --device metal");
            return Ok(());
        }
        Some(Kind::Cpu) => Device::Cpu,
        Some(Kind::Cuda) => Device::new_cuda_with_stream(0)?,
        Some(Kind::Metal) => Device::new_metal(0)?,
    };
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = &device {
        // SAFETY: every tensor is used on this device's one stream.
        unsafe { device.disable_event_tracking() };
    }
    let timer = Timer::new(device, if quick { 1 } else { 21 })?;
    let (shape, batches) = match quick {
        true => ((16, 256, 256), &[1, 32][..]),
        false => ((128, 2048, 768), &tokens[..]),
    };
    for work in &only {
        match work.as_str() {
            "softmax" => {
                for dtype in [DType::F32, DType::BF16] {
                    for len in [128, 1024, 8192, 32_768, 131_072] {
                        softmax(&timer, dtype, len, if quick { 1 << 16 } else { 256 << 20 })?;
                    }
                }
            }
            "router" => router(&timer, 4096, 128)?,
            format => experts(&timer, format.parse()?, batches, shape)?,
        }
    }
    Ok(())
}
