//! Takes an op's gradients on a backend, and compares them with finite differences.

use anyhow::{Context, Result, ensure};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, MetalStorage, Shape, Storage,
    Tensor, Var,
};
use support::compare::{nmse, shape_and_type, values};

use crate::backend::Backend;
use crate::inputs::{Random, View};

/// Inputs of up to this many entries are differenced one entry at a time, and larger ones along a
/// few random directions.
const MOST_ENTRIES: usize = 400;
const STEP: f64 = 1.0 / (1 << 18) as f64;

/// The NMSE of a gradient that passed through results of type `dtype`.
pub fn bound(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-12,
        DType::F16 => 3e-6,
        DType::BF16 => 2e-4,
        _ => 3e-10,
    }
}

/// A loss whose gradient is the given tensor. candle's own ops could not give NaN to some entries
/// alone, nor take an empty tensor on a GPU.
struct Seed(Tensor);

macro_rules! give_zero {
    ($($method:ident: $variant:ident($storage:ty)),*) => {$(
        fn $method(&self, _: &$storage, _: &Layout) -> candle_core::Result<($storage, Shape)> {
            let zero = Tensor::zeros((), DType::F32, self.0.device())?;
            let (storage, layout) = zero.storage_and_layout();
            match storage.try_clone(layout)? {
                Storage::$variant(storage) => Ok((storage, ().into())),
                _ => candle_core::bail!("the seed is on another device"),
            }
        }
    )*};
}

impl CustomOp1 for Seed {
    fn name(&self) -> &'static str {
        "seed"
    }

    give_zero!(cpu_fwd: Cpu(CpuStorage), cuda_fwd: Cuda(CudaStorage), metal_fwd: Metal(MetalStorage));

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle_core::Result<Option<Tensor>> {
        Ok(Some(self.0.clone()))
    }
}

/// An op of tensors on a backend.
pub type Op<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

/// The gradients of `inputs`, which `op` gets in the layout `view`, if its result's is `seed`.
pub fn gradients(
    backend: &Backend,
    view: View,
    inputs: &[Tensor],
    op: Op,
    seed: &Tensor,
) -> Result<Vec<Tensor>> {
    let variable = |input: &Tensor| -> Result<Var> {
        Ok(match input.elem_count() {
            0 => Var::zeros(input.shape(), input.dtype(), &backend.device)?,
            _ => Var::from_tensor(&backend.put(&view.storage(input)?)?)?,
        })
    };
    let variables = inputs.iter().map(variable).collect::<Result<Vec<_>>>()?;
    let views = variables.iter().zip(inputs).map(|(all, input)| view.within(all, input.dims()));
    let ys = op(&views.collect::<Result<Vec<_>>>()?)?;
    shape_and_type(&ys, seed.dims(), seed.dtype())?;
    let store = ys.apply_op1(Seed(backend.put(seed)?))?.backward()?;
    let gradient = |(index, (all, input)): (usize, (&Var, &Tensor))| {
        let gradient = store.get(all).context(format!("input {index} has no gradient"))?;
        shape_and_type(gradient, all.dims(), input.dtype())?;
        match input.elem_count() {
            0 => Ok(input.clone()),
            _ => view.within(&gradient.to_device(&Device::Cpu)?, input.dims()),
        }
    };
    variables.iter().zip(inputs).enumerate().map(gradient).collect()
}

/// The same op in f64, of row-major values.
pub type Reference<'a> = &'a dyn Fn(&[Vec<f64>]) -> Vec<f64>;

/// Compares gradients with central differences of `reference`, to an NMSE of `bound`.
pub fn compare(
    got: &[Tensor],
    inputs: &[Tensor],
    reference: Reference,
    seed: &Tensor,
    bound: f64,
) -> Result<()> {
    let (seed, mut point) = (values(seed)?, inputs.iter().map(values).collect::<Result<Vec<_>>>()?);
    for (index, got) in got.iter().enumerate() {
        let centre = point[index].clone();
        // The change of the loss, and of each entry. The references round some inputs to f32, so
        // both ends of a step are values that it holds.
        let mut difference = |direction: &dyn Fn(usize) -> f64| {
            let [low, high] = [-STEP, STEP].map(|step| {
                let moved = |(at, &x): (usize, &f64)| match direction(at) {
                    along if along == 0.0 || !x.is_finite() => x,
                    along => f64::from((x + step * along * x.abs().max(1.0)) as f32),
                };
                point[index] = centre.iter().enumerate().map(moved).collect();
                (reference(&point), point[index].clone())
            });
            let change = |low: &[f64], high: &[f64]| -> Vec<f64> {
                low.iter()
                    .zip(high)
                    .map(|(a, b)| if a.to_bits() == b.to_bits() { 0.0 } else { b - a })
                    .collect()
            };
            (dot(&change(&low.0, &high.0), &seed), change(&low.1, &high.1))
        };
        if centre.len() <= MOST_ENTRIES {
            let slope = |at: usize| match difference(&|other| f64::from(other == at)) {
                (0.0, _) => 0.0,
                (loss, moves) => loss / moves[at],
            };
            let expected: Vec<_> = (0..centre.len()).map(slope).collect();
            nmse(got, &expected, bound).context(format!("input {index}"))?;
        } else {
            let got = values(got)?;
            for direction in 0..3 {
                let direction = Random::new(direction).normals(centre.len(), 1.0);
                let (loss, moves) = difference(&|at| direction[at]);
                // Along a random direction, an error of that NMSE has this standard deviation.
                let spread =
                    (bound * dot(&got, &got) * dot(&moves, &moves) / got.len() as f64).sqrt();
                let predicted = dot(&got, &moves);
                ensure!(
                    (predicted - loss).abs() <= 4.0 * spread,
                    "input {index}: got {predicted:e}, expected {loss:e}"
                );
            }
        }
        point[index] = centre;
    }
    Ok(())
}

/// A term of `a` that is 0 adds nothing, whatever `b` holds.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).filter(|(a, _)| **a != 0.0).map(|(a, b)| a * b).sum()
}

/// [`gradients`] and [`compare`], at the bound for the type of `seed`.
pub fn check(
    backend: &Backend,
    view: View,
    inputs: &[Tensor],
    (op, reference): (Op, Reference),
    seed: &Tensor,
) -> Result<Vec<Tensor>> {
    let got = gradients(backend, view, inputs, op, seed)?;
    compare(&got, inputs, reference, seed, bound(seed.dtype()))?;
    Ok(got)
}

pub fn all_zero(tensor: &Tensor) -> Result<()> {
    let values = values(tensor)?;
    ensure!(values.iter().all(|&value| value == 0.0), "expected exact zeros, got {values:?}");
    Ok(())
}
