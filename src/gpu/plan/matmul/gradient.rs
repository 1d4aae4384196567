//! The gradients of a grouped product. See `kernels/shared/gradient/tiles.h`.

use candle_core::{DType, Result};

use super::check_size;
use super::grouping::{chunks, group_pairs};
use super::operands::{DeviceMatrices, DeviceRoute, Inputs, Route, Sink, Source, matrix_bindings};
use crate::gpu::plan::args::{DeviceRows, device_struct, dtype_code};
use crate::gpu::plan::{Args, Binding, Buffer, Kernel, Launch, Plan, Target};
use crate::gpu::sources::GRADIENT;
use crate::spec::{InputGradientSpec, PairRows, Pairs, SlotSumSpec, WeightGradientSpec};

const TILE_ROWS: usize = 64;
const TILE_COLUMNS: usize = 128;
const WORD: usize = size_of::<u32>();
/// Two stages of 16 padded rows of each operand.
const TILE_SHARED_BYTES: u32 = (2 * 16 * (TILE_ROWS + 4 + TILE_COLUMNS + 4) * WORD) as u32;
/// Blocks for each multiprocessor that cutting an expert's pairs into parts aims at.
const BLOCKS_TO_FILL: usize = 3;
/// The fewest pairs that are worth a part, whose sums make a trip through memory.
const PART_PAIRS: usize = 128;
const SUM_THREADS: usize = 256;

device_struct! {
    struct InputGradientArgs {
        weights: DeviceMatrices,
        route: DeviceRoute,
        grads: Inputs,
        out_offset: u64,
        pairs: u32,
        tiles: u32,
        column_blocks: u32,
        unused: u32,
    }
}

device_struct! {
    struct WeightGradientArgs {
        route: DeviceRoute,
        grads: Inputs,
        xs: Inputs,
        scale_offset: u64,
        pairs: u32,
        n: u32,
        k: u32,
        parts: u32,
        row_blocks: u32,
        column_blocks: u32,
        has_scale: u32,
        out_dtype: u32,
    }
}

device_struct! {
    struct SumPairsArgs {
        route: DeviceRoute,
        terms: DeviceRows,
        rows: u64,
        out_offset: u64,
        per_token: u32,
        width: u32,
        out_dtype: u32,
        unused: u32,
    }
}

fn route_of(pairs: &Pairs) -> Result<Route<'_>> {
    let &Pairs { tokens, slots, first_id, experts, .. } = pairs;
    check_size("tokens", tokens)?;
    check_size("slots", slots)?;
    check_size("experts", experts)?;
    let ids = pairs.ids.as_ref().filter(|_| tokens * slots > 0);
    Ok(Route { ids, weights: None, first_token: 0, tokens, slots, first_id, experts })
}

fn inputs(rows: &PairRows, first_token: usize) -> Result<Inputs> {
    Source::operand(&rows.rows, first_token, rows.per_token).inputs()
}

/// Each pair's product goes to scratch, and a token's are then summed in slot order, unless each
/// has an output row of its own.
pub(in crate::gpu::plan) fn of_input(
    plan: &mut Plan,
    spec: &InputGradientSpec,
    out: Buffer,
    target: &Target,
) -> Result<()> {
    let (all, m) = (route_of(&spec.pairs)?, &spec.weights);
    check_size("rows", m.n)?;
    check_size("columns", m.k)?;
    let is_direct = spec.inputs == all.slots;
    let term_bytes = if is_direct { 0 } else { m.k * WORD };
    let chunks = chunks(all, all.slots.saturating_mul(term_bytes + 2 * WORD), target)?;
    let count_tiles = |pairs: usize| match all.ids {
        Some(_) => pairs / TILE_ROWS + all.experts + 1,
        None => pairs.div_ceil(TILE_ROWS),
    };
    let most = chunks[0].1 * all.slots;
    let groups =
        all.ids.map_or(Buffer::Absent, |_| plan.scratch((4 * count_tiles(most) + most) * WORD));
    let terms = if is_direct { out } else { plan.scratch(most.saturating_mul(term_bytes)) };

    for (first_token, tokens) in chunks {
        let route = Route { first_token, tokens, ..all };
        let (tiles, column_blocks) = (count_tiles(route.pairs()), m.k.div_ceil(TILE_COLUMNS));
        let offset = first_token * spec.inputs * m.k;
        if let Some(ids) = route.ids {
            plan.push(group_pairs(route, ids, (TILE_ROWS, tiles), false, groups, target)?);
        }
        let mut bindings = vec![Binding::Read(groups), Binding::rows(&spec.grads.rows)];
        bindings.extend(matrix_bindings(Some(m)).into_iter().chain([Binding::Write(terms)]));
        plan.push(Launch {
            kernel: Kernel::new(&GRADIENT, "all", "input_gradient"),
            grid: [tiles * column_blocks, 1, 1],
            threads: Target::TILE_THREADS,
            shared_bytes: TILE_SHARED_BYTES,
            args: Args::new(&InputGradientArgs {
                weights: DeviceMatrices::new(m),
                route: route.for_device()?,
                grads: inputs(&spec.grads, first_token)?,
                out_offset: if is_direct { offset as u64 } else { 0 },
                pairs: route.pairs() as u32,
                tiles: tiles as u32,
                column_blocks: column_blocks as u32,
                unused: 0,
            }),
            bindings,
        });
        if !is_direct {
            let out = Sink { buffer: out, dtype: DType::F32, offset, stride: m.k };
            plan.push(sum_scratch(
                terms,
                Route { slots: all.slots, ..route.shared() },
                spec.inputs,
                out,
                target,
            )?);
        }
    }
    Ok(())
}

/// A block sums all of an expert's pairs. If that leaves the GPU idle, as a router's gate or an
/// adapter would, blocks take parts of them, which are then added in order.
pub(in crate::gpu::plan) fn of_weights(
    plan: &mut Plan,
    spec: &WeightGradientSpec,
    out: Buffer,
    target: &Target,
) -> Result<()> {
    let (route, n, k) = (route_of(&spec.pairs)?, spec.n, spec.k);
    let (pairs, experts) = (route.pairs(), route.experts);
    let (row_blocks, column_blocks) = (n.div_ceil(TILE_ROWS), k.div_ceil(TILE_COLUMNS));
    let blocks = experts * row_blocks * column_blocks;
    let room = BLOCKS_TO_FILL * target.multiprocessors as usize;
    let parts = (room / blocks).min(pairs / experts / PART_PAIRS).max(1);

    let mut groups = Buffer::Absent;
    if let Some(ids) = route.ids {
        groups = plan.scratch((4 * (experts + 1) + pairs) * WORD);
        // Tiles that are taller than the batch: each expert gets exactly one.
        plan.push(group_pairs(route, ids, (pairs + 1, experts + 1), false, groups, target)?);
    }
    let (sums, dtype) = match parts {
        1 => (out, spec.out_dtype),
        _ => (plan.scratch(experts * n * parts * k * WORD), DType::F32),
    };
    plan.push(Launch {
        kernel: Kernel::new(&GRADIENT, "all", "weight_gradient"),
        grid: [blocks * parts, 1, 1],
        threads: Target::TILE_THREADS,
        shared_bytes: TILE_SHARED_BYTES,
        args: Args::new(&WeightGradientArgs {
            route: route.for_device()?,
            grads: inputs(&spec.grads, 0)?,
            xs: inputs(&spec.xs, 0)?,
            scale_offset: spec.scale.as_ref().map_or(0, |scale| scale.offset as u64),
            pairs: check_size("slots in all", pairs)?,
            n: check_size("rows", n)?,
            k: check_size("columns", k)?,
            parts: parts as u32,
            row_blocks: row_blocks as u32,
            column_blocks: column_blocks as u32,
            has_scale: spec.scale.is_some().into(),
            out_dtype: dtype_code(dtype),
        }),
        bindings: vec![
            Binding::Read(groups),
            Binding::rows(&spec.grads.rows),
            Binding::rows(&spec.xs.rows),
            Binding::optional(spec.scale.as_ref()),
            Binding::Write(sums),
        ],
    });
    if parts > 1 {
        let out = Sink { buffer: out, dtype: spec.out_dtype, offset: 0, stride: k };
        plan.push(sum_scratch(
            sums,
            Route { tokens: experts * n, slots: parts, ..route.shared() },
            1,
            out,
            target,
        )?);
    }
    Ok(())
}

pub(in crate::gpu::plan) fn slot_sum(
    spec: &SlotSumSpec,
    out: Buffer,
    target: &Target,
) -> Result<Launch> {
    let route = Route { weights: spec.weights.as_ref(), ..route_of(&spec.pairs)? };
    let out = Sink { buffer: out, dtype: spec.out_dtype, offset: 0, stride: spec.width };
    sum_pairs(&Source::operand(&spec.terms, 0, route.slots), route, 1, out, target)
}

/// [`sum_pairs`] of the F32 rows that fill `buffer`.
fn sum_scratch(
    buffer: Buffer,
    route: Route,
    per_token: usize,
    out: Sink,
    target: &Target,
) -> Result<Launch> {
    let terms = Sink { buffer, dtype: DType::F32, offset: 0, stride: out.stride };
    sum_pairs(&terms.source(route.tokens, route.slots), route, per_token, out, target)
}

/// Sums each token's slots into `per_token` rows, which are as wide as their stride.
fn sum_pairs(
    terms: &Source,
    route: Route,
    per_token: usize,
    out: Sink,
    target: &Target,
) -> Result<Launch> {
    let (rows, threads) = (route.tokens * per_token, target.threads(SUM_THREADS));
    Ok(Launch {
        kernel: Kernel::new(&GRADIENT, "all", "sum_pairs"),
        grid: [(rows * out.stride.div_ceil(8)).div_ceil(threads), 1, 1],
        threads: threads as u32,
        shared_bytes: 0,
        args: Args::new(&SumPairsArgs {
            route: route.for_device()?,
            terms: DeviceRows::new(&terms.rows)?,
            rows: rows as u64,
            out_offset: out.offset as u64,
            per_token: check_size("inputs for a token", per_token)?,
            width: check_size("columns", out.stride)?,
            out_dtype: dtype_code(out.dtype),
            unused: 0,
        }),
        bindings: vec![
            Binding::Read(terms.buffer),
            Binding::optional(route.ids),
            Binding::optional(route.weights),
            Binding::Write(out.buffer),
        ],
    })
}
