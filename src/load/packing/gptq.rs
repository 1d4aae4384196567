//! GPTQ and AWQ. Both store a matrix transposed, as `qweight`, with `scales` `[groups, N]` and with
//! `qzeros` packed along N. GPTQ packs `qweight` along K, and AWQ along N.

use candle_core::{DType, Result, bail};

use super::integers::{Offsets, Reader, WORD_BITS, WORD_BYTES, check_words, code_at, words};
use super::parts::{Part, Parts};
use super::rows::{self, Rows};
use super::scales::{Grid, Tiling};
use super::{Encoding, Packed, Request, open_as};
use crate::load::source::{Role, TensorFiles};

pub(super) const GPTQ: &str = "GPTQ";
pub(super) const AWQ: &str = "AWQ";

/// How `qzeros` holds the zero points.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::load) enum ZeroPoints {
    Plain,
    /// GPTQ's first format has each less one, and so no room for 0. Tools differ over what they store then.
    LessOne,
    /// GPTQModel subtracts those ones from a whole word, so a 0 borrows from its neighbour.
    Borrowing,
}

/// Whether it is AWQ, and how it has its zero points.
fn tool(parts: &Parts) -> Result<(bool, ZeroPoints)> {
    match *parts.encoding {
        Encoding::Awq => Ok((true, ZeroPoints::Plain)),
        Encoding::Gptq(zero_points) => Ok((false, zero_points)),
        _ => bail!(
            "found {}, but the config has no quantization_config for awq or gptq",
            parts.name(if parts.has(Part::QWeight) { Part::QWeight } else { Part::QZeros })
        ),
    }
}

pub(super) fn dims(files: &TensorFiles, parts: &Parts) -> Result<Vec<usize>> {
    let (is_awq, _) = tool(parts)?;
    let dims = |part| files.dims(&parts.name(part));
    match (dims(Part::QWeight)?, dims(Part::Scales)?, dims(Part::QZeros)?) {
        ([lead @ .., rows, _], [.., n], [.., zero_words @ (1..)]) => {
            let k = if is_awq { *rows } else { rows.saturating_mul(n.div_ceil(*zero_words)) };
            Ok([lead, &[*n, k]].concat())
        }
        _ => bail!("expected the qweight, scales and qzeros of {} to be matrices", parts.matrix),
    }
}

/// Where AWQ puts `column` among a row's codes. A word has its even columns first.
fn awq_place(column: usize, bits: usize) -> usize {
    let per_word = WORD_BITS / bits;
    column - column % per_word + column % 2 * (per_word / 2) + column % per_word / 2
}

pub(super) fn open<'a>(parts: &mut Parts<'a, '_>, request: Request) -> Result<Packed<'a>> {
    let ((is_awq, zero_points), Request { n, k, .. }) = (tool(parts)?, request);
    let reader = Reader { tool: if is_awq { AWQ } else { GPTQ }, source: parts.source, request };
    let dims = move |bits| if is_awq { [k, words(n, bits)] } else { [words(k, bits), n] };
    let (codes, bits) = reader.codes(&parts.take(Part::QWeight)?, DType::I32, dims)?;
    let scales = reader.scales(&parts.take(Part::Scales)?, true)?;
    reader.check_order(parts.take_if_present(Part::GroupIndex), &scales, "desc_act")?;

    let ([groups, _], tiling) = Tiling::new(request, (1, scales.tiling.block.1), true);
    let (shape, role) = ([(request.shape(&[groups, words(n, bits)]), ())], Role::Codes(DType::I32));
    let (zeros, ()) = open_as(parts.source, &parts.take(Part::QZeros)?, shape, role)?;
    check_words(&zeros)?;
    let is_stack = request.count.is_some();
    let zeros = move |index| {
        let mut bytes = zeros.read_entry(is_stack.then_some(index))?;
        if zero_points != ZeroPoints::Plain {
            let ones = u32::MAX / ((1 << bits) - 1);
            for word in bytes.as_chunks_mut().0 {
                *word = u32::from_le_bytes(*word).wrapping_add(ones).to_le_bytes();
            }
        }
        let places: Vec<_> =
            (0..n).map(|row| if is_awq { awq_place(row, bits) } else { row }).collect();
        let groups = bytes.chunks(words(n, bits) * WORD_BYTES);
        let stored =
            groups.flat_map(|group| places.iter().map(|&place| code_at(group, bits, place)));
        let values: Vec<_> = stored.collect();
        if zero_points == ZeroPoints::LessOne && values.contains(&0) {
            bail!(
                "{} has a zero point that GPTQ's first format cannot hold, and that tools read differently: \
                 use a checkpoint from GPTQModel, or in the format gptq_v2",
                zeros.name
            )
        }
        Ok(Grid { values, tiling })
    };
    let codes = move |index| {
        let [rows, columns] = dims(bits);
        let words = rows::codes(&codes, index, (columns, rows), WORD_BYTES, true)?;
        Ok(if is_awq { Box::new(AwqCodes { words, bits, k }) } else { words })
    };
    reader.packed((codes, bits), scales, Offsets::Zeros(Box::new(zeros)))
}

struct AwqCodes {
    /// Each row has a word for each column, with the codes of several rows of the matrix.
    words: Box<dyn Rows>,
    bits: usize,
    k: usize,
}

impl Rows for AwqCodes {
    fn read(&self, (first, step): (usize, usize), out: &mut [u8]) -> Result<()> {
        let Self { bits, k, .. } = *self;
        let (per_word, row_bytes) = (WORD_BITS / bits, k * bits / 8);
        let (start, last) =
            (first / per_word, (first + (out.len() / row_bytes - 1) * step) / per_word);
        let words = self.words.to_vec((start, 1), (last + 1 - start) * k * WORD_BYTES)?;
        for (row, out) in (first..).step_by(step).zip(out.chunks_mut(row_bytes)) {
            let words = &words.as_chunks().0[(row / per_word - start) * k..][..k];
            let shift = awq_place(row % per_word, bits) * bits;
            let code = |word: [u8; WORD_BYTES]| (u32::from_le_bytes(word) >> shift) as u8;
            match bits {
                8 => out.iter_mut().zip(words).for_each(|(out, &word)| *out = code(word)),
                _ => {
                    for (out, &[low, high]) in out.iter_mut().zip(words.as_chunks().0) {
                        *out = code(low) & 15 | code(high) << 4;
                    }
                }
            }
        }
        Ok(())
    }
}
