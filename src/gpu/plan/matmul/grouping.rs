//! Cuts a batch into chunks, and sorts a chunk's pairs by expert. See `kernels/shared/matmul/grouping.h`.

use candle_core::{Result, bail};

use super::operands::{DeviceRoute, Route};
use crate::gpu::plan::args::device_struct;
use crate::gpu::plan::{Args, Binding, Buffer, Kernel, Launch, Target, WARP};
use crate::gpu::sources::TILES;
use crate::spec::Rows;

/// Bounds a chunk's grids, and the ids that each block of the grouping kernel reads.
const MAX_CHUNK_PAIRS: usize = 1 << 18;
/// More than any output that fits a GPU needs; a broadcast input can ask for more.
const MAX_CHUNKS: usize = 1 << 16;
/// A pair's place in the order, and its share of the table of tiles.
pub(super) const GROUPING_BYTES: usize = 5;

device_struct! {
    struct GroupArgs {
        route: DeviceRoute,
        pairs: u32,
        height: u32,
        tiles: u32,
        even: u32,
    }
}

/// The first token and the length of each chunk, as even as can be.
pub(super) fn chunks(
    route: Route,
    token_bytes: usize,
    target: &Target,
) -> Result<Vec<(usize, usize)>> {
    let fit = target.max_scratch_bytes / token_bytes.max(1);
    let count = route.tokens.div_ceil(fit.min(MAX_CHUNK_PAIRS / route.slots.max(1)).max(1));
    if count > MAX_CHUNKS {
        bail!(
            "the call is too large for this GPU: {} tokens of {} slots",
            route.tokens,
            route.slots
        )
    }
    let len = route.tokens.div_ceil(count);
    Ok((0..route.tokens).step_by(len).map(|first| (first, len.min(route.tokens - first))).collect())
}

/// Fills `groups` with a table of `tiles` tiles of `height` pairs. The order of an expert's pairs
/// depends only on the ids, which keeps the sums of the weights' gradient the same on every run.
/// If `even`, an expert's tiles are of like size, and not full but for the last.
pub(super) fn group_pairs(
    route: Route,
    ids: &Rows,
    (height, tiles): (usize, usize),
    even: bool,
    groups: Buffer,
    target: &Target,
) -> Result<Launch> {
    let pairs = route.pairs();
    let warps = pairs.div_ceil(4 * WARP as usize).min(target.warps(16)) as u32;
    Ok(Launch {
        kernel: Kernel::new(&TILES, "all", "group_pairs"),
        grid: [route.experts + 1, 1, 1],
        threads: warps * WARP,
        shared_bytes: 2 * warps * size_of::<u32>() as u32,
        args: Args::new(&GroupArgs {
            route: route.for_device()?,
            pairs: pairs as u32,
            height: height as u32,
            tiles: tiles as u32,
            even: even.into(),
        }),
        bindings: vec![Binding::rows(ids), Binding::Write(groups)],
    })
}
