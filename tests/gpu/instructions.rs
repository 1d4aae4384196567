//! The emulator's models of the tensor-core instructions agree with CuTe's layout tables.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_moe_ops::hooks::Executor;
use candle_moe_ops::hooks::plan::{Args, Binding, Buffer, Kernel, Launch, Plan, Target};
use candle_moe_ops::hooks::sources::{Dialect, KernelSet};
use libtest_mimic::Trial;
use rand::{Rng, SeedableRng, rngs::StdRng};
use support::emulator::Emulator;

static PROBES: KernelSet = KernelSet {
    name: "instructions",
    files: &[&["cuda/instructions.h", "../tests/gpu/instructions.h"]],
    variants: &["all"],
    dialects: &[Dialect::Cuda],
};

static WGMMA_PROBES: KernelSet = KernelSet {
    name: "wgmma_instructions",
    files: &[&["cuda/instructions.h", "cuda/wgmma/instructions.h", "../tests/gpu/wgmma.h"]],
    ..PROBES
};

/// For each lane, where each of its values belongs; `make_layouts.py` says how they are numbered.
fn layout(name: &str) -> Result<Vec<Vec<usize>>> {
    let mut tables: HashMap<String, _> =
        serde_json::from_str(include_str!("../fixtures/cute/layouts.json"))?;
    tables.remove(name).ok_or_else(|| anyhow::anyhow!("no table {name}"))
}

/// Runs one block, whose arguments are one word, and returns `len` words.
fn run(
    kernel: Kernel,
    threads: u32,
    (fields, word): (&'static [(&str, usize)], u32),
    given: &[u8],
    len: usize,
) -> Result<Vec<i32>> {
    let launch = Launch {
        kernel,
        grid: [1, 1, 1],
        threads,
        shared_bytes: 16 << 10,
        args: Args { name: "ProbeArgs", fields, bytes: word.to_le_bytes().into() },
        bindings: vec![Binding::Read(Buffer::Operand(0)), Binding::Write(Buffer::Output(0))],
    };
    let plan = Plan { outputs: vec![(DType::I32, len)], scratch: vec![], launches: vec![launch] };
    let mut got = vec![0; len];
    Emulator::new(Target::H100).run(&plan, &[given], &mut [bytemuck::cast_slice_mut(&mut got)])?;
    Ok(got)
}

/// Gives each lane its share of `given`, and returns four words from each.
fn probe(name: &str, given: &[u8]) -> Result<Vec<i32>> {
    let kernel = Kernel::new(&PROBES, "all", format!("probe_{name}"));
    run(kernel, 32, (&[("words", 0)], (given.len() / 32 / 4) as u32), given, 128)
}

fn probe_warpgroup(name: &str, step: usize, given: &[u8]) -> Result<Vec<i32>> {
    let kernel = Kernel::new(&WGMMA_PROBES, "all", format!("probe_{name}"));
    run(kernel, 128, (&[("step", 0)], step as u32), given, 64 * 32)
}

/// Each 16 columns of 64 rows times 32, with the former in `"registers"` or in `"shared"` memory.
fn wgmma(source: &str) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(2);
    let rows: Vec<[i32; 64]> =
        (0..96).map(|_| std::array::from_fn(|_| rng.random_range(-128..128))).collect();
    let (b, a) = rows.split_at(32);
    let (places, in_a, in_c) = (layout("wgmma.rows")?, layout("wgmma.a")?, layout("wgmma.c")?);
    let mut staged = vec![0; 96 * 64];
    for (row, column) in (0..96).flat_map(|row| (0..64).map(move |column| (row, column))) {
        staged[row / 8 * 512 + 8 * places[row % 8][column / 8] + column % 8] = rows[row][column];
    }
    for step in 0..4 {
        let held = in_a.concat().into_iter().map(|at| a[at % 64][16 * step + at / 64]);
        let given: Vec<_> =
            staged.iter().copied().chain(held).map(|x| half::bf16::from_f32(x as f32)).collect();
        let product = |at: usize| {
            (16 * step..16 * step + 16).map(|k| a[at % 64][k] * b[at / 64][k]).sum::<i32>()
        };
        let expected: Vec<_> = in_c.concat().into_iter().map(product).collect();
        ensure!(
            probe_warpgroup(source, step, bytemuck::cast_slice(&given))? == expected,
            "step {step} differs"
        );
    }
    Ok(())
}

fn a_signal_that_never_completes_is_an_error() -> Result<()> {
    let error = probe_warpgroup("deadlock", 0, &[0; 16]).err().map(|error| error.to_string());
    ensure!(
        error.as_ref().is_some_and(|error| error.contains("wait for each other")),
        "got {error:?}"
    );
    Ok(())
}

/// Multiplies matrices of 8-bit integers, which every operand type holds exactly.
fn mma(name: &str, depth: usize, encode: fn(i32) -> Vec<u8>) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(1);
    let [a, b, c]: [Vec<i32>; 3] = [16 * depth, 8 * depth, 16 * 8]
        .map(|len| (0..len).map(|_| rng.random_range(-128..128)).collect());
    let table = |operand| layout(&format!("{name}.{operand}"));
    let (in_a, in_b, in_c) = (table("a")?, table("b")?, table("c")?);
    let mut given = Vec::new();
    for lane in 0..32 {
        given.extend(in_a[lane].iter().flat_map(|&at| encode(a[at])));
        given.extend(in_b[lane].iter().flat_map(|&at| encode(b[at])));
        given.extend(in_c[lane].iter().flat_map(|&at| c[at].to_le_bytes()));
    }
    let product =
        |m: usize, n: usize| (0..depth).map(|k| a[m + 16 * k] * b[n + 8 * k]).sum::<i32>();
    let expected: Vec<_> =
        in_c.concat().iter().map(|&at| c[at] + product(at % 16, at / 16)).collect();
    let got = probe(name, &given)?;
    ensure!(got == expected, "expected {expected:?}, got {got:?}");
    Ok(())
}

fn numbered(name: &str) -> Result<Vec<i32>> {
    Ok(layout(name)?.concat().into_iter().map(|word| word as i32).collect())
}

fn ldmatrix() -> Result<()> {
    let got = probe("ldmatrix", bytemuck::cast_slice(&numbered("ldmatrix.source")?))?;
    ensure!(got == numbered("ldmatrix.target")?, "got {got:?}");
    Ok(())
}

fn a_copy_in_flight_reads_as_poison() -> Result<()> {
    let got = probe("early_read", bytemuck::cast_slice(&numbered("ldmatrix.source")?))?;
    ensure!(got == [-1; 128], "got {got:?}");
    Ok(())
}

pub fn trials() -> Vec<Trial> {
    let trial =
        |name, body: fn() -> Result<()>| crate::emulated(format!("instructions::{name}"), body);
    vec![
        trial("mma_f16", || {
            mma("mma_f16", 16, |x| half::f16::from_f32(x as f32).to_le_bytes().into())
        }),
        trial("mma_bf16", || {
            mma("mma_bf16", 16, |x| half::bf16::from_f32(x as f32).to_le_bytes().into())
        }),
        trial("mma_int8", || mma("mma_int8", 32, |x| vec![x as u8])),
        trial("ldmatrix", ldmatrix),
        trial("wgmma_from_registers", || wgmma("registers")),
        trial("wgmma_from_shared_memory", || wgmma("shared")),
        trial(
            "a_signal_that_never_completes_is_an_error",
            a_signal_that_never_completes_is_an_error,
        ),
        trial("a_copy_in_flight_reads_as_poison", a_copy_in_flight_reads_as_poison),
    ]
}
