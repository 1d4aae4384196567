//! Finds and opens the files of a model, which may be split into numbered parts.

use std::path::Path;

use candle_core::{Result, bail};

use super::header::Header;
use super::whole_number;
use crate::load::source::DataFile;
use crate::load::within;

fn open_part(path: &Path) -> Result<(DataFile, Header)> {
    let open = || {
        let file = DataFile::open(path)?;
        let header = Header::parse(file.stream(), file.len())?;
        Ok((file, header))
    };
    within(path.display(), open())
}

/// The number of a part, from 0, and how many there are.
fn place_in_split(header: &Header) -> (usize, usize) {
    let number = |key| header.metadata.get(key).and_then(whole_number);
    (number("split.no").unwrap_or(0), number("split.count").unwrap_or(1).max(1))
}

/// Opens every part of the model that `path` is a part of, in order.
pub(super) fn open_parts(path: &Path) -> Result<Vec<(DataFile, Header)>> {
    let given = open_part(path)?;
    let (index, count) = place_in_split(&given.1);
    if count == 1 {
        return Ok(vec![given]);
    }
    let ending = |index: usize| format!("-{:05}-of-{count:05}.gguf", index.saturating_add(1));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some(stem) = name.strip_suffix(&ending(index)) else {
        bail!("{}: expected this part of a split file to end in {}", path.display(), ending(index))
    };
    let parts = (0..count).map(|index| {
        let path = path.with_file_name(format!("{stem}{}", ending(index)));
        let part = within(format_args!("part {} of {count}", index + 1), open_part(&path))?;
        if place_in_split(&part.1) != (index, count) {
            bail!("{}: its split.no and split.count disagree with its name", path.display())
        }
        Ok(part)
    });
    parts.collect()
}
