use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, DType::F32, Tensor};
use candle_moe_ops::{NonFinite, Softmax, log_softmax, softmax, softmax_last_dim};
use support::compare::{self, exactly, same_bits, values};
use support::reference::{self, Softmax as Options};

use super::{Case, for_seeds, huge};
use crate::backend::Backend;
use crate::inputs::{INF, NAN, Random, VIEWS, View, in_batches, tensor};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing;
            every_tail_length, medium_rows, long_peaked_rows, long_rows_with_options,
            every_dimension_and_layout, broadcast_input, empty_inputs, extreme_logits, scale,
            masks_of_every_shape_and_type, valid_len, softcap, causal, alibi, sinks,
            every_option_at_once, exclusions_give_the_same_bits, excluded_entries_may_hold_anything,
            propagate, saturate, non_finite_anywhere_in_a_row, non_finite_sinks, log_of_non_finite,
            mask_may_share_the_input, in_place_refusals_write_nothing, repeats_bit_for_bit,
            random_shapes_layouts_and_options, many_short_rows, small_inner_dimensions,
        ],
        cases![F64; f64_keeps_its_range, f64_long_peaked_rows],
        cases![Speed; many_rows, offsets_past_2_gib],
        cases![BatchInvariance; rows_do_not_depend_on_the_batch, short_rows_have_one_result],
    ]
}

const POLICIES: [NonFinite; 2] = [NonFinite::Propagate, NonFinite::Saturate];

fn build(backend: &Backend, options: &Options, view: View) -> Result<Softmax> {
    let per_head = |values: &[f64]| view.of(backend, &tensor(values, values.len(), F32)?);
    let mut op = Softmax::new().non_finite(options.non_finite);
    op = options.scale.into_iter().fold(op, Softmax::scale);
    op = options.softcap.into_iter().fold(op, Softmax::softcap);
    op = options.valid_len.into_iter().fold(op, Softmax::valid_len);
    if let Some(slopes) = &options.slopes {
        op = op.alibi(&per_head(slopes)?);
    }
    if let Some(sinks) = &options.sinks {
        op = op.sinks(&per_head(sinks)?);
    }
    Ok(if options.causal { op.causal() } else { op })
}

fn expected_log(
    options: &Options,
    xs: &Tensor,
    mask: Option<&Tensor>,
    dim: usize,
) -> Result<Vec<f64>> {
    let mask = match mask {
        Some(mask) => values(&mask.broadcast_as(xs.shape())?)?,
        None => vec![0.0; xs.elem_count()],
    };
    Ok(options.log(&values(xs)?, &mask, xs.dims(), dim, xs.dtype() == DType::F64))
}

fn expect(ys: &Tensor, log: Vec<f64>) -> Result<()> {
    compare::probabilities(ys, &log.into_iter().map(reference::exp).collect::<Vec<_>>())
}

/// Checks the result against the reference, and that in place gives the same bits and touches
/// nothing else in the storage.
fn check_in(
    backend: &Backend,
    options: &Options,
    (xs, view): (&Tensor, View),
    mask: Option<(&Tensor, View)>,
    dim: usize,
) -> Result<Tensor> {
    let run = || -> Result<Tensor> {
        let mut op = build(backend, options, view)?;
        if let Some((mask, view)) = mask {
            op = op.mask(&view.of(backend, mask)?);
        }
        let storage = backend.put(&view.storage(xs)?)?;
        let placed = view.within(&storage, xs.dims())?;
        let ys = op.apply(&placed, dim)?.to_device(xs.device())?;
        compare::shape_and_type(&ys, xs.dims(), xs.dtype())?;
        expect(&ys, expected_log(options, xs, mask.map(|mask| mask.0), dim)?)?;
        op.apply_in_place(&placed, dim)?;
        same_bits(&storage, &view.storage(&ys)?).context("in place")?;
        Ok(ys)
    };
    run().with_context(|| {
        let mask = mask.map(|(mask, view)| (mask.dims(), mask.dtype(), view));
        let (dims, dtype) = (xs.dims(), xs.dtype());
        format!("{view:?} {dtype:?} {dims:?} along {dim}, mask {mask:?}, {options:?}")
    })
}

/// Along the last dimension of contiguous tensors.
fn check(
    backend: &Backend,
    options: &Options,
    xs: &Tensor,
    mask: Option<&Tensor>,
) -> Result<Tensor> {
    let mask = mask.map(|mask| (mask, View::Contiguous));
    check_in(backend, options, (xs, View::Contiguous), mask, xs.rank() - 1)
}

fn check_log(backend: &Backend, xs: &Tensor, view: View, dim: usize) -> Result<()> {
    let ys = log_softmax(&view.of(backend, xs)?, dim)?;
    compare::shape_and_type(&ys, xs.dims(), xs.dtype())?;
    compare::log_probabilities(&ys, &expected_log(&Options::default(), xs, None, dim)?)
        .with_context(|| format!("log of {view:?} {:?} {:?} along {dim}", xs.dtype(), xs.dims()))
}

/// Softmax and log-softmax with no options.
fn check_plain(backend: &Backend, xs: &Tensor, view: View, dim: usize) -> Result<()> {
    check_in(backend, &Options::default(), (xs, view), None, dim)?;
    check_log(backend, xs, view, dim)
}

/// `options` on scores of each of the `shapes`, in every type.
fn check_shapes(backend: &Backend, options: &Options, std: f64, shapes: &[&[usize]]) -> Result<()> {
    let mut random = Random::new(1);
    for (dims, &dtype) in
        shapes.iter().flat_map(|s| backend.float_types().iter().map(move |t| (s, t)))
    {
        check(backend, options, &random.normal(dims, std, dtype)?, None)?;
    }
    Ok(())
}

fn every_tail_length(backend: &Backend) -> Result<()> {
    let mut random = Random::new(1);
    for len in (1..=70).chain([127, 128, 129]) {
        for &dtype in backend.float_types() {
            check_plain(backend, &random.normal(&[3, len], 3.0, dtype)?, View::Contiguous, 1)?;
        }
    }
    Ok(())
}

fn medium_rows(backend: &Backend) -> Result<()> {
    let mut random = Random::new(2);
    for len in backend.sizes(&[255, 513, 1024, 1025, 2049, 4096, 8193], &[16_384, 32_769, 65_537]) {
        for &dtype in backend.float_types() {
            check_plain(backend, &random.normal(&[2, len], 3.0, dtype)?, View::Contiguous, 1)?;
        }
    }
    Ok(())
}

/// One large term among many that a running f32 sum would round away.
fn long_peaked_rows(backend: &Backend) -> Result<()> {
    let mut random = Random::new(3);
    for len in backend.sizes(&[131_075], &[262_144, 1_000_003]) {
        let mut xs = [vec![0.0; len], random.normals(len, 1.0)].concat();
        (xs[0], xs[2 * len - 1]) = (17.0, 15.0);
        check_plain(backend, &tensor(&xs, (2, len), F32)?, View::Contiguous, 1)?;
    }
    let column =
        random.normal(&[backend.sizes(&[20_001], &[140_001]).pop().unwrap(), 2], 4.0, F32)?;
    check_plain(backend, &column, View::Contiguous, 0)?;
    check_plain(backend, &random.normal(&[70_001], 4.0, DType::BF16)?, View::Offset, 0)
}

/// The same in F64, against a closed form: the reference's own sum would round them away.
fn f64_long_peaked_rows(backend: &Backend) -> Result<()> {
    let (len, small) = (150_001, (-37f64).exp());
    let total = 1.0 + (len - 1) as f64 * small;
    for inner in backend.sizes(&[1], &[4]) {
        let entries = |first: f64, rest: f64| [vec![first; inner], vec![rest; (len - 1) * inner]];
        let xs = tensor(&entries(37.0, 0.0).concat(), (len, inner), DType::F64)?;
        let ys = softmax(&backend.put(&xs)?, 0)?;
        compare::probabilities(&ys, &entries(1.0 / total, small / total).concat())?;
    }
    Ok(())
}

/// Rows of `len`, with one of NaN and one of `-inf` well after the first batches.
fn short_rows(random: &mut Random, rows: usize, len: usize, dtype: DType) -> Result<Tensor> {
    let mut xs = random.normals(rows * len, 3.0);
    xs[(rows - 9) * len] = NAN;
    xs[(rows - 5) * len..][..len].fill(-INF);
    tensor(&xs, (rows, len), dtype)
}

fn many_short_rows(backend: &Backend) -> Result<()> {
    let mut random = Random::new(18);
    for len in backend.sizes(&[3, 8], &[1, 2, 7, 9, 15, 16]) {
        let rows = if backend.emulated { 70 } else { 10_000 / len };
        for &dtype in backend.float_types() {
            check_plain(backend, &short_rows(&mut random, rows, len, dtype)?, View::Offset, 1)?;
        }
    }
    Ok(())
}

/// Alone, end to end and with gaps, they meet different kernels.
fn short_rows_have_one_result(backend: &Backend) -> Result<()> {
    let mut random = Random::new(19);
    for (len, &dtype) in
        (1..=17).flat_map(|len| backend.float_types().iter().map(move |t| (len, t)))
    {
        let xs = short_rows(&mut random, 60, len, dtype)?.narrow(0, 0, 50)?;
        for op in [softmax, log_softmax] {
            let (what, all) = (format!("{dtype:?} rows of {len}"), op(&xs, 1)?);
            let alone = in_batches(50, 1, |first, len| op(&xs.narrow(0, first, len)?, 1))?;
            same_bits(&alone, &all).context(what.clone())?;
            same_bits(&op(&View::Narrowed.of(backend, &xs)?, 1)?, &all).context(what)?;
        }
    }
    Ok(())
}

/// Too few rows lie side by side to fill a vector.
fn small_inner_dimensions(backend: &Backend) -> Result<()> {
    let mut random = Random::new(20);
    let shapes = backend.sizes(&[[3, 7, 3, 2, 1], [2, 9, 5, 2, 3]], &[[5, 300, 3, 2, 2]]);
    for (dims, view) in shapes.iter().flat_map(|dims| VIEWS.map(|view| (dims, view))) {
        for dtype in [F32, *backend.float_types().last().context("no types")?] {
            let xs = random.normal(dims, 3.0, dtype)?;
            check_plain(backend, &xs, view, 2)?;
            let mask = random_mask(&mut random, &[dims[1], dims[2], 1, dims[4]], dtype)?;
            check_in(
                backend,
                &Options::default(),
                (&xs, View::Contiguous),
                Some((&mask, view)),
                2,
            )?;
        }
    }
    Ok(())
}

fn long_rows_with_options(backend: &Backend) -> Result<()> {
    let (mut random, len) = (Random::new(4), 40_003);
    let mut mask = random.normals(len, 1.0);
    mask[..20_000].fill(-INF);
    let options = Options {
        scale: Some(0.7),
        softcap: Some(20.0),
        valid_len: Some(35_001),
        causal: true,
        slopes: Some(vec![2f64.powi(-12)]),
        sinks: Some(vec![9.0]),
        ..Options::default()
    };
    let xs = random.normal(&[1, 2, len], 3.0, F32)?;
    check(backend, &options, &xs, Some(&tensor(&mask, len, F32)?)).map(drop)
}

fn many_rows(backend: &Backend) -> Result<()> {
    let xs = Random::new(5).normal(&[70_001, 5], 3.0, F32)?;
    check_plain(backend, &xs, View::Contiguous, 1)?;
    check_plain(backend, &xs.reshape((5, 70_001))?, View::Contiguous, 0)
}

fn offsets_past_2_gib(backend: &Backend) -> Result<()> {
    let tail = Random::new(6).normal(&[1, 100], 3.0, F32)?;
    let all = huge(backend, &values(&tail)?)?;
    let ys = softmax(&all.narrow(0, all.dim(0)? - 1, 1)?, 1)?;
    expect(&ys, expected_log(&Options::default(), &tail, None, 1)?)
}

fn every_dimension_and_layout(backend: &Backend) -> Result<()> {
    let mut random = Random::new(7);
    for dims in [&[37][..], &[5, 19], &[2, 3, 1, 18], &[2, 3, 2, 2, 3, 2]] {
        for (dim, view) in (0..dims.len()).flat_map(|dim| VIEWS.map(|view| (dim, view))) {
            let dtype = random.pick(backend.float_types());
            check_plain(backend, &random.normal(dims, 3.0, dtype)?, view, dim)?;
        }
    }
    let xs = backend.put(&random.normal(&[3, 4, 5], 3.0, F32)?)?;
    same_bits(&softmax_last_dim(&xs)?, &softmax(&xs, 2)?)?;
    same_bits(&softmax(&xs, D::Minus2)?, &softmax(&xs, 1)?)
}

fn broadcast_input(backend: &Backend) -> Result<()> {
    let xs = backend.put(&Random::new(8).normal(&[4, 1, 21], 3.0, F32)?)?;
    let xs = xs.broadcast_as((2, 4, 3, 21))?;
    (0..4).try_for_each(|dim| {
        expect(&softmax(&xs, dim)?, expected_log(&Options::default(), &xs, None, dim)?)
    })
}

fn empty_inputs(backend: &Backend) -> Result<()> {
    for dims in [[0, 2, 5], [2, 0, 5], [2, 3, 0]] {
        let xs = Tensor::zeros(&dims, F32, &backend.device)?;
        for dim in 0..3 {
            compare::shape_and_type(&softmax(&xs, dim)?, &dims, F32)?;
            compare::shape_and_type(&log_softmax(&xs, dim)?, &dims, F32)?;
            Softmax::new().apply_in_place(&xs, dim)?;
        }
        compare::shape_and_type(&Softmax::new().causal().mask(&xs).apply(&xs, 2)?, &dims, F32)?;
    }
    Ok(())
}

fn extreme_logits(backend: &Backend) -> Result<()> {
    let ramp: Vec<_> = (0..440).map(|step| -0.25 * f64::from(step)).collect();
    for shift in [0.0, 1e4, -1e4] {
        let xs: Vec<_> = ramp.iter().map(|x| x + shift).collect();
        check_plain(backend, &tensor(&xs, xs.len(), F32)?, View::Contiguous, 0)?;
    }
    let (most, default) = (f64::from(f32::MAX), Options::default());
    let xs = [most, -most, most, -most, -most, -most, 1e-40, 0.0, -1e30];
    check(backend, &default, &tensor(&xs, (3, 3), F32)?, None)?;
    check(backend, &default, &tensor(&[65504., -65504., 65472.], 3, DType::F16)?, None)?;
    // The least finite mask is a number like any other: it excludes nothing.
    let ys =
        check(backend, &default, &tensor(&[1., 2.], 2, F32)?, Some(&tensor(&[-most], 1, F32)?))?;
    exactly(&ys, &[0.5, 0.5])
}

fn f64_keeps_its_range(backend: &Backend) -> Result<()> {
    let xs = tensor(&[1e300, 1e300, -1e300, 1e9, 1e9 + 0.5, 1e9 + 1e-6], (2, 3), DType::F64)?;
    check_plain(backend, &xs, View::Contiguous, 1)?;
    let tiny = values(&softmax(&backend.put(&tensor(&[0., -500.], 2, DType::F64)?)?, 0)?)?[1];
    ensure!((tiny / (-500f64).exp() - 1.0).abs() < 1e-12, "got {tiny:e}");
    Ok(())
}

fn scale(backend: &Backend) -> Result<()> {
    for scale in [0.088_388_35, 1.7, 0.0, -0.5] {
        let options = Options { scale: Some(scale), ..Options::default() };
        check_shapes(backend, &options, 4.0, &[&[3, 45]])?;
        check(backend, &options, &tensor(&[1., -INF, 2.], 3, F32)?, None)?;
    }
    // The scaled logits pass f16's range.
    let options = Options { scale: Some(1024.0), ..Options::default() };
    check(backend, &options, &tensor(&[300., 300., 299.], 3, DType::F16)?, None).map(drop)
}

fn random_mask(random: &mut Random, dims: &[usize], dtype: DType) -> Result<Tensor> {
    let mut mask = random.normals(dims.iter().product(), 2.0);
    mask.iter_mut().filter(|_| random.chance(0.2)).for_each(|entry| *entry = -INF);
    tensor(&mask, dims, dtype)
}

fn masks_of_every_shape_and_type(backend: &Backend) -> Result<()> {
    let (mut random, options) =
        (Random::new(9), Options { scale: Some(0.5), ..Options::default() });
    let shapes: [&[usize]; 7] =
        [&[], &[21], &[4, 21], &[4, 1], &[2, 1, 1, 21], &[3, 1, 1], &[2, 3, 4, 21]];
    for &dtype in backend.float_types() {
        let xs = random.normal(&[2, 3, 4, 21], 3.0, dtype)?;
        for (index, dims) in shapes.into_iter().enumerate() {
            for &mask_type in backend.float_types() {
                let mask = random_mask(&mut random, dims, mask_type)?;
                let (view, dim) = (VIEWS[index % 5], random.pick(&[3, 3, 2, 0]));
                check_in(backend, &options, (&xs, View::Contiguous), Some((&mask, view)), dim)?;
            }
        }
    }
    Ok(())
}

fn valid_len(backend: &Backend) -> Result<()> {
    let xs = Random::new(10).normal(&[35, 3], 3.0, F32)?;
    for (len, non_finite) in (0..=35).flat_map(|len| POLICIES.map(|policy| (len, policy))) {
        let options = Options { valid_len: Some(len), non_finite, ..Options::default() };
        check(backend, &options, &xs.t()?, None)?;
        check_in(backend, &options, (&xs, View::Contiguous), None, 0)?;
    }
    Ok(())
}

fn softcap(backend: &Backend) -> Result<()> {
    for (cap, std) in [(30.0, 40.0), (50.0, 1.0), (0.5, 3.0), (1e4, 3.0)] {
        let options = Options { softcap: Some(cap), scale: Some(0.5), ..Options::default() };
        check_shapes(backend, &options, std, &[&[3, 77]])?;
    }
    // The cap tames +inf, leaves -inf excluded, and comes before the mask.
    let options = Options { softcap: Some(2.0), ..Options::default() };
    let (xs, mask) =
        (tensor(&[INF, -INF, 1e30, -1e30], 4, F32)?, tensor(&[0., 0., 5., 1.], 4, F32)?);
    check(backend, &options, &xs, Some(&mask)).map(drop)
}

fn causal(backend: &Backend) -> Result<()> {
    for non_finite in POLICIES {
        let options = Options { causal: true, non_finite, ..Options::default() };
        check_shapes(backend, &options, 3.0, &[&[19, 19], &[2, 1, 40], &[2, 2, 5, 37], &[7, 3]])?;
        check_shapes(backend, &Options { valid_len: Some(18), ..options }, 3.0, &[&[6, 21]])?;
    }
    Ok(())
}

fn alibi(backend: &Backend) -> Result<()> {
    for causal in [false, true] {
        let options = Options { causal, slopes: Some(vec![0.5, 0.3, 0.0]), ..Options::default() };
        check_shapes(backend, &options, 2.0, &[&[3, 1, 70], &[2, 3, 5, 21], &[3, 6, 4]])?;
    }
    Ok(())
}

fn sinks(backend: &Backend) -> Result<()> {
    let sinks = Some(vec![1.5, -30.0, 60.0, -INF]);
    let options = Options { sinks, scale: Some(0.25), softcap: Some(4.0), ..Options::default() };
    check_shapes(backend, &options, 8.0, &[&[4, 1, 33], &[2, 4, 3, 5]])?;
    for &dtype in backend.float_types() {
        let per_head = backend.put(&tensor(&[0.0], 1, dtype)?)?;
        let xs = backend.put(&tensor(&[0.0; 3], (1, 1, 3), F32)?)?;
        let ys = Softmax::new().sinks(&per_head).alibi(&per_head).apply(&xs, 2)?;
        compare::probabilities(&ys, &[0.25; 3])?;
    }
    Ok(())
}

fn all_options(len: usize) -> Options {
    Options {
        scale: Some(0.3),
        softcap: Some(5.0),
        valid_len: Some(len - 2),
        non_finite: NonFinite::Saturate,
        causal: true,
        slopes: Some(vec![0.0625, 0.001]),
        sinks: Some(vec![0.5, 3.0]),
    }
}

fn every_option_at_once(backend: &Backend) -> Result<()> {
    let mut random = Random::new(11);
    for (view, len) in VIEWS.into_iter().zip([1100, 23, 64, 130, 9]) {
        for &dtype in backend.float_types() {
            let xs = random.normal(&[2, 2, 4, len], 9.0, dtype)?;
            let mask = random_mask(&mut random, &[2, 1, 4, len], dtype)?;
            check_in(backend, &all_options(len), (&xs, view), Some((&mask, view)), 3)?;
        }
    }
    Ok(())
}

fn exclusions_give_the_same_bits(backend: &Backend) -> Result<()> {
    let mut random = Random::new(12);
    for (len, kept) in [(5, 2), (40, 17), (300, 33), (1500, 1027), (9000, 4100), (40_000, 300)] {
        for &dtype in backend.float_types() {
            let mut xs = random.normals(len, 3.0);
            let mask: Vec<_> = (0..len).map(|key| if key < kept { 0.0 } else { -INF }).collect();
            let (whole, mask) = (tensor(&xs, (1, len), dtype)?, tensor(&mask, len, dtype)?);
            xs[kept..].fill(-INF);
            let by_input = softmax(&backend.put(&tensor(&xs, (1, len), dtype)?)?, 1)?;
            ensure!(values(&by_input)?[kept..].iter().all(|y| y.to_bits() == 0), "not all +0");
            let (whole, what) = (backend.put(&whole)?, format!("{kept} of {len} {dtype:?}"));
            let by_mask = Softmax::new().mask(&backend.put(&mask)?).apply(&whole, 1)?;
            same_bits(&by_mask, &by_input).context(format!("mask, {what}"))?;
            let by_len = Softmax::new().valid_len(kept).apply(&whole, 1)?;
            same_bits(&by_len, &by_input).context(format!("valid_len, {what}"))?;
            if len <= 300 {
                let queries = whole.broadcast_as((len - kept + 1, len))?;
                let by_limit = Softmax::new().causal().apply(&queries, 1)?.narrow(0, 0, 1)?;
                same_bits(&by_limit, &by_input).context(format!("causal, {what}"))?;
            }
        }
    }
    Ok(())
}

fn excluded_entries_may_hold_anything(backend: &Backend) -> Result<()> {
    let xs = [0., NAN, INF, -INF, -INF, 0., NAN, INF];
    let mask = [0., -INF, -INF, NAN, INF, 0., NAN, INF];
    for (non_finite, &dtype) in POLICIES.into_iter().cycle().zip(backend.float_types()) {
        let options = Options { valid_len: Some(6), non_finite, ..Options::default() };
        let ys =
            check(backend, &options, &tensor(&xs, 8, dtype)?, Some(&tensor(&mask, 8, dtype)?))?;
        exactly(&ys, &[0.5, 0., 0., 0., 0., 0.5, 0., 0.])?;
        let options = Options { causal: true, non_finite, ..Options::default() };
        let ys = check(backend, &options, &tensor(&[3., NAN, 1., 1.], (2, 2), dtype)?, None)?;
        exactly(&ys, &[1., 0., 0.5, 0.5])?;
    }
    Ok(())
}

const WILD_ROWS: [[f64; 4]; 5] = [
    [1., NAN, 2., -INF],
    [1., INF, 2., -INF],
    [NAN, INF, 0., -INF],
    [-INF; 4],
    [0., 0., -INF, -INF],
];

fn check_wild_rows(
    backend: &Backend,
    non_finite: NonFinite,
    expected: [[f64; 4]; 5],
) -> Result<()> {
    let options = Options { non_finite, ..Options::default() };
    for &dtype in backend.float_types() {
        let rows = tensor(WILD_ROWS.as_flattened(), (5, 4), dtype)?;
        exactly(&check(backend, &options, &rows, None)?, expected.as_flattened())?;
        exactly(
            &check(backend, &options, &rows.zeros_like()?, Some(&rows))?,
            expected.as_flattened(),
        )?;
        check_in(backend, &options, (&rows.t()?, View::Contiguous), None, 0)?;
    }
    Ok(())
}

fn propagate(backend: &Backend) -> Result<()> {
    let nan = [NAN; 4];
    check_wild_rows(backend, NonFinite::Propagate, [nan, nan, nan, nan, [0.5, 0.5, 0., 0.]])
}

fn saturate(backend: &Backend) -> Result<()> {
    let (one, two) = ([0., 1., 0., 0.], [0.5, 0.5, 0., 0.]);
    check_wild_rows(backend, NonFinite::Saturate, [one, one, two, [0.; 4], two])?;
    let options =
        Options { scale: Some(1e30), non_finite: NonFinite::Saturate, ..Options::default() };
    exactly(&check(backend, &options, &tensor(&[1e30, 1e20, 1., -1e30], 4, F32)?, None)?, &two)
}

fn non_finite_anywhere_in_a_row(backend: &Backend) -> Result<()> {
    let mut random = Random::new(13);
    for len in [35, 1030, 33_000] {
        let mut xs = random.normals(5 * len, 3.0);
        (xs[0], xs[2 * len - 1]) = (NAN, NAN);
        (xs[2 * len + 1], xs[2 * len + len / 2], xs[3 * len - 2]) = (INF, NAN, INF);
        xs[3 * len..5 * len - 1].fill(-INF);
        for non_finite in POLICIES {
            let options = Options { non_finite, ..Options::default() };
            check(backend, &options, &tensor(&xs, (5, len), F32)?, None)?;
        }
    }
    Ok(())
}

/// A sink is one more entry of its row, and the policies count it as such.
fn non_finite_sinks(backend: &Backend) -> Result<()> {
    let xs = tensor(WILD_ROWS.as_flattened(), (5, 4), F32)?.broadcast_as((4, 5, 4))?;
    POLICIES.into_iter().try_for_each(|non_finite| {
        let sinks = Some(vec![0.0, -INF, INF, NAN]);
        check(backend, &Options { sinks, non_finite, ..Options::default() }, &xs, None).map(drop)
    })
}

fn log_of_non_finite(backend: &Backend) -> Result<()> {
    backend.float_types().iter().try_for_each(|&dtype| {
        check_log(backend, &tensor(WILD_ROWS.as_flattened(), (5, 4), dtype)?, View::Contiguous, 1)
    })
}

fn mask_may_share_the_input(backend: &Backend) -> Result<()> {
    let xs = backend.put(&Random::new(14).normal(&[3, 20], 2.0, F32)?)?;
    let mask = xs.get(1)?;
    let ys = Softmax::new().mask(&mask).apply(&xs, 1)?;
    expect(&ys, expected_log(&Options::default(), &xs, Some(&mask), 1)?)
}

fn in_place_refusals_write_nothing(backend: &Backend) -> Result<()> {
    let original = Random::new(15).normal(&[2, 3, 4], 2.0, F32)?;
    let xs = backend.put(&original.copy()?)?;
    let tracked = candle_core::Var::from_tensor(&xs)?;
    let (plain, shared_head) = (Softmax::new(), xs.flatten_all()?.narrow(0, 0, 2)?);
    let refusals = [
        (plain.apply_in_place(&xs.broadcast_as((2, 2, 3, 4))?, 3), "overlap"),
        (plain.clone().mask(&xs.get(1)?).apply_in_place(&xs.get(0)?, 1), "shares its storage"),
        (plain.clone().sinks(&shared_head).apply_in_place(&xs, 2), "shares its storage"),
        (plain.clone().valid_len(5).apply_in_place(&xs, 2), "valid_len"),
        (plain.apply_in_place(&tracked, 2), "gradients"),
    ];
    for (outcome, cause) in refusals {
        ensure!(outcome.is_err_and(|e| e.to_string().contains(cause)), "no error about {cause:?}");
    }
    same_bits(&xs, &original)?;
    same_bits(&tracked, &original)
}

fn repeats_bit_for_bit(backend: &Backend) -> Result<()> {
    [[40, 100], [2, 40_000]].iter().try_for_each(|dims| {
        let xs = backend.put(&Random::new(16).normal(dims, 3.0, F32)?)?;
        same_bits(&softmax(&xs, 1)?, &softmax(&xs, 1)?)
    })
}

fn rows_do_not_depend_on_the_batch(backend: &Backend) -> Result<()> {
    [[300, 7], [90, 1000], [5, 150_000]].iter().try_for_each(|dims| {
        let xs = backend.put(&Random::new(17).normal(dims, 3.0, F32)?)?;
        let alone = in_batches(dims[0], 1, |first, len| softmax(&xs.narrow(0, first, len)?, 1))?;
        same_bits(&alone, &softmax(&xs, 1)?).context(format!("{dims:?}"))
    })
}

fn random_shapes_layouts_and_options(backend: &Backend) -> Result<()> {
    for_seeds(backend, 400, |random| {
        let rank = random.between(1, 5);
        let mut dims: Vec<_> = (0..rank).map(|_| random.between(1, 3)).collect();
        let attention = rank >= 3 && random.chance(0.6);
        let dim = if attention { rank - 1 } else { random.between(0, rank - 1) };
        dims[dim] = random.between(1, 90);
        let per_head = |random: &mut Random, std: f64| {
            (attention && random.chance(0.5)).then(|| random.normals(dims[rank - 3], std))
        };
        let options = Options {
            scale: random.chance(0.5).then(|| random.normals(1, 1.0)[0]),
            softcap: random.chance(0.3).then(|| random.between(1, 30) as f64),
            valid_len: random.chance(0.3).then(|| random.between(0, dims[dim])),
            non_finite: random.pick(&POLICIES),
            causal: attention && random.chance(0.5),
            slopes: per_head(random, 0.1),
            sinks: per_head(random, 2.0),
        };
        let mut xs = random.normals(dims.iter().product(), 3.0);
        for _ in 0..random.between(0, 2) {
            let at = random.between(0, xs.len() - 1);
            xs[at] = random.pick(&[NAN, INF, -INF]);
        }
        let xs = tensor(&xs, &dims[..], random.pick(backend.float_types()))?;
        let trailing = &dims[random.between(0, rank - 1)..];
        let mask_dims: Vec<_> =
            trailing.iter().map(|&size| random.pick(&[1, size, size])).collect();
        let mask_type = random.pick(backend.float_types());
        let mask = random_mask(random, &mask_dims, mask_type)?;
        let mask = random.chance(0.5).then_some((&mask, random.pick(&VIEWS)));
        check_in(backend, &options, (&xs, random.pick(&VIEWS)), mask, dim).map(drop)
    })
}
