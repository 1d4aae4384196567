//! Typed keys of a `config.json`, as Python and editors write it.

use candle_core::{Result, bail};
use serde_json::{Map, Value};

/// Far above any model's, and low enough that the product of two fits 64 bits.
const MAX_SIZE: f64 = (1u64 << 24) as f64;

/// The keys of an object. A null counts as absent.
pub(super) struct Keys(Map<String, Value>);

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

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.get("__float__")?.as_str()?.parse().ok())
}

fn size(value: &Value) -> Option<usize> {
    let whole = |size: &f64| size.fract() == 0.0 && (0.0..=MAX_SIZE).contains(size);
    value.as_f64().filter(whole).map(|size| size as usize)
}

impl Keys {
    /// Keys under `text_config` take the place of those at the top.
    pub fn parse(text: &str) -> Result<Self> {
        let text = tag_non_finite(text.trim_start_matches('\u{feff}'));
        let mut keys = match serde_json::from_str(&text) {
            Ok(Value::Object(keys)) => keys,
            Ok(_) => bail!("expected a JSON object"),
            Err(error) => bail!("expected the text of a config.json, got invalid JSON: {error}"),
        };
        if let Some(Value::Object(nested)) = keys.remove("text_config") {
            keys.extend(nested.into_iter().filter(|(_, value)| !value.is_null() && value != ""));
        }
        Ok(Self(keys))
    }

    fn read<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.get(key).filter(|value| !value.is_null()) else {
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
        self.read(key, &expected, |value| match value {
            Value::Array(values) => values.iter().map(size).collect(),
            value => Some(vec![size(value)?]),
        })
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number", |value| number(value).filter(|number| !number.is_nan()))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.read(key, "true or false", Value::as_bool)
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
        self.read(key, "an object", |value| value.as_object().cloned().map(Self))
    }

    /// The value of the first of `aliases` that is present.
    pub fn required<'a, T>(
        &'a self,
        aliases: &[&str],
        read: impl Fn(&'a Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        match aliases.iter().find_map(|key| read(self, key).transpose()) {
            Some(value) => value,
            None => bail!("missing key {}", aliases.join(" or ")),
        }
    }
}
