use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use candle_core::DType::{self, BF16, F32, I32, I64, U32};
use candle_core::{Device, Tensor};
use candle_moe_ops::{ExpertWeights, Format, mul_mat_id};
use support::compare::{self, exactly, nmse, same_bits, values};
use support::formats::{self, FORMATS, block_len, random_blocks, stored_bytes, tame_scales};
use support::reference::Matrices;

use super::{Case, for_seeds, huge};
use crate::backend::Backend;
use crate::inputs::{
    ACTIVATION_TYPES, ID_TYPES, INF, NAN, Random, VIEWS, View, Weights, in_batches, leave_garbage,
    tensor,
};

pub const DENSE: [Format; 3] = [Format::F32, Format::F16, Format::BF16];
/// Dense, and quantised with and without offsets.
const SOME: [Format; 4] = [Format::F32, Format::BF16, Format::Q8_0, Format::Q4K];

/// Token counts on either side of the switch from matrix-vector kernels to tiles.
const BATCHES: [usize; 2] = [3, 40];

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing, formats::all(); random_bits],
        cases![Nothing, formats::unpackers(); extreme_codes, odd_n, long_k],
        cases![Nothing, FORMATS.into_iter().chain([Format::F8G128]);
            gaussians, exact_activations,
            scale_and_bias, huge_and_tiny_activations, non_finite_activations_stay_in_their_rows,
            random_shapes_and_layouts,
        ],
        cases![Nothing, formats::SOME_WITHOUT_ENCODER;
            scale_and_bias, huge_and_tiny_activations, non_finite_activations_stay_in_their_rows,
        ],
        cases![Nothing, DENSE; any_k, dense_weights_in_every_layout, transposed_and_interleaved],
        cases![Nothing, SOME;
            tokens_on_one_expert, skewed_routing, inputs_for_each_slot, repeated_ids, invalid_ids,
            every_type_and_layout, broadcast_inputs, empty_inputs, narrowed_weights,
            outliers_spoil_only_32_neighbours, repeats_bit_for_bit,
        ],
        cases![Nothing; k_of_three_blocks, weights_beyond_f16, many_experts_and_slots],
        cases![Speed, SOME; many_tokens],
        cases![Speed; offsets_past_2_gib],
        cases![BatchInvariance, formats::unpackers(); prefill_equals_decode],
        cases![BatchInvariance, DENSE; transposed_prefill_equals_decode],
    ]
}

/// A small K that is more than one block, or for a dense format has a tail.
fn width(format: Format) -> usize {
    match block_len(format) {
        1 => 75,
        32 => 96,
        len => 2 * len,
    }
}

fn expected(weights: &Matrices, xs: &Tensor, ids: &Tensor) -> Result<Vec<f64>> {
    let inputs = if xs.rank() == 3 { xs.dim(1)? } else { 1 };
    Ok(weights.mul_mat_id(&values(xs)?, inputs, &values(ids)?, ids.dim(1)?))
}

/// Checks `xs` and `ids`, which are on the backend, in calls of `batch` tokens.
pub fn check_placed(
    backend: &Backend,
    weights: &Weights,
    xs: &Tensor,
    ids: &Tensor,
    batch: usize,
) -> Result<Tensor> {
    let run = || -> Result<Tensor> {
        let (actual, (tokens, slots)) = (weights.on(backend)?, ids.dims2()?);
        let ys = in_batches(tokens, batch, |first, len| {
            mul_mat_id(&actual, &xs.narrow(0, first, len)?, &ids.narrow(0, first, len)?)
        })?;
        compare::shape_and_type(&ys, &[tokens, slots, actual.dims().1], xs.dtype())?;
        nmse(&ys, &expected(&weights.expected, xs, ids)?, weights.bound)?;
        Ok(ys)
    };
    run().with_context(|| {
        let describe =
            |t: &Tensor| format!("{:?} {:?} strides {:?}", t.dtype(), t.dims(), t.stride());
        let (format, dims) = (weights.actual.format(), weights.actual.dims());
        format!("{format} {dims:?}, xs {}, ids {}, batch {batch}", describe(xs), describe(ids))
    })
}

pub fn check(backend: &Backend, weights: &Weights, xs: &Tensor, ids: &Tensor) -> Result<Tensor> {
    check_placed(backend, weights, &backend.put(xs)?, &backend.put(ids)?, ids.dim(0)?)
}

/// Gaussian tokens with two random ids each, at once and then a few at a time.
fn check_random(backend: &Backend, weights: &Weights, tokens: usize) -> Result<()> {
    let (mut random, (experts, _, k)) = (Random::new(99), weights.actual.dims());
    let xs = backend.put(&random.normal(&[tokens, k], 1.0, F32)?)?;
    let ids = backend.put(&random.ids(&[tokens, 2], experts, U32)?)?;
    [tokens, 4]
        .iter()
        .try_for_each(|&batch| check_placed(backend, weights, &xs, &ids, batch).map(drop))
}

pub fn from_blocks(blocks: &[u8], format: Format, dims: (usize, usize, usize)) -> Result<Weights> {
    Weights::new(ExpertWeights::from_bytes(blocks, format, dims, &Device::Cpu)?)
}

fn random_bits(backend: &Backend, format: Format) -> Result<()> {
    let dims = (3, 35, width(format));
    let blocks = random_blocks(&mut Random::new(1).0, format, dims.0 * dims.1 * dims.2);
    let weights = from_blocks(&blocks, format, dims)?;
    check_random(backend, &weights, 25)?;
    check_random(backend, &weights.exact(true), 25)
}

fn gaussians(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(2);
    let weights = random.weights(format, (3, 80, width(format)))?;
    for (index, tokens) in backend.sizes(&[1, 2, 5, 8, 9, 33], &[70, 300]).into_iter().enumerate() {
        let xs = random.normal(&[tokens, width(format)], 1.0, ACTIVATION_TYPES[index % 3])?;
        check(backend, &weights, &xs, &random.ids(&[tokens, 2], 3, U32)?)?;
    }
    Ok(())
}

/// The largest codes against the largest activations, which 16-bit partial sums cannot hold.
fn extreme_codes(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(3), width(format));
    let fills = [0x00, 0x7f, 0x80, 0xff, 0x77, 0x88].repeat(3);
    let mut blocks: Vec<u8> =
        fills.iter().flat_map(|&fill| vec![fill; stored_bytes(format, k)]).collect();
    tame_scales(&mut random.0, format, &mut blocks);
    let weights = from_blocks(&blocks, format, (1, fills.len(), k))?;
    BATCHES.into_iter().try_for_each(|tokens| {
        let xs: Vec<_> = (0..tokens).flat_map(|token| vec![[1.0, -1.0][token % 2]; k]).collect();
        let ids = random.ids(&[tokens, 1], 1, U32)?;
        check(backend, &weights, &tensor(&xs, (tokens, k), F32)?, &ids).map(drop)
    })
}

fn odd_n(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(4), block_len(format).max(32));
    for n in backend.sizes(&[1, 15, 17, 67], &[2, 7, 16, 31, 33, 48, 129, 530]) {
        check_random(backend, &random.weights(format, (2, n, k))?, 14 + 50 / n)?;
    }
    Ok(())
}

fn long_k(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(5);
    for k in backend.sizes(&[2304], &[16_384]) {
        let k = k + block_len(format);
        check_random(backend, &random.weights(format, (1, 17, k))?, 13)?;
        if !backend.emulated {
            check_random(backend, &random.weights(format, (1, 17, k))?.exact(true), 40)?;
        }
    }
    Ok(())
}

fn any_k(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(6);
    let ks = backend.sizes(&[1, 2, 3, 7, 31, 33, 65], &Vec::from_iter(4..=130));
    ks.into_iter().try_for_each(|k| check_random(backend, &random.weights(format, (2, 9, k))?, 24))
}

fn k_of_three_blocks(backend: &Backend) -> Result<()> {
    let weights = Weights::new(ExpertWeights::quantize(
        &tensor(&[127.; 96], (1, 1, 96), F32)?,
        Format::Q8_0,
    )?)?;
    let (xs, ids) = (tensor(&[1.; 96], (1, 96), F32)?, tensor(&[0.], (1, 1), U32)?);
    nmse(&check(backend, &weights, &xs, &ids)?, &[127. * 96.], weights.bound)
}

fn exact_activations(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(7);
    let weights = random.weights(format, (2, 21, width(format)))?.exact(true);
    for (tokens, dtype) in [(1, F32), (7, F32), (40, F32), (2, BF16), (20, DType::F16)] {
        // Cubed Gaussians have the outliers that rounding serves badly.
        let xs = random.normal(&[tokens, width(format)], 1.0, F32)?;
        let xs = (xs.sqr()? * xs)?.to_dtype(dtype)?;
        check(backend, &weights, &xs, &random.ids(&[tokens, 2], 2, U32)?)?;
    }
    Ok(())
}

fn scale_and_bias(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(8);
    let plain = random.weights(format, (4, 19, block_len(format).max(32)))?;
    let scaled = plain.clone().scaled(&mut random)?;
    let both = scaled.clone().biased(&mut random)?;
    [plain.biased(&mut random)?, scaled, both.clone(), both.exact(true)]
        .iter()
        .try_for_each(|weights| check_random(backend, weights, 14))
}

fn huge_and_tiny_activations(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(9), width(format));
    let weights = random.weights(format, (2, 40, k))?;
    for (tokens, dtype) in [(4, F32), (40, F32), (4, BF16)] {
        // Each size of token is held to the bound on its own, though they share a call.
        let half = tokens / 2;
        let mut xs = [random.normals(half * k, 4e5), random.normals(half * k, 1e-9)].concat();
        xs.iter_mut().for_each(|x| *x = x.clamp(-1e6, 1e6));
        xs[..k].fill(1e6);
        let (xs, ids) = (tensor(&xs, (tokens, k), dtype)?, random.ids(&[tokens, 2], 2, U32)?);
        let ys = check(backend, &weights, &xs, &ids)?;
        let tiny = &expected(&weights.expected, &xs, &ids)?[ys.elem_count() / 2..];
        nmse(&ys.narrow(0, half, half)?, tiny, weights.bound).context("the tiny tokens")?;
    }
    BATCHES.into_iter().try_for_each(|tokens| {
        let ids = random.ids(&[tokens, 1], 2, U32)?;
        check(backend, &weights, &Tensor::zeros((tokens, k), F32, &Device::Cpu)?, &ids).map(drop)
    })
}

fn weights_beyond_f16(backend: &Backend) -> Result<()> {
    let mut random = Random::new(10);
    for format in [Format::F32, Format::BF16, Format::MXFP4] {
        for std in [1e9, 1e-12] {
            let floats = random.normal(&[2, 20, 64], std, F32)?;
            check_random(backend, &Weights::new(ExpertWeights::quantize(&floats, format)?)?, 20)?;
        }
    }
    // Sums pass f16's range on their way to a result within it.
    let signs: Vec<_> = (0..128).map(|i| if i < 65 { 1. } else { -1. }).collect();
    let weights =
        Weights::new(ExpertWeights::from_tensor(&tensor(&signs, (1, 1, 128), DType::F16)?)?)?;
    BATCHES.into_iter().try_for_each(|tokens| {
        let xs = tensor(&vec![16384.; tokens * 128], (tokens, 128), DType::F16)?;
        let ys = check(backend, &weights, &xs, &random.ids(&[tokens, 1], 1, U32)?)?;
        exactly(&ys, &vec![32768.; tokens])
    })
}

fn outliers_spoil_only_32_neighbours(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(11);
    let mut floats = random.normals(40 * 256, 0.1);
    floats.chunks_mut(256).for_each(|row| row[32..64].fill(0.0));
    let weights =
        Weights::new(ExpertWeights::quantize(&tensor(&floats, (1, 40, 256), F32)?, format)?)?;
    BATCHES.into_iter().try_for_each(|tokens| {
        let mut xs = random.normals(tokens * 256, 1.0);
        xs.chunks_mut(256).for_each(|row| row[40] = 300.0);
        let ids = random.ids(&[tokens, 1], 1, U32)?;
        check(backend, &weights, &tensor(&xs, (tokens, 256), F32)?, &ids).map(drop)
    })
}

fn non_finite_activations_stay_in_their_rows(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, n, k) = (Random::new(12), 18, width(format));
    let weights = random.weights(format, (2, n, k))?;
    for (tokens, exact) in [(4, false), (20, false), (4, true)] {
        let actual = weights.on(backend)?.exact_activations(exact);
        let mut ids = values(&random.ids(&[tokens, 2], 2, I32)?)?;
        ids[6] = -1.0;
        let ids = backend.put(&tensor(&ids, (tokens, 2), I32)?)?;
        let run = |xs: &[f64]| {
            values(&mul_mat_id(&actual, &backend.put(&tensor(xs, (tokens, 2, k), F32)?)?, &ids)?)
        };
        let mut xs = random.normals(tokens * 2 * k, 1.0);
        let clean = run(&xs)?;
        (xs[k], xs[3 * k - 1], xs[5 * k + 40], xs[6 * k]) = (NAN, INF, -INF, NAN);
        for (row, (got, clean)) in run(&xs)?.chunks(n).zip(clean.chunks(n)).enumerate() {
            let fine = match row {
                1 | 2 | 5 => got.iter().all(|y| !y.is_finite()),
                _ => got == clean,
            };
            ensure!(fine, "{tokens} tokens, exact {exact}, row {row}: {got:?}, was {clean:?}");
        }
    }
    Ok(())
}

fn tokens_on_one_expert(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(13), block_len(format).max(32));
    let weights = random.weights(format, (3, 66, k))?;
    let edges = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 200];
    let xs = random.normal(&[200, k], 1.0, F32)?;
    backend.sizes(&edges, &Vec::from_iter(5..200)).into_iter().try_for_each(|tokens| {
        let ids = tensor(&vec![1.; tokens], (tokens, 1), U32)?;
        check(backend, &weights, &xs.narrow(0, 0, tokens)?, &ids).map(drop)
    })
}

fn skewed_routing(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, tokens, k) = (Random::new(14), 90, block_len(format).max(32));
    let weights = random.weights(format, (24, 20, k))?;
    // Each odd expert is half as popular as the one before, and even ones get nothing.
    let id = |_| f64::from((random.between(1, 1 << 11) as u32).trailing_zeros() * 2 + 1);
    let ids = tensor(&Vec::from_iter((0..tokens * 3).map(id)), (tokens, 3), U32)?;
    check(backend, &weights, &random.normal(&[tokens, k], 1.0, F32)?, &ids).map(drop)
}

fn many_experts_and_slots(backend: &Backend) -> Result<()> {
    let mut random = Random::new(15);
    let shapes = backend.sizes(&[(60, 1, 70), (384, 14, 10), (1100, 30, 3)], &[(4096, 600, 8)]);
    for (experts, tokens, slots) in shapes {
        let weights = random.weights(Format::Q4_0, (experts, 3, 32))?;
        let ids = random.ids(&[tokens, slots], experts, U32)?;
        check(backend, &weights, &random.normal(&[tokens, 32], 1.0, F32)?, &ids)?;
    }
    Ok(())
}

fn many_tokens(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(16), block_len(format).max(32));
    let (weights, tokens) =
        (random.weights(format, (5, 3, k))?, if k == 32 { 33_000 } else { 4500 });
    let ids = random.ids(&[tokens, 2], 6, U32)?;
    check(backend, &weights, &random.normal(&[tokens, 2, k], 1.0, F32)?, &ids).map(drop)
}

fn offsets_past_2_gib(backend: &Backend) -> Result<()> {
    let (mut random, n, k) = (Random::new(17), 1024, 256);
    let last = Matrices::new((1, n, k), random.normals(n * k, 1.0));
    let all = huge(backend, &last.values)?.reshape(((), n, k))?;
    let weights = ExpertWeights::from_tensor(&all)?;
    BATCHES.into_iter().try_for_each(|tokens| {
        let xs = random.normal(&[tokens, k], 1.0, F32)?;
        let ids = tensor(&vec![(weights.dims().0 - 1) as f64; tokens], (tokens, 1), U32)?;
        let ys = mul_mat_id(&weights, &backend.put(&xs)?, &backend.put(&ids)?)?;
        nmse(&ys, &expected(&last, &xs, &ids.zeros_like()?)?, 1e-10)
    })
}

fn inputs_for_each_slot(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(18), block_len(format).max(32));
    let weights = random.weights(format, (4, 24, k))?;
    for (inputs, slots) in [(1, 3), (3, 3), (2, 5), (4, 2)] {
        for tokens in [2, 19] {
            let xs = random.normal(&[tokens, inputs, k], 1.0, F32)?;
            check(backend, &weights, &xs, &random.ids(&[tokens, slots], 4, U32)?)?;
        }
    }
    Ok(())
}

fn repeated_ids(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(19), block_len(format).max(32));
    let weights = random.weights(format, (3, 70, k))?;
    for (tokens, inputs) in [(1, 1), (1, 3), (20, 1)] {
        let ids = tensor(&vec![2.; tokens * 3], (tokens, 3), U32)?;
        check(backend, &weights, &random.normal(&[tokens, inputs, k], 1.0, F32)?, &ids)?;
    }
    Ok(())
}

fn invalid_ids(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, n, k) = (Random::new(20), 37, block_len(format).max(32));
    let weights = random.weights(format, (3, n, k))?.biased(&mut random)?;
    let wrap = 2f64.powi(32);
    let invalid = [
        (U32, [3., wrap / 2., wrap - 1.]),
        (I32, [-1., 3., -wrap / 2.]),
        (I64, [-1., wrap + 1., 1. - wrap]),
    ];
    for ((dtype, [a, b, c]), tokens) in
        invalid.into_iter().flat_map(|ids| BATCHES.map(|t| (ids, t)))
    {
        let xs = random.normal(&[tokens, k], 1.0, F32)?;
        for slots in [[a, 1., b, c], [a, b, c, a]] {
            let ids = tensor(&slots.repeat(tokens), (tokens, 4), dtype)?;
            leave_garbage(backend, tokens * 4 * n)?;
            check(backend, &weights, &xs, &ids)?;
        }
    }
    Ok(())
}

fn every_type_and_layout(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(21), block_len(format).max(32));
    let weights = random.weights(format, (3, 20, k))?;
    for (index, (view, dtype)) in
        VIEWS.iter().flat_map(|v| ACTIVATION_TYPES.map(|t| (v, t))).enumerate()
    {
        let tokens = [3, 14][index % 2];
        let xs = view.of(backend, &random.normal(&[tokens, 2, k], 1.0, dtype)?)?;
        let ids =
            VIEWS[index % 5].of(backend, &random.ids(&[tokens, 2], 3, ID_TYPES[index / 5])?)?;
        check_placed(backend, &weights, &xs, &ids, tokens)?;
    }
    Ok(())
}

fn broadcast_inputs(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(22), block_len(format).max(32));
    let weights = random.weights(format, (3, 70, k))?;
    for (xs_dims, ids_dims) in [([1, 2, k], [12, 2]), ([12, 1, k], [1, 2]), ([12, 2, 1], [12, 1])] {
        let xs = backend.put(&random.normal(&xs_dims, 1.0, F32)?)?.broadcast_as((12, 2, k))?;
        let ids = backend.put(&random.ids(&ids_dims, 3, I32)?)?.broadcast_as((12, 2))?;
        check_placed(backend, &weights, &xs, &ids, 12)?;
    }
    Ok(())
}

fn dense_weights_in_every_layout(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(23);
    let dtype =
        ACTIVATION_TYPES[DENSE.iter().position(|&dense| dense == format).context("quantised")?];
    let floats = random.normal(&[3, 19, 40], 0.2, dtype)?;
    let mut views =
        VIEWS.iter().map(|view| view.of(backend, &floats)).collect::<Result<Vec<_>>>()?;
    views.push(views[0].narrow(0, 1, 1)?.broadcast_as((3, 19, 40))?);
    views.push(views[0].narrow(1, 1, 1)?.broadcast_as((3, 19, 40))?);
    views.push(backend.put(&floats.transpose(0, 1)?.contiguous()?)?.transpose(0, 1)?);
    views.push(views[0].narrow(2, 1, 1)?.broadcast_as((3, 19, 40))?);
    for (index, floats) in views.iter().enumerate() {
        let dtype = if index == 4 && backend.has_f64 { DType::F64 } else { dtype };
        let (scale, bias) =
            (random.normal(&[3], 1.0, dtype)?, random.normal(&[3, 19], 1.0, dtype)?);
        let view = VIEWS[index % 5];
        let actual = ExpertWeights::from_tensor(floats)?.scale(&view.of(backend, &scale)?)?;
        let weights = Weights {
            actual: actual.bias(&view.of(backend, &bias)?)?,
            expected: Matrices {
                dims: (3, 19, 40),
                values: values(floats)?,
                scale: values(&scale)?,
                bias: values(&bias)?,
            },
            bound: compare::product_bound(format, false),
        };
        check_random(backend, &weights, 24).context(format!("strides {:?}", floats.stride()))?;
    }
    Ok(())
}

/// Gaussian weights that are stored `[E, K, N]`, in a `view`.
fn transposed(
    backend: &Backend,
    format: Format,
    (experts, n, k): (usize, usize, usize),
    view: View,
) -> Result<Weights> {
    let dtype: DType = format.to_string().parse()?;
    let stored = Random::new(29).normal(&[experts, k, n], (k as f64).sqrt().recip(), dtype)?;
    let weights = Weights::new(ExpertWeights::from_tensor(&view.of(backend, &stored)?.t()?)?)?;
    // No backend rounds activations for them.
    Ok(Weights { bound: compare::product_bound(format, true), ..weights })
}

fn transposed_and_interleaved(backend: &Backend, format: Format) -> Result<()> {
    let shapes =
        [(2, 15, 9), (2, 16, 128), (2, 17, 7), (1, 145, 263), (1, 33, 16_391), (8, 2100, 20)];
    for dims in backend.sizes(&[(2, 40, 24)], &shapes) {
        for view in [View::Contiguous, View::Stepped] {
            let weights = transposed(backend, format, dims, view)?;
            let (mut random, (experts, _, k)) = (Random::new(30), dims);
            for (tokens, slots) in
                backend.sizes(&[(1, 1), (13, 2)], &[(8, 1), (2, experts), (1, experts)])
            {
                let xs = random.normal(&[tokens, k], 1.0, F32)?;
                check(backend, &weights, &xs, &random.ids(&[tokens, slots], experts, U32)?)?;
            }
        }
    }
    Ok(())
}

fn transposed_prefill_equals_decode(backend: &Backend, format: Format) -> Result<()> {
    [View::Contiguous, View::Stepped].into_iter().try_for_each(|view| {
        check_batches(backend, &transposed(backend, format, (2, 53, 301), view)?, 30, &[1, 3, 13])
    })
}

fn empty_inputs(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(24);
    let full = [2, 5, block_len(format), 3, 2];
    for zero in 0..full.len() {
        let [experts, n, k, tokens, slots] =
            std::array::from_fn(|i| if i == zero { 0 } else { full[i] });
        let weights = random.weights(format, (experts, n, k))?.biased(&mut random)?;
        let xs = Tensor::zeros((tokens, k), F32, &backend.device)?;
        let ids = Tensor::zeros((tokens, slots), U32, &backend.device)?;
        let ys = mul_mat_id(&weights.on(backend)?, &xs, &ids)?;
        compare::shape_and_type(&ys, &[tokens, slots, n], F32)?;
        if ys.elem_count() > 0 {
            // No experts give zeros; no columns give the bias.
            let expected =
                weights.expected.mul_mat_id(&vec![0.; tokens * k], 1, &values(&ids)?, slots);
            exactly(&ys, &expected).context(format!("E = {experts}, K = {k}"))?;
        }
    }
    Ok(())
}

fn narrowed_weights(backend: &Backend, format: Format) -> Result<()> {
    let (mut random, k) = (Random::new(25), block_len(format).max(32));
    let weights = random.weights(format, (5, 21, k))?.scaled(&mut random)?.biased(&mut random)?;
    for part in [
        weights.on(backend)?.narrow(2, 2)?,
        weights.actual.narrow(2, 2)?.to_device(&backend.device)?,
    ] {
        for tokens in BATCHES {
            let xs = random.normal(&[tokens, k], 1.0, F32)?;
            let ids = |ids: [f64; 3]| tensor(&ids.repeat(tokens), (tokens, 3), I64);
            let ys = mul_mat_id(&part, &backend.put(&xs)?, &backend.put(&ids([1., 0., 2.])?)?)?;
            nmse(&ys, &expected(&weights.expected, &xs, &ids([3., 2., -1.])?)?, weights.bound)?;
        }
    }
    Ok(())
}

fn check_batches(
    backend: &Backend,
    weights: &Weights,
    tokens: usize,
    batches: &[usize],
) -> Result<()> {
    let (mut random, (experts, _, k)) = (Random::new(26), weights.actual.dims());
    let xs = backend.put(&random.normal(&[tokens, k], 1.0, F32)?)?;
    let ids = backend.put(&random.ids(&[tokens, 2], experts, U32)?)?;
    let whole = check_placed(backend, weights, &xs, &ids, tokens)?;
    batches.iter().try_for_each(|&batch| {
        same_bits(&check_placed(backend, weights, &xs, &ids, batch)?, &whole)
            .context(format!("{tokens} tokens in batches of {batch}"))
    })
}

fn repeats_bit_for_bit(backend: &Backend, format: Format) -> Result<()> {
    let weights = Random::new(27).weights(format, (3, 40, width(format)))?;
    BATCHES.into_iter().try_for_each(|tokens| check_batches(backend, &weights, tokens, &[tokens]))
}

fn prefill_equals_decode(backend: &Backend, format: Format) -> Result<()> {
    let mut random = Random::new(28);
    let weights = random.weights(format, (2, 37, 1024 + width(format)))?.biased(&mut random)?;
    check_batches(backend, &weights, 90, &[1, 3, 13])?;
    check_batches(backend, &weights.exact(true), 90, &[1, 13])
}

fn random_shapes_and_layouts(backend: &Backend, format: Format) -> Result<()> {
    /// The bounds are for Gaussian inputs on average, and say little about fewer outputs.
    const ENOUGH_OUTPUTS: usize = 64;
    for_seeds(backend, 24, |random| {
        // Each format gets shapes of its own.
        let random = &mut Random::new(random.between(0, 1 << 30) as u64 + format as u64);
        let k = block_len(format) * random.between(1, (160 / block_len(format)).max(2));
        let (experts, n, tokens) =
            (random.between(1, 5), random.between(1, 50), random.between(1, 30));
        let (inputs, slots) = (random.between(1, 3), random.between(1, 4));
        let (dtype, id_type) = (random.pick(&ACTIVATION_TYPES), random.pick(&ID_TYPES));
        let ids = random.ids(&[tokens, slots], experts + 1, id_type)?;
        let rows = values(&ids)?.into_iter().enumerate().filter(|row| row.1 < experts as f64);
        let rows: HashSet<_> = rows.map(|(at, id)| (at / slots, id as usize)).collect();
        let exact = random.chance(0.2) || rows.len() * n < ENOUGH_OUTPUTS;
        let mut weights = random.weights(format, (experts, n, k))?.exact(exact);
        if random.chance(0.3) {
            weights = weights.scaled(random)?.biased(random)?;
        }
        let xs =
            random.pick(&VIEWS).of(backend, &random.normal(&[tokens, inputs, k], 1.0, dtype)?)?;
        check_placed(backend, &weights, &xs, &random.pick(&VIEWS).of(backend, &ids)?, tokens)
            .map(drop)
    })
}
