//! Writes trained adapters as a PEFT folder.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use candle_core::{Device, Result, Tensor, bail};
use serde_json::json;

use super::fresh::{Trained, Variables};
use super::modules::Target;
use super::{CONFIG_FILE, KEY_PREFIX, WEIGHTS_FILE};

/// The version whose layout of stacks the files have.
const PEFT_VERSION: &str = "0.19.1";

/// PEFT's A and B. For a stack, A's rows go by expert and then by rank, and B's columns the other way.
fn factors(trained: &Trained, swaps_stacks: bool) -> Result<[Tensor; 2]> {
    let on_host = |variable: &Tensor| variable.detach().to_device(&Device::Cpu);
    let parts = trained.bs.iter().map(|b| on_host(b)).collect::<Result<Vec<_>>>()?;
    let (a, b) = (on_host(&trained.a)?, trained.module.matrices[0].rows.join(&parts)?);
    for factor in [&a, &b] {
        if !factor.flatten_all()?.to_vec1::<f32>()?.iter().all(|value| value.is_finite()) {
            bail!("the adapter of {} has a value that is not finite", trained.name)
        }
    }
    let (a, b) = if trained.module.is_stack && swaps_stacks { (b.t()?, a.t()?) } else { (a, b) };
    Ok([a.flatten_to(1)?, b.permute((1, 2, 0))?.flatten_from(1)?])
}

pub(super) fn save(variables: &Variables, folder: &Path) -> Result<()> {
    let (mut tensors, mut modules, mut parameters) = (HashMap::new(), Vec::new(), Vec::new());
    for trained in &variables.modules {
        // How the names start depends on the class that the model is loaded as.
        let name = trained.name.as_str();
        let (mut key, end) = (name.to_owned(), &name[name.find("layers.").unwrap_or(0)..]);
        match (&trained.module.matrices[0].target, name.rsplit_once('.')) {
            // PEFT wraps the experts once for each stack, and last for down.
            (_, Some((owner, stack))) if trained.module.is_stack => {
                let is_down =
                    |other: &Trained| other.name.strip_suffix(".down_proj") == Some(owner);
                let is_inner = stack != "down_proj" && variables.modules.iter().any(is_down);
                key = owner.to_owned() + if is_inner { ".base_layer" } else { "" };
                parameters.push(end.to_owned());
            }
            // transformers' routers are no `nn.Linear`s. And before 0.22, PEFT took any module with the name
            // of an MLP's projection for the routed experts'.
            (Target::Block(..), _) | (_, Some((_, "gate_proj" | "up_proj" | "down_proj"))) => {
                parameters.push(format!("{end}.weight"));
            }
            _ => modules.push(end),
        }
        for (factor, tensor) in
            ["A", "B"].into_iter().zip(factors(trained, variables.swaps_stacks)?)
        {
            tensors.insert(format!("{KEY_PREFIX}{key}.lora_{factor}.weight"), tensor);
        }
    }
    let config = json!({
        "peft_type": "LORA",
        "peft_version": PEFT_VERSION,
        "task_type": "CAUSAL_LM",
        "r": variables.config.rank,
        "lora_alpha": variables.config.alpha,
        "use_rslora": variables.config.is_rslora,
        "target_modules": modules,
        "target_parameters": parameters,
    });

    fs::create_dir_all(folder)?;
    let draft = tempfile::Builder::new().prefix(".saving").tempdir_in(folder)?;
    candle_core::safetensors::save(&tensors, draft.path().join(WEIGHTS_FILE))?;
    fs::write(draft.path().join(CONFIG_FILE), format!("{config:#}\n"))?;
    // `safetensors` makes a file that only its owner can read.
    let usual = fs::metadata(draft.path().join(CONFIG_FILE))?.permissions();
    fs::set_permissions(draft.path().join(WEIGHTS_FILE), usual)?;
    for name in [WEIGHTS_FILE, CONFIG_FILE] {
        File::options().write(true).open(draft.path().join(name))?.sync_all()?;
    }
    replace(draft.path(), folder)
}

/// Moves both files from `draft` into `folder`, so that it never has the weights of one adapter under the
/// config of another.
fn replace(draft: &Path, folder: &Path) -> Result<()> {
    let (config, aside) = (folder.join(CONFIG_FILE), draft.join("earlier_config.json"));
    let publish = |name| fs::rename(draft.join(name), folder.join(name));
    if fs::read(&config).ok() == Some(fs::read(draft.join(CONFIG_FILE))?) {
        return Ok(publish(WEIGHTS_FILE)?);
    }
    let has_earlier = config.symlink_metadata().is_ok_and(|file| !file.is_dir());
    if has_earlier {
        fs::rename(&config, &aside)?;
    } else if config.is_dir() {
        bail!("{CONFIG_FILE} is a folder")
    }
    if let Err(error) = publish(WEIGHTS_FILE) {
        if has_earlier {
            fs::rename(&aside, &config)?;
        }
        return Err(error.into());
    }
    Ok(publish(CONFIG_FILE)?)
}
