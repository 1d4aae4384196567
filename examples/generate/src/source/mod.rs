//! Where a model comes from: the hub, a folder or a GGUF file.

mod config_json;
mod files;
mod folder;
mod gguf;

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device};
use candle_moe_ops::{Checkpoint, CheckpointOptions, Format};
use tokenizers::Tokenizer;

use crate::chat::ChatTemplate;
use crate::model::{Config, Weights};
use files::Files;
use folder::FolderModel;

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// Tokens that end the text.
    pub stop: Vec<u32>,
}

impl Vocabulary {
    /// `special` adds the tokens that the model expects around raw text.
    pub fn encode(&self, text: &str, special: bool) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, special).map_err(Error::msg)?.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(Error::msg)
    }
}

/// A model whose configuration has been read. Each other part is fetched when it is asked for.
pub trait Source {
    fn config(&self) -> &Config;
    /// Whether it is a GGUF file, or its config says that it is quantised.
    fn is_quantised(&self) -> bool;
    fn vocabulary(&self) -> Result<Vocabulary>;
    fn chat_template(&self) -> Result<ChatTemplate>;
    /// The folder or the file that has the weights, once they are on disk.
    fn fetch_weights(&self) -> Result<PathBuf>;

    /// The weights, converted to `format` as they load if one is given.
    fn weights(&self, format: Option<Format>, device: &Device) -> Result<Weights> {
        self.weights_with(Checkpoint::options(), format, device)
    }

    /// The same, with further `options`.
    fn weights_with(
        &self,
        options: CheckpointOptions,
        format: Option<Format>,
        device: &Device,
    ) -> Result<Weights> {
        let (options, dense_format) = match format {
            None => (options, None),
            Some(Format::F32) => (options.dtype(DType::F32), None),
            Some(Format::F16) => (options.dtype(DType::F16), None),
            Some(Format::BF16) => (options.dtype(DType::BF16), None),
            // The other matrices are few and every token passes through them, so they keep 8 bits.
            Some(format) => (options.quantize(format), Some(Format::Q8_0)),
        };
        let checkpoint = options.open(self.fetch_weights()?)?;
        ensure!(
            checkpoint.gguf().is_none() || format.is_none(),
            "--format is for safetensors: a GGUF file runs as it is stored"
        );
        Ok(Weights {
            checkpoint,
            config: self.config().clone(),
            device: device.clone(),
            dense_format,
        })
    }
}

/// Opens a GGUF file, a folder, or, if no such path exists, a hub id of the form `owner/name`.
pub fn open(model: &str) -> Result<Box<dyn Source>> {
    let path = Path::new(model);
    let open = || -> Result<Box<dyn Source>> {
        if path.is_file() {
            return Ok(Box::new(gguf::GgufModel::open(path)?));
        }
        if path.is_dir() {
            return Ok(Box::new(FolderModel::open(Files::folder(path)?)?));
        }
        ensure!(!model.ends_with(".gguf"), "no such file");
        let (owner, name) =
            hub_id(model).context("no such file or folder, and no owner/name id")?;
        Ok(Box::new(FolderModel::open(Files::hub(owner, name)?)?))
    };
    open().with_context(|| format!("cannot open the model `{model}`"))
}

/// Downloads whichever files of `model` are not on disk yet.
pub fn fetch(model: &str) -> Result<()> {
    let source = open(model)?;
    source.vocabulary()?;
    source.chat_template()?;
    source.fetch_weights().map(drop)
}

fn hub_id(model: &str) -> Option<(&str, &str)> {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name))
}
