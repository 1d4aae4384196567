//! What `ExpertWeights` shares, copies and keeps.

use candle_core::{DType, Module, Result, Tensor, Var};
use candle_moe_ops::{ExpertWeights, Experts, Format, MoeLayer, Projection, Router, mul_mat_id};
use candle_nn::Linear;
use support::formats::{FORMATS, stored_bytes};

use crate::inputs::{CPU, bits, floats, normal, random_weights};

/// The sum of each row of matrix 0.
fn row_sums(weights: &ExpertWeights) -> Result<Vec<f32>> {
    let xs = Tensor::ones((1, weights.dims().2), DType::F32, CPU)?;
    floats(&mul_mat_id(weights, &xs, &Tensor::new(&[[0u32]], CPU)?)?)
}

#[test]
fn from_tensor_shares_storage_in_any_layout() -> Result<()> {
    for (dtype, format) in
        [(DType::F32, Format::F32), (DType::F16, Format::F16), (DType::BF16, Format::BF16)]
    {
        let storage = Tensor::zeros((2, 3, 4), dtype, CPU)?;
        let whole = ExpertWeights::from_tensor(&storage)?;
        assert_eq!((whole.format(), whole.dims()), (format, (2, 3, 4)));
        let cut = ExpertWeights::from_tensor(&storage.narrow(1, 1, 2)?.narrow(2, 1, 3)?)?;
        let (derived, transposed) = (
            whole.clone().narrow(1, 1)?.to_device(CPU)?,
            ExpertWeights::from_tensor(&storage.t()?)?,
        );

        storage.slice_set(&storage.ones_like()?, 0, 0)?;
        assert_eq!(row_sums(&whole)?, [4.; 3]);
        assert_eq!(row_sums(&cut)?, [3.; 2]);
        assert_eq!(row_sums(&derived)?, [4.; 3]);
        assert_eq!(row_sums(&transposed)?, [3.; 4]);
    }
    Ok(())
}

#[test]
fn a_dense_view_gives_its_own_bytes() -> Result<()> {
    let view = normal(1, &[3, 5, 7])?.narrow(0, 1, 2)?.narrow(2, 2, 4)?;
    let expected: Vec<u8> = floats(&view)?.into_iter().flat_map(f32::to_le_bytes).collect();
    let weights = ExpertWeights::from_tensor(&view)?;
    assert_eq!(weights.to_bytes()?, expected);
    assert_eq!(bits(&weights.dequantize()?)?, bits(&view)?);
    Ok(())
}

#[test]
fn narrow_and_to_device_keep_the_matrices() -> Result<()> {
    for format in FORMATS {
        let weights = random_weights(2, format, (4, 19, 256))?;
        let (bytes, matrix) = (weights.to_bytes()?, stored_bytes(format, 19 * 256));
        let part = weights.narrow(1, 3)?.to_device(CPU)?.narrow(1, 2)?;
        assert_eq!((part.format(), part.dims()), (format, (2, 19, 256)));
        assert_eq!(part.to_bytes()?, bytes[2 * matrix..]);
        assert_eq!(bits(&part.dequantize()?)?, bits(&weights.dequantize()?.narrow(0, 2, 2)?)?);
        assert_eq!(weights.narrow(4, 0)?.dims(), (0, 19, 256));
    }
    Ok(())
}

#[test]
fn scale_and_bias_change_products_but_not_the_matrices() -> Result<()> {
    let plain = ExpertWeights::from_tensor(&Tensor::ones((1, 2, 3), DType::F32, CPU)?)?;
    let (scale, bias) = (Tensor::new(&[2f64], CPU)?, Tensor::new(&[[1f32, -1.]], CPU)?);
    let changed = plain.clone().bias(&bias)?.scale(&scale)?.exact_activations(true);
    assert_eq!(row_sums(&changed)?, [7., 5.]);
    assert_eq!(row_sums(&plain)?, [3., 3.]);
    assert_eq!(changed.to_bytes()?, plain.to_bytes()?);
    assert_eq!(floats(&changed.dequantize()?)?, [1.; 6]);
    Ok(())
}

#[test]
fn exact_activations_reach_every_expert_and_no_gate_or_adapter() -> Result<()> {
    let xs = normal(1, &[5, 64])?;
    let half = |seed, dims: &[usize]| (normal(seed, dims)? / 8.0)?.to_dtype(DType::BF16);
    let layer = |exact: bool, is_trained: bool| {
        let experts = |count: usize| {
            let gate_up = match is_trained {
                true => ExpertWeights::from_tensor(
                    &Var::from_tensor(&half(2, &[count, 64, 64])?)?.into_inner(),
                )?,
                false => random_weights(2, Format::Q8_0, (count, 64, 64))?,
            };
            let down = random_weights(3, Format::Q8_0, (count, 64, 32))?;
            Experts::from_fused(gate_up.exact_activations(exact), down.exact_activations(exact))
        };
        let gate = |rows| Result::Ok(Linear::new(half(4, &[rows, 64])?, None));
        MoeLayer::new(gate(4)?, Router::top_k(2), experts(4)?)?
            .shared(experts(1)?, Some(gate(1)?))?
            .adapter(Projection::Down, &half(5, &[4, 8, 32])?, &half(6, &[4, 64, 8])?, 1.0)
    };
    for is_trained in [false, true] {
        let built = |exact| bits(&layer(exact, is_trained)?.forward(&xs)?);
        assert_ne!(built(true)?, built(false)?);
        for exact in [false, true] {
            let switched = layer(!exact, is_trained)?.exact_activations(exact);
            assert_eq!(bits(&switched.forward(&xs)?)?, built(exact)?);
        }
    }
    Ok(())
}

#[test]
fn gates_may_be_quantised_and_their_input_is_not_rounded() -> Result<()> {
    let xs = normal(1, &[5, 64])?;
    let experts = |count| crate::inputs::random_experts(Format::F32, count, 64, 32);
    let gate = |rows| random_weights(4, Format::Q4_0, (1, rows, 64));
    let ours = |rows| candle_moe_ops::nn::Linear::try_from(gate(rows)?);
    let candles = |rows| Result::Ok(Linear::new(gate(rows)?.dequantize()?.squeeze(0)?, None));
    let small = MoeLayer::new(ours(4)?, Router::top_k(2), experts(4)?)?;
    let dense = MoeLayer::new(candles(4)?, Router::top_k(2), experts(4)?)?;
    let got = small.shared(experts(1)?, ours(1)?)?.exact_activations(false).forward(&xs)?;
    let expected = dense.shared(experts(1)?, candles(1)?)?.forward(&xs)?;
    let energy = |values: &Tensor| values.sqr()?.sum_all()?.to_scalar::<f32>();
    assert!(energy(&(got - &expected)?)? < 1e-10 * energy(&expected)?);
    Ok(())
}

#[test]
fn scales_biases_and_adapters_see_steps_through_detached_views() -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F64] {
        let half = if dtype == DType::F64 { DType::BF16 } else { dtype };
        let (scale, bias) = (Var::zeros((2, 2), dtype, CPU)?, Var::zeros((3, 2), dtype, CPU)?);
        let (a, b) = (Var::zeros((2, 4, 2), half, CPU)?, Var::zeros((2, 2, 3), half, CPU)?);
        let view = |variable: &Var| variable.as_detached_tensor().t();
        let weights = ExpertWeights::from_tensor(&Tensor::ones((2, 3, 4), DType::F32, CPU)?)?
            .scale(&view(&scale)?.narrow(0, 0, 1)?.squeeze(0)?)?
            .bias(&view(&bias)?)?
            .adapter(&view(&a)?, &view(&b)?, 2.0)?
            .to_device(CPU)?;
        for variable in [&scale, &bias, &a, &b] {
            variable.set(&variable.ones_like()?)?;
        }
        assert_eq!(row_sums(&weights)?, [4. + 1. + 16.; 3], "{dtype:?}");
    }
    Ok(())
}
