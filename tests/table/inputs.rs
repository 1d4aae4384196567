//! Seeded inputs, built on the CPU, and the layouts in which a backend is given them.

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};
use candle_moe_ops::{ExpertWeights, Format};
use rand::{Rng, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;
use support::compare::{product_bound, values};
use support::formats::{FORMATS, random_weights};
use support::reference::Matrices;

use crate::backend::Backend;

pub const INF: f64 = f64::INFINITY;
pub const NAN: f64 = f64::NAN;
pub const ACTIVATION_TYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const ID_TYPES: [DType; 3] = [DType::U32, DType::I32, DType::I64];

pub fn tensor(values: &[f64], shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
    Ok(Tensor::from_slice(values, shape.into(), &Device::Cpu)?.to_dtype(dtype)?)
}

pub struct Random(pub StdRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    pub fn between(&mut self, low: usize, high: usize) -> usize {
        self.0.random_range(low..=high)
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.0.random_bool(probability)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)]
    }

    /// Gaussian values that f32 holds exactly.
    pub fn normals(&mut self, count: usize, std: f64) -> Vec<f64> {
        (0..count)
            .map(|_| f64::from(self.0.sample::<f32, _>(StandardNormal) * std as f32))
            .collect()
    }

    pub fn normal(&mut self, dims: &[usize], std: f64, dtype: DType) -> Result<Tensor> {
        tensor(&self.normals(dims.iter().product(), std), dims, dtype)
    }

    /// Ids below `experts`, which may repeat within a token.
    pub fn ids(&mut self, dims: &[usize], experts: usize, dtype: DType) -> Result<Tensor> {
        let count = dims.iter().product();
        let ids: Vec<_> = (0..count).map(|_| self.between(0, experts - 1) as f64).collect();
        tensor(&ids, dims, dtype)
    }

    /// Quantised Gaussians, or random codes if the format has no encoder, that keep their input's variance.
    pub fn weights(&mut self, format: Format, dims: (usize, usize, usize)) -> Result<Weights> {
        let std = (dims.2.max(1) as f64).sqrt().recip();
        if !FORMATS.contains(&format) {
            return Weights::new(random_weights(&mut self.0, format, dims, std as f32)?);
        }
        let floats = self.normal(&[dims.0, dims.1, dims.2], std, DType::F32)?;
        Weights::new(ExpertWeights::quantize(&floats, format)?)
    }
}

/// How a tensor lies in its storage. Whatever else the storage holds is NaN, or id 0.
#[derive(Clone, Copy, Debug)]
pub enum View {
    Contiguous,
    /// Contiguous, from an odd offset.
    Offset,
    /// Cut out of a tensor that is larger on every side.
    Narrowed,
    /// With its axes stored in reverse order.
    Transposed,
    /// Every other entry of its storage.
    Stepped,
}

pub const VIEWS: [View; 5] =
    [View::Contiguous, View::Offset, View::Narrowed, View::Transposed, View::Stepped];

impl View {
    /// `tensor` on the backend, in this layout.
    pub fn of(self, backend: &Backend, tensor: &Tensor) -> Result<Tensor> {
        self.within(&backend.put(&self.storage(tensor)?)?, tensor.dims())
    }

    /// A fresh CPU tensor that holds `tensor` in this layout.
    pub fn storage(self, tensor: &Tensor) -> Result<Tensor> {
        let pad = |inner: Tensor, axis: usize, before: usize, after: usize| -> Result<Tensor> {
            let filler = |len: usize| {
                let mut dims = inner.dims().to_vec();
                dims[axis] = len;
                Tensor::full(NAN, dims, &Device::Cpu)?.to_dtype(inner.dtype())
            };
            Ok(Tensor::cat(&[&filler(before)?, &inner, &filler(after)?], axis)?)
        };
        let rank = tensor.rank();
        let storage = match self {
            Self::Contiguous => tensor.clone(),
            Self::Offset => pad(tensor.flatten_all()?, 0, 3, 1)?,
            Self::Narrowed => (0..rank).try_fold(tensor.clone(), |t, axis| pad(t, axis, 1, 1))?,
            Self::Transposed => reversed(tensor)?,
            Self::Stepped => pad(tensor.unsqueeze(rank)?, rank, 1, 0)?,
        };
        Ok(storage.force_contiguous()?)
    }

    /// The view of shape `dims` into what [`Self::storage`] gave.
    pub fn within(self, storage: &Tensor, dims: &[usize]) -> Result<Tensor> {
        let rank = dims.len();
        Ok(match self {
            Self::Contiguous => storage.clone(),
            Self::Offset => storage.narrow(0, 3, dims.iter().product())?.reshape(dims)?,
            Self::Narrowed => {
                (0..rank).try_fold(storage.clone(), |t, a| t.narrow(a, 1, dims[a]))?
            }
            Self::Transposed => reversed(storage)?,
            Self::Stepped => storage.narrow(rank, 1, 1)?.squeeze(rank)?,
        })
    }
}

fn reversed(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.permute((0..tensor.rank()).rev().collect::<Vec<_>>())?)
}

/// Weights, beside the numbers that they stand for.
#[derive(Clone)]
pub struct Weights {
    pub actual: ExpertWeights,
    pub expected: Matrices,
    /// The NMSE of a product with them.
    pub bound: f64,
}

impl Weights {
    /// `actual` has no scale or bias yet.
    pub fn new(actual: ExpertWeights) -> Result<Self> {
        let expected = Matrices::new(actual.dims(), values(&actual.dequantize()?)?);
        Ok(Self { bound: product_bound(actual.format(), false), actual, expected })
    }

    pub fn exact(self, exact: bool) -> Self {
        let bound = product_bound(self.actual.format(), exact);
        Self { actual: self.actual.exact_activations(exact), bound, ..self }
    }

    pub fn scaled(mut self, random: &mut Random) -> Result<Self> {
        let experts = self.expected.dims.0;
        self.expected.scale =
            (0..experts).map(|_| random.pick(&[-1.25, 0.625, 0.75, 1.5])).collect();
        self.actual = self.actual.scale(&tensor(&self.expected.scale, experts, DType::F32)?)?;
        Ok(self)
    }

    pub fn biased(mut self, random: &mut Random) -> Result<Self> {
        let (experts, n, _) = self.expected.dims;
        self.expected.bias = random.normals(experts * n, 0.3);
        self.actual = self.actual.bias(&tensor(&self.expected.bias, (experts, n), DType::F32)?)?;
        Ok(self)
    }

    pub fn on(&self, backend: &Backend) -> Result<ExpertWeights> {
        Ok(self.actual.to_device(&backend.device)?)
    }
}

/// Frees NaNs of the size of a coming output, so that the allocator is likely to hand them out.
pub fn leave_garbage(backend: &Backend, count: usize) -> Result<()> {
    let garbage = (0..8).map(|_| backend.put(&tensor(&vec![NAN; count], count, DType::F32)?));
    garbage.collect::<Result<Vec<_>>>().map(drop)
}

/// Runs `op` on each run of `batch` tokens, given its start and length, and joins the results.
pub fn in_batches(
    tokens: usize,
    batch: usize,
    op: impl Fn(usize, usize) -> candle_core::Result<Tensor>,
) -> Result<Tensor> {
    let run = |first: usize| op(first, batch.min(tokens - first))?.to_device(&Device::Cpu);
    let parts: candle_core::Result<Vec<_>> = (0..tokens).step_by(batch).map(run).collect();
    Ok(Tensor::cat(&parts?, 0)?)
}
