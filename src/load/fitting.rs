//! The error for a model that no family lists. It names the families that might read it.

use std::path::Path;

use candle_core::{Error, Result, bail};

use super::block::MoeBlock;
use super::config::MoeConfig;
use super::describe::{GgufLayer, describe, find_blocks};
use super::family::Family;
use super::gguf::Gguf;
use super::json::Keys;
use super::model::model_type;
use super::packing::{self, Encoding};
use super::reader::refuse_unread;
use super::source::{TensorFiles, safetensors};

fn unknown(
    what: &str,
    name: &str,
    evidence: &str,
    fits: impl Fn(&'static Family, &str) -> bool,
) -> Error {
    let named = Family::all().filter_map(|family| Some((family, *family.model_types.first()?)));
    let fitting: Vec<_> =
        named.filter(|&(family, name)| fits(family, name)).map(|each| each.1).collect();
    Error::Msg(match fitting.is_empty() {
        true => format!(
            "unknown {what} {name:?}, and no listed family fits its {evidence}. Name one with \
             CheckpointOptions::read_as to learn what differs"
        ),
        false => format!(
            "unknown {what} {name:?}. If its block routes as one of these does, whose {evidence} fit, \
             name that with CheckpointOptions::read_as: {}",
            fitting.join(", ")
        ),
    })
}

/// Whether the `files` have just the tensors of `block`.
fn has_just(block: Result<MoeBlock>, files: &TensorFiles, encoding: &Encoding) -> bool {
    block.is_ok_and(|block| {
        block.names().all(|name| packing::contains(files, &name))
            && refuse_unread(&block, files, encoding).is_ok()
    })
}

/// For the model `name`, with the text of its `config` and any `files`.
pub(super) fn unknown_model_type(name: &str, config: &str, files: Option<&TensorFiles>) -> Error {
    let blocks = files.map(find_blocks).unwrap_or_default();
    let first = blocks.iter().find_map(|(&index, prefixes)| Some((index, prefixes.first()?)));
    let evidence = if files.is_some() { "keys and tensors" } else { "keys" };
    unknown("model_type", name, evidence, |_, family| {
        let Ok(config) = MoeConfig::read(config, Some(family)) else { return false };
        let (Some(files), Some((index, prefix))) = (files, first) else {
            let has_experts =
                (0..config.layer_count().unwrap_or(1)).any(|index| config.layer(index).is_some());
            return files.is_none() && has_experts;
        };
        let mut main = blocks.range(..config.layer_count().unwrap_or(usize::MAX));
        main.all(|(&index, prefixes)| config.layer(index).is_none() == prefixes.is_empty())
            && config.layer(index).is_some_and(|layer| {
                has_just(describe(&layer, files, prefix, 0), files, config.encoding())
            })
    })
}

/// Refuses the model in `folder` if no family lists its `model_type`.
pub(super) fn refuse_unlisted(config: &str, folder: &Path) -> Result<()> {
    let keys = Keys::parse(config)?;
    let Some(name) = model_type(&keys)?.filter(|name| Family::of_model_type(name).is_none()) else {
        return Ok(());
    };
    Family::refuse_known("model_type", name, None)?;
    bail!("{}", unknown_model_type(name, config, safetensors::open_folder(folder).ok().as_ref()))
}

pub(super) fn unknown_architecture(name: &str, file: &Gguf) -> Error {
    let layer =
        |name: &str| name.strip_prefix("blk.")?.strip_suffix(".ffn_gate_inp.weight")?.parse().ok();
    let first = file.files().names().filter_map(layer).min().unwrap_or(0);
    unknown("architecture", name, "keys and tensors", |family, _| {
        let block = GgufLayer::new(file, Some(family), first).and_then(|layer| layer.describe());
        has_just(block, file.files(), &Encoding::Floats)
    })
}
