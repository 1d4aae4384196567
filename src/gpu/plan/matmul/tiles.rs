//! The kinds of tiled kernel: which suits a set of matrices, and what each needs.

use candle_core::DType;

use super::operands::{PAIR_BYTES, TileArgs, is_aligned};
use super::wgmma;
use crate::format::{Format, assert_quantised};
use crate::gpu::plan::{Args, Kernel, Launch, Target};
use crate::gpu::sources::{Dialect, MMA, SIMDGROUP, TILES, has_wgmma_unit};
use crate::spec::{Matrices, MulMatIdSpec};

/// The columns that the int8 kernels stage at once, and the bytes of as many prepared activations.
pub(super) const INT8_STEP: usize = 256;
pub(super) const INT8_RECORD_BYTES: usize = 384;
/// What every card from sm_80 on allows a block. Two such blocks fit an H100's multiprocessor.
const MAX_SHARED_BYTES: usize = 99 << 10;
const MMA_WIDTH: usize = 128;
const INT8_HEIGHTS: [usize; 3] = [16, 32, 64];

const fn int8_stages_bytes(format: Format, height: usize) -> usize {
    2 * (height * INT8_RECORD_BYTES + MMA_WIDTH * format.row_bytes(INT8_STEP))
}

assert_quantised!(
    |format| INT8_STEP.is_multiple_of(format.block_len())
        && INT8_HEIGHTS[0] * PAIR_BYTES + int8_stages_bytes(format, INT8_HEIGHTS[0])
            <= MAX_SHARED_BYTES,
    "an int8 tile stages whole blocks, and the smallest fits shared memory",
);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tiles {
    /// Scalar arithmetic on floats.
    Plain,
    /// Small tiles of scalar arithmetic, for aligned dense operands that would give few others.
    Narrow,
    /// Metal's simdgroup matrices of floats.
    Simdgroup,
    /// Tensor cores on F16 or BF16.
    Half(DType),
    /// Tensor cores on this format's codes and 8-bit activations.
    Int8(Format),
    /// Hopper's warpgroup products. Quantised weights are decoded to BF16 on the way.
    Wgmma(Format),
}

impl Tiles {
    /// Gate and up can share a launch exactly if they get equal answers.
    pub fn for_matrices(m: &Matrices, target: &Target) -> Self {
        match m.format.dtype() {
            _ if target.plain => Self::Plain,
            _ if target.dialect == Dialect::Metal => Self::Simdgroup,
            _ if target.compute_capability < 80 || m.exact || m.k == 0 => Self::Plain,
            Some(dtype) if dtype == DType::F32 || !is_aligned(m) => Self::Plain,
            _ if target.hopper && has_wgmma_unit(m.format) => Self::Wgmma(m.format),
            Some(dtype) => Self::Half(dtype),
            None if m.format.is_float8() => Self::Plain,
            None => Self::Int8(m.format),
        }
    }

    /// For a `mul_mat_id` of its own, which may be a projection with few rows.
    pub fn for_product(spec: &MulMatIdSpec, target: &Target) -> Self {
        let (m, kind) = (&spec.weights, Self::for_matrices(&spec.weights, target));
        let blocks = spec.tokens.div_ceil(32).saturating_mul(m.n.div_ceil(kind.width()));
        let narrow = matches!(kind, Self::Plain | Self::Simdgroup)
            && !target.plain
            && spec.ids.is_none()
            && m.format.is_dense()
            && is_aligned(m)
            && spec.xs.is_aligned(16)
            && blocks < 2 * target.multiprocessors as usize;
        if narrow { Self::Narrow } else { kind }
    }

    /// The rows of weights in a tile.
    pub fn width(self) -> usize {
        match self {
            Self::Plain | Self::Simdgroup => 64,
            Self::Narrow => 16,
            Self::Half(_) | Self::Int8(_) => MMA_WIDTH,
            Self::Wgmma(_) => wgmma::WIDTH,
        }
    }

    /// The pairs in a tile: the fewest that hold an average expert's, or the most that fit.
    pub fn height(self, pairs: usize, experts: usize, target: &Target) -> usize {
        let heights: &[usize] = match self {
            Self::Plain | Self::Simdgroup => &[32],
            Self::Half(_) => &[32, 64, 128],
            Self::Int8(_) => &INT8_HEIGHTS,
            Self::Narrow => &[16],
            Self::Wgmma(_) => &[wgmma::HEIGHT],
        };
        let room = MAX_SHARED_BYTES.min(target.max_shared_bytes as usize);
        let average = pairs.div_ceil(experts.max(1));
        heights[1..].iter().fold(heights[0], |height, &taller| {
            if height < average && self.shared_bytes(taller) <= room { taller } else { height }
        })
    }

    /// The pairs, then the stages, whose place the sums take at the end.
    fn shared_bytes(self, height: usize) -> usize {
        let width = self.width();
        let stages = match self {
            Self::Plain | Self::Simdgroup => (32 * (width + 4) + height * 36) * size_of::<f32>(),
            Self::Narrow | Self::Wgmma(_) => 0,
            Self::Half(_) => 3 * (width + height) * 128,
            Self::Int8(format) => int8_stages_bytes(format, height),
        };
        height * PAIR_BYTES + stages.max(height * (width + 4) * size_of::<f32>())
    }

    /// The launch for `blocks` tiles of weights and pairs, without its bindings.
    pub fn launch(self, args: TileArgs, blocks: usize, target: &Target) -> Launch {
        let height = args.height as usize;
        let kernel = match self {
            Self::Plain => Kernel::new(&TILES, "all", "tile_plain"),
            Self::Narrow => Kernel::new(&TILES, "all", "tile_narrow"),
            Self::Simdgroup => Kernel::new(&SIMDGROUP, "all", "tile_simdgroup"),
            Self::Half(dtype) => Kernel::new(&MMA, dtype.as_str(), format!("tile_half_{height}")),
            Self::Int8(_) => Kernel::new(&MMA, "int8", format!("tile_int8_{height}")),
            Self::Wgmma(format) => return wgmma::launch(format, args, blocks, target),
        };
        Launch {
            kernel,
            grid: [blocks, 1, 1],
            threads: Target::TILE_THREADS,
            shared_bytes: self.shared_bytes(height) as u32,
            args: Args::new(&args),
            bindings: Vec::new(),
        }
    }
}
