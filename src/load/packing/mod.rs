//! How a tool packs a matrix into tensors, whatever the model's family. Each packing gives the
//! matrix's rows in a [`Format`].

mod fp8;
mod mxfp4;

use candle_core::{DType, Result, Tensor, bail};

use super::source::{Bytes, Role, Source, StoredType, TensorFiles};
use crate::format::Format;

pub(super) use fp8::missing_scales;

/// How the config says that matrices are quantised. Any of them may still be plain floats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Encoding {
    Floats,
    /// E4M3, with a factor in `NAME_scale_inv` for each block of this size.
    Fp8 {
        rows: usize,
        columns: usize,
        /// `scale_fmt` is `ue8m0`, so the factors may be stored as their exponents.
        may_store_exponents: bool,
    },
    /// gpt-oss's `NAME_blocks` and `NAME_scales`.
    Mxfp4,
}

/// One matrix, which any thread may read.
pub(super) trait Rows: Send + Sync {
    /// Fills `out` with whole rows in GGUF's byte layout: row `first`, `first + step` and so on.
    fn read(&self, first_and_step: (usize, usize), out: &mut [u8]) -> Result<()>;
}

type MatrixAt<'a> = Box<dyn Fn(usize) -> Result<Box<dyn Rows>> + 'a>;

/// A matrix, or a stack of them.
pub(super) struct Packed<'a> {
    /// Which of the shapes that were asked for it has.
    pub dims: Vec<usize>,
    /// What its rows come in.
    pub format: Format,
    /// The `VarBuilder`'s tensor, if it is plain floats.
    pub tensor: Option<Tensor>,
    /// The matrix with this index; 0 if there is no stack.
    pub matrix: MatrixAt<'a>,
}

/// How the names end of the tensors that a packing has in place of a matrix, or beside it.
const ENDINGS: [&str; 3] = [fp8::SCALES, mxfp4::CODES, mxfp4::SCALES];

/// Each name that the matrix `name`, or a part of it, may have.
pub(super) fn spellings(name: &str) -> impl Iterator<Item = String> + use<> {
    let name = name.to_owned();
    [""].into_iter().chain(ENDINGS).map(move |ending| format!("{name}{ending}"))
}

/// The matrix that the tensor `name` is a part of, if its name says that it is one.
pub(super) fn matrix_of(name: &str) -> Option<&str> {
    ENDINGS.iter().find_map(|ending| name.strip_suffix(ending))
}

/// Whether `source` has the matrix `name`, or any part of it, in any packing.
pub(super) fn contains(source: &dyn Source, name: &str) -> bool {
    spellings(name).any(|name| source.contains(&name))
}

/// Whether other tensors are needed to read the matrix `name`.
pub(super) fn is_packed(source: &dyn Source, name: &str) -> Result<bool> {
    refuse_other_packings(source, name)?;
    Ok(spellings(name).skip(1).any(|name| source.contains(&name)))
}

/// The shape of the tensor `name`, however it is packed.
pub(super) fn dims(files: &TensorFiles, name: &str) -> Result<Vec<usize>> {
    match mxfp4::find(files, name) {
        Some(_) => mxfp4::dims(files, name),
        None => Ok(files.dims(name)?.to_vec()),
    }
}

/// A tool may declare its quantisation outside `config.json`, so that only the tensors beside `name`
/// show it. Read alone, the weights would be plausible, wrong floats.
fn refuse_other_packings(source: &dyn Source, name: &str) -> Result<()> {
    let beside = ["_scale", "_weight_scale", "_weight_scale_inv", "_packed"];
    let mut others: Vec<_> = beside.iter().map(|end| format!("{name}{end}")).collect();
    if let Some(module) = name.strip_suffix(".weight") {
        others.extend(["qweight", "scales"].map(|leaf| format!("{module}.{leaf}")));
    }
    match others.iter().find(|other| source.contains(other)) {
        Some(other) => {
            bail!(
                "found {other}: this quantisation is not supported, only fp8 with {name}_scale_inv"
            )
        }
        None => Ok(()),
    }
}

/// The matrix or the stack `name`, in one of `shapes`. MXFP4 is never transposed, so it has the shape
/// `upright`. `role` is that of plain floats.
pub(super) fn open<'a>(
    source: &'a dyn Source,
    encoding: Encoding,
    name: &str,
    (shapes, upright): (&[&[usize]], &[usize]),
    role: Role,
) -> Result<Packed<'a>> {
    refuse_other_packings(source, name)?;
    let is_scaled = source.contains(&format!("{name}{}", fp8::SCALES));
    if let Some(found) = mxfp4::find(source, name) {
        if is_scaled || source.contains(name) {
            bail!("found {found} beside {name}, which is packed in another way")
        }
        return mxfp4::open(source, name, upright);
    }
    if is_scaled {
        return fp8::open(source, encoding, name, shapes);
    }
    let stored = source.open(name, shapes, role)?;
    let format = match stored.stored_type {
        StoredType::Format(format) => format,
        StoredType::Other(DType::F8E4M3) => return Err(missing_scales(name)),
        other => bail!("expected {name} in F32, F16, BF16 or FP8, got {other}"),
    };
    let (dims, tensor) = (stored.dims.clone(), stored.tensor().cloned());
    let (n, k) = (dims[dims.len() - 2], dims[dims.len() - 1]);
    let matrix = move |index| {
        Ok(Box::new(Plain { bytes: stored.matrix(index)?, row_bytes: format.row_bytes(k) }) as _)
    };
    let packed = Packed { dims, format, tensor, matrix: Box::new(matrix) };
    if source.casts() && matches!(encoding, Encoding::Fp8 { .. }) {
        fp8::refuse_if_cast(name, &packed, (n, k))?;
    }
    Ok(packed)
}

/// A matrix that is stored in a [`Format`].
struct Plain {
    bytes: Bytes,
    row_bytes: usize,
}

impl Rows for Plain {
    fn read(&self, first_and_step: (usize, usize), out: &mut [u8]) -> Result<()> {
        self.bytes.read_rows(self.row_bytes, first_and_step, out)
    }
}
