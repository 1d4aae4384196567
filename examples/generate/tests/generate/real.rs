//! The real Granite. These tests download it, and are reported as ignored if that fails.

use std::process::Command;

use anyhow::{Context, Result};
use generate::{DEFAULT_MODEL, source};
use libtest_mimic::Trial;
use support::models::{fixture, real_trial, variable};

use crate::command::{perplexity, stdout};

/// transformers' greedy continuation in F32.
const CONTINUATION: &str =
    " Paris.\nParagraph 0 states that \"Paris is the capital of France.\"\nParagraph 0 states that";

pub fn trials() -> Vec<Trial> {
    let gguf_and_peer = || Ok((variable("GRANITE_GGUF")?, variable("LLAMA_PERPLEXITY")?));
    // These need llama.cpp's converter and tools, so they run only when asked for.
    let no_gguf = variable("GRANITE_GGUF").is_err();
    vec![
        real_trial("continuation", || source::fetch(DEFAULT_MODEL), continuation),
        real_trial("chat", || source::fetch(DEFAULT_MODEL), |()| answers(DEFAULT_MODEL)),
        real_trial("quantised_perplexity", || source::fetch(DEFAULT_MODEL), quantised_perplexity),
        real_trial("gguf_chat", || variable("GRANITE_GGUF"), |file| answers(&file))
            .with_ignored_flag(no_gguf),
        real_trial("gguf_perplexity", gguf_and_peer, gguf_perplexity).with_ignored_flag(no_gguf),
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
