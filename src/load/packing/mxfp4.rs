//! gpt-oss's MXFP4 matrices, which keep their codes and their scales in separate tensors.

use candle_core::{DType, Result, bail};

use super::{Packed, Rows};
use crate::format::Format;
use crate::load::source::{Bytes, Role, Source, StoredType, TensorFiles};
use crate::memory;

pub(super) const CODES: &str = "_blocks";
pub(super) const SCALES: &str = "_scales";
const FORMAT: Format = Format::MXFP4;
/// Of one block.
const CODE_BYTES: usize = FORMAT.block_len() / 2;

/// A tensor which shows that `name` is packed in this way.
pub(super) fn find(source: &dyn Source, name: &str) -> Option<String> {
    [CODES, SCALES]
        .map(|ending| format!("{name}{ending}"))
        .into_iter()
        .find(|name| source.contains(name))
}

/// `[E, N, K]`.
pub(super) fn dims(files: &TensorFiles, name: &str) -> Result<Vec<usize>> {
    match *files.dims(&format!("{name}{SCALES}"))? {
        [count, n, blocks] => Ok(vec![count, n, blocks.saturating_mul(FORMAT.block_len())]),
        ref dims => bail!("expected {name}{SCALES} of shape [E, N, blocks], got {dims:?}"),
    }
}

pub(super) fn open<'a>(source: &'a dyn Source, name: &str, dims: &[usize]) -> Result<Packed<'a>> {
    let &[count, n, k] = dims else {
        bail!("expected {name} to be a stack of experts, as it is MXFP4")
    };
    FORMAT.check_row_len(name, k)?;
    let row_blocks = k / FORMAT.block_len();
    let open = |name: String, dims: &[usize]| {
        let stored = source.open(&name, &[dims], Role::Bytes)?;
        match stored.stored_type {
            StoredType::Other(DType::U8 | DType::F8E8M0) => Ok(stored),
            other => bail!("expected {name} in U8, got {other}"),
        }
    };
    let codes = open(format!("{name}{CODES}"), &[count, n, row_blocks, CODE_BYTES])?;
    let scales = open(format!("{name}{SCALES}"), &[count, n, row_blocks])?;
    let matrix = move |index| {
        let (codes, scales) = (codes.matrix(index)?, scales.matrix(index)?);
        Ok(Box::new(Mxfp4Matrix { codes, scales, row_blocks }) as _)
    };
    Ok(Packed { dims: dims.to_vec(), format: FORMAT, tensor: None, matrix: Box::new(matrix) })
}

struct Mxfp4Matrix {
    codes: Bytes,
    scales: Bytes,
    row_blocks: usize,
}

impl Rows for Mxfp4Matrix {
    fn read(&self, rows: (usize, usize), out: &mut [u8]) -> Result<()> {
        let blocks = out.as_chunks_mut().0;
        let mut codes = memory::zeroed(blocks.len() * CODE_BYTES)?;
        let mut scales = memory::zeroed(blocks.len())?;
        self.codes.read_rows(self.row_blocks * CODE_BYTES, rows, &mut codes)?;
        self.scales.read_rows(self.row_blocks, rows, &mut scales)?;
        for ((block, codes), scale) in blocks.iter_mut().zip(codes.as_chunks().0).zip(scales) {
            repack(scale, codes, block);
        }
        Ok(())
    }
}

/// The checkpoint's byte `j` holds weights `2j` and `2j + 1`. GGUF's, after the scale, holds
/// weights `j` and `j + 16`.
fn repack(scale: u8, codes: &[u8; CODE_BYTES], block: &mut [u8; FORMAT.block_bytes()]) {
    block[0] = scale;
    for j in 0..8 {
        let (low, high) = (codes[j], codes[j + 8]);
        block[1 + 2 * j] = (low & 0x0f) | (high << 4);
        block[2 + 2 * j] = (low >> 4) | (high & 0xf0);
    }
}
