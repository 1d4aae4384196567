//! The tensors of a model's GGUF or safetensors files, by name.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{Result, bail};

use super::stored::Data;
use super::{DataFile, Role, Source, StoredTensor, StoredType};

/// What a header says about one tensor. Its bytes lie within the file.
pub(in crate::load) struct Entry {
    pub file: Arc<DataFile>,
    pub start: usize,
    /// Outermost first, as in candle.
    pub dims: Vec<usize>,
    /// The name of the type, if it is one that cannot be read.
    pub stored_type: std::result::Result<StoredType, String>,
}

pub(in crate::load) struct TensorFiles {
    /// What the user opened.
    path: PathBuf,
    entries: BTreeMap<String, Entry>,
}

impl TensorFiles {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), entries: BTreeMap::new() }
    }

    pub fn insert(&mut self, name: String, entry: Entry) -> Result<()> {
        if self.contains(&name) {
            bail!("the file is corrupt: tensor {name:.80} occurs twice")
        }
        self.entries.insert(name, entry);
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// In alphabetical order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        match self.entries.get(name) {
            Some(entry) => Ok(entry),
            None => bail!("missing tensor {name} in {}", self.path.display()),
        }
    }

    pub fn dims(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.entry(name)?.dims)
    }

    /// The tensor `name`, in its own shape.
    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'static>> {
        let Entry { file, start, dims, stored_type } = self.entry(name)?;
        let stored_type = match stored_type {
            Ok(stored_type) => *stored_type,
            Err(other) => bail!("tensor {name} has type {other}, which is not supported"),
        };
        let data = Data::File(file.clone(), *start);
        Ok(StoredTensor { name: name.to_owned(), dims: dims.clone(), stored_type, data })
    }
}

impl Source for TensorFiles {
    fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    fn names_under(&self, prefix: &str) -> Option<Vec<&str>> {
        let later = self.entries.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let names = later.map(|(name, _)| name.as_str());
        Some(names.take_while(|name| name.starts_with(prefix)).collect())
    }

    /// Converters differ over dimensions of size 1, so those do not count.
    fn open(&self, name: &str, shapes: &[&[usize]], _: Role) -> Result<StoredTensor<'_>> {
        let stored = self.tensor(name)?;
        let sizes = |dims: &[usize]| dims.iter().copied().filter(|&n| n != 1).collect::<Vec<_>>();
        let fits = |dims: &&&[usize]| {
            sizes(dims) == sizes(&stored.dims)
                && dims.last().unwrap_or(&1).is_multiple_of(stored.stored_type.block_len())
        };
        let is_exact = |dims: &&&[usize]| **dims == stored.dims && fits(dims);
        match shapes.iter().find(is_exact).or_else(|| shapes.iter().find(fits)) {
            Some(dims) => Ok(StoredTensor { dims: dims.to_vec(), ..stored }),
            None => bail!("expected {name} of shape {:?}, got {:?}", shapes[0], stored.dims),
        }
    }

    fn casts(&self) -> bool {
        false
    }
}
