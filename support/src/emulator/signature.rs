//! Checks that a launch and its kernel agree on their parameters.

use anyhow::{Context, Result, bail, ensure};
use candle_moe_ops::hooks::plan::{Binding, Launch};
use candle_moe_ops::hooks::sources::Dialect;

use super::compile::Entry;

/// The annotation that `metal_stdlib` turns each builtin into, and its type, in the order of
/// `emu::Builtin`.
const BUILTINS: [(&str, &str); 4] =
    [("\"lane\"", "uint"), ("\"warp\"", "uint"), ("\"warps\"", "uint"), ("\"block\"", "uint3")];

/// The parameters in a signature, each as the words that make it up.
fn parameters(signature: &str) -> Vec<Vec<&str>> {
    let mut depth = 0;
    let mut cuts = Vec::new();
    for (at, letter) in signature.char_indices() {
        match (letter, depth) {
            ('(', 0) => cuts = vec![at],
            (',' | ')', 1) => cuts.push(at),
            _ => {}
        }
        depth += i32::from(letter == '(') - i32::from(letter == ')');
    }
    let words = |cut: &[usize]| {
        let is_part = |letter: char| letter.is_alphanumeric() || "_\"".contains(letter);
        signature[cut[0]..cut[1]]
            .split(|letter| !is_part(letter))
            .filter(|word| !word.is_empty())
            .collect()
    };
    cuts.windows(2).map(words).collect()
}

/// Returns the slots of the parameters that follow the buffers.
pub fn check(
    entry: &Entry,
    launch: &Launch,
    dialect: Dialect,
    shared: usize,
) -> Result<Vec<usize>> {
    let Launch { args, bindings, threads, .. } = launch;
    ensure!(
        *threads <= entry.max_threads,
        "{threads} threads pass its bound of {}",
        entry.max_threads
    );
    let parameters = parameters(entry.signature);
    ensure!(parameters[0].contains(&args.name), "it does not take {}", args.name);
    let fields = entry.layouts.get(args.name).context("its arguments have no layout")?;
    ensure!(
        entry.args_bytes as usize == args.bytes.len()
            && fields.iter().map(|(name, at)| (name.as_str(), *at)).eq(args.fields.iter().copied()),
        "{} is {} bytes, {:?}, on the host and {} bytes, {fields:?}, on the device",
        args.name,
        args.bytes.len(),
        args.fields,
        entry.args_bytes
    );

    let is_buffer = |words: &&Vec<&str>| dialect == Dialect::Cuda || words.contains(&"\"buffer\"");
    let buffers = parameters.iter().take_while(is_buffer).count() - 1;
    ensure!(buffers == bindings.len(), "it takes {buffers} buffers, not {}", bindings.len());
    for (index, (words, binding)) in (1..).zip(parameters[1..].iter().zip(bindings)) {
        let is_input = words[0] == "const";
        ensure!(
            is_input == matches!(binding, Binding::Read(_)),
            "buffer {index} is bound as {binding:?}"
        );
        let numbered = dialect == Dialect::Cuda || words.ends_with(&[&index.to_string()]);
        ensure!(numbered, "buffer {index} has another number");
    }
    let builtin = |words: &Vec<&str>| match BUILTINS
        .iter()
        .position(|(name, ty)| words.contains(name) && words[0] == *ty)
    {
        Some(number) => Ok(number),
        None if words.ends_with(&["\"threadgroup\"", "0"]) => Ok(shared),
        None => bail!("the parameter {words:?} is neither a buffer nor a known builtin"),
    };
    parameters[1 + buffers..].iter().map(builtin).collect()
}
