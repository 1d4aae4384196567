//! The header of one GGUF file. Every count is checked against a limit and against the bytes that
//! are left before anything is allocated for it.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;

use candle_core::quantized::gguf_file::Value;
use candle_core::{Result, bail};

use super::whole_number;
use crate::format::Format;
use crate::load::within;
use crate::spec::checked_shape;

const MAX_TENSORS: usize = 1 << 20;
const MAX_KEYS: usize = 1 << 16;
/// In all arrays together. The largest vocabularies, with their merges, have a third as many.
const MAX_VALUES: usize = 1 << 22;
const MAX_NAME_BYTES: usize = (1 << 16) - 1;
/// Some files hold a whole `tokenizer.json` in one string.
const MAX_STRING_BYTES: usize = 1 << 26;
const MAX_NESTING: usize = 8;
const MAX_RANK: usize = 4;
const DEFAULT_ALIGNMENT: usize = 32;

/// The fewest bytes that a value of each type takes, by the type's number.
const VALUE_BYTES: [usize; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

pub(super) struct TensorInfo {
    /// Outermost first, as in candle.
    pub dims: Vec<usize>,
    pub type_id: u32,
    /// Within the file. Empty if the type is no `Format`, nor I32.
    pub bytes: Range<usize>,
}

/// GGUF's number for I32, in which DeepSeek-V4 has its table of experts by token id.
pub(super) const I32_TYPE: u32 = 26;

pub(super) struct Header {
    pub metadata: HashMap<String, Value>,
    pub tensors: Vec<(String, TensorInfo)>,
}

struct Reader<R> {
    file: R,
    file_len: usize,
    position: usize,
    values_left: usize,
}

impl<R: Read> Reader<R> {
    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        if out.len() > self.file_len - self.position {
            bail!("the file is cut off: it ends at byte {}, inside the header", self.file_len)
        }
        self.position += out.len();
        Ok(self.file.read_exact(out)?)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// Too large a size saturates, and so fails the check that follows.
    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.bytes()?)).unwrap_or(usize::MAX))
    }

    /// A number of things that take at least `bytes_each`.
    fn count(&mut self, what: &str, limit: usize, bytes_each: usize) -> Result<usize> {
        let count = self.size()?;
        if count > limit {
            bail!("the file is corrupt: it claims {count} {what}, above the limit of {limit}")
        }
        let left = self.file_len - self.position;
        if count > left / bytes_each {
            bail!("the file is cut off or corrupt: {count} {what} do not fit in {left} bytes")
        }
        Ok(count)
    }

    /// Old vocabularies hold tokens that are not UTF-8.
    fn string(&mut self, limit: usize) -> Result<String> {
        let mut bytes = vec![0; self.count("bytes of a string", limit, 1)?];
        self.fill(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value_type(&mut self) -> Result<usize> {
        match self.u32()? as usize {
            id if id < VALUE_BYTES.len() => Ok(id),
            id => bail!("the file is corrupt: unknown value type {id}"),
        }
    }

    fn value(&mut self, value_type: usize, depth: usize) -> Result<Value> {
        Ok(match value_type {
            0 => Value::U8(u8::from_le_bytes(self.bytes()?)),
            1 => Value::I8(i8::from_le_bytes(self.bytes()?)),
            2 => Value::U16(u16::from_le_bytes(self.bytes()?)),
            3 => Value::I16(i16::from_le_bytes(self.bytes()?)),
            4 => Value::U32(self.u32()?),
            5 => Value::I32(i32::from_le_bytes(self.bytes()?)),
            6 => Value::F32(f32::from_le_bytes(self.bytes()?)),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.string(MAX_STRING_BYTES)?),
            9 => Value::Array(self.array(depth)?),
            10 => Value::U64(u64::from_le_bytes(self.bytes()?)),
            11 => Value::I64(i64::from_le_bytes(self.bytes()?)),
            _ => Value::F64(f64::from_le_bytes(self.bytes()?)),
        })
    }

    fn array(&mut self, depth: usize) -> Result<Vec<Value>> {
        if depth == MAX_NESTING {
            bail!("the file is corrupt: arrays nest deeper than the limit of {MAX_NESTING}")
        }
        let value_type = self.value_type()?;
        let len = self.count("array entries", self.values_left, VALUE_BYTES[value_type])?;
        self.values_left -= len;
        let mut values = Vec::with_capacity(len);
        for _ in 0..len {
            values.push(self.value(value_type, depth + 1)?);
        }
        Ok(values)
    }

    /// Its bytes count from the start of the data.
    fn entry(&mut self) -> Result<TensorInfo> {
        let rank = self.u32()? as usize;
        if rank > MAX_RANK {
            bail!("the file is corrupt: {rank} dimensions, above the limit of {MAX_RANK}")
        }
        let mut dims = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        dims.reverse();
        let len = checked_shape("the file is corrupt", &dims)?.elem_count();
        let (type_id, offset) = (self.u32()?, self.size()?);
        let size = match Format::from_gguf_type(type_id) {
            Some(format) if !dims.last().unwrap_or(&1).is_multiple_of(format.block_len()) => {
                bail!("the file is corrupt: rows of shape {dims:?} are not whole {format} blocks")
            }
            Some(format) => format.row_bytes(len),
            None if type_id == I32_TYPE => len.saturating_mul(size_of::<i32>()),
            None => 0,
        };
        Ok(TensorInfo { dims, type_id, bytes: offset..offset.saturating_add(size) })
    }
}

impl Header {
    pub fn parse(file: impl Read, file_len: usize) -> Result<Self> {
        let mut reader = Reader { file, file_len, position: 0, values_left: MAX_VALUES };
        let start = &mut [0; 4][..file_len.min(4)];
        reader.fill(start)?;
        if !b"GGUF".starts_with(start) {
            bail!("not a GGUF file: expected the magic \"GGUF\", got \"{}\"", start.escape_ascii())
        }
        match reader.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 1..=3) => {
                bail!("big-endian files are not supported")
            }
            version => bail!("expected GGUF version 2 or 3, got {version}"),
        }
        let tensor_count = reader.count("tensors", MAX_TENSORS, 24)?;
        let key_count = reader.count("metadata keys", MAX_KEYS, 13)?;

        let mut metadata = HashMap::new();
        for _ in 0..key_count {
            let key = reader.string(MAX_NAME_BYTES)?;
            let value = reader.value_type().and_then(|value_type| reader.value(value_type, 0));
            let value = within(format_args!("key {key:.80}"), value)?;
            if metadata.contains_key(&key) {
                bail!("the file is corrupt: key {key:.80} occurs twice")
            }
            metadata.insert(key, value);
        }
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            let name = reader.string(MAX_NAME_BYTES)?;
            let entry = within(format_args!("tensor {name:.80}"), reader.entry())?;
            tensors.push((name, entry));
        }
        let mut header = Self { metadata, tensors };
        header.place_tensors(reader.position, file_len)?;
        Ok(header)
    }

    /// Makes the tensors' ranges count from the start of the file, and checks them.
    fn place_tensors(&mut self, header_len: usize, file_len: usize) -> Result<()> {
        let alignment = match self.metadata.get("general.alignment").map(whole_number) {
            None => DEFAULT_ALIGNMENT,
            Some(Some(alignment)) if alignment.is_power_of_two() => alignment,
            Some(_) => bail!("the file is corrupt: general.alignment is no power of two"),
        };
        let data = header_len.next_multiple_of(alignment);
        self.tensors.sort_by_key(|(_, entry)| (entry.bytes.start, entry.bytes.end));
        let mut previous_end = data;
        for (name, TensorInfo { bytes, .. }) in &mut self.tensors {
            *bytes = bytes.start.saturating_add(data)..bytes.end.saturating_add(data);
            if bytes.end > file_len {
                bail!(
                    "the file is cut off or corrupt: it has {file_len} bytes, but tensor {name:.80} ends at {}",
                    bytes.end
                )
            }
            if !bytes.start.is_multiple_of(alignment) {
                bail!("the file is corrupt: tensor {name:.80} is not aligned to {alignment} bytes")
            }
            if bytes.start < previous_end {
                bail!("the file is corrupt: tensor {name:.80} overlaps the one before it")
            }
            previous_end = bytes.end;
        }
        Ok(())
    }
}
