//! A GGUF file: its metadata and its tokenizer.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail};
use candle_core::quantized::gguf_file::{Content, Value, VersionedMagic};
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_moe_ops::Gguf;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::pre_tokenizers::{byte_level::ByteLevel, digits::Digits, sequence::Sequence};
use tokenizers::{SplitDelimiterBehavior, Tokenizer};

use super::{Source, Vocabulary};
use crate::chat::ChatTemplate;
use crate::model::{Config, Family, Rope, Yarn};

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
        "gpt-oss" => Family::GptOss,
        other => {
            bail!("its architecture is {other}; this example runs granitemoe, qwen3moe and gpt-oss")
        }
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
    let stated = |name: &str| file.metadata(&key(name));
    let context = size("context_length", None)?;
    let scaling = |name: &str, default| float(&format!("rope.scaling.{name}"), default);
    let (factor, yarn) = match text(file, &key("rope.scaling.type")).unwrap_or("none") {
        "none" => (1., None),
        "linear" => (scaling("factor", None)?, None),
        "yarn" => {
            let truncate = stated("rope.scaling.yarn_truncate").map(Value::to_bool).transpose()?;
            let gain = stated("rope.scaling.yarn_attn_factor").map(Value::to_f32).transpose()?;
            let yarn = Yarn {
                original_context: size("rope.scaling.original_context_length", Some(context))?
                    as f64,
                beta_fast: scaling("yarn_beta_fast", Some(32.))?,
                beta_slow: scaling("yarn_beta_slow", Some(1.))?,
                // The first files of gpt-oss lack the key, which its config sets to false.
                truncate: truncate.unwrap_or(family != Family::GptOss),
                attention_factor: gain.map(f64::from),
            };
            (scaling("factor", None)?, Some(yarn))
        }
        other => bail!("{other} rope scaling is not supported, only linear and yarn"),
    };
    let base = float("rope.freq_base", Some(10_000.))?;
    // llama.cpp's converter reorders the rows of Granite's queries and keys.
    let rope = Rope { base, factor, yarn, interleaved: family == Family::Granite };
    let windows = match family {
        Family::GptOss => vec![Some(size("attention.sliding_window", None)?), None],
        _ => Vec::new(),
    };
    let (hidden, heads) = (size("embedding_length", None)?, size("attention.head_count", None)?);
    let head_dim = size("attention.key_length", Some(hidden / heads.max(1)))?;
    Ok(Config {
        family,
        layers: size("block_count", None)?,
        hidden,
        heads,
        kv_heads: size("attention.head_count_kv", Some(heads))?,
        head_dim,
        context,
        dense_width: size("feed_forward_length", Some(0))?,
        windows,
        rope,
        norm_epsilon: float("attention.layer_norm_rms_epsilon", None)?,
        tied_head: !file.contains("output.weight"),
        embedding_scale: float("embedding_scale", Some(1.))?,
        attention_scale: float("attention.scale", Some((head_dim as f64).powf(-0.5)))?,
        residual_scale: float("residual_scale", Some(1.))?,
        logit_divisor: float("logit_scale", Some(1.))?,
    })
}

/// How gpt-oss's tokenizer cuts a text into words. A GGUF file only names the rule.
fn o200k_words() -> String {
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let word = |letters| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let words = [format!("{upper}*{lower}+"), format!("{upper}+{lower}*")].map(word).join("|");
    words + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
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

    fn is_quantised(&self) -> bool {
        true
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
            "gpt-4o" => {
                let words = SplitPattern::Regex(o200k_words());
                let words = Split::new(words, SplitDelimiterBehavior::Isolated, false);
                let bytes = ByteLevel::new(false, true, false);
                let steps = vec![words.map_err(Error::msg)?.into(), bytes.into()];
                tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
            }
            other => {
                bail!("the pre-tokenizer {other} is not supported, only refact, qwen2 and gpt-4o")
            }
        }
        let ends = ["eos", "eot"].into_iter().filter_map(|role| self.token_id(role));
        // Models name the end of a turn as their end token. These end raw text, and a call of a tool.
        let others = ["<|endoftext|>", "<|call|>"].map(|token| tokenizer.token_to_id(token));
        let stop = ends.map(|id| id as u32).chain(others.into_iter().flatten()).collect();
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
