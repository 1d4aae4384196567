//! A file that any number of threads read at positions of their own. It is never mapped, so a file
//! that shrinks gives an error and not a signal.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use candle_core::{Result, bail};

/// How the text starts that git leaves in place of a large file.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

#[derive(Debug)]
pub(in crate::load) struct DataFile {
    file: File,
    path: PathBuf,
    len: usize,
}

impl DataFile {
    /// Its errors leave the path to the caller.
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for a writer.
        let metadata = path.metadata()?;
        if !metadata.is_file() {
            bail!("expected a file")
        }
        let (file, len) = (File::open(path)?, usize::try_from(metadata.len())?);
        let (file, mut start) = (Self { file, path: path.to_owned(), len }, [0; LFS_POINTER.len()]);
        if file.read_exact_at(0, &mut start).is_ok() && start == LFS_POINTER {
            bail!("this is a Git LFS pointer, not the file itself: fetch that with `git lfs pull`")
        }
        Ok(file)
    }

    /// In bytes, when the file was opened.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The file from its first byte on, for a header or a text.
    pub fn stream(&self) -> impl Read {
        BufReader::new(Stream { file: &self.file, position: 0 })
    }

    fn read_exact_at(&self, position: usize, out: &mut [u8]) -> io::Result<()> {
        Stream { file: &self.file, position: position as u64 }.read_exact(out)
    }

    /// Fills `out` with bytes that the file had when it was opened.
    pub fn read(&self, position: usize, out: &mut [u8]) -> Result<()> {
        let path = self.path.display();
        match self.read_exact_at(position, out) {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("{path}: the file has been cut off since it was opened")
            }
            Err(error) => bail!("{path}: {error}"),
        }
    }
}

struct Stream<'a> {
    file: &'a File,
    position: u64,
}

impl Read for Stream<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let len = std::os::unix::fs::FileExt::read_at(self.file, out, self.position)?;
        #[cfg(windows)]
        let len = std::os::windows::fs::FileExt::seek_read(self.file, out, self.position)?;
        self.position += len as u64;
        Ok(len)
    }
}
