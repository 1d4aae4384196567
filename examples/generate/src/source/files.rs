//! A checkpoint's files, in a folder or on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

pub enum Files {
    Folder(PathBuf),
    Hub(HFRepositorySync<RepoTypeModel>),
}

impl Files {
    /// A model's own folder, or its `models--…` folder in the hub's cache.
    pub fn folder(path: &Path) -> Result<Self> {
        let own = Self::Folder(path.to_owned());
        let revision = own.read("refs/main")?;
        Ok(revision
            .map_or(own, |revision| Self::Folder(path.join("snapshots").join(revision.trim()))))
    }

    pub fn hub(owner: &str, name: &str) -> Result<Self> {
        Ok(Self::Hub(HFClientSync::new()?.model(owner, name)))
    }

    /// The path of one of `names`: the first that is on disk, or else the first that the hub has.
    pub fn find(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        let repo = match self {
            Self::Folder(folder) => {
                return Ok(names.iter().map(|name| folder.join(name)).find(|path| path.is_file()));
            }
            Self::Hub(repo) => repo,
        };
        let cached =
            |name: &&str| repo.download_file().filename(*name).local_files_only(true).send();
        let cached = names.iter().find_map(|name| cached(name).ok());
        if cached.is_some() || offline() {
            return Ok(cached);
        }
        for &name in names {
            let style =
                ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
            let bar = ProgressBar::no_length().with_style(style).with_message(name.to_owned());
            let path = repo.download_file().filename(name).progress(Download(bar.clone())).send();
            bar.finish_and_clear();
            match path {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. }) => {}
                // The hub answers for a model that does not exist as for a private one.
                Err(HFError::AuthRequired { .. } | HFError::RepoNotFound { .. }) => {
                    bail!("the hub has no such model, or it needs a token in HF_TOKEN")
                }
                Err(error) => bail!("cannot download {name}: {error}"),
            }
        }
        Ok(None)
    }

    /// As [`find`](Self::find), for a file that must exist.
    pub fn require(&self, names: &[&str]) -> Result<PathBuf> {
        self.find(names)?.ok_or_else(|| match self {
            Self::Hub(_) if offline() => {
                anyhow!("{} is not in the cache, and HF_HUB_OFFLINE is set", names[0])
            }
            _ => anyhow!("found no {}", names.join(" or ")),
        })
    }

    /// The text of a file, if there is one.
    pub fn read(&self, name: &str) -> Result<Option<String>> {
        self.find(&[name])?.map(read).transpose()
    }
}

/// A text file, less any byte-order mark.
pub fn read(path: PathBuf) -> Result<String> {
    let text = std::fs::read_to_string(&path);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn offline() -> bool {
    let set = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
    std::env::var("HF_HUB_OFFLINE").is_ok_and(set)
}

struct Download(ProgressBar);

impl ProgressHandler for Download {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let (done, total) = match event {
            DownloadEvent::Progress { files } if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        self.0.set_length(total);
        self.0.set_position(done);
    }
}
