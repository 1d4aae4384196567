//! Chat templates.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use minijinja::{Environment, Error, ErrorKind, context};

/// A model's Jinja template, and the special tokens that it may refer to.
pub struct ChatTemplate {
    pub jinja: String,
    pub bos_token: String,
    pub eos_token: String,
}

impl ChatTemplate {
    /// The text that asks for the assistant's answer to one `message` from the user.
    pub fn render(&self, message: &str) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| -> Result<String, Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", |pattern: &str| {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            format_date(pattern, now.as_secs() / (24 * 60 * 60))
        });
        let values = context! {
            messages => [context! { role => "user", content => message }],
            add_generation_prompt => true,
            bos_token => self.bos_token,
            eos_token => self.eos_token,
        };
        jinja.render_str(&self.jinja, values).context("cannot apply the chat template")
    }
}

/// Fills `strftime`'s `%Y`, `%m`, `%d`, `%B` and `%b` with the date `days` after 1 January 1970.
pub fn format_date(pattern: &str, mut days: u64) -> String {
    #[rustfmt::skip]
    const MONTHS: [(&str, u64); 12] = [
        ("January", 31), ("February", 28), ("March", 31), ("April", 30), ("May", 31), ("June", 30),
        ("July", 31), ("August", 31), ("September", 30), ("October", 31), ("November", 30),
        ("December", 31),
    ];
    let (mut year, mut month) = (1970, 0);
    loop {
        let leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let len = MONTHS[month].1 + u64::from(leap && month == 1);
        if days < len {
            break;
        }
        days -= len;
        (year, month) = if month == 11 { (year + 1, 0) } else { (year, month + 1) };
    }
    pattern
        .replace("%Y", &year.to_string())
        .replace("%m", &format!("{:02}", month + 1))
        .replace("%d", &format!("{:02}", days + 1))
        .replace("%B", MONTHS[month].0)
        .replace("%b", &MONTHS[month].0[..3])
}
