//! Memory-mapped GGUF files. candle's reader refuses a whole file for one tensor of a type that it
//! lacks, MXFP4 among them, and reads no split files.

mod header;
mod parts;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::quantized::{QTensor, ggml_file::qtensor_from_ggml, gguf_file::Value};
use candle_core::{Device, Result, Tensor, bail};
use memmap2::Mmap;

use self::header::Entry;
use self::parts::open_parts;
use super::within;
use crate::cpu::dequantize;
use crate::format::Format;
use crate::memory;
use crate::spec::checked_shape;
use crate::weights::{ExpertWeights, WeightsWriter};

/// The GGUF types that are no [`Format`], so that errors can name them.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 17] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"),
    (21, "IQ3_S"), (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (40, "NVFP4"),
];

/// A memory-mapped GGUF model, whole or split. Clones share the mapping.
///
/// Tensors are copied out as they are asked for, and outlive the `Gguf`. As with any mapping, the
/// files must not change while it is open.
///
/// ```no_run
/// use candle_moe_ops::{Gguf, MoeLayer};
/// let file = Gguf::open("model-00001-of-00003.gguf")?;
/// let layer = MoeLayer::from_gguf(&file, 0, &candle_core::Device::Cpu)?;
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Gguf(Arc<Contents>);

struct Contents {
    path: PathBuf,
    parts: Vec<Mmap>,
    metadata: HashMap<String, Value>,
    /// Each with the number of its part.
    tensors: HashMap<String, (usize, Entry)>,
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gguf")
            .field("path", &self.0.path)
            .field("parts", &self.0.parts.len())
            .field("keys", &self.0.metadata.len())
            .field("tensors", &self.0.tensors.len())
            .finish()
    }
}

/// A value of any integer type that is not negative.
pub(super) fn whole_number(value: &Value) -> Option<usize> {
    match *value {
        Value::U8(number) => Some(number.into()),
        Value::U16(number) => Some(number.into()),
        Value::U32(number) => number.try_into().ok(),
        Value::U64(number) => number.try_into().ok(),
        Value::I8(number) => number.try_into().ok(),
        Value::I16(number) => number.try_into().ok(),
        Value::I32(number) => number.try_into().ok(),
        Value::I64(number) => number.try_into().ok(),
        _ => None,
    }
}

impl Contents {
    fn open(path: &Path) -> Result<Self> {
        let (mut parts, mut metadata, mut tensors) = (Vec::new(), None, HashMap::new());
        for (map, header) in open_parts(path)? {
            metadata.get_or_insert(header.metadata);
            for (name, entry) in header.tensors {
                if tensors.contains_key(&name) {
                    bail!("{}: the file is corrupt: tensor {name:.80} occurs twice", path.display())
                }
                tensors.insert(name, (parts.len(), entry));
            }
            parts.push(map);
        }
        let metadata = metadata.unwrap_or_default();
        let stated = metadata.get("split.tensors.count").and_then(whole_number);
        if let Some(stated) = stated.filter(|&stated| parts.len() > 1 && stated != tensors.len()) {
            let (path, found) = (path.display(), tensors.len());
            bail!("{path}: split.tensors.count is {stated}, but the parts hold {found} tensors")
        }
        Ok(Self { path: path.to_owned(), parts, metadata, tensors })
    }
}

impl Gguf {
    /// Maps the file at `path` and reads its header. Any part of a split file, named
    /// `NAME-00002-of-00003.gguf`, opens all of them.
    ///
    /// # Errors
    /// If a part is missing, cut off, corrupt, big-endian or older than GGUF version 2, or passes a
    /// limit: 2^20 tensors, 2^16 keys, 2^22 array entries in all, arrays nested 8 deep, 64 MiB in a
    /// string, 65,535 bytes in a name.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Arc::new(within("Gguf::open", Contents::open(path.as_ref()))?)))
    }

    /// The value of a key such as `"general.architecture"`.
    pub fn metadata(&self, key: &str) -> Option<&Value> {
        self.0.metadata.get(key)
    }

    /// Whether there is a tensor `name`, of whatever type.
    pub fn contains(&self, name: &str) -> bool {
        self.0.tensors.contains_key(name)
    }

    /// The tensor `name` `[E, N, K]`, or `[N, K]` for E = 1, in the format that it is stored in.
    ///
    /// # Errors
    /// If it is missing, has another rank, or has a type that is no [`Format`].
    pub fn experts(&self, name: &str, device: &Device) -> Result<ExpertWeights> {
        Ok(within("Gguf::experts", self.stack([name.to_owned()], None, device))?.0)
    }

    /// The tensor `name`, dequantised to F32, with its outermost dimension first.
    ///
    /// # Errors
    /// If it is missing, or has a type that is no [`Format`].
    pub fn tensor(&self, name: &str, device: &Device) -> Result<Tensor> {
        let (format, dims, bytes) = within("Gguf::tensor", self.stored(name))?;
        Tensor::from_vec(dequantize(format, bytes)?, dims, device)
    }

    /// The tensor `name` as candle's own quantised tensor, for a `QMatMul`.
    ///
    /// # Errors
    /// If it is missing, or candle lacks its type. [`Gguf::experts`] and [`Gguf::tensor`] also read
    /// IQ4_NL, IQ4_XS and MXFP4.
    pub fn qtensor(&self, name: &str, device: &Device) -> Result<QTensor> {
        let op = "Gguf::qtensor";
        let (format, dims, mut bytes) = within(op, self.stored(name))?;
        let Some(dtype) = format.ggml_dtype() else {
            bail!("{op}: tensor {name} is {format}, which a QTensor cannot hold; use Gguf::experts")
        };
        // candle reads blocks in place, and a file may be aligned to less than they need.
        let mut aligned: Vec<u32>;
        if !bytes.as_ptr().cast::<u32>().is_aligned() {
            aligned = memory::zeroed(bytes.len().div_ceil(4))?;
            let copy = &mut bytemuck::cast_slice_mut(&mut aligned)[..bytes.len()];
            copy.copy_from_slice(bytes);
            bytes = copy;
        }
        within(format_args!("{op}: {name}"), qtensor_from_ggml(dtype, bytes, dims.to_vec(), device))
    }

    fn entry(&self, name: &str) -> Result<&(usize, Entry)> {
        match self.0.tensors.get(name) {
            Some(entry) => Ok(entry),
            None => bail!("missing tensor {name} in {}", self.0.path.display()),
        }
    }

    pub(super) fn dims(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.entry(name)?.1.dims)
    }

    fn stored(&self, name: &str) -> Result<(Format, &[usize], &[u8])> {
        let (part, Entry { dims, type_id, bytes }) = self.entry(name)?;
        if let Some(format) = Format::from_gguf_type(*type_id) {
            return Ok((format, dims, &self.0.parts[*part][bytes.clone()]));
        }
        match OTHER_TYPES.iter().find(|(id, _)| id == type_id) {
            Some((_, known)) => bail!("tensor {name} has type {known}, which is not supported"),
            None => bail!("tensor {name} has the unknown type {type_id}"),
        }
    }

    /// The matrices of all the tensors `names`, in order, or only those that are `held`, packed
    /// straight from the mapping; and how many the tensors have.
    pub(super) fn stack(
        &self,
        names: impl IntoIterator<Item = String>,
        held: Option<Range<usize>>,
        device: &Device,
    ) -> Result<(ExpertWeights, usize)> {
        let (mut pieces, mut shared, mut total) = (Vec::new(), None, 0);
        for name in names {
            let (format, dims, bytes) = self.stored(&name)?;
            let (count, n, k) = match *dims {
                [n, k] => (1, n, k),
                [count, n, k] | [1, count, n, k] => (count, n, k),
                _ => bail!("expected tensor {name} of shape [E, N, K] or [N, K], got {dims:?}"),
            };
            let first = *shared.get_or_insert((format, n, k));
            if first != (format, n, k) {
                bail!(
                    "expected tensor {name} to be {first:?} like the first, got {:?}",
                    (format, n, k)
                )
            }
            checked_shape(&name, &[total + count, n, k])?;
            pieces.push((total..total + count, bytes));
            total += count;
        }
        let Some((format, n, k)) = shared else { bail!("expected at least one tensor") };
        let held = held.map_or(0..total, |held| held.start..held.end.min(total));
        let mut writer = WeightsWriter::new("Gguf", format, (held.len(), n, k))?;
        let size = n * format.row_bytes(k);
        for (ids, bytes) in pieces {
            let wanted = ids.start.max(held.start)..ids.end.min(held.end);
            if !wanted.is_empty() {
                let bytes = &bytes[(wanted.start - ids.start) * size..][..wanted.len() * size];
                writer.write_bytes(wanted.start - held.start, bytes)?;
            }
        }
        Ok((writer.finish(device)?, total))
    }
}
