//! Tensors with a number for each block of a matrix's weights: scales and biases.

use candle_core::{DType, Result, bail};
use half::{bf16, f16};

use super::{Request, open_as};
use crate::format::decode::decode;
use crate::load::source::{Role, Source, StoredTensor, StoredType};
use crate::memory;

const EXPONENT_BIAS: f64 = 127.0;
/// The byte after it stands for NaN.
const MAX_EXPONENT: u8 = 254;
/// As exponents, numbers up to this would leave nothing of the weights. As factors they are common.
const MAX_WHOLE_FACTOR: f32 = 64.0;

/// How a matrix `[N, K]` is divided among the numbers of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The rows and the columns that share a number.
    pub block: (usize, usize),
    /// From one block's number to that of the next block down, and of the next across.
    steps: (usize, usize),
}

impl Tiling {
    /// With the shape of one matrix's numbers. `block` is the upright matrix's, even if the numbers
    /// are stored `transposed`.
    pub fn new(request: Request, block: (usize, usize), transposed: bool) -> ([usize; 2], Self) {
        let block = (block.0.min(request.n).max(1), block.1.min(request.k).max(1));
        let (down, across) = (request.n.div_ceil(block.0), request.k.div_ceil(block.1));
        match transposed {
            true => ([across, down], Self { block, steps: (1, down) }),
            false => ([down, across], Self { block, steps: (across, 1) }),
        }
    }

    /// The shapes in which one number for each whole matrix is stored.
    pub fn whole(request: Request) -> impl Iterator<Item = (Vec<usize>, Self)> + use<> {
        let tiling = Self::new(request, (request.n, request.k), false).1;
        let own = [&[][..], &[1], &[1, 1]].map(|dims| request.shape(dims));
        own.into_iter().chain([vec![], vec![1]]).map(move |dims| (dims, tiling))
    }
}

/// The numbers of one matrix.
pub(super) struct Grid<T> {
    pub values: Vec<T>,
    pub tiling: Tiling,
}

impl<T: Copy> Grid<T> {
    /// The number for each column of `row`.
    pub fn row(&self, row: usize) -> impl Fn(usize) -> T {
        let Tiling { block: (rows, columns), steps: (down, across) } = self.tiling;
        let values = &self.values[row / rows * down..];
        move |column| values[column / columns * across]
    }
}

/// The numbers of a matrix or of a stack.
pub(super) struct Scales<'a> {
    pub stored: StoredTensor<'a>,
    pub tiling: Tiling,
    /// Otherwise all matrices have the same numbers.
    is_stack: bool,
    /// A scale that is stored in a byte is an exponent.
    pub are_exponents: bool,
}

impl<'a> Scales<'a> {
    /// The tensor `name`, in one of `shapes`.
    pub fn open(
        source: &'a dyn Source,
        name: &str,
        shapes: impl IntoIterator<Item = (Vec<usize>, Tiling)>,
        request: Request,
    ) -> Result<Self> {
        let (stored, tiling) = open_as(source, name, shapes, Role::Scales)?;
        stored.refuse_variable()?;
        let is_stack = request.count.is_some() && stored.dims.first() == request.count.as_ref();
        let are_exponents =
            matches!(stored.stored_type, StoredType::Other(DType::U8 | DType::F8E8M0));
        Ok(Self { stored, tiling, is_stack, are_exponents })
    }

    /// A `VarBuilder` casts U8 to floats. This takes floats that could all be such bytes for exponents.
    pub fn allow_cast_exponents(mut self) -> Result<Self> {
        if self.stored.tensor().is_some() && !self.are_exponents {
            let is_exponent = |&x: &f32| f32::from((x as u8).min(MAX_EXPONENT)) == x;
            let values = self.numbers(None)?;
            self.are_exponents =
                values.iter().all(is_exponent) && values.iter().any(|&x| x > MAX_WHOLE_FACTOR);
        }
        Ok(self)
    }

    /// As they are stored, for one entry of the first dimension or for all.
    fn numbers(&self, entry: Option<usize>) -> Result<Vec<f32>> {
        let bytes = self.stored.read_entry(entry)?;
        Ok(match self.stored.stored_type {
            StoredType::Format(format) => {
                let mut values = memory::zeroed(bytes.len() / format.block_bytes())?;
                decode(format, &bytes, &mut values);
                values
            }
            StoredType::Other(DType::F64) => {
                bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect()
            }
            StoredType::Other(DType::U8 | DType::F8E8M0) => {
                bytes.into_iter().map(f32::from).collect()
            }
            other => {
                bail!("expected {} to hold floats or exponents, got {other}", self.stored.name)
            }
        })
    }

    /// Those of matrix `index`, as factors.
    pub fn grid(&self, index: usize) -> Result<Grid<f32>> {
        let values = match self.are_exponents {
            true => {
                let powers: [f32; 256] =
                    std::array::from_fn(|byte| (byte as f64 - EXPONENT_BIAS).exp2() as f32);
                self.exponents(index)?
                    .values
                    .iter()
                    .map(|&byte| powers[usize::from(byte)])
                    .collect()
            }
            false => self.numbers(self.is_stack.then_some(index))?,
        };
        Ok(Grid { values, tiling: self.tiling })
    }

    /// Those of matrix `index`, which must be powers of two, as their exponents.
    pub fn exponents(&self, index: usize) -> Result<Grid<u8>> {
        let (numbers, name) = (self.numbers(self.is_stack.then_some(index))?, &self.stored.name);
        let values: Vec<_> = if self.are_exponents {
            numbers.iter().map(|&number| number as u8).collect()
        } else if let Some(other) =
            numbers.iter().find(|x| x.to_bits() & !f32::INFINITY.to_bits() != 0)
        {
            bail!("expected powers of two in {name}, the scales of MXFP4, got {other}")
        } else {
            numbers.iter().map(|number| (number.to_bits() >> 23) as u8).collect()
        };
        if values.iter().any(|&exponent| exponent > MAX_EXPONENT) {
            bail!("expected exponents up to {MAX_EXPONENT} in {name}, got 255, which is NaN")
        }
        Ok(Grid { values, tiling: self.tiling })
    }
}

/// The one type that `all` are stored in, or else F32. A `VarBuilder` has cast them to F32, so there
/// it is the first type that holds every value exactly.
pub(super) fn common_type(source: &dyn Source, all: &[&Scales]) -> Result<DType> {
    let mut types = vec![DType::BF16, DType::F16];
    for scales in all {
        if scales.are_exponents {
            bail!(
                "expected {} to hold floats, got {}",
                scales.stored.name,
                scales.stored.stored_type
            )
        }
        if source.casts() {
            let values = scales.numbers(None)?;
            types.retain(|&dtype| match dtype {
                DType::BF16 => values.iter().all(|&x| bf16::from_f32(x).to_f32() == x),
                _ => values.iter().all(|&x| f16::from_f32(x).to_f32() == x),
            });
        } else {
            types.retain(|&dtype| StoredType::of(dtype) == scales.stored.stored_type);
        }
    }
    Ok(types.first().copied().unwrap_or(DType::F32))
}
