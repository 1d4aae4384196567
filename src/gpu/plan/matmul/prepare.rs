//! Converts activations to what tensor cores take.

use candle_core::{DType, Result};

use super::operands::{Inputs, Route, Sink, Source};
use super::tiles::{INT8_RECORD_BYTES, INT8_STEP, Tiles};
use crate::gpu::plan::args::device_struct;
use crate::gpu::plan::{Args, Binding, Buffer, Kernel, Launch, Target, WARP};
use crate::gpu::sources::MMA;
use crate::spec::Matrices;

/// The launch bounds of `prepare_half`, whose warps each take a row, and of `prepare_int8`, whose
/// warps share one.
const HALF_WARPS: usize = 4;
const INT8_WARPS: usize = 8;
const FLOAT: usize = size_of::<f32>();

device_struct! {
    struct PrepareArgs {
        xs: Inputs,
        stride: u64,
        factor_offset: u64,
        rows: u32,
        used: u32,
        k: u32,
        unused: u32,
    }
}

/// The most scratch that one row of input takes on its way to `m`.
pub(super) fn prepared_bytes(m: &Matrices, target: &Target) -> usize {
    TileEncoding::for_tiles(Tiles::for_matrices(m, target))
        .map_or(0, |encoding| encoding.row_bytes(m.k) + FLOAT)
}

/// How tensor cores take activations.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TileEncoding {
    Half(DType),
    Int8,
}

impl TileEncoding {
    pub fn for_tiles(tiles: Tiles) -> Option<Self> {
        match tiles {
            Tiles::Plain | Tiles::Narrow | Tiles::Simdgroup => None,
            Tiles::Wgmma(format) => Some(Self::Half(format.dtype().unwrap_or(DType::BF16))),
            Tiles::Half(dtype) => Some(Self::Half(dtype)),
            Tiles::Int8(_) => Some(Self::Int8),
        }
    }

    fn row_bytes(self, k: usize) -> usize {
        match self {
            Self::Half(_) => 2 * k,
            // Each record is followed by room for its residual.
            Self::Int8 => k.div_ceil(INT8_STEP) * 2 * INT8_RECORD_BYTES,
        }
    }

    /// The launch that converts the rows of `k` that `route` takes from `xs`, into a buffer of the
    /// bytes that `scratch` is asked for.
    pub fn prepare(
        self,
        xs: &Source,
        route: Route,
        k: usize,
        scratch: impl FnOnce(usize) -> Buffer,
    ) -> Result<(Launch, Prepared)> {
        let used = xs.per_token.min(route.slots);
        let (rows, row_bytes) = (route.tokens * used, self.row_bytes(k));
        let (variant, name, dtype) = match self {
            Self::Half(dtype) => (dtype.as_str(), "prepare_half", dtype),
            Self::Int8 => ("int8", "prepare_int8", DType::F32),
        };
        let (blocks, warps, shared_bytes) = match self {
            Self::Half(_) => (rows.div_ceil(HALF_WARPS), HALF_WARPS, 0),
            Self::Int8 => (rows, k.div_ceil(INT8_STEP).min(INT8_WARPS), 2 * INT8_WARPS * FLOAT),
        };
        let factor_offset = (dtype == DType::F16).then_some(rows * row_bytes / FLOAT);
        let buffer = scratch(rows * (row_bytes + factor_offset.map_or(0, |_| FLOAT)));
        let launch = Launch {
            kernel: Kernel::new(&MMA, variant, name),
            grid: [blocks, 1, 1],
            threads: warps as u32 * WARP,
            shared_bytes: shared_bytes as u32,
            args: Args::new(&PrepareArgs {
                xs: xs.inputs()?,
                stride: row_bytes as u64,
                factor_offset: factor_offset.unwrap_or(0) as u64,
                rows: rows as u32,
                used: used as u32,
                k: k as u32,
                unused: 0,
            }),
            bindings: vec![Binding::Read(xs.buffer), Binding::Write(buffer)],
        };
        let sink = Sink { buffer, dtype, offset: 0, stride: row_bytes / dtype.size_in_bytes() };
        Ok((launch, Prepared { source: sink.source(route.tokens, used), factor_offset }))
    }
}

/// Activations as a tile kernel reads them.
#[derive(Clone)]
pub(super) struct Prepared {
    pub source: Source,
    /// The first of the floats in the same buffer that scale its rows.
    pub factor_offset: Option<usize>,
}
