//! Plans for `mul_mat_id` and `Experts`: matrix-vector kernels for a few tokens, tiles for many.

pub(super) mod gradient;
mod grouping;
mod matvec;
mod operands;
mod prepare;
#[cfg(test)]
mod tests;
mod tiled;
mod tiles;
mod wgmma;

use candle_core::{Result, bail};

use super::{Plan, Target};
use crate::spec::{ExpertsSpec, Matrices, Mlp, MulMatIdSpec};

/// Kernels keep sizes in 32 bits, with room to round them up. Offsets have 64.
const MAX_SIZE: usize = 1 << 30;

pub(super) fn mul_mat_id(spec: &MulMatIdSpec, target: &Target) -> Result<Plan> {
    let mut plan = Plan::default();
    let len = spec.tokens * spec.slots * spec.weights.n;
    let out = plan.output(spec.out_dtype, len);
    if len == 0 {
        return Ok(plan);
    }
    check_sizes(spec.slots, [&spec.weights])?;
    if matvec::suits((spec.tokens, spec.slots), [&spec.weights].into_iter(), 0, target) {
        matvec::mul_mat_id(&mut plan, spec, out, target)?;
    } else {
        tiled::mul_mat_id(&mut plan, spec, out, target)?;
    }
    Ok(plan)
}

pub(super) fn experts(spec: &ExpertsSpec, target: &Target) -> Result<Plan> {
    let mut plan = Plan::default();
    let len = spec.tokens * spec.routed.down.n;
    let out = plan.output(spec.xs.dtype, len);
    if len == 0 {
        return Ok(plan);
    }
    check_sizes(spec.slots, mlps(spec).map(|(mlp, _)| &mlp.up))?;
    let hidden = mlps(spec).map(|(mlp, slots)| slots * mlp.up.n).sum();
    let all = mlps(spec).flat_map(|(mlp, _)| mlp.gate.iter().chain([&mlp.up, &mlp.down]));
    if matvec::suits((spec.tokens, spec.slots), all, hidden, target) {
        matvec::experts(&mut plan, spec, out, target)?;
    } else {
        tiled::experts(&mut plan, spec, out, target)?;
    }
    Ok(plan)
}

/// The routed experts, then the shared one, each with its slots for a token.
fn mlps(spec: &ExpertsSpec) -> impl Iterator<Item = (&Mlp, usize)> {
    let shared = spec.shared.iter().map(|shared| (&shared.mlp, 1));
    [(&spec.routed, spec.slots)].into_iter().chain(shared)
}

/// `size`, a number of `what`, as a kernel holds it.
pub(super) fn check_size(what: &str, size: usize) -> Result<u32> {
    if size > MAX_SIZE {
        bail!("expected at most 2^30 {what} on a GPU, got {size}")
    }
    Ok(size as u32)
}

fn check_sizes<'a>(slots: usize, all: impl IntoIterator<Item = &'a Matrices>) -> Result<()> {
    for &Matrices { experts, n, k, .. } in all {
        if [experts, n, k, slots].into_iter().any(|size| size > MAX_SIZE) {
            bail!(
                "expected E, N, K and the slots of a token to be at most 2^30 on a GPU, \
                 got {experts}, {n}, {k} and {slots}"
            )
        }
    }
    Ok(())
}
