//! Starts the command under `mpirun`, with every rank on this machine.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_moe_ops::Format;
use generate::{DEFAULT_MODEL, model::Model, sampler::Sampler, source};
use support::checks::{
    fails_in_one_line, refuses_common_mistakes, run_trials, stdout_of, survives_a_closed_pipe,
    trial,
};
use support::models::{fixture, real_trial};

const PROGRAM: &str = env!("CARGO_BIN_EXE_parallel");
const PROMPT: &str =
    "A mixture of experts sends each token to a few of its many small networks, so";
const STEPS: usize = 6;
/// `mpirun`'s status once its time limit has passed.
const TIMED_OUT: i32 = 110;

fn main() {
    run_trials(vec![
        trial("tiny_models_match_one_process", tiny_models),
        trial("a_mistake_is_reported_once", mistakes),
        trial("a_lone_rank_answers_a_mistake_in_one_line", lone_mistakes),
        trial("one_failing_rank_ends_the_job", failing_rank),
        trial("a_killed_rank_ends_the_job", killed_rank),
        trial("a_lone_rank_needs_no_mpirun_and_survives_a_closed_pipe", lone_rank),
        real_trial(
            "granite_matches_and_each_rank_holds_its_share",
            || generate::source::fetch(generate::DEFAULT_MODEL),
            |()| real_granite(),
        ),
    ])
}

/// `program`, kept off the network, and able to run in a container.
fn local(program: &str) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).envs([
        ("HF_HUB_OFFLINE", "1"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,vader"),
        ("OMPI_MCA_btl_vader_single_copy_mechanism", "none"),
        ("OMPI_MCA_oob_tcp_if_include", "127.0.0.0/8"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ]);
    command
}

/// One rank, with no `mpirun`.
fn lone(args: &[&str]) -> Command {
    let mut command = local(PROGRAM);
    command.args(args);
    command
}

/// Each of `groups` is a number of ranks and their command line. A hang ends in `TIMED_OUT`.
fn mpirun(groups: &[(usize, &[&str])]) -> Command {
    let mut command = local("mpirun");
    let seconds = if groups[0].1.contains(&DEFAULT_MODEL) { "300" } else { "30" };
    command.args(["--quiet", "--oversubscribe", "--timeout", seconds]);
    for (index, (ranks, line)) in groups.iter().enumerate() {
        command.args((index > 0).then_some(":")).args(["-n", &ranks.to_string()]).args(*line);
    }
    command
}

fn run(groups: &[(usize, &[&str])]) -> Result<Output> {
    mpirun(groups).output().context("cannot start mpirun")
}

/// The prompt's logits and its continuation from `generate`'s whole model, in this process.
fn one_process(name: &str, format: Option<Format>) -> Result<(Tensor, String)> {
    let (source, device) = (source::open(name)?, &Device::Cpu);
    let vocabulary = source.vocabulary()?;
    let model = Model::load(&source.weights(format, device)?)?;
    let prompt = vocabulary.encode(PROMPT, true)?;
    let (mut cache, mut greedy) = (model.cache(), Sampler::new(&Default::default())?);
    let logits = model.forward(&prompt, prompt.len(), &mut cache)?;
    let mut tokens = vec![greedy.pick(&logits.narrow(0, prompt.len() - 1, 1)?)?];
    for step in 1..STEPS {
        tokens.push(greedy.pick(&model.forward(&tokens[step - 1..], 1, &mut cache)?)?);
    }
    Ok((logits, vocabulary.decode(&tokens)?))
}

/// Checks 2 and 3 ranks against one process in F32. Gives each rank's experts and megabytes.
fn matches_one_process(model: &str, experts: usize) -> Result<Vec<(usize, f64)>> {
    let format = (!model.ends_with(".gguf")).then_some(Format::F32);
    let (expected, text) = one_process(model, format)?;
    let (file, steps) = (tempfile::NamedTempFile::new()?, STEPS.to_string());
    let path = file.path().to_string_lossy();
    let mut line = vec![PROGRAM, "--model", model, "--prompt", PROMPT, "--max-tokens", &steps];
    line.extend(
        ["--logits", &path].into_iter().chain(format.iter().flat_map(|_| ["--format", "f32"])),
    );
    let mut held = Vec::new();
    for ranks in [2, 3] {
        std::fs::write(file.path(), "")?;
        let output = run(&[(ranks, &line)])?;
        let log = String::from_utf8(output.stderr)?;
        ensure!(output.status.success(), "{}: {log}", output.status);
        let logits = &candle_core::safetensors::load(file.path(), &Device::Cpu)?["logits"];
        let energy = |xs: &Tensor| xs.sqr()?.sum_all()?.to_scalar::<f32>();
        let nmse = energy(&(logits - &expected)?)? / energy(&expected)?;
        println!("{log}{model} on {ranks} ranks: NMSE {nmse:.1e}");
        assert!(nmse <= 1e-9);
        // `mpirun` may give the ranks a terminal, where the text ends in a newline.
        let printed = String::from_utf8(output.stdout)?;
        assert_eq!(printed.trim_end_matches('\n'), text.trim_end_matches('\n'));
        for rank in 0..ranks {
            let share = rank * experts / ranks..(rank + 1) * experts / ranks;
            let start = format!("rank {rank} of {ranks}: experts {share:?} of {experts}; ");
            let rest = log.lines().find_map(|line| line.strip_prefix(&start)).context(start)?;
            held.extend(
                rest.split_once(" MB").and_then(|(mb, _)| Some((share.len(), mb.parse().ok()?))),
            );
        }
    }
    Ok(held)
}

fn tiny_models() -> Result<()> {
    // Stacked tensors, GGUF, and a tensor for each expert beside a dense layer.
    for model in ["granite", "qwen3.gguf", "qwen3-dense"] {
        matches_one_process(&fixture(model), 3)?;
    }
    Ok(())
}

fn real_granite() -> Result<()> {
    // In F32: one expert of each of the 24 layers, and the attention and the embeddings, which are the head too.
    const EXPERT_MB: f64 = (24 * 3 * 1024 * 512 * 4) as f64 / 1e6;
    const OTHER_MB: f64 = ((24 * 3072 + 49_155) * 1024 * 4) as f64 / 1e6;
    let held = matches_one_process(DEFAULT_MODEL, 32)?;
    assert!(held.len() == 5 || !cfg!(target_os = "linux"));
    for (experts, megabytes) in held {
        // The program and its tokenizer take less than one more expert would.
        let extra = (megabytes - OTHER_MB) / EXPERT_MB - experts as f64;
        assert!((0.0..1.0).contains(&extra), "{megabytes} MB for {experts} experts");
    }
    Ok(())
}

/// The job must fail, and its only message must have each of `words`.
fn fails(groups: &[(usize, &[&str])], words: &[&str]) -> Result<()> {
    let output = run(groups)?;
    let log = String::from_utf8(output.stderr)?;
    assert_eq!(output.status.code(), Some(1), "{log}");
    let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error: ")).collect();
    assert!(errors.len() == 1 && words.iter().all(|word| errors[0].contains(word)), "{log}");
    Ok(())
}

fn mistakes() -> Result<()> {
    let model = &fixture("granite");
    fails(&[(2, &[PROGRAM, "--model", "./no/such/folder"])], &["no such file or folder"])?;
    fails(&[(2, &[PROGRAM, "--model", model, "--prompt", ""])], &["the prompt is empty"])?;
    fails(&[(2, &[PROGRAM, "--model", model, "--format", "q4_k"])], &["256"])?;
    fails(&[(4, &[PROGRAM, "--model", model])], &["4 ranks", "3 experts"])?;
    if !cfg!(feature = "cuda") {
        fails(&[(2, &[PROGRAM, "--model", model, "--device", "cuda"])], &["--features cuda"])?;
    }
    Ok(())
}

fn lone_mistakes() -> Result<()> {
    let refuses = |args: &[&str], cause| fails_in_one_line(&mut lone(args), cause);
    refuses(&["--model", "./no/such/folder"], "no such file or folder")?;
    refuses(&["--model", "nobody/nothing"], "nobody/nothing")?;
    refuses(&["--model", &fixture("prose.txt")], "GGUF")?;
    refuses(&["--model", &fixture("granite"), "--prompt", &"7".repeat(1025)], "1025 tokens")?;
    refuses(&["--format", "q9"], "q4_k")?;
    refuses(&["--prompt", ""], "the prompt is empty")?;
    refuses(&["--max-tokens=-1"], "--max-tokens")?;
    refuses_common_mistakes(lone)
}

fn failing_rank() -> Result<()> {
    let good = [PROGRAM, "--model", &fixture("granite")];
    let lost = [PROGRAM, "--model", "./no/such/folder"];
    fails(&[(2, &good), (1, &lost)], &["rank 2", "no such file or folder"])?;
    // Rank 0 fails while the others wait for it in a sum.
    let unwritable = [&good[..], &["--logits", "./no/such/folder/logits"]].concat();
    fails(&[(3, &unwritable)], &["rank 0", "cannot write"])
}

fn killed_rank() -> Result<()> {
    let model = fixture("granite");
    let line = [PROGRAM, "--model", &model, "--max-tokens", "1000"];
    // Rank 0 stops after one token, so the job cannot finish before rank 1 is killed.
    let stalled = [PROGRAM, "--model", &model, "--max-tokens", "1"];
    let named = [&["sh", "-c", r#"echo "pid $$" >&2; exec "$@""#, "sh"], &line[..]].concat();
    let mut command = mpirun(&[(1, &stalled), (1, &named)]);
    let mut job = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut log = BufReader::new(job.stderr.take().unwrap()).lines().map_while(Result::ok);
    let pid = log.find_map(|line| Some(line.strip_prefix("pid ")?.to_owned())).context("no pid")?;
    log.find(|line| line.contains("rank 1 of 2")).context("rank 1 did not load")?;
    assert!(Command::new("sh").args(["-c", &format!("kill -KILL {pid}")]).status()?.success());
    let rest: Vec<_> = log.collect();
    let status = job.wait()?;
    assert!(!matches!(status.code(), Some(0 | TIMED_OUT)), "{status}: {rest:?}");
    Ok(())
}

fn lone_rank() -> Result<()> {
    let model = ["--model", &fixture("granite")];
    assert_eq!(stdout_of(lone(&model).args(["--max-tokens", "0"]))?, "");
    survives_a_closed_pipe(lone(&model).args(["--max-tokens", &usize::MAX.to_string()]))?;
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let output = lone(&model).stdout(writer).output()?;
    let log = String::from_utf8(output.stderr)?;
    assert!(output.status.success() && log.contains("rank 0 of 1: experts 0..3 of 3"), "{log}");
    Ok(())
}
