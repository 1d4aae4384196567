//! The ported models against transformers' logits, and under training.

use anyhow::{Context, Result, ensure};
use candle::{DType, Device, Tensor, Var};
use candle_moe_ops::{Checkpoint, LoraConfig, MoeConfig, MoeLayer};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use port::quantized_qwen3_moe::GGUFQWenMoE;
use port::qwen3_moe::{Config, ModelForCausalLM};
use serde_json::Value;
use support::compare::{nmse, values};
use support::models::fixture;

const CPU: &Device = &Device::Cpu;

/// candle-transformers reads the keys by the names that transformers 4 wrote.
fn config(checkpoint: &Checkpoint) -> Result<Config> {
    let mut keys: Value = checkpoint.config()?;
    keys["rope_theta"] = keys["rope_parameters"]["rope_theta"].clone();
    keys["num_experts"] = keys["num_local_experts"].clone();
    keys["max_window_layers"] = 0.into();
    Ok(serde_json::from_value(keys)?)
}

/// `[1, 516]`.
fn prose() -> Result<Tensor> {
    let vocabulary = generate::source::open(&fixture("qwen3"))?.vocabulary()?;
    let tokens = vocabulary.encode(&std::fs::read_to_string(fixture("prose.txt"))?, true)?;
    Ok(Tensor::new(&tokens[..516], CPU)?.unsqueeze(0)?)
}

/// A prompt in two parts, and then a token at a time.
fn check_logits(mut forward: impl FnMut(&Tensor, usize) -> candle::Result<Tensor>) -> Result<()> {
    let tokens = prose()?;
    forward(&tokens.narrow(1, 0, 100)?, 0)?;
    let mut logits = vec![forward(&tokens.narrow(1, 100, 409)?, 100)?];
    for position in 509..516 {
        logits.push(forward(&tokens.narrow(1, position, 1)?, position)?);
    }
    let expected = candle::safetensors::load(fixture("qwen3/expected.safetensors"), CPU)?;
    nmse(&Tensor::cat(&logits, 0)?, &values(&expected["logits"])?, 1e-9)
}

#[test]
fn the_safetensors_port_gives_transformers_logits() -> Result<()> {
    let checkpoint = Checkpoint::options().dtype(DType::F32).open(fixture("qwen3"))?;
    let (vb, moe) = (checkpoint.var_builder(DType::F32, CPU), |i| checkpoint.moe_layer(i, CPU));
    let mut model = ModelForCausalLM::new(&config(&checkpoint)?, vb, &moe)?;
    check_logits(|tokens, position| model.forward(tokens, position))
}

#[test]
fn the_gguf_port_gives_transformers_logits() -> Result<()> {
    let checkpoint = Checkpoint::open(fixture("qwen3.gguf"))?;
    let mut model = GGUFQWenMoE::from_gguf(&checkpoint, CPU, DType::F32)?;
    check_logits(|tokens, position| model.forward(tokens, position))
}

#[test]
fn every_variable_gets_a_gradient_and_the_loss_falls() -> Result<()> {
    let config = config(&Checkpoint::open(fixture("qwen3"))?)?;
    let moe_config = MoeConfig::from_json(&std::fs::read_to_string(fixture("qwen3/config.json"))?)?;
    let map = VarMap::new();
    let vb = VarBuilder::from_varmap(&map, DType::F32, CPU);
    let moe = |index| {
        let block = vb.pp(format!("model.layers.{index}.mlp"));
        moe_config.layer(index).map(|config| MoeLayer::load(&config, block)).transpose()
    };
    let mut model = ModelForCausalLM::new(&config, vb.clone(), &moe)?;
    // Two layers of 11, the embeddings, the last norm and the head.
    assert_eq!(map.all_vars().len(), 25);

    let variables = map.data().lock().expect("no thread has panicked").clone();
    train(variables.into_iter().collect(), |inputs| {
        model.clear_kv_cache();
        model.forward(inputs, 0)?.squeeze(1)
    })
}

#[test]
fn so_it_does_for_lora_over_the_gguf_port() -> Result<()> {
    let frozen = Checkpoint::open(fixture("qwen3.gguf"))?;
    let (checkpoint, adapter) = frozen.add_lora(&LoraConfig::new(4), CPU)?;
    // While B is zero, A's gradient is too.
    for variable in adapter.vars() {
        variable.set(&(variable.as_detached_tensor() + 0.01)?)?;
    }
    let mut model = GGUFQWenMoE::from_gguf(&checkpoint, CPU, DType::F32)?;
    let names = (0..).map(|index| format!("variable {index}"));
    train(names.zip(adapter.vars()).collect(), |inputs| {
        model.clear_kv_cache();
        model.forward(inputs, 0)
    })
}

/// Teaches a model the token after each of four sequences.
fn train(
    variables: Vec<(String, Var)>,
    mut logits: impl FnMut(&Tensor) -> candle::Result<Tensor>,
) -> Result<()> {
    let batch = prose()?.narrow(1, 0, 36)?.reshape((4, 9))?;
    let (inputs, targets) =
        (batch.narrow(1, 0, 8)?.contiguous()?, batch.get_on_dim(1, 8)?.contiguous()?);
    let mut optimiser =
        candle_nn::AdamW::new_lr(variables.iter().map(|named| named.1.clone()).collect(), 0.01)?;
    let mut losses = Vec::new();
    for _ in 0..10 {
        let loss = candle_nn::loss::cross_entropy(&logits(&inputs)?, &targets)?;
        let gradients = candle_moe_ops::backward(&loss)?;
        for (name, variable) in &variables {
            let gradient = values(gradients.get(variable).context(format!("{name} has none"))?)?;
            let size: f64 = gradient.iter().map(|x| x.abs()).sum();
            ensure!(size > 0. && size.is_finite(), "the gradient of {name} has size {size}");
        }
        optimiser.step(&gradients)?;
        losses.push(loss.to_scalar::<f32>()?);
    }
    ensure!(losses[9] < losses[0] / 2., "the losses were {losses:?}");
    Ok(())
}
