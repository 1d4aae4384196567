//! A few tokens: one launch for `mul_mat_id` and two for `Experts`, shared expert included.

use bytemuck::Zeroable;
use candle_core::{DType, Result};

use super::mlps;
use super::operands::{
    DeviceIdentity, DeviceMatrices, DeviceRoute, Inputs, Pass, Product, Route, Sink, Source,
    matrix_bindings,
};
use crate::format::RUN_LEN;
use crate::gpu::plan::args::{DeviceRows, device_struct, dtype_code};
use crate::gpu::plan::{Args, Binding, Buffer, Kernel, Launch, Plan, Target, WARP};
use crate::gpu::sources::{Dialect, MATVEC, MATVEC_ROUNDED};
use crate::spec::{ExpertsSpec, Matrices, MulMatIdSpec};

/// Up to here tokens seldom share an expert, so grouping them would save few reads.
const MAX_TOKENS: usize = 8;
/// More pairs than this share experts, however few tokens they belong to.
const MAX_PAIRS: usize = 512;
/// The kernels' launch bound.
const MAX_WARPS: usize = 8;
/// The rows that one lane multiplies.
const LANE_ROWS: usize = 4;
/// The kernels' `SUMS_BYTES`, and the size of their `Rounded`, which holds 32 activations.
const SUMS_BYTES: usize = MAX_WARPS * 16 * size_of::<f32>();
const ROUNDED_BYTES: usize = 80;
/// The longest input that a block rounds. It takes 80 KB of shared memory.
const MAX_ROUNDED: usize = 1 << 15;

device_struct! {
    struct MatvecArgs {
        passes: [Pass; 2],
        route: DeviceRoute,
        xs: Inputs,
        rounds_input: [u32; 2],
        rounds_output: [u32; 2],
    }
}

device_struct! {
    struct MatvecSumArgs {
        downs: [DeviceMatrices; 2],
        route: DeviceRoute,
        identity: DeviceIdentity,
        logits: DeviceRows,
        hidden_offsets: [u64; 2],
        hidden_strides: [u64; 2],
        sets: u32,
        out_dtype: u32,
    }
}

/// What a launch does with quantised weights.
#[derive(Clone, Copy, PartialEq)]
enum MatvecKind {
    /// It has none.
    Dense,
    Floats,
    /// It multiplies them by activations that are rounded to 16 bits.
    Int16,
}

impl MatvecKind {
    fn of<'a>(all: impl Iterator<Item = &'a Matrices>, target: &Target) -> Self {
        all.filter(|m| !m.format.is_dense()).fold(Self::Dense, |kind, m| match kind {
            Self::Dense | Self::Int16 if can_round(m, target) => Self::Int16,
            _ => Self::Floats,
        })
    }

    fn kernel(self, stem: &str) -> Kernel {
        match self {
            Self::Dense => Kernel::new(&MATVEC, "floats", format!("{stem}_dense")),
            Self::Floats => Kernel::new(&MATVEC, "floats", format!("{stem}_floats")),
            Self::Int16 => Kernel::new(&MATVEC_ROUNDED, "int16", format!("{stem}_int16")),
        }
    }
}

/// Whether `m` is quantised, and may be multiplied in integers.
fn can_round(m: &Matrices, target: &Target) -> bool {
    let fits =
        m.k <= MAX_ROUNDED && SUMS_BYTES + rounded_bytes(m) <= target.max_shared_bytes as usize;
    let has_integers = !m.format.is_dense() && !m.format.is_float8();
    has_integers && target.dialect == Dialect::Cuda && !m.exact && fits
}

/// The size of one rounded row of input to `m`.
fn rounded_bytes(m: &Matrices) -> usize {
    m.k / 32 * ROUNDED_BYTES
}

/// Whether these kernels should take a call that multiplies by `all`, and keeps `hidden` floats for
/// each token.
pub(super) fn suits<'a>(
    (tokens, slots): (usize, usize),
    mut all: impl Iterator<Item = &'a Matrices>,
    hidden: usize,
    target: &Target,
) -> bool {
    // A quantised tile costs about as much to decode for one pair as for a hundred. A shared
    // expert is one matrix for all tokens, so its calls are never sparse.
    let is_sparse = |m: &Matrices| tokens * slots <= m.experts && can_round(m, target);
    !target.plain
        && (tokens <= MAX_TOKENS || (slots > 0 && all.all(is_sparse)))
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
        [false; 2],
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
    let kind = MatvecKind::of(mlps(spec).map(|(mlp, _)| &mlp.down), target);
    let rounds = downs(spec)
        .map(|down| kind == MatvecKind::Int16 && down.is_some_and(|m| !m.format.is_dense()));
    plan.push(multiply(&products, rounds, inward, &Source::operand(&spec.xs, 0, 1), target)?);
    let hidden: Vec<_> = products.iter().map(|product| product.1).collect();
    plan.push(multiply_and_sum(spec, kind, outward, &hidden, out, target)?);
    Ok(())
}

fn downs(spec: &ExpertsSpec) -> [Option<&Matrices>; 2] {
    [Some(&spec.routed.down), spec.shared.as_ref().map(|shared| &shared.mlp.down)]
}

/// The pieces of a row, each of which a few lanes take at once.
fn pieces(m: &Matrices) -> usize {
    m.k.div_ceil(if m.format.is_dense() { 8 } else { RUN_LEN })
}

/// The fewest warps that take `pieces`, at `lanes` each, in as few rounds as `most` would.
fn warps(pieces: usize, lanes: usize, most: usize) -> usize {
    let all = (pieces * lanes).div_ceil(WARP as usize).max(1);
    all.div_ceil(all.div_ceil(most))
}

/// The routed product and, if there is a second, the shared one, both to one buffer. Each may round
/// its results for a launch of [`MatvecKind::Int16`].
fn multiply(
    products: &[(Product, Sink)],
    rounds_output: [bool; 2],
    route: Route,
    xs: &Source,
    target: &Target,
) -> Result<Launch> {
    let parts = [0, 1].map(|set| products.get(set).map_or([None; 2], |product| product.0.parts()));
    let matrices = || parts.iter().flatten().flatten().copied();
    let kind = match MatvecKind::of(matrices(), target) {
        // Rounding takes 16 results in a block.
        MatvecKind::Dense if rounds_output.contains(&true) => MatvecKind::Int16,
        kind => kind,
    };
    let lanes = if kind == MatvecKind::Dense { 1 } else { 4 };
    let rounded = parts.map(|parts| {
        let quantised =
            parts.into_iter().flatten().find(|m| kind == MatvecKind::Int16 && !m.format.is_dense());
        quantised.map_or(0, rounded_bytes)
    });
    let passes = [0, 1].map(|set| match products.get(set) {
        Some((product, sink)) => product.pass(*sink, lanes * LANE_ROWS),
        None => Pass::zeroed(),
    });
    let halves = if parts.iter().any(|[_, up]| up.is_some()) { 2 } else { 1 };
    let blocks = route.slots * passes[0].row_blocks as usize + passes[1].row_blocks as usize;
    // Blocks that would run in two waves are faster at half the size.
    let resident = if kind == MatvecKind::Int16 && target.compute_capability == 90 { 3 } else { 2 };
    let crowded = blocks * route.tokens > resident * target.multiprocessors as usize;
    let most = target.warps(if crowded { MAX_WARPS / 2 } else { MAX_WARPS });
    let warps = halves * warps(matrices().map(pieces).fold(0, usize::max), lanes, most / halves);

    let mut bindings = vec![
        Binding::Read(xs.buffer),
        Binding::optional(route.ids),
        Binding::optional(route.weights),
    ];
    bindings.extend(parts.into_iter().flatten().flat_map(matrix_bindings));
    bindings.push(Binding::Write(products[0].1.buffer));
    Ok(Launch {
        kernel: kind.kernel("matvec"),
        grid: [blocks, route.tokens, 1],
        threads: warps as u32 * WARP,
        shared_bytes: (SUMS_BYTES + rounded[0].max(rounded[1])) as u32,
        args: Args::new(&MatvecArgs {
            passes,
            route: route.for_device()?,
            xs: xs.inputs()?,
            rounds_input: rounded.map(|bytes| (bytes > 0).into()),
            rounds_output: rounds_output.map(u32::from),
        }),
        bindings,
    })
}

/// The down projections and their weighted sum. Blocks take half a panel, so that one token
/// still gives each multiprocessor work.
fn multiply_and_sum(
    spec: &ExpertsSpec,
    kind: MatvecKind,
    route: Route,
    hidden: &[Sink],
    out: Buffer,
    target: &Target,
) -> Result<Launch> {
    let downs = downs(spec);
    let logits = spec.shared.as_ref().and_then(|shared| shared.logits.as_ref());
    let lanes = if kind == MatvecKind::Dense { 1 } else { 2 };

    let most_pieces = mlps(spec).map(|(mlp, slots)| slots * pieces(&mlp.down)).fold(0, usize::max);

    let mut bindings = vec![
        Binding::Read(hidden[0].buffer),
        Binding::optional(route.ids),
        Binding::optional(route.weights),
        Binding::optional(logits),
    ];
    bindings.extend(downs.into_iter().flat_map(matrix_bindings));
    bindings.extend([Binding::rows(&spec.xs), Binding::Write(out)]);
    let args = Args::new(&MatvecSumArgs {
        downs: downs.map(|m| m.map_or(DeviceMatrices::zeroed(), DeviceMatrices::new)),
        route: route.for_device()?,
        identity: DeviceIdentity::new(spec, route)?,
        logits: DeviceRows::optional(logits)?,
        hidden_offsets: [0, 1].map(|set| hidden.get(set).map_or(0, |rows| rows.offset as u64)),
        hidden_strides: [0, 1].map(|set| hidden.get(set).map_or(0, |rows| rows.stride as u64)),
        sets: hidden.len() as u32,
        out_dtype: dtype_code(spec.xs.dtype),
    });
    Ok(Launch {
        kernel: kind.kernel("matvec_sum"),
        grid: [spec.routed.down.n.div_ceil(lanes * LANE_ROWS), spec.tokens, 1],
        threads: warps(most_pieces, lanes, target.warps(MAX_WARPS)) as u32 * WARP,
        shared_bytes: SUMS_BYTES as u32,
        args,
        bindings,
    })
}
