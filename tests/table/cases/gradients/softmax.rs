use anyhow::{Context, Result, ensure};
use candle_core::DType::{self, BF16, F32};
use candle_core::Tensor;
use candle_moe_ops::{NonFinite, Softmax, log_softmax, softmax};
use support::compare::{exactly, nmse, same_bits, values};
use support::reference;

use super::Case;
use super::checks::{Op, all_zero, check, gradients};
use crate::backend::Backend;
use crate::cases::for_seeds;
use crate::inputs::{INF, NAN, Random, VIEWS, View, tensor};

pub fn cases() -> Vec<Vec<Case>> {
    vec![cases![Nothing;
        softmax_of_two_zeros, softmax_in_every_type_and_layout, softmax_of_every_length,
        softmax_with_every_option, softmax_with_random_options, softmax_masked_entries_get_zero,
        softmax_of_non_finite_rows, softmax_with_a_faint_sink, softmax_masked_by_its_input,
        softmax_of_nothing, softmax_of_short_rows_and_inner_dimensions,
    ]]
}

fn softmax_of_two_zeros(backend: &Backend) -> Result<()> {
    for &dtype in backend.float_types() {
        let (xs, first) = (tensor(&[0., 0.], 2, dtype)?, tensor(&[1., 0.], 2, dtype)?);
        let got = gradients(backend, View::Contiguous, &[xs], &|t| Ok(softmax(&t[0], 0)?), &first)?;
        exactly(&got[0], &[0.25, -0.25])?;
    }
    Ok(())
}

/// Softmax and log-softmax.
fn plain(backend: &Backend, view: View, dims: &[usize], dim: usize, dtype: DType) -> Result<()> {
    let mut random = Random::new(dims[dim] as u64);
    let (xs, seed) = ([random.normal(dims, 2.0, dtype)?], random.normal(dims, 1.0, dtype)?);
    let logs = |v: &[Vec<f64>]| {
        reference::Softmax::default().log(&v[0], &vec![0.0; v[0].len()], dims, dim, true)
    };
    let shares = |v: &[Vec<f64>]| logs(v).into_iter().map(f64::exp).collect();
    let what = format!("{dtype:?} {dims:?} along {dim}, {view:?}");
    check(backend, view, &xs, (&|t| Ok(softmax(&t[0], dim)?), &shares), &seed)
        .context(what.clone())?;
    check(backend, view, &xs, (&|t| Ok(log_softmax(&t[0], dim)?), &logs), &seed)
        .context(what + ", log")?;
    Ok(())
}

fn softmax_in_every_type_and_layout(backend: &Backend) -> Result<()> {
    for &dtype in backend.float_types() {
        for (index, view) in VIEWS.into_iter().enumerate() {
            plain(backend, view, &[4, 3, 17], index % 3, dtype)?;
        }
    }
    Ok(())
}

fn softmax_of_every_length(backend: &Backend) -> Result<()> {
    for len in backend.sizes(&[2, 9, 16, 33, 130, 256, 257, 600, 5000], &[131_072]) {
        plain(backend, View::Contiguous, &[3, len], 1, F32)?;
    }
    plain(backend, View::Contiguous, &[300, 35], 0, F32)?;
    backend
        .float_types()
        .iter()
        .try_for_each(|&dtype| plain(backend, View::Offset, &[2, 700], 1, dtype))
}

fn softmax_of_short_rows_and_inner_dimensions(backend: &Backend) -> Result<()> {
    let shapes =
        backend.sizes(&[[90, 5, 1], [70, 3, 2]], &[[3000, 3, 1], [2, 70, 150], [2, 300, 5]]);
    for (index, dims) in shapes.iter().enumerate() {
        for (turn, &dtype) in backend.float_types().iter().enumerate() {
            plain(backend, VIEWS[(index + turn) % VIEWS.len()], dims, 1, dtype)?;
        }
    }
    Ok(())
}

/// Scores `[batch, heads, queries, keys]`, with a mask, slopes and sinks as further inputs.
fn attention(
    backend: &Backend,
    random: &mut Random,
    options: &reference::Softmax,
    (dims, mask_dims): (&[usize], &[usize]),
    dtype: DType,
) -> Result<()> {
    let mut mask = random.normals(mask_dims.iter().product(), 1.0);
    mask.iter_mut().skip(2).step_by(5).for_each(|entry| *entry = -INF);
    let inputs = [
        random.normal(dims, 3.0, dtype)?,
        tensor(&mask, mask_dims, dtype)?,
        random.normal(&dims[1..2], 1.0 / dims[3] as f64, dtype)?,
        // A mask that is the same for all keys acts only through the sink's share, so that is large.
        (random.normal(&dims[1..2], 1.0, dtype)? + 3.0)?,
    ];
    let op = |t: &[Tensor]| {
        let mut op =
            Softmax::new().mask(&t[1]).alibi(&t[2]).sinks(&t[3]).non_finite(options.non_finite);
        op = op.scale(options.scale.unwrap_or(1.0)).valid_len(options.valid_len.unwrap_or(dims[3]));
        op = options.softcap.map_or(op.clone(), |cap| op.softcap(cap));
        Ok(if options.causal { op.causal() } else { op }.apply(&t[0], 3)?)
    };
    let places = Tensor::arange(0u32, mask.len() as u32, &candle_core::Device::Cpu)?;
    let places = values(&places.reshape(mask_dims)?.broadcast_as(dims)?)?;
    let expected = |v: &[Vec<f64>]| {
        let mask: Vec<_> = places.iter().map(|&place| v[1][place as usize]).collect();
        let options = reference::Softmax {
            slopes: Some(v[2].clone()),
            sinks: Some(v[3].clone()),
            ..options.clone()
        };
        options.log(&v[0], &mask, dims, 3, true).into_iter().map(f64::exp).collect()
    };
    let (view, seed) = (random.pick(&VIEWS), random.normal(dims, 1.0, dtype)?);
    check(backend, view, &inputs, (&op, &expected), &seed)
        .context(format!("{dtype:?} {dims:?}, mask {mask_dims:?}, {view:?}, {options:?}"))
        .map(drop)
}

fn softmax_with_every_option(backend: &Backend) -> Result<()> {
    let mut random = Random::new(1);
    for (keys, non_finite) in
        [(11, NonFinite::Propagate), (11, NonFinite::Saturate), (300, NonFinite::Saturate)]
    {
        let (scale, softcap, valid_len) = (Some(0.7), Some(3.0), Some(keys - 2));
        let options = reference::Softmax {
            scale,
            softcap,
            valid_len,
            non_finite,
            causal: true,
            ..Default::default()
        };
        for &dtype in backend.float_types() {
            attention(backend, &mut random, &options, (&[2, 3, 4, keys], &[2, 1, 4, keys]), dtype)?;
        }
    }
    Ok(())
}

fn softmax_with_random_options(backend: &Backend) -> Result<()> {
    for_seeds(backend, 60, |random| {
        let dims = [
            random.between(1, 2),
            random.between(2, 3),
            random.between(1, 5),
            random.between(4, 20),
        ];
        // A mask of one number has a gradient whose terms nearly cancel, so no relative bound holds.
        let mut mask_dims = dims.map(|size| random.pick(&[1, size]));
        let whole = random.pick(&[1, 3]);
        mask_dims[whole] = dims[whole];
        let options = reference::Softmax {
            scale: random.pick(&[None, Some(0.25), Some(-0.5)]),
            softcap: random.pick(&[None, Some(2.0)]),
            valid_len: random.pick(&[None, Some(3)]),
            non_finite: random.pick(&[NonFinite::Propagate, NonFinite::Saturate]),
            causal: random.chance(0.5),
            ..Default::default()
        };
        let mask_dims = &mask_dims[random.between(0, whole)..];
        attention(backend, random, &options, (&dims, mask_dims), F32)
    })
}

/// Whatever the entry holds, and whatever gradient arrives for it.
fn softmax_masked_entries_get_zero(backend: &Backend) -> Result<()> {
    for &dtype in backend.float_types() {
        let inputs = [
            tensor(&[0., NAN, 0., -INF, INF], 5, dtype)?,
            tensor(&[0., -INF, 0., 0., 0.], 5, dtype)?,
        ];
        let seed = tensor(&[1., NAN, 0., INF, NAN], 5, dtype)?;
        for policy in [NonFinite::Propagate, NonFinite::Saturate] {
            let masked = |t: &[Tensor]| Softmax::new().mask(&t[1]).valid_len(4).non_finite(policy);
            let plain = |t: &[Tensor]| Ok(masked(t).apply(&t[0], 0)?);
            let capped = |t: &[Tensor]| Ok(masked(t).softcap(4.0).apply(&t[0], 0)?);
            for op in [&plain as Op, &capped] {
                let got = gradients(backend, View::Contiguous, &inputs, op, &seed)?;
                got.iter().try_for_each(|got| exactly(got, &[0.25, 0., -0.25, 0., 0.]))?;
            }
        }
        let (xs, seed) = (tensor(&[3., -INF], 2, dtype)?, tensor(&[1., NAN], 2, dtype)?);
        all_zero(
            &gradients(backend, View::Contiguous, &[xs], &|t| Ok(log_softmax(&t[0], 0)?), &seed)?
                [0],
        )?;
    }
    Ok(())
}

fn softmax_of_non_finite_rows(backend: &Backend) -> Result<()> {
    let rows = [[-INF, -INF, -INF], [NAN, 1., -INF], [INF, INF, 1.], [0., 0., -INF]];
    for (&dtype, len) in backend.float_types().iter().flat_map(|dtype| [(dtype, 3), (dtype, 20)]) {
        let padded = |rows: [[f64; 3]; 4], fill: f64| {
            rows.map(|row| [&row[..], &vec![fill; len - 3]].concat()).concat()
        };
        let xs = [tensor(&padded(rows, -INF), (4, len), dtype)?];
        let seed = tensor(&padded([[1., 0., 0.]; 4], 0.0), (4, len), dtype)?;
        let run = |policy| {
            let op = |t: &[Tensor]| Ok(Softmax::new().non_finite(policy).apply(&t[0], 1)?);
            gradients(backend, View::Contiguous, &xs, &op, &seed)
        };
        let last = [0.25, -0.25, 0.];
        exactly(
            &run(NonFinite::Propagate)?[0],
            &padded([[0.; 3], [NAN, NAN, 0.], [NAN; 3], last], 0.0),
        )?;
        exactly(&run(NonFinite::Saturate)?[0], &padded([[0.; 3], [0.; 3], [0.; 3], last], 0.0))?;
    }
    let inputs = [tensor(&[0.; 6], (3, 1, 2), F32)?, tensor(&[-INF, INF, NAN], 3, F32)?];
    let op = |t: &[Tensor]| {
        Ok(Softmax::new().sinks(&t[1]).non_finite(NonFinite::Saturate).apply(&t[0], 2)?)
    };
    let got = gradients(
        backend,
        View::Contiguous,
        &inputs,
        &op,
        &tensor(&[1., 0.].repeat(3), (3, 1, 2), F32)?,
    )?;
    exactly(&got[0], &[0.25, -0.25, 0., 0., 0., 0.])?;
    all_zero(&got[1])
}

/// One less the sum of the rounded results would be 0.
fn softmax_with_a_faint_sink(backend: &Backend) -> Result<()> {
    for dtype in [F32, BF16] {
        let inputs = [tensor(&[0., 0.], (1, 1, 2), dtype)?, tensor(&[-20.], 1, F32)?];
        let op = |t: &[Tensor]| Ok(Softmax::new().sinks(&t[1]).apply(&t[0], 2)?);
        let got = gradients(
            backend,
            View::Contiguous,
            &inputs,
            &op,
            &tensor(&[1., 1.], (1, 1, 2), dtype)?,
        )?;
        nmse(&got[1], &[-(-20f64).exp() / 2.0], 1e-10)?;
    }
    Ok(())
}

fn softmax_masked_by_its_input(backend: &Backend) -> Result<()> {
    let mut random = Random::new(2);
    let (xs, seed) = ([random.normal(&[3, 7], 1.0, F32)?], random.normal(&[3, 7], 1.0, F32)?);
    let twice = |t: &[Tensor]| Ok(Softmax::new().mask(&t[0]).apply(&t[0], 1)?);
    let scaled = |t: &[Tensor]| Ok(Softmax::new().scale(2.0).apply(&t[0], 1)?);
    let got = gradients(backend, View::Contiguous, &xs, &twice, &seed)?;
    ensure!(values(&got[0])?.iter().all(|&value| value != 0.0));
    same_bits(&got[0], &gradients(backend, View::Contiguous, &xs, &scaled, &seed)?[0])
}

fn softmax_of_nothing(backend: &Backend) -> Result<()> {
    for dims in [[0, 2, 3, 4], [1, 2, 3, 0]] {
        let xs = tensor(&[], &dims, F32)?;
        let inputs = [xs.clone(), tensor(&[1.], 1, F32)?, tensor(&[1., 2.], 2, F32)?];
        let op = |t: &[Tensor]| {
            Ok(Softmax::new().mask(&t[1]).sinks(&t[2]).alibi(&t[2]).apply(&t[0], 3)?)
        };
        gradients(backend, View::Contiguous, &inputs, &op, &xs)?.iter().try_for_each(all_zero)?;
    }
    Ok(())
}
