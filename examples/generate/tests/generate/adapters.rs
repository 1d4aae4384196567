//! PEFT's adapters on the tiny models, against PEFT's logits.

use anyhow::Result;
use candle_core::Device;
use candle_moe_ops::{Checkpoint, Format};
use generate::{model::Model, source};
use libtest_mimic::Trial;
use support::checks::{fails_in_one_line, trial};
use support::compare::{nmse, values};
use support::models::fixture;

use crate::command::{command, stdout};
use crate::tiny::MODELS;

pub fn trials() -> Vec<Trial> {
    let each = MODELS.map(|model| trial(format!("adapters::{model}"), move || logits(model)));
    each.into_iter().chain([trial("adapters::flag", flag)]).collect()
}

fn adapter(model: &str) -> String {
    fixture(&format!("../lora/{}", model.trim_end_matches(".gguf")))
}

fn logits(model: &str) -> Result<()> {
    let (format, folder) = ((!model.ends_with(".gguf")).then_some(Format::F32), adapter(model));
    let options = Checkpoint::options().adapter(&folder);
    let model = Model::load(&source::open(&fixture(model))?.weights_with(
        options,
        format,
        &Device::Cpu,
    )?)?;
    let got = model.forward(&Vec::from_iter((3..283).step_by(20)), 2, &mut model.cache())?;
    let expected =
        candle_core::safetensors::load(format!("{folder}/expected.safetensors"), &Device::Cpu)?;
    nmse(&got, &values(&expected["logits"])?, 1e-9)
}

fn flag() -> Result<()> {
    let model = ["--model", &fixture("granite"), "--format", "q8_0"];
    let (own, other) = (["--adapter", &adapter("granite")], ["--adapter", &adapter("qwen3")]);
    assert_ne!(stdout(&[&model[..], &own].concat())?, stdout(&model)?);
    fails_in_one_line(&mut command(&[&model[..], &other].concat()), "another model")
}
