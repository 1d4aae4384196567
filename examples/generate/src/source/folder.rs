//! A Hugging Face model's JSON files.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Error, Result};
use candle_moe_ops::MoeConfig;
use serde::Deserialize;
use serde_json::Value;

use super::config_json::config;
use super::files::{Files, read};
use super::{Source, Vocabulary};
use crate::chat::ChatTemplate;
use crate::model::Config;

pub struct FolderModel {
    files: Files,
    json: Value,
    config: Config,
}

impl FolderModel {
    pub fn open(files: Files) -> Result<Self> {
        let text = read(files.require(&["config.json"])?)?;
        // Python writes these words for floats that JSON lacks. No key that is read here can hold one.
        let strict =
            text.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
        let json = serde_json::from_str(&strict).context("config.json")?;
        let config = config(&json).context("config.json")?;
        // A config that the loader would refuse is refused before the weights download.
        MoeConfig::from_json(&text)?;
        Ok(Self { files, json, config })
    }

    /// A JSON file, or null if there is none.
    fn optional(&self, name: &'static str) -> Result<Value> {
        self.files
            .read(name)?
            .map_or(Ok(Value::Null), |text| serde_json::from_str(&text))
            .context(name)
    }

    /// Downloads the safetensors files that the cache lacks.
    fn download(&self) -> Result<()> {
        const INDEX: &str = "model.safetensors.index.json";
        self.files.find(&["hf_quant_config.json"])?;
        let path = self.files.require(&["model.safetensors", INDEX])?;
        if !path.ends_with(INDEX) {
            return Ok(());
        }
        let index: Value = serde_json::from_str(&read(path)?).context(INDEX)?;
        let map = index["weight_map"].as_object().context("missing `weight_map`").context(INDEX)?;
        let names: BTreeSet<_> = map.values().filter_map(Value::as_str).collect();
        names.into_iter().try_for_each(|name| self.files.require(&[name]).map(drop))
    }
}

impl Source for FolderModel {
    fn config(&self) -> &Config {
        &self.config
    }

    fn is_quantised(&self) -> bool {
        ["quantization_config", "quantization"].iter().any(|key| !self.json[key].is_null())
    }

    fn vocabulary(&self) -> Result<Vocabulary> {
        let text = read(self.files.require(&["tokenizer.json"])?)?;
        let tokenizer = text.parse().map_err(Error::msg).context("tokenizer.json")?;
        let generation = self.optional("generation_config.json")?;
        // Each is one id or a list.
        let ends = [&self.json["eos_token_id"], &generation["eos_token_id"]];
        let ends = ends.map(|end| end.as_array().map_or(std::slice::from_ref(end), Vec::as_slice));
        let stop = ends.into_iter().flatten().filter_map(|id| u32::deserialize(id).ok()).collect();
        Ok(Vocabulary { tokenizer, stop })
    }

    fn chat_template(&self) -> Result<ChatTemplate> {
        let json = self.optional("tokenizer_config.json")?;
        let jinja = match json["chat_template"].as_str() {
            Some(jinja) => jinja.to_owned(),
            None => self.files.read("chat_template.jinja")?.context("found no chat template")?,
        };
        let token = |key: &str| {
            json[key].as_str().or(json[key]["content"].as_str()).unwrap_or_default().to_owned()
        };
        Ok(ChatTemplate { jinja, bos_token: token("bos_token"), eos_token: token("eos_token") })
    }

    fn fetch_weights(&self) -> Result<PathBuf> {
        if let Files::Hub(_) = self.files {
            self.download()?;
        }
        Ok(self.files.require(&["config.json"])?.with_file_name(""))
    }
}
