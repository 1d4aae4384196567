//! The CPU backend.
pub(crate) mod memory;
pub(crate) mod pool;
use crate::spec::Spec;
use candle_core::{CpuStorage, Result, bail};
pub(crate) struct Tier;
impl Tier {
    pub const NAMES: &[&str] = &["portable"];
    pub fn current() -> Result<Self> {
        Ok(Self)
    }
    pub fn named(_: &str) -> Result<Self> {
        Ok(Self)
    }
    pub fn name(&self) -> &'static str {
        "portable"
    }
    pub fn scoped<R>(&self, body: impl FnOnce() -> R) -> R {
        body()
    }
}
pub(crate) fn run(
    _: &Spec,
    _: &CpuStorage,
    _: &[&CpuStorage],
) -> Result<(CpuStorage, Option<CpuStorage>)> {
    bail!("no CPU kernels")
}
pub(crate) fn run_in_place(_: &Spec, _: &mut CpuStorage, _: &[&CpuStorage]) -> Result<()> {
    bail!("no CPU kernels")
}
