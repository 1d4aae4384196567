//! The emulator's models of the tensor-core instructions agree with CuTe's layout tables.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_moe_ops::hooks::Executor;
use candle_moe_ops::hooks::family::{Dialect, Family};
use candle_moe_ops::hooks::plan::{Args, Binding, Buffer, Kernel, Launch, Plan, Target};
use libtest_mimic::Trial;
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::emulator::Emulator;

static PROBES: Family = Family {
    name: "instructions",
    files: &["cuda/instructions.h", "../tests/gpu/instructions.h"],
    variants: &["all"],
    dialects: &[Dialect::Cuda],
};

/// For each lane, where each of its values belongs; `make_layouts.py` says how they are numbered.
fn layout(name: &str) -> Result<Vec<Vec<usize>>> {
    let mut tables: HashMap<String, _> =
        serde_json::from_str(include_str!("../fixtures/cute/layouts.json"))?;
    tables.remove(name).ok_or_else(|| anyhow::anyhow!("no table {name}"))
}

/// Gives each lane its share of `given`, and returns four words from each.
fn probe(name: &str, given: &[u8]) -> Result<Vec<i32>> {
    let words = (given.len() / 32 / 4) as u32;
    let launch = Launch {
        kernel: Kernel::new(&PROBES, "all", format!("probe_{name}")),
        grid: [1, 1, 1],
        threads: 32,
        shared_bytes: 512,
        args: Args {
            name: "ProbeArgs",
            fields: &[("words", 0)],
            bytes: words.to_le_bytes().into(),
        },
        bindings: vec![Binding::Read(Buffer::Operand(0)), Binding::Write(Buffer::Output(0))],
    };
    let plan = Plan { outputs: vec![(DType::I32, 128)], scratch: vec![], launches: vec![launch] };
    let mut got = vec![0; 128];
    Emulator::new(Target::H100).run(&plan, &[given], &mut [bytemuck::cast_slice_mut(&mut got)])?;
    Ok(got)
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
        trial("a_copy_in_flight_reads_as_poison", a_copy_in_flight_reads_as_poison),
    ]
}
