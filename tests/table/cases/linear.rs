use anyhow::{Result, ensure};
use candle_core::{DType, Module, Tensor};
use candle_moe_ops::{Format, backward, nn};
use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
use support::compare::{nmse, shape_and_type, values};
use support::formats::FORMATS;

use super::Case;
use crate::backend::Backend;
use crate::inputs::{ACTIVATION_TYPES, Random, VIEWS, View};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, FORMATS; matches_the_reference],
        cases![Nothing; any_rank_and_layout, trains_as_candles_does, refuses_wrong_shapes],
        cases![F64; f64_weights],
    ]
}

fn matches_the_reference(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(1);
    let weights = random.weights(format, (1, 70, 256))?.biased(&mut random)?;
    let linear = nn::Linear::try_from(weights.on(backend)?)?;
    let rounded = linear.quantize(Format::F32)?;
    let xs = random.normal(&[2, 256], 1.0, DType::F32)?;
    let expected = weights.expected.mul_mat_id(&values(&xs)?, 1, &[0.0; 2], 1);
    nmse(&rounded.forward(&backend.put(&xs)?)?, &expected, 1e-10)?;
    for (tokens, dtype) in [3, 20, 4].into_iter().zip(ACTIVATION_TYPES) {
        let xs = random.normal(&[tokens, 256], 1.0, dtype)?;
        let got = linear.forward(&backend.put(&xs)?)?;
        shape_and_type(&got, &[tokens, 70], dtype)?;
        let expected = weights.expected.mul_mat_id(&values(&xs)?, 1, &vec![0.0; tokens], 1);
        nmse(&got, &expected, weights.bound)?;
    }
    Ok(())
}

fn any_rank_and_layout(backend: &Backend) -> Result<()> {
    let mut random = Random::new(2);
    let weights = random.weights(Format::F32, (1, 5, 24))?;
    let weight = weights.actual.dequantize()?.squeeze(0)?;
    for (view, leading) in VIEWS.into_iter().zip([&[][..], &[3], &[2, 3], &[2, 1, 2, 3], &[4]]) {
        let (tokens, xs) =
            (leading.iter().product(), random.normal(&[leading, &[24]].concat(), 1.0, DType::F32)?);
        let got =
            nn::Linear::new(view.of(backend, &weight)?, None).forward(&view.of(backend, &xs)?)?;
        shape_and_type(&got, &[leading, &[5]].concat(), DType::F32)?;
        let expected = weights.expected.mul_mat_id(&values(&xs)?, 1, &vec![0.0; tokens], 1);
        nmse(&got, &expected, weights.bound)?;
    }
    let none = Tensor::zeros((2, 0, 24), DType::F32, &backend.device)?;
    let linear = nn::Linear::new(View::Contiguous.of(backend, &weight)?, None);
    shape_and_type(&linear.forward(&none)?, &[2, 0, 5], DType::F32)
}

fn trains_as_candles_does(backend: &Backend) -> Result<()> {
    let (map, mut random) = (VarMap::new(), Random::new(3));
    let vb = VarBuilder::from_varmap(&map, DType::F32, &backend.device);
    let (own, candles) = (nn::linear(24, 5, vb.clone())?, candle_nn::linear(24, 5, vb.clone())?);
    let xs = vb.get((2, 3, 24), "xs")?;
    for variable in map.all_vars() {
        variable.set(&backend.put(&random.normal(variable.dims(), 0.3, DType::F32)?)?)?;
    }
    let mut optimiser = SGD::new(map.all_vars(), 0.01)?;
    // The second round shows that the layer sees the first's step.
    for _ in 0..2 {
        let got = backward(&own.forward(&xs)?.sqr()?.sum_all()?)?;
        let expected = candles.forward(&xs)?.sqr()?.sum_all()?.backward()?;
        for variable in map.all_vars() {
            let [got, expected] =
                [&got, &expected].map(|all| all.get(&variable).expect("a gradient"));
            nmse(got, &values(expected)?, 3e-10)?;
        }
        optimiser.step(&got)?;
    }
    Ok(())
}

fn refuses_wrong_shapes(backend: &Backend) -> Result<()> {
    let mut random = Random::new(4);
    let two = random.weights(Format::F32, (2, 5, 24))?.on(backend)?;
    let mut normal = |dims: &[usize]| backend.put(&random.normal(dims, 1.0, DType::F32)?);
    let (weight, xs) = (normal(&[5, 24])?, normal(&[3, 24])?);
    let vast = normal(&[24])?.broadcast_as((1 << 32, 1 << 32, 24))?;
    for (result, words) in [
        (nn::Linear::try_from(two).map(drop), "(2, 5, 24)"),
        (nn::Linear::new(weight.clone(), None).forward(&normal(&[3, 23])?).map(drop), "24"),
        (nn::Linear::new(weight.clone(), Some(normal(&[3, 5])?)).forward(&xs).map(drop), "a bias"),
        (nn::Linear::new(weight.get(0)?, None).forward(&xs).map(drop), "[N, K]"),
        (nn::Linear::new(weight, None).forward(&vast).map(drop), "Linear"),
    ] {
        let message = result.err().map(|error| error.to_string()).unwrap_or_default();
        ensure!(message.contains(words), "expected `{words}` in `{message}`");
    }
    Ok(())
}

fn f64_weights(backend: &Backend) -> Result<()> {
    let on =
        |values: &[[f64; 2]]| Tensor::from_slice(values.as_flattened(), (1, 2), &backend.device);
    let got = nn::Linear::new(on(&[[1.0, 1e-12]])?, None).forward(&on(&[[1.0, 1.0]])?.get(0)?)?;
    ensure!(values(&got)? == [1.0 + 1e-12], "the product was rounded: {got}");
    Ok(())
}
