//! A backward pass in which this crate's ops hand gradients straight to their variables.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

/// One call of [`backward`].
struct Pass {
    /// Its graph. Another op's backward may run a pass of its own, which keeps its own gradients.
    nodes: HashSet<TensorId>,
    gradients: HashMap<TensorId, Tensor>,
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
/// As `Tensor::backward`.
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    struct Restore(Option<Pass>);
    impl Drop for Restore {
        fn drop(&mut self) {
            PASS.set(self.0.take());
        }
    }
    let nodes = loss.sorted_nodes().into_iter().map(Tensor::id).collect();
    let _restore = Restore(PASS.replace(Some(Pass { nodes, gradients: HashMap::new() })));
    let mut store = loss.backward()?;
    for (id, gradient) in PASS.take().into_iter().flat_map(|pass| pass.gradients) {
        let sum = add(store.get_id(id), gradient)?;
        store.insert_id(id, sum);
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
pub(super) fn divert(node: &Tensor, input: &Tensor, gradient: Tensor) -> Result<Option<Tensor>> {
    PASS.with_borrow_mut(|pass| match pass {
        Some(pass) if input.is_variable() && pass.nodes.contains(&node.id()) => {
            let sum = add(pass.gradients.get(&input.id()), gradient)?;
            pass.gradients.insert(input.id(), sum);
            Ok(None)
        }
        _ => Ok(Some(gradient)),
    })
}
