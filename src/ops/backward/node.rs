//! A node of candle's graph with any number of inputs.
//!
//! candle's custom ops take three at most, so a node is a chain of links. Each link takes one
//! input and the next link, whose value is a scalar that nothing reads. The first link gives the
//! result, and its backward prepares every gradient. Each is computed only when candle reaches its
//! link, so no two gradients of the weights' size wait to be added at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, DType, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, TensorId, bail,
};

use super::direct;
use super::second_order::Role;
use crate::ops::call::Call;
use crate::ops::stepwise::reshaped;
use crate::tensors::copy;

type Deferred = Box<dyn FnOnce() -> Result<Tensor> + Send>;

/// The gradients of one backward pass through a node, not yet computed.
#[derive(Default)]
pub(in crate::ops) struct Gradients(Vec<(TensorId, Role, Deferred)>);

impl Gradients {
    /// Adds a term to the gradient of `input`, if it tracks one. The term has as many entries, in
    /// any shape and float type.
    pub fn add(&mut self, input: &Tensor, term: impl FnOnce() -> Result<Tensor> + Send + 'static) {
        self.push(input, Role::Activations, Box::new(term));
    }

    /// [`add`](Self::add), for a part of an `ExpertWeights`.
    pub fn add_to_weights(
        &mut self,
        input: &Tensor,
        term: impl FnOnce() -> Result<Tensor> + Send + 'static,
    ) {
        self.push(input, Role::Weights, Box::new(term));
    }

    fn push(&mut self, input: &Tensor, role: Role, term: Deferred) {
        if input.track_op() {
            self.0.push((input.id(), role, term));
        }
    }
}

/// Takes the result and its gradient, both detached.
type Backward = dyn Fn(&Tensor, &Tensor, &mut Gradients) -> Result<()> + Send + Sync;

/// A result that no tensor owns yet.
pub(in crate::ops) struct Value(pub Storage, pub Shape);

impl Value {
    pub fn of(call: &Call) -> Result<Self> {
        call.run_to_storage().map(|(storage, shape)| Self(storage, shape))
    }

    /// `tensor` is contiguous from the start of its storage.
    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        Ok(Self(storage.try_clone(layout)?, tensor.shape().clone()))
    }

    /// This value as a tensor that depends on `inputs`, of which at least one tracks gradients.
    pub fn track<'a>(
        self,
        op: &'static str,
        inputs: impl IntoIterator<Item = &'a Tensor>,
        backward: impl Fn(&Tensor, &Tensor, &mut Gradients) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        self.link(Arc::new(Node::new(op, inputs, Box::new(backward))), 0)
    }

    fn link(self, node: Arc<Node>, index: usize) -> Result<Tensor> {
        let Some(input) = node.inputs.get(index) else {
            bail!("{}: expected an input that tracks gradients", node.op)
        };
        let link = Link { node: node.clone(), index, value: Mutex::new(Some(self)) };
        if index + 1 == node.inputs.len() {
            return input.apply_op1(link);
        }
        let unread = Self::copy_of(&Tensor::zeros((), DType::F32, input.device())?)?;
        // candle visits the second argument first, so the chain ends before any input is visited.
        input.apply_op2(&unread.link(node.clone(), index + 1)?, link)
    }
}

struct Node {
    op: &'static str,
    /// Those that track gradients, each once.
    inputs: Vec<Tensor>,
    backward: Box<Backward>,
    /// Threads may run backward through one graph at the same time.
    pending: Mutex<HashMap<ThreadId, Gradients>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Node {
    fn new<'a>(
        op: &'static str,
        all: impl IntoIterator<Item = &'a Tensor>,
        backward: Box<Backward>,
    ) -> Self {
        let mut inputs: Vec<Tensor> = Vec::new();
        for input in all.into_iter().filter(|input| input.track_op()) {
            if inputs.iter().all(|seen| seen.id() != input.id()) {
                inputs.push(input.clone());
            }
        }
        Self { op, inputs, backward, pending: Mutex::default() }
    }

    /// The gradient of input `index`, if candle is to add it. `result` and `grad` are its link's.
    fn gradient(&self, index: usize, result: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        let (op, input, thread) = (self.op, &self.inputs[index], thread::current().id());
        let mut all = lock(&self.pending).remove(&thread).unwrap_or_default();
        if index == 0 {
            all.0.clear();
            (self.backward)(&result.detach(), &grad.detach(), &mut all)?;
        }
        let terms: Vec<_> = all.0.extract_if(.., |term| term.0 == input.id()).collect();
        if !all.0.is_empty() {
            lock(&self.pending).insert(thread, all);
        }
        let is_weights = terms.iter().any(|term| term.1 == Role::Weights);
        let role = if is_weights { Role::Weights } else { Role::Activations };
        if input.elem_count() == 0 {
            return direct::deliver(result, (op, role, input), input.zeros_like()?);
        }
        let terms = terms
            .into_iter()
            .map(|(_, _, term)| copy::to_dtype(&reshaped(&term()?, input.shape())?, input.dtype()));
        let Some(sum) = terms.reduce(|sum, term| sum? + term?).transpose()? else {
            bail!("{op}: no gradient was prepared for an input of shape {:?}", input.dims())
        };
        direct::deliver(result, (op, role, input), sum)
    }
}

struct Link {
    node: Arc<Node>,
    index: usize,
    value: Mutex<Option<Value>>,
}

/// The forward methods of a custom op that only hands over its value.
macro_rules! hand_over {
    ($($method:ident($($argument:ty),*) -> $variant:ident($storage:ty);)*) => {$(
        fn $method(&self, $(_: &$argument),*) -> Result<($storage, Shape)> {
            match lock(&self.value).take() {
                Some(Value(Storage::$variant(storage), shape)) => Ok((storage, shape)),
                _ => bail!("{}: expected every operand on one device", self.node.op),
            }
        }
    )*};
}

impl CustomOp1 for Link {
    fn name(&self) -> &'static str {
        self.node.op
    }

    hand_over! {
        cpu_fwd(CpuStorage, Layout) -> Cpu(CpuStorage);
        cuda_fwd(CudaStorage, Layout) -> Cuda(CudaStorage);
        metal_fwd(MetalStorage, Layout) -> Metal(MetalStorage);
    }

    fn bwd(&self, _: &Tensor, result: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        self.node.gradient(self.index, result, grad)
    }
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        self.node.op
    }

    hand_over! {
        cpu_fwd(CpuStorage, Layout, CpuStorage, Layout) -> Cpu(CpuStorage);
        cuda_fwd(CudaStorage, Layout, CudaStorage, Layout) -> Cuda(CudaStorage);
        metal_fwd(MetalStorage, Layout, MetalStorage, Layout) -> Metal(MetalStorage);
    }

    fn bwd(
        &self,
        _: &Tensor,
        next: &Tensor,
        result: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((self.node.gradient(self.index, result, grad)?, Some(next.detach())))
    }
}
