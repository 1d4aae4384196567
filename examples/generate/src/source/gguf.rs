//! A GGUF file: its metadata and its tokenizer.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::quantized::gguf_file::{Content, Value, VersionedMagic};
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_moe_ops::Gguf;
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::{byte_level::ByteLevel, digits::Digits, sequence::Sequence};

use super::{Source, Vocabulary};
use crate::chat::ChatTemplate;
use crate::model::{Config, Family};

pub struct GgufModel {
    path: PathBuf,
    file: Gguf,
    config: Config,
}

fn text<'a>(file: &'a Gguf, key: &str) -> Option<&'a str> {
    file.metadata(key)?.to_string().ok().map(String::as_str)
}

fn integer(file: &Gguf, key: &str) -> Option<usize> {
    match file.metadata(key)? {
        Value::I32(value) => (*value).try_into().ok(),
        value => value.to_u64().ok()?.try_into().ok(),
    }
}

fn config(file: &Gguf) -> Result<Config> {
    let architecture = text(file, "general.architecture").context("no general.architecture")?;
    let family = match architecture {
        "granitemoe" => Family::Granite,
        "qwen3moe" => Family::Qwen3,
        other => bail!("its architecture is {other}; this example runs granitemoe and qwen3moe"),
    };
    let key = |key: &str| format!("{architecture}.{key}");
    // A default stands in for an absent key only, never for one of the wrong type.
    let size = |name: &str, default: Option<usize>| match file.metadata(&key(name)) {
        Some(_) => {
            integer(file, &key(name)).with_context(|| format!("{} is not a size", key(name)))
        }
        None => default.with_context(|| format!("no {}", key(name))),
    };
    let float = |name: &str, default: Option<f64>| match file.metadata(&key(name)) {
        Some(value) => value
            .to_f32()
            .ok()
            .map(f64::from)
            .with_context(|| format!("{} is not an f32", key(name))),
        None => default.with_context(|| format!("no {}", key(name))),
    };
    let scaling = text(file, &key("rope.scaling.type")).unwrap_or("none");
    ensure!(scaling == "none", "{scaling} rope scaling is not supported");
    let (hidden, heads) = (size("embedding_length", None)?, size("attention.head_count", None)?);
    let head_dim = size("attention.key_length", Some(hidden / heads.max(1)))?;
    Ok(Config {
        family,
        layers: size("block_count", None)?,
        hidden,
        heads,
        kv_heads: size("attention.head_count_kv", Some(heads))?,
        head_dim,
        context: size("context_length", None)?,
        rope_base: float("rope.freq_base", Some(10_000.))?,
        norm_epsilon: float("attention.layer_norm_rms_epsilon", None)?,
        tied_head: !file.contains("output.weight"),
        embedding_scale: float("embedding_scale", Some(1.))?,
        attention_scale: float("attention.scale", Some((head_dim as f64).powf(-0.5)))?,
        residual_scale: float("residual_scale", Some(1.))?,
        logit_divisor: float("logit_scale", Some(1.))?,
    })
}

impl GgufModel {
    pub fn open(path: &Path) -> Result<Self> {
        let file = Gguf::open(path)?;
        Ok(Self { path: path.to_owned(), config: config(&file)?, file })
    }

    fn token_id(&self, role: &str) -> Option<usize> {
        integer(&self.file, &format!("tokenizer.ggml.{role}_token_id"))
    }

    fn token_text(&self, role: &str) -> Option<String> {
        let tokens = self.file.metadata("tokenizer.ggml.tokens")?.to_vec().ok()?;
        tokens.get(self.token_id(role)?)?.to_string().ok().cloned()
    }
}

impl Source for GgufModel {
    fn config(&self) -> &Config {
        &self.config
    }

    fn vocabulary(&self) -> Result<Vocabulary> {
        let keys =
            ["model", "pre", "tokens", "merges", "token_type", "add_bos_token", "bos_token_id"];
        let metadata = keys.iter().filter_map(|key| {
            let key = format!("tokenizer.ggml.{key}");
            self.file.metadata(&key).map(|value| (key, value.clone()))
        });
        let mut tokenizer = Tokenizer::from_gguf(&Content {
            magic: VersionedMagic::GgufV3,
            metadata: metadata.collect(),
            tensor_infos: HashMap::new(),
            tensor_data_offset: 0,
        })?;
        match text(&self.file, "tokenizer.ggml.pre").unwrap_or("default") {
            "qwen2" => {}
            // Granite's. candle does not know it, and would put a space before the text.
            "refact" => {
                let steps =
                    vec![Digits::new(true).into(), ByteLevel::new(false, true, true).into()];
                tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
            }
            other => bail!("the pre-tokenizer {other} is not supported, only refact and qwen2"),
        }
        let ends = ["eos", "eot"].into_iter().filter_map(|role| self.token_id(role));
        // Qwen names the end of a turn as its end token, and ends raw text with this one.
        let stop = ends.map(|id| id as u32).chain(tokenizer.token_to_id("<|endoftext|>")).collect();
        Ok(Vocabulary { tokenizer, stop })
    }

    fn chat_template(&self) -> Result<ChatTemplate> {
        let jinja =
            text(&self.file, "tokenizer.chat_template").context("found no chat template")?;
        Ok(ChatTemplate {
            jinja: jinja.to_owned(),
            bos_token: self.token_text("bos").unwrap_or_default(),
            eos_token: self.token_text("eos").unwrap_or_default(),
        })
    }

    fn fetch_weights(&self) -> Result<PathBuf> {
        Ok(self.path.clone())
    }
}
