//! Makes a loss that uses one of this crate's gradients an error, since they have no derivative.
//!
//! A gradient can only refuse by being a node of candle's graph, and whatever is computed from a
//! node keeps it alive. A running sum of the experts' gradients would then hold every term, so
//! those refuse only where candle records the whole backward pass anyway.

use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var, bail};

use super::node::Value;
use crate::spec::{share_storage, storage_key};

/// What an input is to its op.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops) enum Role {
    Activations,
    /// A part of an `ExpertWeights`.
    Weights,
}

/// Whether candle records a backward pass, so that it can be differentiated again. If not, it
/// detaches each gradient before it passes it on.
pub(super) fn is_recorded() -> bool {
    thread_local! {
        // candle too reads it once on each thread.
        static IS_SET: bool = std::env::var("CANDLE_GRAD_DO_NOT_DETACH")
            .is_ok_and(|value| !value.is_empty() && value != "0");
    }
    IS_SET.with(|&is_set| is_set)
}

/// A copy of `gradient`, which came through `op`, that fails any backward pass that reaches it. It
/// hangs from a scalar of its own, and so keeps no graph alive.
pub(super) fn guarded(op: &'static str, gradient: Tensor) -> Result<Tensor> {
    if gradient.elem_count() == 0 {
        return Ok(gradient);
    }
    let value = match gradient.layout().contiguous_offsets() {
        Some((0, _)) => Value::copy_of(&gradient)?,
        _ => Value::copy_of(&gradient.force_contiguous()?)?,
    };
    let anchor = Var::zeros((), DType::F32, gradient.device())?;
    value.track(op, [anchor.as_tensor()], move |_, _, _| {
        bail!(
            "{op}: the loss uses a gradient that came through this op, which has no second \
             derivative; detach that gradient to use it as a constant"
        )
    })
}

/// The variable that `weights` are, or are a view or a cast of. Other weights, such as attention's
/// keys, are computed as activations are.
fn variable_behind(weights: &Tensor) -> Option<&Tensor> {
    let nodes = weights.sorted_nodes();
    let (variable, steps) = nodes.split_last()?;
    let is_view = steps.iter().all(|step| share_storage(step, variable));
    let is_cast = weights.dtype() != variable.dtype()
        && steps.iter().all(|step| share_storage(step, variable) || share_storage(step, weights));
    (is_view || is_cast).then_some(variable)
}

/// Guards the gradients of the variables that `inputs` were computed from, but for the weights'
/// own. `inputs` are those of this crate's ops in one backward pass, the last op's first.
pub(super) fn guard_variables(
    store: &mut GradStore,
    inputs: &[(&'static str, Role, Tensor)],
) -> Result<()> {
    let with_role = |role| inputs.iter().filter(move |input| input.1 == role).map(|input| &input.2);
    let activations: HashSet<_> = with_role(Role::Activations).map(storage_key).collect();
    let mut seen: HashSet<_> = with_role(Role::Weights)
        .filter_map(variable_behind)
        .filter(|variable| !activations.contains(&storage_key(variable)))
        .map(Tensor::id)
        .collect();
    for (op, _, input) in inputs {
        // A later op's input has covered most earlier ones.
        if seen.contains(&input.id()) {
            continue;
        }
        for node in input.sorted_nodes() {
            if seen.insert(node.id())
                && let Some(gradient) = store.remove(node)
            {
                store.insert(node, guarded(op, gradient)?);
            }
        }
    }
    Ok(())
}
