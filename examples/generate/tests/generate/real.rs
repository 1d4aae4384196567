//! The real Granite. These tests download it, and are reported as ignored if that fails.

use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use candle_core::Device;
use generate::{DEFAULT_MODEL, source};
use libtest_mimic::{Completion, Trial};

use crate::command::{fixture, perplexity, stdout};

/// transformers' greedy continuation in F32.
const CONTINUATION: &str =
    " Paris.\nParagraph 0 states that \"Paris is the capital of France.\"\nParagraph 0 states that";

static DOWNLOAD: LazyLock<Result<(), String>> = LazyLock::new(|| {
    let download = || {
        let source = source::open(DEFAULT_MODEL)?;
        source.vocabulary()?;
        source.chat_template()?;
        source.weights(None, &Device::Cpu).map(drop)
    };
    download().map_err(|error| format!("{error:#}"))
});

fn download() -> Result<(), String> {
    DOWNLOAD.clone()
}

fn variable(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|_| format!("{name} is not set"))
}

/// A test that is ignored, with the reason, if what it `needs` cannot be had.
fn trial<T: 'static>(
    name: &str,
    needs: fn() -> Result<T, String>,
    test: fn(T) -> Result<()>,
) -> Trial {
    Trial::ignorable_test(format!("real::{name}"), move || {
        let found =
            if cfg!(debug_assertions) { Err("too slow without --release".into()) } else { needs() };
        match found {
            Ok(found) => test(found).map_err(|error| format!("{error:#}"))?,
            Err(reason) if variable("CANDLE_MOE_NO_SKIP").as_deref() == Ok("1") => Err(reason)?,
            Err(reason) => return Ok(Completion::ignored_with(reason)),
        }
        Ok(Completion::Completed)
    })
}

pub fn trials() -> Vec<Trial> {
    let gguf_and_peer = || Ok((variable("GRANITE_GGUF")?, variable("LLAMA_PERPLEXITY")?));
    // These need llama.cpp's converter and tools, so they run only when asked for.
    let no_gguf = variable("GRANITE_GGUF").is_err();
    vec![
        trial("continuation", download, continuation),
        trial("chat", download, |()| answers(DEFAULT_MODEL)),
        trial("quantised_perplexity", download, quantised_perplexity),
        trial("gguf_chat", || variable("GRANITE_GGUF"), |file| answers(&file))
            .with_ignored_flag(no_gguf),
        trial("gguf_perplexity", gguf_and_peer, gguf_perplexity).with_ignored_flag(no_gguf),
    ]
}

fn continuation((): ()) -> Result<()> {
    let args = ["--prompt", "The capital of France is", "--format", "f32", "--max-tokens", "24"];
    assert_eq!(stdout(&args)?, CONTINUATION);
    Ok(())
}

fn answers(model: &str) -> Result<()> {
    let answer =
        stdout(&["--model", model, "--chat", "--prompt", "What is the capital of Japan?"])?;
    assert!(answer.contains("Tokyo") && !answer.contains("<|"), "{answer}");
    Ok(())
}

fn quantised_perplexity((): ()) -> Result<()> {
    let exact = perplexity(&["--format", "f32"])?;
    for (format, bound) in [("q8_0", 0.01), ("q4_k", 0.15)] {
        let rounded = perplexity(&["--format", format])?;
        assert!((rounded / exact - 1.).abs() <= bound, "{rounded} in {format}, {exact} in f32");
    }
    Ok(())
}

fn gguf_perplexity((file, peer): (String, String)) -> Result<()> {
    let args = ["-m", &file, "-f", &fixture("prose.txt"), "-c", "512"];
    let output = Command::new(peer).args(args).output()?;
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let estimate = log.split_once("PPL = ").and_then(|(_, rest)| rest.split(' ').next());
    let theirs: f64 = estimate.with_context(|| format!("no estimate in {log}"))?.parse()?;
    let ours = perplexity(&["--model", &file])?;
    assert!(ours <= theirs * 1.01, "{ours} against llama.cpp's {theirs}");
    Ok(())
}
