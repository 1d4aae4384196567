//! Loaded layers, which alone have norms, a latent space or weights on the experts' inputs. The
//! loaders' tests tie their results to transformers'; here their gradients are tied to the results.

use anyhow::{Context, Result, ensure};
use candle_core::DType::F32;
use candle_core::{Device, Module, Tensor, safetensors};
use candle_moe_ops::{MoeConfig, MoeLayer, Projection};
use candle_nn::VarBuilder;
use support::compare::{nmse, values};

use super::Case;
use super::checks::{all_zero, dot, gradients};
use crate::backend::{Backend, Needs};
use crate::inputs::{Random, View};

/// Of a difference of F32 results, relative to the size of the input.
const STEP: f64 = 5e-4;

macro_rules! families {
    ($($name:literal $file:literal),*) => {[$((
        $name,
        include_str!(concat!("../../../fixtures/models/", $name, "/config.json")),
        include_str!(concat!("../../../fixtures/models/", $name, "/case.json")),
        $file,
        &include_bytes!(concat!("../../../fixtures/models/", $name, "/", $file))[..],
    )),*]};
}

pub fn cases() -> Vec<Vec<Case>> {
    let families = families!(
        "deepseek_v3" "memory.safetensors", "gemma4" "saved.safetensors", "gpt_oss" "saved.safetensors",
        "llama4" "saved.safetensors", "nemotron_h_latent" "memory.safetensors", "qwen2_moe" "memory.safetensors"
    );
    let case = |(name, config, case, file, tensors)| Case {
        name: format!("layer_of_{name}"),
        needs: Needs::Nothing,
        body: Box::new(move |backend| with_adapters(backend, config, (case, file), tensors)),
    };
    vec![families.into_iter().map(case).collect()]
}

/// Trains every tensor of a block, its input and two adapters.
fn with_adapters(
    backend: &Backend,
    config: &str,
    (case, file): (&str, &str),
    tensors: &[u8],
) -> Result<()> {
    let (config, case) =
        (MoeConfig::from_json(config)?, serde_json::from_str::<serde_json::Value>(case)?);
    let (config, prefix) = (
        config.layer(1).context("a dense layer")?,
        case["prefixes"][file].as_str().context("no prefix")?,
    );
    let mut all: Vec<_> = safetensors::load_buffer(tensors, &Device::Cpu)?.into_iter().collect();
    all.sort_by(|a, b| a.0.cmp(&b.0));
    let load = |tensors: &[Tensor], device: &Device| {
        let named = all.iter().map(|entry| entry.0.clone()).zip(tensors.iter().cloned());
        MoeLayer::load(&config, VarBuilder::from_tensors(named.collect(), F32, device).pp(prefix))
    };
    let mut inputs =
        all.iter().map(|entry| entry.1.to_dtype(F32)).collect::<candle_core::Result<Vec<_>>>()?;
    let (count, plain, mut random) = (inputs.len(), load(&inputs, &Device::Cpu)?, Random::new(1));
    let adapted = [Projection::Up, Projection::Down];
    for projection in adapted {
        let (experts, n, k) = plain.experts().weights(projection).context("no weights")?.dims();
        inputs.extend([
            random.normal(&[experts, 2, k], 0.2, F32)?,
            random.normal(&[experts, n, 2], 0.2, F32)?,
        ]);
    }
    let hidden =
        all.iter().filter(|entry| entry.0.contains("router") || entry.0.ends_with(".gate.weight"));
    let hidden = hidden.filter_map(|entry| entry.1.dims2().ok()).next().context("no router")?.1;
    // Differences need tokens whose experts stay the same under much larger steps than theirs.
    let ids = |layer: &MoeLayer, xs: &Tensor| values(layer.route(&backend.put(xs)?)?.ids());
    let (plain, mut stable) = (plain.to_device(&backend.device)?, Vec::new());
    while stable.len() < 6 {
        let token = random.normal(&[hidden], 1.0, F32)?;
        let nearby = random.normal(&[8, hidden], 10.0 * STEP, F32)?.broadcast_add(&token)?;
        if ids(&plain, &nearby)? == ids(&plain, &token)?.repeat(8) {
            stable.push(token);
        }
    }
    inputs.push(Tensor::stack(&stable, 0)?.reshape((2, 3, hidden))?);
    let seed = random.normal(&[2, 3, hidden], 1.0, F32)?;

    let layer = |t: &[Tensor]| {
        let adapt = |layer: MoeLayer, (projection, both): (_, &[Tensor])| {
            layer.adapter(projection, &both[0], &both[1], 0.5)
        };
        adapted.into_iter().zip(t[count..].chunks(2)).try_fold(load(t, &backend.device)?, adapt)
    };
    let forward = |t: &[Tensor]| anyhow::Ok(layer(t)?.forward(&t[t.len() - 1])?);
    let mut point = inputs.iter().map(|input| backend.put(input)).collect::<Result<Vec<_>>>()?;
    let expected = values(&forward(&point)?)?;
    // A tensor that the layer leaves alone, such as a selection bias, gets zeros in place of nothing.
    let tracked = |t: &[Tensor]| {
        let ys = forward(t)?;
        nmse(&ys, &expected, 1e-10).context("the result")?;
        let zero = Tensor::zeros((), F32, &backend.device)?;
        Ok(t.iter().try_fold(ys, |ys, input| ys.broadcast_add(&(input.sum_all()? * &zero)?))?)
    };
    let got = gradients(backend, View::Contiguous, &inputs, &tracked, &seed)?;

    let (seed, mut trained) = (values(&seed)?, 0);
    for (index, (input, got)) in inputs.iter().zip(&got).enumerate() {
        let name = all.get(index).map_or("an adapter or the input", |entry| &entry.0);
        if name.ends_with("e_score_correction_bias") {
            all_zero(got)?;
            continue;
        }
        let (got, size) = (values(got)?, input.sqr()?.mean_all()?.to_scalar::<f32>()?.sqrt());
        let direction = random.normal(input.dims(), STEP * f64::from(size), F32)?;
        let mut loss = |moved: Tensor| -> Result<f64> {
            point[index] = backend.put(&moved)?;
            Ok(dot(&values(&forward(&point)?)?, &seed))
        };
        let change = (loss((input + &direction)?)? - loss((input - &direction)?)?) / 2.0;
        point[index] = backend.put(input)?;
        let direction = values(&direction)?;
        let typical = (dot(&got, &got) * dot(&direction, &direction) / got.len() as f64).sqrt();
        let (predicted, noise) = (dot(&got, &direction), 1e-6 * dot(&expected, &expected).sqrt());
        ensure!(
            (predicted - change).abs() <= 0.01 * typical + noise,
            "{name}: got {predicted:e}, expected {change:e}"
        );
        trained += usize::from(typical > 10.0 * noise);
    }
    ensure!(trained >= 8, "only {trained} gradients were large enough to check");
    Ok(())
}
