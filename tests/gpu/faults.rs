//! The emulator catches the kernels of `faults.h`.

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_moe_ops::hooks::Executor;
use candle_moe_ops::hooks::plan::{Args, Binding, Buffer, Kernel, Launch, Plan, Target};
use candle_moe_ops::hooks::sources::{Dialect, KERNEL_SETS, KernelSet};
use libtest_mimic::Trial;
use support::emulator::{self, Emulator};

static FAULTS: KernelSet = KernelSet {
    name: "faults",
    files: &[&["../tests/gpu/faults.h"]],
    variants: &[
        "runs",
        "wrong_space",
        "no_space",
        "remote_method",
        "lambda",
        "recursion",
        "long_long",
        "wide_float",
        "using_directive",
        "using_declaration",
        "unqualified",
        "qualified_cast",
        "found_by_argument",
        "library_parameter",
        "reserved_type",
        "reserved_word",
        "reserved_macro",
    ],
    dialects: &[Dialect::Cuda, Dialect::Metal],
};

const FIELDS: &[(&str, usize)] = &[("len", 0), ("shift", 4)];

fn launch(variant: &'static str, name: &str, fields: &'static [(&str, usize)]) -> Launch {
    Launch {
        kernel: Kernel::new(&FAULTS, variant, name),
        grid: [2, 1, 1],
        threads: 64,
        shared_bytes: 256,
        args: Args { name: "ProbeArgs", fields, bytes: bytemuck::bytes_of(&[128u32, 1]).to_vec() },
        bindings: vec![Binding::Read(Buffer::Operand(0)), Binding::Write(Buffer::Output(0))],
    }
}

fn probe(
    target: Target,
    variant: &'static str,
    name: &str,
    fields: &'static [(&str, usize)],
) -> Result<()> {
    run(target, launch(variant, name, fields))
}

/// Each kernel should copy its input. Errors with "a wrong result" if it ends without doing so.
fn run(target: Target, launch: Launch) -> Result<()> {
    let xs: Vec<f32> = (0..128u8).map(f32::from).collect();
    let plan = Plan { outputs: vec![(DType::F32, 128)], scratch: vec![], launches: vec![launch] };
    let mut out = vec![0f32; 128];
    Emulator::new(target).run(
        &plan,
        &[bytemuck::cast_slice(&xs)],
        &mut [bytemuck::cast_slice_mut(&mut out)],
    )?;
    ensure!(out == xs, "a wrong result");
    Ok(())
}

fn fails_with(result: Result<()>, expected: &str) -> Result<()> {
    let got = result.map_or_else(|error| format!("{error:#}"), |()| "no error".into());
    ensure!(got.contains(expected), "expected {expected:?}, got: {got}");
    Ok(())
}

/// Kernels of the variant `runs`.
const AT_RUN_TIME: [(&str, &str); 13] = [
    ("no_barrier_after_write", "a wrong result"),
    ("no_barrier_after_read", "a wrong result"),
    ("reads_unwritten_shared", "a wrong result"),
    ("reads_unwritten_output", "a wrong result"),
    ("reads_past_buffer", "at byte 512 of the 512 bytes of Operand(0)"),
    ("writes_before_buffer", "a write just outside Output(0)"),
    ("writes_past_shared", "at byte 256 of the 256 bytes of shared memory"),
    ("writes_input", "read-only bytes of Operand(0)"),
    ("misaligned_load", "a misaligned access"),
    ("divergent_barrier", "the warps of a block diverge"),
    ("divergent_shuffle", "the lanes of a warp diverge"),
    ("wrong_binding", "buffer 1 is bound as Read"),
    ("wrong_bound", "64 threads pass its bound of 32"),
];

/// Variants that are not Metal.
const AT_COMPILE_TIME: [(&str, &str); 16] = [
    ("wrong_space", "address space"),
    ("no_space", "has no address space, in or after clear"),
    ("remote_method", "a method is called on an object outside"),
    ("lambda", "no lambdas"),
    ("recursion", "no recursion"),
    ("long_long", "no long long"),
    ("wide_float", "'double'"),
    ("using_directive", "lets Metal's names clash"),
    ("using_declaration", "lets Metal's names clash"),
    ("unqualified", "undeclared identifier 'fabs'"),
    ("qualified_cast", "named 'as_type' in namespace 'metal'"),
    ("found_by_argument", "found only through its arguments"),
    ("library_parameter", "a parameter has a type of Metal's"),
    ("reserved_type", "redefinition of 'packed_half8'"),
    ("reserved_word", "poisoned identifier"),
    ("reserved_macro", "poisoned identifier"),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for target in [Target::H100, Target::APPLE] {
        let dialect = format!("{:?}", target.dialect).to_lowercase();
        let mut add = |name: &str, body: Box<dyn FnOnce() -> Result<()> + Send>| {
            trials.push(crate::emulated(format!("emulator::{dialect}::{name}"), body));
        };
        add("sound", Box::new(move || probe(target, "runs", "sound", FIELDS)));
        let swapped = &[("shift", 0), ("len", 4)];
        add(
            "swapped_fields",
            Box::new(move || fails_with(probe(target, "runs", "sound", swapped), "on the host")),
        );
        if target.dialect == Dialect::Metal {
            let bindings = [Binding::Read, Binding::Write].map(|bind| bind(Buffer::Output(0)));
            let aliased = Launch { bindings: bindings.into(), ..launch("runs", "sound", FIELDS) };
            add("aliased", Box::new(move || fails_with(run(target, aliased), "bound twice")));
        }
        for (name, error) in AT_RUN_TIME {
            add(name, Box::new(move || fails_with(probe(target, "runs", name, FIELDS), error)));
        }
        for (name, error) in
            AT_COMPILE_TIME.into_iter().filter(|_| target.dialect == Dialect::Metal)
        {
            add(name, Box::new(move || fails_with(probe(target, name, "probe", FIELDS), error)));
        }
        for &set in KERNEL_SETS.iter().filter(|set| set.dialects.contains(&target.dialect)) {
            let compiles =
                move || set.variants.iter().try_for_each(|v| emulator::compiles(set, v, &target));
            add(&format!("compiles::{}", set.name), Box::new(compiles));
        }
    }
    trials
}
