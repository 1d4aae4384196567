//! Typed keys of a `config.json`, as Python and editors write it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Debug;

use candle_core::{Result, bail};
use serde_json::{Map, Value};

/// Far above any model's, and low enough that the product of two fits 64 bits.
const MAX_SIZE: f64 = (1u64 << 24) as f64;

type Object = Map<String, Value>;

/// The keys of an object, and which of them have been read. A reader that returns an `Option` gives
/// `None` for a null too.
#[derive(Default)]
pub(super) struct Keys {
    own: Object,
    /// Where a config has two levels, the one that is not the text model's, and words for its place.
    other: (Object, &'static str),
    read: RefCell<HashSet<String>>,
}

/// Python writes non-finite floats as bare words, which are not JSON. They become the tagged
/// objects that transformers writes for them.
fn tag_non_finite(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(next) = rest.chars().next() {
        let word = ["Infinity", "-Infinity", "NaN"].into_iter().find(|word| rest.starts_with(word));
        if let Some(word) = word.filter(|_| !in_string) {
            out.extend([r#"{"__float__":""#, word, r#""}"#]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        out.push(next);
        rest = &rest[next.len_utf8()..];
    }
    out
}

pub(super) fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.get("__float__")?.as_str()?.parse().ok())
}

pub(super) fn size(value: &Value) -> Option<usize> {
    let whole = |size: &f64| size.fract() == 0.0 && (0.0..=MAX_SIZE).contains(size);
    value.as_f64().filter(whole).map(|size| size as usize)
}

/// A lone size reads as a list of one.
pub(super) fn sizes(value: &Value) -> Option<Vec<usize>> {
    match value {
        Value::Array(values) => values.iter().map(size).collect(),
        value => Some(vec![size(value)?]),
    }
}

impl Keys {
    /// The keys of the text model: those under `text_config` or the like if it has a `hidden_size`,
    /// and else those at the top.
    pub fn parse(text: &str) -> Result<Self> {
        let text = tag_non_finite(text.trim_start_matches('\u{feff}'));
        let mut top = match serde_json::from_str(&text) {
            Ok(Value::Object(keys)) => keys,
            Ok(_) => bail!("expected a JSON object"),
            Err(error) => bail!("expected the text of a config.json, got invalid JSON: {error}"),
        };
        // Qwen3-Omni's text model is within its thinker.
        if let Some(Value::Object(thinker)) = top.remove("thinker_config") {
            top.extend(thinker.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let mut nests = ["text_config", "language_config", "llm_config"].into_iter();
        let Some(Value::Object(mut nested)) =
            nests.find_map(|key| top.remove(key).filter(Value::is_object))
        else {
            return Ok(Self { own: top, ..Self::default() });
        };
        let has = |keys: &Object, key: &str| keys.get(key).is_some_and(|v| !v.is_null() && v != "");
        let is_nested = has(&nested, "hidden_size");
        if is_nested {
            top.retain(|key, _| !has(&nested, key));
        }
        let (own, other) =
            if is_nested { (&mut nested, &mut top) } else { (&mut top, &mut nested) };
        // These describe the checkpoint as a whole, so either level may have them.
        for key in ["model_type", "quantization_config", "quantization"] {
            if !has(own, key) {
                own.extend(other.remove_entry(key));
            }
        }
        let (own, other) = match is_nested {
            true => (nested, (top, " outside text_config")),
            false => (top, (nested, " in text_config")),
        };
        Ok(Self { own, other, ..Self::default() })
    }

    /// The text model's keys, with those of the other level that it lacks.
    pub fn into_json(self) -> Value {
        Value::Object(self.other.0.into_iter().chain(self.own).collect())
    }

    pub fn was_read(&self, key: &str) -> bool {
        self.read.borrow().contains(key)
    }

    /// The same keys with `changes` and without `per_layer_config`, none of them read yet.
    pub fn with(&self, changes: impl IntoIterator<Item = (String, Value)>) -> Self {
        let kept = self.own.iter().filter(|(key, _)| *key != "per_layer_config");
        let own = kept.map(|(key, value)| (key.clone(), value.clone())).chain(changes).collect();
        Self { own, other: self.other.clone(), ..Self::default() }
    }

    /// The first of `aliases` that is present, or else the first of all. Their values must agree.
    pub fn alias<'a>(&self, aliases: &[&'a str]) -> Result<&'a str> {
        let is_set = |key: &&&str| self.own.get(**key).is_some_and(|value| !value.is_null());
        if let Some(key) = aliases.iter().find(is_set) {
            // 1 and 1.0 agree.
            let same = |value: &Value| Some(number(value).map_or(value.clone(), Value::from));
            self.required(aliases, |keys, key| keys.read(key, "", same))?;
            return Ok(key);
        }
        Ok(aliases.iter().find(|key| self.is_null(key)).unwrap_or(&aliases[0]))
    }

    /// The values of `key`, other than null, that no reader has returned, after words for their place.
    pub fn unread(&self, key: &str) -> impl Iterator<Item = (&'static str, &Value)> {
        let own = self.own.get(key).filter(|_| !self.was_read(key)).map(|value| ("", value));
        let other = self.other.0.get(key).map(|value| (self.other.1, value));
        own.into_iter().chain(other).filter(|(_, value)| !value.is_null())
    }

    fn read<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.read.borrow_mut().insert(key.to_owned());
        let Some(value) = self.own.get(key).filter(|value| !value.is_null()) else {
            return Ok(None);
        };
        match convert(value) {
            Some(converted) => Ok(Some(converted)),
            None => bail!("expected {key} to be {expected}, got {:.80}", value.to_string()),
        }
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, &format!("a whole number from 0 to {MAX_SIZE}"), size)
    }

    /// A size that is not 0.
    pub fn positive(&self, key: &str) -> Result<Option<usize>> {
        let expected = format!("a whole number from 1 to {MAX_SIZE}");
        self.read(key, &expected, |value| size(value).filter(|&size| size > 0))
    }

    /// A list of sizes. A lone size reads as a list of one.
    pub fn sizes(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let expected = format!("a whole number from 0 to {MAX_SIZE}, or a list of them");
        self.read(key, &expected, sizes)
    }

    /// A list of layers.
    pub fn indices(&self, key: &str) -> Result<Option<Vec<usize>>> {
        let expected = format!("a list of whole numbers from 0 to {MAX_SIZE}");
        self.read(key, &expected, |value| sizes(value).filter(|_| value.is_array()))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number", |value| number(value).filter(|number| !number.is_nan()))
    }

    /// A list of numbers, in which a null is 0.
    pub fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>> {
        let entry = |value: &Value| match value {
            Value::Null => Some(0.0),
            Value::Bool(flag) => Some(f64::from(*flag)),
            _ => number(value).filter(|number| !number.is_nan()),
        };
        self.read(key, "a list of numbers", |value| value.as_array()?.iter().map(entry).collect())
    }

    /// Any value.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.read(key, "", Some).ok().flatten()
    }

    /// A null is false, as it is to a model's code in Python.
    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        let flag = self.read(key, "true or false", Value::as_bool)?;
        Ok(flag.unwrap_or(default && !self.is_null(key)))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.read(key, "a list of strings", |value| {
            value.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let own = self.read(key, "an object", |value| value.as_object().cloned())?;
        Ok(own.map(|own| Self { own, ..Self::default() }))
    }

    /// The values that are objects, with their keys.
    pub fn objects(&self) -> impl Iterator<Item = (&str, Self)> {
        self.own.iter().filter_map(|(key, value)| {
            Some((key.as_str(), Self { own: value.as_object()?.clone(), ..Self::default() }))
        })
    }

    /// The entries of an object, and none if it is absent.
    pub fn entries(&self, key: &str) -> Result<impl Iterator<Item = (&String, &Value)>> {
        Ok(self.read(key, "an object", Value::as_object)?.into_iter().flatten())
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.own.get(key).is_some_and(Value::is_null)
    }

    /// The value of `key`, or else `default`. `neutral` is the value that has no effect, which a null
    /// may mean too. So a null is refused where the two differ.
    pub fn optional<T: PartialEq + Debug>(
        &self,
        key: &str,
        read: impl Fn(&Self, &str) -> Result<Option<T>>,
        default: T,
        neutral: T,
    ) -> Result<T> {
        if self.is_null(key) && default != neutral {
            bail!(
                "{key} is null, which could mean {neutral:?} or the default of {default:?}: set it"
            )
        }
        Ok(read(self, key)?.unwrap_or(default))
    }

    /// The value of those of `aliases` that are present, which must agree.
    pub fn required<'a, T: PartialEq>(
        &'a self,
        aliases: &[&str],
        read: impl Fn(&'a Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut found = None;
        for &key in aliases {
            match (&found, read(self, key)?) {
                (None, Some(value)) => found = Some((key, value)),
                (Some((first, expected)), Some(value)) if value != *expected => bail!(
                    "{first} and {key} name the same setting, but are {:.80} and {:.80}",
                    self.own[*first].to_string(),
                    self.own[key].to_string()
                ),
                _ => {}
            }
        }
        match found {
            Some((_, value)) => Ok(value),
            None => bail!("missing key {}", aliases.join(" or ")),
        }
    }
}
