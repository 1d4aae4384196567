//! Comparisons at the documented bounds. Each fails on a NaN that was not expected.

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_moe_ops::Format;

/// A tensor's entries in row-major order.
pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    let tensor = tensor.to_device(&Device::Cpu)?;
    Ok(tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

pub fn shape_and_type(got: &Tensor, dims: &[usize], dtype: DType) -> Result<()> {
    let (got, expected) = ((got.dims(), got.dtype()), (dims, dtype));
    ensure!(got == expected, "got {got:?}, expected {expected:?}");
    Ok(())
}

/// The relative and the absolute error of one rounding from f32 to `dtype`.
fn rounding(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
        DType::BF16 => (2f64.powi(-8), 0.0),
        _ => (0.0, 0.0),
    }
}

fn each(got: &Tensor, expected: &[f64], close: impl Fn(f64, f64) -> bool) -> Result<()> {
    let got = values(got)?;
    ensure!(got.len() == expected.len(), "got {} entries, expected {}", got.len(), expected.len());
    for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let agree = match expected {
            _ if expected.is_nan() => got.is_nan(),
            _ if expected.is_infinite() => got == expected,
            _ => close(got, expected),
        };
        ensure!(agree, "entry {index}: got {got:e}, expected {expected:e}");
    }
    Ok(())
}

fn softmax_bound(dtype: DType) -> f64 {
    if dtype == DType::F64 { 1e-12 } else { 2e-5 + rounding(dtype).0 }
}

/// Softmax outputs and router weights. An expected 0 must be exact.
pub fn probabilities(got: &Tensor, expected: &[f64]) -> Result<()> {
    const FLOOR: f64 = 1e-30;
    let (relative, absolute) = (softmax_bound(got.dtype()), rounding(got.dtype()).1);
    each(got, expected, |got, expected| match expected.abs() {
        0.0 => got == 0.0,
        size if size <= FLOOR => (0.0..=FLOOR * 1.01).contains(&(got * expected.signum())),
        size => (got - expected).abs() <= relative * size + absolute,
    })
}

pub fn log_probabilities(got: &Tensor, expected: &[f64]) -> Result<()> {
    let bound = softmax_bound(got.dtype());
    each(got, expected, |got, expected| (got - expected).abs() <= bound * expected.abs().max(1.0))
}

pub fn exactly(got: &Tensor, expected: &[f64]) -> Result<()> {
    each(got, expected, |got, expected| got == expected)
}

/// Equal bits, except that any NaN matches any other.
pub fn same_bits(got: &Tensor, expected: &Tensor) -> Result<()> {
    shape_and_type(got, expected.dims(), expected.dtype())?;
    each(got, &values(expected)?, |got, expected| got.to_bits() == expected.to_bits())
}

/// The NMSE that `mul_mat_id` promises.
pub fn product_bound(format: Format, exact_activations: bool) -> f64 {
    match format {
        _ if exact_activations => 1e-10,
        Format::F32 => 1e-10,
        Format::F16 => 1e-6,
        Format::BF16 => 1e-5,
        _ if crate::formats::is_float8(format) => 1e-5,
        _ => 1e-4,
    }
}

/// The squared error over the reference's squared norm is within `bound`, and one rounding to a
/// half type. A row that should be all zeros must be.
pub fn nmse(got: &Tensor, expected: &[f64], bound: f64) -> Result<()> {
    let bound = (bound.sqrt() + rounding(got.dtype()).0).powi(2);
    let width = got.dims().last().map_or(1, |&width| width.max(1));
    let got = values(got)?;
    ensure!(got.len() == expected.len(), "got {} entries, expected {}", got.len(), expected.len());
    for (row, (got, expected)) in got.chunks(width).zip(expected.chunks(width)).enumerate() {
        let is_zero = |row: &[f64]| row.iter().all(|&x| x == 0.0);
        ensure!(is_zero(got) || !is_zero(expected), "row {row} should be zeros, got {got:?}");
    }
    let errors = || got.iter().zip(expected).map(|(got, expected)| (got - expected).powi(2));
    let (error, norm) = (errors().sum::<f64>(), expected.iter().map(|x| x * x).sum::<f64>());
    if norm.is_finite() && error <= bound * norm {
        return Ok(());
    }
    let worst = errors().map(f64::abs).enumerate().max_by(|a, b| a.1.total_cmp(&b.1));
    let worst = worst.map_or(0, |worst| worst.0);
    bail!(
        "NMSE {:.2e} is above {bound:.2e}; worst at row {}, column {}: got {:e}, expected {:e}",
        error / norm,
        worst / width,
        worst % width,
        got[worst],
        expected[worst]
    )
}
