//! Chat templates.

use anyhow::{Context, Result};
use jiff::{Timestamp, fmt::strtime};
use minijinja::{Environment, Error, ErrorKind, context};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Deserialize, Serialize)]
pub struct Message {
    pub role: String,
    /// Its `content`, and whatever else a template may read, such as `thinking` or `tool_calls`.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self {
            role: role.to_owned(),
            rest: Map::from_iter([("content".to_owned(), content.into())]),
        }
    }
}

/// A model's Jinja template, and the special tokens that it may refer to.
pub struct ChatTemplate {
    pub jinja: String,
    pub bos_token: String,
    pub eos_token: String,
}

impl ChatTemplate {
    /// The text of `messages` that are sent `now`, and then, if `ask`, of the start of an answer.
    pub fn render(&self, messages: &[Message], ask: bool, now: Timestamp) -> Result<String> {
        self.render_with(messages, None, ask, now)
    }

    /// The same, for a model that may call these `tools`.
    pub fn render_with(
        &self,
        messages: &[Message],
        tools: Option<&Value>,
        ask: bool,
        now: Timestamp,
    ) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| -> Result<String, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", move |pattern: &str| {
            strtime::format(pattern, now)
                .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        let values = context! {
            messages,
            tools,
            add_generation_prompt => ask,
            bos_token => self.bos_token,
            eos_token => self.eos_token,
        };
        jinja.render_str(&self.jinja, values).context("cannot apply the chat template")
    }
}
