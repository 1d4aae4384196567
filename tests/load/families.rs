//! Every family against transformers, from each layout and from GGUF.

use anyhow::Result;
use candle_core::{DType, Module, Tensor, safetensors};
use candle_moe_ops::{Checkpoint, Format, Gguf, MoeConfig, MoeLayer};
use candle_nn::VarBuilder;
use serde_json::Value;

use crate::fixture::*;
use crate::gguf_writer::File;

fn check_dense_layers(config: &MoeConfig, has_experts: &Value) {
    for (index, expected) in has_experts.as_array().unwrap().iter().enumerate() {
        assert_eq!(Some(config.layer(index).is_some()), expected.as_bool(), "layer {index}");
    }
}

fn every_layout(name: &str) -> Result<()> {
    let mut fixture = Fixture::open(name)?;
    let config =
        MoeConfig::from_json(&std::fs::read_to_string(fixture.folder.join("config.json"))?)?;
    check_dense_layers(&config, &fixture.case["has_experts"]);
    let config = config.layer(LAYER).unwrap();
    for (file, prefix) in fixture.case["prefixes"].as_object().unwrap() {
        println!("{file}");
        let bytes = std::fs::read(fixture.folder.join(file))?;
        let vb = VarBuilder::from_buffered_safetensors(bytes, DType::F32, CPU)?;
        let vb = vb.pp(prefix.as_str().unwrap());
        fixture.check(&MoeLayer::load(&config, vb.clone())?, EXACT)?;
        // The path that copies an expert at a time.
        fixture.check(&MoeLayer::load(&config.clone().quantize(Format::F32), vb)?, EXACT)?;
        fixture.tensors = safetensors::load(fixture.folder.join(file), CPU)?;
        fixture.check(&fixture.read()?, EXACT)?;
    }
    Ok(())
}

/// An absent key takes its default in transformers. `keys.json` shows that for the other cases.
#[test]
fn defaults_are_those_of_transformers() -> Result<()> {
    let optional: Value =
        serde_json::from_str(include_str!("../fixtures/models/optional_keys.json"))?;
    let mut checked = 0;
    for fixture in Fixture::all()? {
        let mut fixture = fixture?;
        let Some(sums) = fixture.case.get("default_sums").cloned() else { continue };
        let remove = |fixture: &mut Fixture, keys: &Value| {
            fixture
                .text_keys()
                .retain(|key, _| !keys.as_array().unwrap().contains(&key.as_str().into()));
        };
        remove(&mut fixture, &optional["options"]);
        let sums = Tensor::new(serde_json::from_value::<Vec<f32>>(sums)?, CPU)?;
        assert_close(&fixture.run(&fixture.load()?)?.sum(2)?.flatten_all()?, &sums, EXACT)?;
        remove(&mut fixture, &optional["dense_layers"]);
        check_dense_layers(&fixture.config()?, &fixture.case["default_has_experts"]);
        checked += 1;
    }
    assert!(checked >= 50, "only {checked} cases have defaults");
    Ok(())
}

/// What any layer promises, also where it wraps its experts in norms or projections.
fn behaviour(name: &str) -> Result<()> {
    let fixture = Fixture::open(name)?;
    let (layer, xs) = (fixture.load()?.to_device(CPU)?, fixture.xs());
    let ys = layer.forward(xs)?;
    assert_eq!(values(&layer.forward_routed(xs, &layer.route(xs)?)?)?, values(&ys)?);
    assert_eq!(values(&layer.forward(&xs.get(1)?.get(3)?)?)?, values(&ys.get(1)?.get(3)?)?);
    assert_eq!(values(&layer.forward(&xs.transpose(0, 1)?)?)?, values(&ys.transpose(0, 1)?)?);
    assert_eq!(layer.forward(&xs.narrow(1, 0, 0)?)?.dims(), [2, 0, xs.dim(2)?]);

    let half = xs.to_dtype(DType::BF16)?;
    let (got, expected) = (layer.forward(&half)?, layer.forward(&half.to_dtype(DType::F32)?)?);
    assert_eq!(got.dtype(), DType::BF16);
    assert_close(&got, &expected, 1e-5)?;

    assert_refused(layer.forward(&xs.narrow(2, 0, 5)?), &["expected xs", "5"]);
    assert_refused(layer.forward(&Tensor::new(1f32, CPU)?), &["expected xs"]);
    assert_refused(layer.forward(&xs.to_dtype(DType::U32)?), &["U32"]);
    Ok(())
}

/// No tensor that a block needs is optional, and the error says which is absent.
fn missing_tensors(name: &str) -> Result<()> {
    let mut fixture = Fixture::open(name)?;
    for (name, tensor) in fixture.tensors.clone() {
        fixture.tensors.remove(&name);
        let leaf = name.strip_prefix(&fixture.name("")).unwrap_or(&name);
        assert_refused(fixture.load(), &[leaf]);
        assert_refused(fixture.read(), &[leaf]);
        fixture.tensors.insert(name, tensor);
    }
    Ok(())
}

fn gguf(name: &str) -> Result<()> {
    let fixture = Fixture::open(name)?;
    let layer = MoeLayer::from_gguf(&Gguf::open(fixture.folder.join("model.gguf"))?, LAYER, CPU)?;
    fixture.check(&layer, EXACT)?;
    let checkpoint = Checkpoint::open(fixture.folder.join("model.gguf"))?;
    fixture.check(&checkpoint.moe_layer(LAYER, CPU)?.unwrap(), EXACT)?;
    assert_close(&fixture.run(&layer)?, &fixture.run(&fixture.load()?)?, EXACT)
}

/// A tensor that is absent is named, unless some models of the architecture do without it.
fn missing_gguf_tensors(name: &str) -> Result<()> {
    let whole = File::of_fixture(name)?;
    for (index, tensor) in whole.tensors.iter().enumerate() {
        let is_optional = match tensor.name.strip_suffix(".bias") {
            Some("blk.1.exp_probs_b") => {
                ["deepseek_v3", "kimi_k2", "lfm2_moe", "ernie4_5_moe"].contains(&name)
            }
            Some(_) => name == "nemotron_h_biases",
            None => false,
        };
        let mut file = whole.clone();
        file.tensors.remove(index);
        match is_optional {
            true => drop(file.layer()?),
            false if tensor.name.contains("gate_up") => assert_refused(file.layer(), &["up_exps"]),
            false => assert_refused(file.layer(), &[&tensor.name]),
        }
    }
    Ok(())
}

macro_rules! families {
    ($($name:ident)*) => {$(
        mod $name {
            families!(@ $name: every_layout behaviour missing_tensors gguf missing_gguf_tensors);
        }
    )*};
    (@ $name:ident: $($test:ident)*) => {$(
        #[test]
        fn $test() -> anyhow::Result<()> {
            super::$test(stringify!($name))
        }
    )*};
}

families! {
    mixtral qwen2_moe qwen3_moe qwen3_vl_moe qwen3_next qwen3_5_moe olmoe
    deepseek_v2 deepseek_v3 kimi_k2 glm4_moe granitemoe granitemoeshared granitemoehybrid
    gpt_oss llama4 gemma4 nemotron_h nemotron_h_latent nemotron_h_biases
    minimax_m2 lfm2_moe ernie4_5_moe hunyuan_v1_moe
}

/// For families whose other tests would only repeat those of their parents.
macro_rules! only {
    ($tests:tt: $($name:ident)*) => {$(only!(@ $name $tests);)*};
    (@ $name:ident [$($test:ident)*]) => {
        mod $name {
            families!(@ $name: $($test)*);
        }
    };
}

only!([every_layout gguf behaviour missing_tensors]: kimi_k3 step3p5 cohere2_moe inkling2 phimoe_published mistral_large4);
only!([every_layout behaviour missing_tensors]: longcat_flash aria);
only!([every_layout gguf missing_tensors]: deepseek_v4 deepseek_v4_hashed);
only! {
    [every_layout gguf]:
    afmoe bailing_hybrid bailing_moe bailing_moe_v2 beam deepseek_v32 dots1 dots3_note exaone_moe flint
    glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa granitemoe_swa hy_v3 hy_v4 inkling2_loop jamba
    kimi_linear laguna mellum mimo_v2_flash minimax minimax_m3_vl mistral4 qwen3_omni_moe qwen4_exp
    sarvam_moe solar_open deepseek_ocr2 unlimited_ocr
}
only! {
    [every_layout]:
    axk2 cohere2_moe_sigmoid diffusion_gemma flex_olmo hy_v4_vl lara_mini minicpm5_moe
    openai_privacy_filter param2moe phimoe qwen4_moe sarvam_mla
}

mod deepseek_v3_fp8 {
    families!(@ deepseek_v3_fp8: every_layout missing_tensors);
}

mod gpt_oss_mxfp4 {
    families!(@ gpt_oss_mxfp4: missing_tensors);
}
