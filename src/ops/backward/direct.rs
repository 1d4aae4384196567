//! A backward pass in which this crate's ops hand gradients straight to their variables.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

use super::second_order::{Role, guard_variables, guarded, is_recorded};

/// One call of [`backward`].
struct Pass {
    /// Its graph. Another op's backward may run a pass of its own, which keeps its own gradients.
    nodes: HashSet<TensorId>,
    gradients: HashMap<TensorId, Tensor>,
    /// What this crate's ops gave gradients for, and which op did.
    inputs: Vec<(&'static str, Role, Tensor)>,
}

thread_local! {
    static PASS: RefCell<Option<Pass>> = const { RefCell::new(None) };
}

/// The gradients that `loss.backward()` gives, in less time and memory.
///
/// candle adds each gradient to a new tensor of zeros, into a third tensor. For a stack of experts
/// that costs about half as much as computing it. Here, what this crate's ops compute for a
/// variable becomes its gradient as it is. The graph may hold any other ops.
///
/// This crate's ops have no second derivative. A later loss that uses a gradient which came through
/// their activations, such as a penalty on the input's, is an error unless it detaches that gradient.
///
/// ```
/// # use candle_core::{Device, Var};
/// let xs = Var::new(&[0f32, 0.], &Device::Cpu)?;
/// let loss = candle_moe_ops::softmax(&xs, 0)?.get(0)?;
/// let gradients = candle_moe_ops::backward(&loss)?;
/// assert_eq!(gradients.get(&xs).unwrap().to_vec1::<f32>()?, [0.25, -0.25]);
/// # candle_core::Result::Ok(())
/// ```
///
/// # Errors
/// As `Tensor::backward`, and if `loss` uses such a gradient.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    struct Restore(Option<Pass>);
    impl Drop for Restore {
        fn drop(&mut self) {
            PASS.set(self.0.take());
        }
    }
    let nodes = loss.sorted_nodes().into_iter().map(Tensor::id).collect();
    let pass = Pass { nodes, gradients: HashMap::new(), inputs: Vec::new() };
    let _restore = Restore(PASS.replace(Some(pass)));
    let mut store = loss.backward()?;
    let Some(Pass { gradients, inputs, .. }) = PASS.take() else { return Ok(store) };
    for (id, gradient) in gradients {
        let sum = add(store.get_id(id), gradient)?;
        store.insert_id(id, sum);
    }
    if !is_recorded() {
        guard_variables(&mut store, &inputs)?;
    }
    Ok(store)
}

fn add(earlier: Option<&Tensor>, gradient: Tensor) -> Result<Tensor> {
    match earlier {
        Some(earlier) => earlier + gradient,
        None => Ok(gradient),
    }
}

/// Keeps the `gradient` that `node` has for `input`, or returns it for candle to add.
pub(super) fn deliver(
    node: &Tensor,
    (op, role, input): (&'static str, Role, &Tensor),
    gradient: Tensor,
) -> Result<Option<Tensor>> {
    PASS.with_borrow_mut(|pass| {
        let pass = pass.as_mut().filter(|pass| pass.nodes.contains(&node.id()));
        // Outside `backward`, this is the last sight of a gradient. candle will detach it unless it
        // is a variable's.
        let stays = pass.is_none() && input.is_variable() && role == Role::Activations;
        let gradient = if stays || is_recorded() { guarded(op, gradient)? } else { gradient };
        let Some(pass) = pass else { return Ok(Some(gradient)) };
        pass.inputs.push((op, role, input.clone()));
        if !input.is_variable() {
            return Ok(Some(gradient));
        }
        let sum = add(pass.gradients.get(&input.id()), gradient)?;
        pass.gradients.insert(input.id(), sum);
        Ok(None)
    })
}
