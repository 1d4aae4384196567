//! Tests of the `finetune` command, on tiny random models and on the real Granite.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use candle_core::Device;
use candle_moe_ops::{Checkpoint, Format};
use finetune::batch::{Batch, Sequence, batches, windows};
use finetune::data::Data;
use generate::model::Model;
use generate::source;
use support::checks::{self, fails_in_one_line, trial};
use support::models::{fixture, real_trial};

fn main() {
    let mut trials = vec![
        trial("every_token_is_learnt_once", every_token_is_learnt_once),
        trial("padding_changes_no_loss", padding_changes_no_loss),
        trial("only_answers_are_learnt", only_answers_are_learnt),
        trial("files_as_they_are_saved", files_as_they_are_saved),
        trial("mistakes", mistakes),
        trial("an_earlier_adapter_is_kept", an_earlier_adapter_is_kept),
        real_trial("sample", || source::fetch(generate::DEFAULT_MODEL), sample)
            .with_ignored_flag(true),
    ];
    for model in ["granite", "granite.gguf", "qwen3-dense", "gpt-oss.gguf"] {
        trials.push(trial(format!("learns::{model}"), move || learns(model)));
    }
    checks::run_trials(trials)
}

fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_finetune"));
    command.args(args).env("HF_HUB_OFFLINE", "1");
    command
}

fn tiny(model: &str, data: &Path, output: &Path) -> Command {
    let mut command =
        command(&["--model", &fixture(model), "--batch-tokens", "128", "--rank", "4"]);
    command.arg("--data").arg(data).arg("--output").arg(output);
    if !model.ends_with(".gguf") {
        command.args(["--format", "q8_0"]);
    }
    command
}

fn held_out_losses(command: &mut Command) -> Result<Vec<f64>> {
    let output = command.output()?;
    let log = String::from_utf8(output.stderr)?;
    ensure!(output.status.success(), "{log}");
    let losses =
        log.lines().filter_map(|line| line.strip_prefix("held-out loss ")?.split(';').next());
    Ok(losses.map(str::parse).collect::<Result<_, _>>()?)
}

/// A random model does worse than an even guess among its tokens, and must come to do better. So must
/// the model that `generate` loads with the saved adapter.
fn learns(model: &str) -> Result<()> {
    let has_learnt = |before: f64, after: f64| (after..before).contains(&288f64.ln());
    let (folder, prose) = (tempfile::tempdir()?, fixture("prose.txt"));
    let flags = ["--learning-rate", "0.01", "--targets", "o_proj,experts,router"];
    let losses = held_out_losses(tiny(model, prose.as_ref(), folder.path()).args(flags))?;
    ensure!(losses.len() > 2 && has_learnt(losses[0], losses[losses.len() - 1]), "{losses:?}");

    let source = source::open(&fixture(model))?;
    let tokens = source.vocabulary()?.encode(&fs::read_to_string(prose)?, true)?;
    let score = |options| {
        let model = Model::load(&source.weights_with(options, None, &Device::Cpu)?)?;
        anyhow::Ok(generate::perplexity::perplexity(&model, &tokens, 128)?.perplexity.ln())
    };
    let (before, after) =
        (score(Checkpoint::options())?, score(Checkpoint::options().adapter(&folder))?);
    ensure!(has_learnt(before, after), "the loss went from {before} to {after}");
    Ok(())
}

fn sample((): ()) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let losses = held_out_losses(command(&[]).current_dir(&folder))?;
    ensure!(losses[losses.len() - 1] < 0.5 * losses[0], "{losses:?}");
    ensure!(folder.path().join("adapter/adapter_model.safetensors").exists());
    Ok(())
}

fn every_token_is_learnt_once() -> Result<()> {
    for (len, window, tokens) in
        [(0, 3, 3), (1, 3, 3), (2, 1, 1), (10, 3, 7), (11, 3, 6), (30, 4, 3)]
    {
        let sequence: Sequence =
            (0..len).map(|token| (token, token % 12 > 5 || token == 1)).collect();
        let pieces = Vec::from_iter(windows(&sequence, window));
        let all = batches(&pieces, tokens).flat_map(|batch| {
            assert!(batch.0.len() == 1 || batch.tokens() <= tokens);
            batch.0
        });
        let learnt = all.flat_map(|piece| &piece[1..]).filter(|token| token.1);
        assert!(learnt.eq(sequence.iter().filter(|token| token.1)), "{len} by {window}");
        assert!(pieces.iter().all(|piece| piece.len() <= window + 1));
    }
    Ok(())
}

fn padding_changes_no_loss() -> Result<()> {
    let weights = source::open(&fixture("qwen3"))?.weights(Some(Format::F32), &Device::Cpu)?;
    let (model, both) =
        (Model::load(&weights)?, [9, 4].map(|len| (1..len).map(|id| (id, id > 2)).collect()));
    let sum = |sequences: &[Sequence]| {
        let (loss, count) = Batch(sequences).loss(&model, &Device::Cpu)?;
        anyhow::Ok(loss.to_scalar::<f32>()? * count as f32)
    };
    let ratio = sum(&both)? / (sum(&both[..1])? + sum(&both[1..])?);
    ensure!((ratio - 1.).abs() < 1e-5, "padding changed the loss by a factor of {ratio}");
    Ok(())
}

/// The examples of a file with these `bytes`, for a model whose template writes every message.
fn tokens(name: &str, bytes: &[u8]) -> Result<Vec<Vec<Sequence>>> {
    let folder = tempfile::tempdir()?;
    for file in ["config.json", "tokenizer.json"] {
        fs::copy(Path::new(&fixture("qwen3")).join(file), folder.path().join(file))?;
    }
    let template = "{% for m in messages %}{{ m.role }}<|turn|>{{ m.thinking }}{{ m.content }}<|end|>{% endfor %}\
        {% if add_generation_prompt %}assistant<|turn|>{% endif %}";
    fs::write(folder.path().join("chat_template.jinja"), template)?;
    fs::write(folder.path().join(name), bytes)?;
    Data::read(&folder.path().join(name))?
        .tokens(&*source::open(&folder.path().to_string_lossy())?, 99)
}

const LINES: &str = r#"{"text": "Low tide.", "id": 1}
{"prompt": "Café 猫:", "completion": " yes"}
{"messages": [{"role": "user", "content": "A?"}, {"role": "assistant", "content": "B"}, {"role": "user", "content": "C?"}, {"role": "assistant", "thinking": "Hm. ", "content": "D"}]}
"#;

fn only_answers_are_learnt() -> Result<()> {
    let vocabulary = source::open(&fixture("qwen3"))?.vocabulary()?;
    let learnt = |example: Vec<Sequence>| {
        vocabulary
            .decode(&Vec::from_iter(example[0].iter().filter(|token| token.1).map(|token| token.0)))
    };
    let texts = tokens("data.jsonl", LINES.as_bytes())?
        .into_iter()
        .map(learnt)
        .collect::<Result<Vec<_>>>()?;
    assert_eq!(texts, ["Low tide.<|end|>", " yes<|end|>", "B<|end|>Hm. D<|end|>"]);
    Ok(())
}

fn files_as_they_are_saved() -> Result<()> {
    for name in ["data.JSONL", "data.txt"] {
        let messy = format!("\u{feff}{}", LINES.trim_end().replace('\n', "\r\n"));
        assert_eq!(tokens(name, messy.as_bytes())?, tokens(name, LINES.as_bytes())?);
    }
    let spaced = LINES.replace('\n', "\n \n");
    assert_eq!(tokens("data.jsonl", spaced.as_bytes())?, tokens("data.jsonl", LINES.as_bytes())?);
    Ok(())
}

fn mistakes() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (data, output) = (folder.path().join("data.jsonl"), folder.path().join("adapter"));
    for (line, cause) in [
        (&b"{\"text\": \"cut"[..], "line 5: expected one JSON object on each line"),
        (b"{\"text\": 7}", "line 5: text"),
        (b"{\"body\": \"x\"}", "line 5: expected an object with `text`"),
        (b"{\"messages\": [{\"role\": \"user\"}]}", "line 5: messages: expected text"),
        (b"{\"messages\": [{\"role\": \"User\"}]}", "line 5: messages: expected a role"),
        (b"{\"text\": \"\"}", "line 5: it has no token"),
        (b"{\"messages\": []}", "line 5: it has no message"),
        (b"{\"text\": \"caf\xe9\"}", "line 5: it is not UTF-8"),
    ] {
        fs::write(&data, [LINES.as_bytes(), b"\n", line].concat())?;
        fails_in_one_line(&mut tiny("qwen3", &data, &output), cause)?;
    }
    for (text, cause) in [("\n", "is empty"), ("{\"text\": \"Alone.\"}", "too little")] {
        fs::write(&data, text)?;
        fails_in_one_line(&mut tiny("qwen3", &data, &output), cause)?;
    }
    let prose = fixture("prose.txt");
    for (flag, value, cause) in [
        ("--targets", "experts,query", "\"query\""),
        ("--learning-rate", "-1", "--learning-rate"),
        ("--epochs", "0", "--epochs"),
    ] {
        fails_in_one_line(tiny("qwen3", prose.as_ref(), &output).args([flag, value]), cause)?;
    }
    fails_in_one_line(&mut tiny("gpt-oss.gguf", prose.as_ref(), &output), "attn_qkv")?;
    fails_in_one_line(&mut tiny("qwen3", "none.txt".as_ref(), &output), "none.txt")?;
    fails_in_one_line(&mut tiny("qwen3", prose.as_ref(), &data), "cannot make the folder")?;
    ensure!(!output.exists(), "a refused run made its folder");
    checks::refuses_common_mistakes(command)
}

fn an_earlier_adapter_is_kept() -> Result<()> {
    let (folder, prose) = (tempfile::tempdir()?, fixture("prose.txt"));
    let run = |flags: &[&str]| {
        let mut command = tiny("qwen3", prose.as_ref(), folder.path());
        command.args(["--max-steps", "2"]).args(flags);
        command
    };
    let saved = || fs::read(folder.path().join("adapter_model.safetensors"));
    checks::survives_a_closed_pipe(&mut run(&[]))?;
    let first = saved()?;
    fails_in_one_line(&mut run(&["--seed", "1"]), "--overwrite")?;
    ensure!(!run(&["--overwrite", "--learning-rate", "1e38"]).output()?.status.success());
    assert_eq!(saved()?, first);
    held_out_losses(&mut run(&["--overwrite", "--seed", "1"]))?;
    assert_ne!(saved()?, first);
    Ok(())
}
