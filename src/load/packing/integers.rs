//! What all packings of 4- and 8-bit integers share. Each row is cut into groups, which have a scale
//! and either a zero point or a bias.

use candle_core::{DType, Result, bail};

use super::rows::Rows;
use super::scales::{Grid, Scales, Tiling, common_type};
use super::{Packed, Request, open_as};
use crate::format::Format;
use crate::format::grouped::{self, Shift};
use crate::load::source::{Role, Source, StoredTensor, StoredType};
use crate::memory;

pub(super) const WORD_BITS: usize = 32;
pub(super) const WORD_BYTES: usize = WORD_BITS / 8;
/// The widths that tools write. Those after the first two are only told apart to name them in errors.
const WIDTHS: [usize; 8] = [4, 8, 2, 3, 5, 6, 7, 1];
/// The lengths of a group short of a whole row, the likeliest first. The last one is refused.
const GROUPS: [usize; 7] = [128, 64, 32, 256, 512, 1024, 16];

/// Refuses a width or a group's length that no format has. A `group` of `None` is a whole row.
pub(super) fn check_options(tool: &str, bits: usize, group: Option<usize>) -> Result<()> {
    if !WIDTHS[..2].contains(&bits) {
        bail!("{tool}'s weights of {bits} bits are not supported: expected 4 or 8 bits")
    }
    if let Some(group) = group.filter(|group| !GROUPS[..GROUPS.len() - 1].contains(group)) {
        bail!(
            "{tool}'s group_size {group} is not supported: expected a power of two from 32 to 1024, \
             or a whole row"
        )
    }
    Ok(())
}

/// The 32-bit words that `count` codes take.
pub(super) fn words(count: usize, bits: usize) -> usize {
    count.saturating_mul(bits).div_ceil(WORD_BITS)
}

/// Code `index` of codes that fill `bytes` from the low bits on.
pub(super) fn code_at(bytes: &[u8], bits: usize, index: usize) -> u8 {
    if bits == 8 { bytes[index] } else { bytes[index / 2] >> (index % 2 * 4) & 15 }
}

pub(super) fn check_words(stored: &StoredTensor) -> Result<()> {
    if !matches!(stored.stored_type, StoredType::Other(DType::I32 | DType::U32)) {
        bail!("expected {} in I32 or U32, got {}", stored.name, stored.stored_type)
    }
    Ok(())
}

/// One tool's tensors for one request.
#[derive(Clone, Copy)]
pub(super) struct Reader<'s, 'a> {
    pub tool: &'static str,
    pub source: &'s dyn Source,
    pub request: Request<'a>,
}

impl<'s> Reader<'s, '_> {
    /// The words `name`, and the bits of a code. `dims` gives one matrix's shape for a number of bits.
    pub fn codes(
        &self,
        name: &str,
        dtype: DType,
        dims: impl Fn(usize) -> [usize; 2],
    ) -> Result<(StoredTensor<'s>, usize)> {
        let shapes = WIDTHS.map(|bits| (self.request.shape(&dims(bits)), bits));
        let (codes, bits) = open_as(self.source, name, shapes, Role::Codes(dtype))?;
        check_words(&codes)?;
        crate::load::within(name, check_options(self.tool, bits, None))?;
        Ok((codes, bits))
    }

    /// The scales `name`, which are `[N, groups]` unless they are `transposed`.
    pub fn scales(&self, name: &str, transposed: bool) -> Result<Scales<'s>> {
        let request = self.request;
        let shapes = GROUPS.into_iter().chain([request.k]).map(|group| {
            let (dims, tiling) = Tiling::new(request, (1, group), transposed);
            (request.shape(&dims), tiling)
        });
        Scales::open(self.source, name, shapes.chain(Tiling::whole(request)), request)
    }

    /// Refuses a `g_idx` that does not put each column in the group that it lies in.
    pub fn check_order(&self, name: Option<String>, scales: &Scales, option: &str) -> Result<()> {
        let (Some(name), Request { k, .. }) = (name, self.request) else { return Ok(()) };
        let (shape, role) = ([(self.request.shape(&[k]), ())], Role::Codes(DType::I32));
        let (stored, ()) = open_as(self.source, &name, shape, role)?;
        check_words(&stored)?;
        let in_order = (0..k).map(|column| ((column / scales.tiling.block.1) as u32).to_le_bytes());
        let groups = stored.read()?;
        if groups.as_chunks().0.iter().zip(in_order.cycle()).any(|(found, own)| *found != own) {
            bail!("{name} reorders the columns: {}'s {option} is not supported", self.tool)
        }
        Ok(())
    }

    /// `codes` gives each matrix's rows of unsigned codes, which fill bytes from the low bits on.
    pub fn packed(
        &self,
        (codes, bits): (impl Fn(usize) -> Result<Box<dyn Rows>> + 's, usize),
        scales: Scales<'s>,
        offsets: Offsets<'s>,
    ) -> Result<Packed<'s>> {
        let (Request { k, transposed, has_wide_scales, .. }, tool) = (self.request, self.tool);
        let (name, group) = (&scales.stored.name, scales.tiling.block.1);
        if !transposed.contains(&false) {
            bail!("found {name}, but {tool}'s integers are not supported in a transposed stack")
        }
        let biases = if let Offsets::Biases(biases) = &offsets { Some(biases) } else { None };
        let dtype = common_type(self.source, &Vec::from_iter(biases.into_iter().chain([&scales])))?;
        let dtype = if has_wide_scales { DType::F32 } else { dtype };
        let Some(format) = grouped::for_integers(bits as u32, group, k, dtype, biases.is_some())
        else {
            bail!(
                "{name}: {tool}'s group_size {group} in rows of {k} is not supported: \
                 expected both to be multiples of 32"
            )
        };
        Ok(Packed::new(format, false, move |index| {
            let shifts = match &offsets {
                Offsets::Middle => Shifts::Zero(1 << (bits - 1)),
                Offsets::Zeros(zeros) => Shifts::Zeros(zeros(index)?),
                Offsets::Biases(biases) => Shifts::Biases(biases.grid(index)?),
            };
            let (codes, scales) = (codes(index)?, scales.grid(index)?);
            Ok(IntegerMatrix { codes, scales, shifts, format, bits, k })
        }))
    }
}

/// What moves a group's codes off zero.
pub(super) enum Offsets<'a> {
    /// The middle code stands for zero.
    Middle,
    /// For each matrix, the code that stands for zero in each group.
    Zeros(Box<dyn Fn(usize) -> Result<Grid<u8>> + 'a>),
    Biases(Scales<'a>),
}

/// The [`Offsets`] of one matrix.
enum Shifts {
    Zero(u8),
    Zeros(Grid<u8>),
    Biases(Grid<f32>),
}

struct IntegerMatrix {
    codes: Box<dyn Rows>,
    scales: Grid<f32>,
    shifts: Shifts,
    format: Format,
    bits: usize,
    k: usize,
}

impl Rows for IntegerMatrix {
    fn read(&self, (first, step): (usize, usize), out: &mut [u8]) -> Result<()> {
        let Self { format, bits, k, .. } = *self;
        let (row_bytes, len) = (format.row_bytes(k), format.block_len());
        let mut codes = self.codes.to_vec((first, step), out.len() / row_bytes * k * bits / 8)?;
        if bits == 4 {
            let pairs = std::mem::take(&mut codes);
            codes = memory::zeroed(2 * pairs.len())?;
            for (codes, pair) in codes.as_chunks_mut().0.iter_mut().zip(pairs) {
                *codes = [pair & 15, pair >> 4];
            }
        }
        for (index, (out, codes)) in out.chunks_mut(row_bytes).zip(codes.chunks(k)).enumerate() {
            let row = first + index * step;
            let scale = self.scales.row(row);
            let mut write = |shift: &dyn Fn(usize) -> Shift| {
                let blocks =
                    out.chunks_exact_mut(format.block_bytes()).zip(codes.chunks_exact(len));
                for (column, (out, codes)) in (0..).step_by(len).zip(blocks) {
                    grouped::write_integers(format, scale(column), shift(column), codes, out);
                }
            };
            match &self.shifts {
                Shifts::Zero(zero) => write(&|_| Shift::Zero(*zero)),
                Shifts::Zeros(zeros) => {
                    let zero = zeros.row(row);
                    write(&|column| Shift::Zero(zero(column)))
                }
                Shifts::Biases(biases) => {
                    let bias = biases.row(row);
                    write(&|column| Shift::Bias(bias(column)))
                }
            }
        }
        Ok(())
    }
}
