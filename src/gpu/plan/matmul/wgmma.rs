//! The launch of Hopper's tiles: how `kernels/cuda/wgmma/rings.h` divides shared memory.

use super::operands::{PAIR_BYTES, TileArgs};
use crate::format::{Format, assert_quantised};
use crate::gpu::plan::args::device_struct;
use crate::gpu::plan::{Args, Kernel, Launch, Target, WARP};
use crate::gpu::sources::{WGMMA, has_wgmma_unit};

/// The most pairs, and the rows of weights, in a job.
pub(super) const HEIGHT: usize = 144;
pub(super) const WIDTH: usize = 256;

const STEP: usize = 64;
const INPUT_STAGE_BYTES: usize = HEIGHT * STEP * 2;
const FEWEST_INPUT_STAGES: usize = 4;
const MOST_STAGES: usize = 8;
/// The padding, three jobs, and two signals for each stage of three rings.
const FIXED_BYTES: usize = 1024 + 3 * (16 + HEIGHT * PAIR_BYTES) + 3 * MOST_STAGES * 16;

/// A stage of weights has a step's columns, or one block's if that is longer.
const fn weight_stage_bytes(format: Format) -> usize {
    WIDTH * format.row_bytes(STEP.next_multiple_of(format.block_len()))
}

assert_quantised!(
    |format| !has_wgmma_unit(format)
        || FIXED_BYTES + FEWEST_INPUT_STAGES * INPUT_STAGE_BYTES + 2 * weight_stage_bytes(format)
            <= Target::H100.max_shared_bytes as usize,
    "two stages of weights fit shared memory",
);

device_struct! {
    struct WgmmaArgs {
        tiles: TileArgs,
        blocks: u32,
        input_stages: u32,
        weight_stages: u32,
        weight_stage_bytes: u32,
    }
}

/// A block for each multiprocessor, with as many stages as fit.
pub(super) fn launch(format: Format, tiles: TileArgs, jobs: usize, target: &Target) -> Launch {
    let blocks = jobs.min(target.multiprocessors as usize);
    let stage_bytes = weight_stage_bytes(format);
    let room = target.max_shared_bytes as usize - FIXED_BYTES;
    let weights = ((room - FEWEST_INPUT_STAGES * INPUT_STAGE_BYTES) / stage_bytes).min(MOST_STAGES);
    let inputs = ((room - weights * stage_bytes) / INPUT_STAGE_BYTES).min(MOST_STAGES);
    Launch {
        kernel: Kernel::new(&WGMMA, format.identifier(), "tile_wgmma"),
        grid: [blocks, 1, 1],
        threads: 16 * WARP,
        shared_bytes: (FIXED_BYTES + weights * stage_bytes + inputs * INPUT_STAGE_BYTES) as u32,
        args: Args::new(&WgmmaArgs {
            tiles,
            blocks: blocks as u32,
            input_stages: inputs as u32,
            weight_stages: weights as u32,
            weight_stage_bytes: stage_bytes as u32,
        }),
        bindings: Vec::new(),
    }
}
