//! candle's `VarBuilder`s as sources. They cannot list their tensors or tell a stored type: they give
//! a tensor of the shape and type that they are asked for, or fail.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use candle_nn::var_builder::{Shard, ShardedVarBuilder};
use candle_nn::{Init, VarBuilder};
use safetensors::Dtype;

use super::stored::Data;
use super::{RANDOM, Role, Source, StoredTensor, StoredType};
use crate::format::Format;
use crate::load::within;
use crate::spec::{checked_shape, share_storage};

/// The type and the device to ask a builder of `dtype` and `device` for.
fn request(role: Role, dtype: DType, device: &Device) -> (DType, &Device) {
    let dtype = if Format::from_dtype(dtype).is_some() { dtype } else { DType::F32 };
    match role {
        Role::Exact(_) => (DType::F32, device),
        Role::Kept => (dtype, device),
        Role::Copied => (dtype, &Device::Cpu),
        Role::Scales => (DType::F32, &Device::Cpu),
        Role::Codes(dtype) => (dtype, &Device::Cpu),
    }
}

/// What `get` gives for the first of `shapes` that it takes, or else the first error.
fn first_fit<T>(
    name: &str,
    shapes: &[&[usize]],
    (role, dtype): (Role, DType),
    get: impl Fn(&[usize], DType) -> Result<T>,
) -> Result<T> {
    let attempt = |dims: &[usize]| {
        checked_shape(name, dims)?;
        let got = get(dims, dtype).or_else(|error| match role {
            // candle cannot cast this type, so it must be asked for by name.
            Role::Scales => get(dims, DType::F8E8M0).or(Err(error)),
            _ if matches!(error, Error::UnsupportedSafeTensorDtype(Dtype::I8)) => {
                bail!("a VarBuilder cannot read I8: open the model with Checkpoint")
            }
            _ => Err(error),
        });
        within(name, got)
    };
    attempt(shapes[0])
        .or_else(|error| shapes[1..].iter().find_map(|dims| attempt(dims).ok()).ok_or(error))
}

pub(in crate::load) struct BuilderSource<'a> {
    root: VarBuilder<'a>,
    /// `VarBuilder::zeros` claims to have every name, so asking it tells nothing.
    claims_any_name: bool,
    /// The type in which the builder holds the first small tensor, which is the router's weight. It
    /// is `None` if each read gives new storage, as a file's does.
    held_as: OnceCell<Option<DType>>,
}

impl<'a> BuilderSource<'a> {
    pub fn new(vb: &VarBuilder<'a>) -> Self {
        let claims_any_name = vb.contains_tensor("no such tensor");
        Self { root: vb.root(), claims_any_name, held_as: OnceCell::new() }
    }

    fn get(
        &self,
        name: &str,
        dims: &[usize],
        init: Init,
        (dtype, device): (DType, &Device),
    ) -> Result<Tensor> {
        self.root.clone().set_device(device.clone()).get_with_hints_dtype(dims, name, init, dtype)
    }

    /// The builder's own tensor, if `widened` is it or a cast of it. That may share a variable's
    /// storage even if it tracks no gradient. Only the first call reads a file again.
    fn own(&self, name: &str, widened: &Tensor) -> Option<Tensor> {
        let get = |dtype| self.get(name, widened.dims(), RANDOM, (dtype, widened.device())).ok();
        let held = |dtype| {
            let tensor = if dtype == widened.dtype() { widened.clone() } else { get(dtype)? };
            share_storage(&tensor, &get(dtype)?).then_some(tensor)
        };
        let likeliest = *self.held_as.get().unwrap_or(&Some(DType::F32));
        let others = [DType::F32, DType::BF16, DType::F16].into_iter();
        let mut dtypes = [likeliest?].into_iter().chain(others.filter(|&d| Some(d) != likeliest));
        let own = dtypes.find_map(held);
        self.held_as.get_or_init(|| own.as_ref().map(Tensor::dtype));
        own
    }

    /// `tensor`, which tracks gradients, or else the variable that the read has cast to make it. A
    /// `VarMap` gives a variable as it is, but a map of tensors casts and moves it. A tensor that
    /// the builder itself computes from variables is its business, and is taken as it comes.
    fn uncopied(&self, name: &str, tensor: Tensor) -> Result<Tensor> {
        let nodes = tensor.sorted_nodes();
        let variables: Vec<_> = nodes.into_iter().filter(|node| node.is_variable()).collect();
        let [variable] = variables[..] else { return Ok(tensor) };
        if share_storage(variable, &tensor) {
            return Ok(tensor);
        }
        let in_place = self.get(name, tensor.dims(), RANDOM, (variable.dtype(), variable.device()));
        match in_place.ok().filter(|held| share_storage(held, variable)) {
            Some(held) if held.device().same_device(tensor.device()) => Ok(held),
            Some(held) => bail!(
                "{name} is a variable on {:?}, and its copy on {:?} would miss every optimiser \
                 step: give the VarBuilder the variable's device",
                held.device().location(),
                tensor.device().location()
            ),
            None => Ok(tensor),
        }
    }
}

impl Source for BuilderSource<'_> {
    fn contains(&self, name: &str) -> bool {
        !self.claims_any_name && self.root.contains_tensor(name)
    }

    fn open(&self, name: &str, shapes: &[&[usize]], role: Role) -> Result<StoredTensor<'_>> {
        let (dtype, device) = request(role, self.root.dtype(), self.root.device());
        let init = if let Role::Exact(init) = role { init } else { RANDOM };
        let get = |dims: &[usize], dtype| self.get(name, dims, init, (dtype, device));
        let tensor = first_fit(name, shapes, (role, dtype), get)?;
        let tensor = match role {
            Role::Exact(_) | Role::Kept if tensor.track_op() => {
                self.held_as.get_or_init(|| Some(tensor.dtype()));
                self.uncopied(name, tensor)?
            }
            Role::Exact(_) => self.own(name, &tensor).unwrap_or(tensor),
            _ => tensor,
        };
        Ok(StoredTensor::of_tensor(name, tensor))
    }

    fn holds_tensors(&self) -> bool {
        self.held_as.get().is_some_and(Option::is_some)
    }

    fn casts(&self) -> bool {
        true
    }
}

/// Reads a stack an expert at a time, where a plain `VarBuilder` would read all of it.
pub(in crate::load) struct ShardedSource<'a> {
    root: ShardedVarBuilder<'a>,
    /// An expert that is to be loaded.
    held: usize,
}

impl<'a> ShardedSource<'a> {
    pub fn new(vb: &ShardedVarBuilder<'a>, held: usize) -> Self {
        Self { root: vb.root(), held }
    }

    /// Entry `expert` of the tensor `name`, which must have the shape `dims`, on the host.
    fn entry(&self, name: &str, dims: &[usize], expert: usize, dtype: DType) -> Result<Tensor> {
        let host = self.root.clone().set_device(Device::Cpu);
        let part = Shard { dim: 0, rank: expert, world_size: dims[0] };
        // candle indexes the shape unchecked, so it panics on a scalar. It tells a rank only by
        // reading the whole tensor.
        let read = AssertUnwindSafe(|| host.get_with_hints_dtype(dims, name, part, dtype));
        let Ok(entry) = catch_unwind(read) else { bail!("expected shape {dims:?}, got a scalar") };
        let entry = entry?;
        if entry.dims()[0] != 1 || entry.dims()[1..] != dims[1..] {
            let mut found = entry.dims().to_vec();
            found[0] *= dims[0];
            bail!("expected shape {dims:?}, got {found:?}")
        }
        Ok(entry)
    }
}

impl Source for ShardedSource<'_> {
    fn contains(&self, name: &str) -> bool {
        self.root.contains_tensor(name)
    }

    fn open(&self, name: &str, shapes: &[&[usize]], role: Role) -> Result<StoredTensor<'_>> {
        let (dtype, device) = request(role, self.root.dtype(), self.root.device());
        if shapes[0].len() < 3 || matches!(role, Role::Scales) {
            let vb = self.root.clone().set_device(device.clone());
            let get = |dims: &[usize], dtype| {
                vb.get_with_hints_dtype(dims, name, Shard::default(), dtype)
            };
            let tensor = first_fit(name, shapes, (role, dtype), get)?;
            return Ok(StoredTensor::of_tensor(name, tensor));
        }
        // The file vouches for the shape before anything that large is allocated.
        let vouch =
            |dims: &[usize], dtype| self.entry(name, dims, self.held, dtype).map(|_| dims.to_vec());
        let dims = first_fit(name, shapes, (role, dtype), vouch)?;
        let (path, shape) = (name.to_owned(), dims.clone());
        let data = Data::Entries(Box::new(move |expert| self.entry(&path, &shape, expert, dtype)));
        Ok(StoredTensor { name: name.to_owned(), dims, stored_type: StoredType::of(dtype), data })
    }

    fn casts(&self) -> bool {
        true
    }
}
