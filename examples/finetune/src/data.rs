//! The text to train on: a plain file, or JSONL with an example on each line.

use std::io::BufRead;
use std::path::Path;

use anyhow::{Context, Error, Result, bail, ensure};
use generate::chat::{ChatTemplate, Message};
use generate::source::{Source, Vocabulary};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::batch::{Sequence, windows};

/// Model-written questions about animals, with answers in a set form.
const SAMPLE: &str = include_str!("../sample.jsonl");

enum Example {
    Text(String),
    /// Only the second is learnt.
    Completion(String, String),
    /// With any tools. Only the assistant's messages are learnt.
    Chat(Vec<Message>, Option<Value>),
}

impl Example {
    fn parse(line: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(line).map_err(|error| {
            Error::msg(format!(
                "expected one JSON object on each line; this fails at column {}",
                error.column()
            ))
        })?;
        let has = |key: &str| !json[key].is_null();
        let text = |key: &'static str| String::deserialize(&json[key]).context(key);
        if has("messages") {
            let messages = Vec::<Message>::deserialize(&json["messages"]).context("messages")?;
            messages.iter().try_for_each(check).context("messages")?;
            ensure!(messages.iter().any(is_answer), "it has no message with the role `assistant`");
            return Ok(Self::Chat(messages, json.get("tools").filter(|_| has("tools")).cloned()));
        }
        match (has("prompt") && has("completion"), has("text")) {
            (true, _) => Ok(Self::Completion(text("prompt")?, text("completion")?)),
            (_, true) => Ok(Self::Text(text("text")?)),
            _ => bail!("expected an object with `text`, `messages`, or `prompt` and `completion`"),
        }
    }
}

/// A template would pass over an unknown role, or print a list as it is.
fn check(Message { role, rest }: &Message) -> Result<()> {
    const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
    ensure!(ROLES.contains(&role.as_str()), "expected a role among {ROLES:?}, got {role:?}");
    let content = rest.get("content").unwrap_or(&Value::Null);
    let only_calls = content.is_null() && rest.get("tool_calls").is_some_and(Value::is_array);
    ensure!(content.is_string() || only_calls, "expected text as a message's `content`");
    Ok(())
}

fn is_answer(message: &Message) -> bool {
    message.role == "assistant"
}

pub struct Data {
    name: String,
    /// Each with the number of its line.
    examples: Vec<(usize, Example)>,
    is_plain: bool,
}

impl Data {
    pub fn sample() -> Result<Self> {
        Self::parse("the sample".to_owned(), SAMPLE.as_bytes(), false)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_json = ["jsonl", "ndjson", "json"].iter().any(|json| ending == *json);
        Self::parse(path.display().to_string(), &bytes, !is_json)
    }

    fn parse(name: String, bytes: &[u8], is_plain: bool) -> Result<Self> {
        let (mut examples, mut text) = (Vec::new(), String::new());
        for (number, line) in (1..).zip(bytes.lines()) {
            let place = || format!("{name}, line {number}");
            let line = line.ok().filter(|line| !line.contains('\0'));
            let line = line.context("it is not UTF-8 text").with_context(place)?;
            let line = line.trim_start_matches('\u{feff}');
            if is_plain {
                text.extend([line, "\n"]);
            } else if !line.trim().is_empty() {
                examples.push((number, Example::parse(line).with_context(place)?));
            }
        }
        if !text.trim().is_empty() {
            examples.push((1, Example::Text(text)));
        }
        ensure!(!examples.is_empty(), "{name} is empty");
        Ok(Self { name, examples, is_plain })
    }

    /// Each example's sequences, of at most `window` tokens to read. A plain file's are an example each.
    pub fn tokens(&self, source: &dyn Source, window: usize) -> Result<Vec<Vec<Sequence>>> {
        let has_chat =
            self.examples.iter().any(|(_, example)| matches!(example, Example::Chat(..)));
        let template = has_chat.then(|| source.chat_template()).transpose()?;
        let encoder = Encoder { vocabulary: source.vocabulary()?, template, now: Timestamp::now() };
        let mut all = Vec::new();
        for (number, example) in &self.examples {
            let sequence =
                encoder.encode(example).with_context(|| format!("{}, line {number}", self.name))?;
            let pieces = Vec::from_iter(windows(&sequence, window));
            ensure!(!pieces.is_empty(), "{}, line {number}: it has no token to learn", self.name);
            match self.is_plain {
                true => all.extend(pieces.into_iter().map(|piece| vec![piece])),
                false => all.push(pieces),
            }
        }
        Ok(all)
    }
}

struct Encoder {
    vocabulary: Vocabulary,
    template: Option<ChatTemplate>,
    now: Timestamp,
}

impl Encoder {
    fn encode(&self, example: &Example) -> Result<Sequence> {
        let (text, learnt) = match example {
            Example::Text(text) => (text.clone(), Vec::from([(0, usize::MAX)])),
            Example::Completion(prompt, rest) => {
                (format!("{prompt}{rest}"), Vec::from([(prompt.len(), usize::MAX)]))
            }
            Example::Chat(messages, tools) => self.chat(messages, tools.as_ref())?,
        };
        // A chat template writes its own special tokens.
        let is_raw = !matches!(example, Example::Chat(..));
        let encoding = self.vocabulary.tokenizer.encode(text, is_raw).map_err(Error::msg)?;
        let is_learnt = |&(_, last): &(usize, usize)| {
            learnt.iter().any(|&(start, end)| start < last && last <= end)
        };
        let tokens =
            encoding.get_ids().iter().copied().zip(encoding.get_offsets().iter().map(is_learnt));
        let end = self.vocabulary.stop.first().filter(|_| is_raw).map(|&token| (token, true));
        Ok(tokens.chain(end).collect())
    }

    /// The conversation's text, and the ranges of its bytes that the assistant wrote. Some templates
    /// change a turn once another follows it. Such a conversation is learnt whole.
    fn chat(
        &self,
        messages: &[Message],
        tools: Option<&Value>,
    ) -> Result<(String, Vec<(usize, usize)>)> {
        let template = self.template.as_ref().context("found no chat template")?;
        let render =
            |messages: &[Message], ask| template.render_with(messages, tools, ask, self.now);
        let (text, mut answers) = (render(messages, false)?, Vec::new());
        for index in (0..messages.len()).filter(|&index| is_answer(&messages[index])) {
            let before = render(&messages[..index], true).ok();
            let through = render(&messages[..=index], false)?;
            match before.filter(|before| through.starts_with(before) && text.starts_with(&through))
            {
                Some(before) => answers.push((before.len(), through.len())),
                None => return Ok((text, Vec::from([(0, usize::MAX)]))),
            }
        }
        Ok((text, answers))
    }
}
