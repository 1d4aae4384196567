//! Finds the tiny models, and downloads the real one. `parallel`'s tests use this too.

use std::sync::LazyLock;

use anyhow::Result;
use candle_core::Device;
use generate::{DEFAULT_MODEL, source};
use libtest_mimic::{Completion, Trial};

pub fn fixture(name: &str) -> String {
    format!("{}/../../tests/fixtures/generate/{name}", env!("CARGO_MANIFEST_DIR"))
}

static DOWNLOAD: LazyLock<Result<(), String>> = LazyLock::new(|| {
    let download = || {
        let source = source::open(DEFAULT_MODEL)?;
        source.vocabulary()?;
        source.chat_template()?;
        source.weights(None, &Device::Cpu).map(drop)
    };
    download().map_err(|error| format!("{error:#}"))
});

pub fn download() -> Result<(), String> {
    DOWNLOAD.clone()
}

pub fn variable(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|_| format!("{name} is not set"))
}

/// A test that is ignored, with the reason, if what it `needs` cannot be had.
pub fn real_trial<T: 'static>(
    name: &str,
    needs: fn() -> Result<T, String>,
    test: fn(T) -> Result<()>,
) -> Trial {
    Trial::ignorable_test(format!("real::{name}"), move || {
        let found =
            if cfg!(debug_assertions) { Err("too slow without --release".into()) } else { needs() };
        match found {
            Ok(found) => test(found).map_err(|error| format!("{error:#}"))?,
            Err(reason) if variable("CANDLE_MOE_NO_SKIP").as_deref() == Ok("1") => Err(reason)?,
            Err(reason) => return Ok(Completion::ignored_with(reason)),
        }
        Ok(Completion::Completed)
    })
}
