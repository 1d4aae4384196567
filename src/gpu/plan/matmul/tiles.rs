//! The kinds of tiled kernel: which suits a set of matrices, and what each needs.

use candle_core::DType;

use super::operands::is_aligned;
use crate::format::Format;
use crate::gpu::family::{Dialect, MMA, SIMDGROUP, TILES};
use crate::gpu::plan::{Kernel, Target};
use crate::spec::Matrices;

/// The columns that the int8 kernels stage at once, and the bytes of as many prepared activations.
pub(super) const INT8_STEP: usize = 256;
pub(super) const INT8_RECORD_BYTES: usize = 384;
/// The size of a `TilePair`.
const PAIR_BYTES: usize = 16;
/// What every card from sm_80 on allows a block. Two such blocks fit an H100's multiprocessor.
const MAX_SHARED_BYTES: usize = 99 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tiles {
    /// Scalar arithmetic on floats.
    Plain,
    /// Metal's simdgroup matrices of floats.
    Simdgroup,
    /// Tensor cores on F16 or BF16.
    Half(DType),
    /// Tensor cores on this format's codes and 8-bit activations.
    Int8(Format),
}

impl Tiles {
    /// Gate and up can share a launch exactly if they get equal answers.
    pub fn for_matrices(m: &Matrices, target: &Target) -> Self {
        match m.format.dtype() {
            _ if target.plain => Self::Plain,
            _ if target.dialect == Dialect::Metal => Self::Simdgroup,
            _ if target.compute_capability < 80 || m.exact || m.k == 0 => Self::Plain,
            Some(dtype @ (DType::F16 | DType::BF16)) if is_aligned(m) => Self::Half(dtype),
            Some(_) => Self::Plain,
            None => Self::Int8(m.format),
        }
    }

    /// The rows of weights in a tile.
    pub fn width(self) -> usize {
        match self {
            Self::Plain | Self::Simdgroup => 64,
            Self::Half(_) | Self::Int8(_) => 128,
        }
    }

    /// The pairs in a tile: the fewest that hold an average expert's, or the most that fit.
    pub fn height(self, pairs: usize, experts: usize, target: &Target) -> usize {
        let heights: &[usize] = match self {
            Self::Plain | Self::Simdgroup => &[32],
            Self::Half(_) => &[32, 64, 128],
            Self::Int8(_) => &[16, 32, 64],
        };
        let room = MAX_SHARED_BYTES.min(target.max_shared_bytes as usize);
        let average = pairs.div_ceil(experts.max(1));
        heights[1..].iter().fold(heights[0], |height, &taller| {
            if height < average && self.shared_bytes(taller) <= room { taller } else { height }
        })
    }

    /// The pairs, then the stages, whose place the sums take at the end.
    pub fn shared_bytes(self, height: usize) -> usize {
        let width = self.width();
        let stages = match self {
            Self::Plain | Self::Simdgroup => (32 * (width + 4) + height * 36) * size_of::<f32>(),
            Self::Half(_) => 3 * (width + height) * 128,
            Self::Int8(format) => {
                2 * (height * INT8_RECORD_BYTES + width * format.row_bytes(INT8_STEP))
            }
        };
        height * PAIR_BYTES + stages.max(height * (width + 4) * size_of::<f32>())
    }

    pub fn kernel(self, height: usize) -> Kernel {
        match self {
            Self::Plain => Kernel::new(&TILES, "all", "tile_plain"),
            Self::Simdgroup => Kernel::new(&SIMDGROUP, "all", "tile_simdgroup"),
            Self::Half(dtype) => Kernel::new(&MMA, dtype.as_str(), format!("tile_half_{height}")),
            Self::Int8(_) => Kernel::new(&MMA, "int8", format!("tile_int8_{height}")),
        }
    }
}
