//! Criterion benchmarks of each op and of the layer, beside stock candle.
//!
//! `CANDLE_MOE_BENCH_DEVICE` chooses `cpu` (the default), `cuda` or `metal`.

use std::cell::LazyCell;
use std::time::Duration;

use anyhow::{Result, bail};
use candle_core::{D, DType, Device, Module, Tensor};
use candle_moe_ops::{Format, Router, mul_mat_id};
use criterion::{BatchSize, Bencher, Criterion};
use support::expert_loop::{ExpertLoop, candle_matrix};
use support::layers::{Layer, Shape, check, normal, stack, stock_router};

/// Granite's.
const SHAPE: Shape = Shape { experts: 32, top_k: 8, hidden: 1024, intermediate: 512 };
const FORMATS: [Format; 4] = [Format::Q4K, Format::Q8_0, Format::BF16, Format::F32];
const TOKENS: [usize; 3] = [1, 32, 512];
/// Inputs that a benchmark cycles through, so that the routing changes from call to call.
const INPUTS: usize = 16;

fn device() -> Result<Device> {
    Ok(match std::env::var("CANDLE_MOE_BENCH_DEVICE").as_deref() {
        Err(_) | Ok("cpu") => Device::Cpu,
        Ok("cuda") => Device::new_cuda(0)?,
        Ok("metal") => Device::new_metal(0)?,
        Ok(other) => bail!("CANDLE_MOE_BENCH_DEVICE={other}: expected cpu, cuda or metal"),
    })
}

fn inputs(deviation: f32, dims: &[usize], device: &Device) -> Result<Vec<Tensor>> {
    (0..INPUTS).map(|_| Ok(normal(deviation, dims)?.to_device(device)?)).collect()
}

/// Times `call` on each of `inputs` in turn, until the device has finished.
fn time<I, O>(
    bencher: &mut Bencher,
    device: &Device,
    inputs: &[I],
    call: impl Fn(&I) -> candle_core::Result<O>,
) {
    let mut inputs = inputs.iter().cycle();
    let finished =
        |input| call(input).and_then(|_| device.synchronize()).expect("the call was checked");
    bencher.iter_batched(
        || inputs.next().expect("a cycle has no end"),
        finished,
        BatchSize::SmallInput,
    );
}

fn softmax(c: &mut Criterion, device: &Device) -> Result<()> {
    let cases = [
        ("vocabulary", [1, 151_936], DType::F32, 1),
        ("short", [4096, 128], DType::F32, 1),
        ("long", [512, 4096], DType::F32, 1),
        ("long_bf16", [512, 4096], DType::BF16, 1),
        ("inner", [512, 4096], DType::F32, 0),
    ];
    for (name, dims, dtype, dim) in cases {
        let xs = [normal(3.0, &dims)?.to_dtype(dtype)?.to_device(device)?];
        let stock = |xs: &Tensor| match dim {
            0 => candle_nn::ops::softmax(xs, 0),
            _ => candle_nn::ops::softmax_last_dim(xs),
        };
        let bound = if dtype == DType::F32 { 1e-7 } else { 1e-5 };
        check(
            "softmax",
            &candle_moe_ops::softmax(&xs[0], dim)?,
            &stock(&xs[0].to_dtype(DType::F32)?)?,
            bound,
        )?;
        let mut group = c.benchmark_group(format!("softmax/{name}"));
        group.bench_function("ours", |b| {
            time(b, device, &xs, |xs| candle_moe_ops::softmax(xs, dim))
        });
        group.bench_function("candle", |b| time(b, device, &xs, stock));
    }
    Ok(())
}

fn router(c: &mut Criterion, device: &Device) -> Result<()> {
    let router = Router::top_k(8);
    for (experts, tokens) in [(128, 1), (128, 512), (256, 4096)] {
        let logits = inputs(1.0, &[tokens, experts], device)?;
        check(
            "the router",
            router.route(&logits[0])?.weights(),
            &stock_router(&logits[0], 8)?.0,
            1e-9,
        )?;
        let mut group = c.benchmark_group(format!("router/{experts}x{tokens}"));
        group.bench_function("ours", |b| time(b, device, &logits, |logits| router.route(logits)));
        group.bench_function("candle", |b| {
            time(b, device, &logits, |logits| stock_router(logits, 8))
        });
    }
    Ok(())
}

/// `mul_mat_id` in stock candle: a product for each expert, put in place by `index_add`.
fn stock_mul_mat_id(
    matrices: &[impl Module],
    n: usize,
    xs: &Tensor,
    ids: &Tensor,
) -> candle_core::Result<Tensor> {
    let (tokens, slots) = ids.dims2()?;
    let mut places = vec![Vec::new(); matrices.len()];
    for (place, id) in (0u32..).zip(ids.flatten_all()?.to_vec1::<u32>()?) {
        places[id as usize].push(place);
    }
    let mut out = Tensor::zeros((tokens * slots, n), DType::F32, xs.device())?;
    for (matrix, places) in matrices.iter().zip(places).filter(|(_, places)| !places.is_empty()) {
        let rows = Tensor::from_iter(places.iter().map(|place| place / slots as u32), xs.device())?;
        out = out.index_add(
            &Tensor::new(places, xs.device())?,
            &matrix.forward(&xs.index_select(&rows, 0)?)?,
            0,
        )?;
    }
    out.reshape((tokens, slots, n))
}

fn products(c: &mut Criterion, device: &Device) -> Result<()> {
    let Shape { experts, top_k, hidden, intermediate } = SHAPE;
    for format in FORMATS {
        let weights = stack(format, (experts, intermediate, hidden), device)?.0;
        let matrices =
            (0..experts).map(|expert| candle_matrix(&weights.narrow(expert, 1)?, true, device));
        let matrices = matrices.collect::<candle_core::Result<Vec<_>>>()?;
        for tokens in TOKENS {
            let route = |xs: Tensor| {
                let ids =
                    Router::top_k(top_k).route(&xs.narrow(D::Minus1, 0, experts)?)?.ids().clone();
                Ok((xs, ids))
            };
            let calls = inputs(1.0, &[tokens, hidden], device)?
                .into_iter()
                .map(route)
                .collect::<Result<Vec<_>>>()?;
            let ours = |(xs, ids): &(Tensor, Tensor)| mul_mat_id(&weights, xs, ids);
            let stock =
                |(xs, ids): &(Tensor, Tensor)| stock_mul_mat_id(&matrices, intermediate, xs, ids);
            // Both sides round the activations, each in its own way.
            check("mul_mat_id", &ours(&calls[0])?, &stock(&calls[0])?, 3e-4)?;
            let mut group = c.benchmark_group(format!("mul_mat_id/{format}/{tokens}"));
            group.bench_function("ours", |b| time(b, device, &calls, ours));
            group.bench_function("candle", |b| time(b, device, &calls, stock));
        }
    }
    Ok(())
}

fn layer(c: &mut Criterion, device: &Device) -> Result<()> {
    for format in FORMATS {
        let layer = Layer::new(SHAPE, format, device)?;
        let stock = LazyCell::new(|| {
            ExpertLoop::new(&layer.router, SHAPE.top_k, &layer.weights, true)
                .expect("candle takes these weights")
        });
        for tokens in TOKENS {
            let xs = inputs(1.0, &[tokens, SHAPE.hidden], device)?;
            layer.check(&xs[0], &layer.layer.forward(&xs[0])?)?;
            let mut group = c.benchmark_group(format!("layer/{format}/{tokens}"));
            group.bench_function("ours", |b| time(b, device, &xs, |xs| layer.layer.forward(xs)));
            group.bench_function("candle", |b| {
                let stock = &*stock;
                time(b, device, &xs, |xs| stock.forward(xs));
            });
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = device()?;
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for bench in [softmax, router, products, layer] {
        bench(&mut criterion, &device)?;
    }
    criterion.final_summary();
    Ok(())
}
