//! The safetensors files of a model's folder: one file, or shards with an index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;

use candle_core::{DType, Error, Result, bail};
use safetensors::tensor::{Dtype, Metadata};

use super::{DataFile, Entry, Source, StoredType, TensorFiles};
use crate::load::{read_text, within};
use crate::memory;
use crate::spec::checked_shape;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// As in transformers, a single file comes before an index.
pub(in crate::load) fn open_folder(folder: &Path) -> Result<TensorFiles> {
    let mut files = TensorFiles::new(folder);
    let (single, index) = (folder.join(SINGLE), folder.join(INDEX));
    // A link whose target is gone counts, so that the error names it.
    if single.symlink_metadata().is_ok() {
        within(single.display(), add_file(&mut files, &single, |_| true))?;
        return Ok(files);
    }
    if index.symlink_metadata().is_err() {
        bail!("{}: found neither {SINGLE} nor {INDEX}", folder.display())
    }
    let homes = within(index.display(), read_index(&index))?;
    for shard in homes.values().collect::<BTreeSet<_>>() {
        let path = folder.join(shard);
        if !path.exists() {
            bail!("{}: this shard is missing, but {INDEX} lists it", path.display())
        }
        let is_at_home = |name: &str| homes.get(name).is_none_or(|home| home == shard);
        within(path.display(), add_file(&mut files, &path, is_at_home))?;
    }
    if let Some((name, shard)) = homes.iter().find(|(name, _)| !files.contains(name)) {
        bail!(
            "{}: missing tensor {name:.80}, which {INDEX} puts here",
            folder.join(shard).display()
        )
    }
    Ok(files)
}

pub(in crate::load) fn open_file(path: &Path) -> Result<TensorFiles> {
    let mut files = TensorFiles::new(path);
    within(path.display(), add_file(&mut files, path, |_| true)).map(|()| files)
}

/// The file of each tensor.
fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    let index: serde_json::Value = match serde_json::from_str(&read_text(path)?) {
        Ok(index) => index,
        Err(error) => bail!("the file is cut off or is no JSON: {error}"),
    };
    let Some(map) = index.get("weight_map").and_then(|map| map.as_object()) else {
        bail!("expected an object under weight_map")
    };
    let is_inside = |file: &&str| {
        Path::new(file).components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir))
    };
    let homes = map.iter().map(|(name, file)| match file.as_str().filter(is_inside) {
        Some(file) => Ok((name.clone(), file.to_owned())),
        None => bail!("expected a file within the folder for {name:.80}, got {file}"),
    });
    homes.collect()
}

fn add_file(files: &mut TensorFiles, path: &Path, wants: impl Fn(&str) -> bool) -> Result<()> {
    let file = Arc::new(DataFile::open(path)?);
    let (header, data) = read_header(&file)?;
    for (name, info) in header.tensors().into_iter().filter(|(name, _)| wants(name)) {
        checked_shape(&name, &info.shape)?;
        let stored_type = match DType::try_from(info.dtype) {
            Ok(dtype) if info.dtype.bitsize() >= 8 => Ok(StoredType::of(dtype)),
            _ if info.dtype == Dtype::I8 => Ok(StoredType::I8),
            _ => Err(info.dtype.to_string()),
        };
        let (start, dims) = (data + info.data_offsets.0, info.shape.clone());
        files.insert(name, Entry { file: file.clone(), start, dims, stored_type })?;
    }
    Ok(())
}

/// The header, and the byte at which the data starts. The `safetensors` crate checks that the
/// tensors follow each other, each with the size of its shape.
fn read_header(file: &DataFile) -> Result<(Metadata, usize)> {
    let (mut stated, len) = ([0; 8], file.len());
    let check_reaches = |end: usize| {
        if len < end {
            bail!("the file is cut off: it has {len} bytes, and needs at least {end}")
        }
        Ok(())
    };
    check_reaches(stated.len())?;
    file.read(0, &mut stated)?;
    let header_bytes = match usize::try_from(u64::from_le_bytes(stated)) {
        Ok(bytes @ ..=MAX_HEADER_BYTES) => bytes,
        _ => bail!("not a safetensors file: it starts with \"{}\"", stated.escape_ascii()),
    };
    let data = stated.len() + header_bytes;
    check_reaches(data)?;
    let mut text = memory::zeroed(header_bytes)?;
    file.read(stated.len(), &mut text)?;
    let header: Metadata = within(
        "the file's safetensors header is corrupt",
        serde_json::from_slice(&text).map_err(Error::msg),
    )?;
    let end = data.saturating_add(header.data_len());
    check_reaches(end)?;
    if len > end {
        bail!("the file is corrupt: it has {len} bytes, but its last tensor ends at {end}")
    }
    Ok((header, data))
}
