//! A few tokens: one launch for `mul_mat_id` and two for `Experts`, shared expert included.

use bytemuck::Zeroable;
use candle_core::{DType, Result};

use super::mlps;
use super::operands::{
    DeviceMatrices, Inputs, Pass, Picks, Product, Route, Sink, Source, matrix_bindings,
};
use crate::gpu::family::MATVEC;
use crate::gpu::plan::args::{DeviceRows, device_struct, dtype_code};
use crate::gpu::plan::{Args, Binding, Buffer, Kernel, Launch, Plan, Target, WARP};
use crate::spec::{ExpertsSpec, Matrices, MulMatIdSpec};

/// Up to here tokens seldom share an expert, so grouping them would save few reads.
const MAX_TOKENS: usize = 8;
/// More pairs than this share experts, however few tokens they belong to.
const MAX_PAIRS: usize = 512;
/// The kernels' launch bound.
const MAX_WARPS: usize = 8;
/// The rows that one lane multiplies.
const LANE_ROWS: usize = 4;

device_struct! {
    struct MatvecArgs {
        passes: [Pass; 2],
        picks: Picks,
        xs: Inputs,
    }
}

device_struct! {
    struct MatvecSumArgs {
        downs: [DeviceMatrices; 2],
        picks: Picks,
        logits: DeviceRows,
        hidden_offsets: [u64; 2],
        hidden_strides: [u64; 2],
        sets: u32,
        out_dtype: u32,
    }
}

/// Whether these kernels should take a call that keeps `hidden` floats for each token.
pub(super) fn suits(tokens: usize, slots: usize, hidden: usize, target: &Target) -> bool {
    !target.plain
        && tokens <= MAX_TOKENS
        && tokens * slots <= MAX_PAIRS
        && tokens * hidden * size_of::<f32>() <= target.max_scratch_bytes
}

pub(super) fn mul_mat_id(
    plan: &mut Plan,
    spec: &MulMatIdSpec,
    out: Buffer,
    target: &Target,
) -> Result<()> {
    let sink = Sink { buffer: out, dtype: spec.out_dtype, offset: 0, stride: spec.weights.n };
    let xs = Source::operand(&spec.xs, 0, spec.inputs);
    plan.push(multiply(
        &[(Product::linear(&spec.weights), sink)],
        Route::of_product(spec),
        &xs,
        target,
    )?);
    Ok(())
}

pub(super) fn experts(
    plan: &mut Plan,
    spec: &ExpertsSpec,
    out: Buffer,
    target: &Target,
) -> Result<()> {
    let stride = |width: usize| width.next_multiple_of(4);
    let floats: usize = mlps(spec).map(|(mlp, slots)| slots * stride(mlp.up.n)).sum();
    let buffer = plan.scratch(spec.tokens * floats * size_of::<f32>());
    let (mut products, mut offset) = (Vec::new(), 0);
    for (mlp, slots) in mlps(spec) {
        let sink = Sink { buffer, dtype: DType::F32, offset, stride: stride(mlp.up.n) };
        offset += spec.tokens * slots * sink.stride;
        products.push((Product::hidden(mlp), sink));
    }
    let [inward, outward] = Route::of_experts(spec);
    plan.push(multiply(&products, inward, &Source::operand(&spec.xs, 0, 1), target)?);
    let hidden: Vec<_> = products.iter().map(|product| product.1).collect();
    plan.push(multiply_and_sum(spec, outward, &hidden, out)?);
    Ok(())
}

fn is_dense(m: &Matrices) -> bool {
    m.format.dtype().is_some()
}

/// The runs of a row that teams of lanes take one at a time.
fn pieces(m: &Matrices) -> usize {
    m.k.div_ceil(if is_dense(m) { 8 } else { 32 })
}

/// The fewest warps whose teams of `team` lanes take `pieces` in as few rounds as `most` would.
fn warps(pieces: usize, team: usize, most: usize) -> usize {
    let all = (pieces * team).div_ceil(WARP as usize).max(1);
    all.div_ceil(all.div_ceil(most))
}

fn launch(name: &str, grid: [usize; 2], warps: usize, team: usize, args: Args) -> Launch {
    Launch {
        kernel: Kernel::new(&MATVEC, "all", name),
        grid: [grid[0], grid[1], 1],
        threads: warps as u32 * WARP,
        shared_bytes: (warps * team * LANE_ROWS * size_of::<f32>()) as u32,
        args,
        bindings: Vec::new(),
    }
}

/// The routed product and, if there is a second, the shared one, both to one buffer.
fn multiply(
    products: &[(Product, Sink)],
    route: Route,
    xs: &Source,
    target: &Target,
) -> Result<Launch> {
    let parts = [0, 1].map(|set| products.get(set).map_or([None; 2], |product| product.0.parts()));
    let matrices = || parts.iter().flatten().flatten().copied();
    let (name, team) =
        if matrices().all(is_dense) { ("matvec_dense", 1) } else { ("matvec_any", 4) };
    let passes = [0, 1].map(|set| match products.get(set) {
        Some((product, sink)) => product.pass(*sink, team * LANE_ROWS),
        None => Pass::zeroed(),
    });
    let halves = if parts.iter().any(|[_, up]| up.is_some()) { 2 } else { 1 };
    let blocks = route.slots * passes[0].row_blocks as usize + passes[1].row_blocks as usize;
    // Blocks that would run in two waves are faster at half the size.
    let crowded = blocks * route.tokens > 2 * target.multiprocessors as usize;
    let most = if crowded { MAX_WARPS / 2 } else { MAX_WARPS };
    let warps = halves * warps(matrices().map(pieces).fold(0, usize::max), team, most / halves);

    let mut bindings = vec![
        Binding::Read(xs.buffer),
        Binding::optional(route.ids),
        Binding::optional(route.weights),
    ];
    bindings.extend(parts.into_iter().flatten().flat_map(matrix_bindings));
    bindings.push(Binding::Write(products[0].1.buffer));
    let args = Args::new(&MatvecArgs { passes, picks: route.picks()?, xs: xs.inputs()? });
    Ok(Launch { bindings, ..launch(name, [blocks, route.tokens], warps, team, args) })
}

/// The down projections and their weighted sum. Blocks take half a panel, so that one token
/// still gives each multiprocessor work.
fn multiply_and_sum(
    spec: &ExpertsSpec,
    route: Route,
    hidden: &[Sink],
    out: Buffer,
) -> Result<Launch> {
    let downs = [Some(&spec.routed.down), spec.shared.as_ref().map(|shared| &shared.mlp.down)];
    let logits = spec.shared.as_ref().and_then(|shared| shared.logits.as_ref());
    let dense = downs.into_iter().flatten().all(is_dense);
    let (name, team) = if dense { ("matvec_sum_dense", 1) } else { ("matvec_sum_any", 2) };
    let most_pieces = mlps(spec).map(|(mlp, slots)| slots * pieces(&mlp.down)).fold(0, usize::max);
    let grid = [spec.routed.down.n.div_ceil(team * LANE_ROWS), spec.tokens];

    let mut bindings = vec![
        Binding::Read(hidden[0].buffer),
        Binding::optional(route.ids),
        Binding::optional(route.weights),
        Binding::optional(logits),
    ];
    bindings.extend(downs.into_iter().flat_map(matrix_bindings));
    bindings.push(Binding::Write(out));
    let args = Args::new(&MatvecSumArgs {
        downs: downs.map(|m| m.map_or(DeviceMatrices::zeroed(), DeviceMatrices::new)),
        picks: route.picks()?,
        logits: DeviceRows::optional(logits)?,
        hidden_offsets: [0, 1].map(|set| hidden.get(set).map_or(0, |rows| rows.offset as u64)),
        hidden_strides: [0, 1].map(|set| hidden.get(set).map_or(0, |rows| rows.stride as u64)),
        sets: hidden.len() as u32,
        out_dtype: dtype_code(spec.xs.dtype),
    });
    Ok(Launch { bindings, ..launch(name, grid, warps(most_pieces, team, MAX_WARPS), team, args) })
}
