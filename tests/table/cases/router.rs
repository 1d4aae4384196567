use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, DType::F32, Tensor};
use candle_moe_ops::{GroupScore, Router, Routing, Scoring};
use support::compare::{self, exactly, probabilities, same_bits, values};
use support::reference::Router as Options;

use super::{Case, for_seeds};
use crate::backend::Backend;
use crate::inputs::{INF, NAN, Random, VIEWS, View, in_batches, tensor};

pub fn cases() -> Vec<Vec<Case>> {
    vec![
        cases![Nothing;
            only_nan_logits, equal_logits, best_first, kept_groups_may_score_below_zero,
            uncommon_k_and_expert_counts, every_small_expert_count, every_scoring, many_experts,
            k_may_be_every_expert, bias_picks_but_does_not_weigh, groups, ties_go_to_the_lower_id,
            saturated_scores_do_not_tie, underflowing_scores_renormalise, non_finite_logits,
            infinite_logits_share_a_softmax, weights_stay_finite, non_finite_bias,
            every_type_and_layout, no_tokens, repeats_bit_for_bit,
            random_shapes_layouts_and_options, every_k_in_every_order, a_vocabulary,
            a_long_peaked_row, many_picks_with_every_option, sparsemixer,
        ],
        cases![Speed; many_tokens],
        cases![BatchInvariance; tokens_do_not_depend_on_the_batch],
    ]
}

pub const SCORINGS: [Scoring; 3] = [Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus];
const GROUP_SCORES: [GroupScore; 2] = [GroupScore::Max, GroupScore::TopTwoSum];

/// Top `k` with each scoring, renormalised and not.
pub fn variants(k: usize) -> impl Iterator<Item = Options> {
    SCORINGS.into_iter().flat_map(move |scoring| {
        [true, false].map(|renormalize| Options { scoring, renormalize, ..Options::top_k(k) })
    })
}

pub fn build(backend: &Backend, options: &Options, view: View) -> Result<Router> {
    let plain = Router::top_k(options.k).scoring(options.scoring);
    let mut router = options.sparsemixer.map_or(plain, Router::sparsemixer);
    if let Some(bias) = &options.bias {
        router = router.selection_bias(&view.of(backend, &tensor(bias, bias.len(), F32)?)?);
    }
    if let Some((count, keep, score)) = options.groups {
        router = router.groups(count, keep, score);
    }
    Ok(router.renormalize(options.renormalize).scale(options.scale))
}

/// The reference's weights and ids for rows of `experts` logits.
pub fn expected(options: &Options, logits: &[f64], experts: usize) -> Result<(Vec<f64>, Vec<f64>)> {
    let (mut weights, mut ids) = (Vec::new(), Vec::new());
    for picks in logits.chunks(experts).map(|row| options.route(row)) {
        ensure!(!picks.too_close, "the case's own scores are too close to rank in f32");
        weights.extend(picks.weights);
        ids.extend(picks.ids.iter().map(|&id| id as f64));
    }
    Ok((weights, ids))
}

fn check_in(backend: &Backend, options: &Options, logits: &Tensor, view: View) -> Result<Routing> {
    let run = || -> Result<Routing> {
        let routing = build(backend, options, view)?.route(&view.of(backend, logits)?)?;
        let (&experts, leading) = logits.dims().split_last().context("a scalar")?;
        let dims = [leading, &[options.k]].concat();
        compare::shape_and_type(routing.weights(), &dims, F32)?;
        compare::shape_and_type(routing.ids(), &dims, DType::U32)?;
        let (weights, ids) = expected(options, &values(logits)?, experts)?;
        exactly(routing.ids(), &ids).context("ids")?;
        probabilities(routing.weights(), &weights).context("weights")?;
        Ok(routing)
    };
    run().with_context(|| {
        let Options { k, scoring, renormalize, groups, scale, .. } = options;
        let (dtype, dims, bias) = (logits.dtype(), logits.dims(), options.bias.is_some());
        format!(
            "{view:?} {dtype:?} {dims:?}, k {k}, {scoring:?}, renormalize {renormalize}, \
             bias {bias}, groups {groups:?}, scale {scale}"
        )
    })
}

fn check_row(backend: &Backend, options: &Options, logits: &[f64]) -> Result<Routing> {
    check_in(backend, options, &tensor(logits, (1, logits.len()), F32)?, View::Contiguous)
        .with_context(|| format!("logits {:?}", &logits[..logits.len().min(8)]))
}

/// Gaussian logits, redrawn wherever two scores are too close for f32 to rank.
fn logits(random: &mut Random, options: &Options, dims: &[usize], dtype: DType) -> Result<Tensor> {
    let (&experts, leading) = dims.split_last().context("a scalar")?;
    let mut row = || {
        for _ in 0..100 {
            let row = values(&random.normal(&[experts], 2.0, dtype)?)?;
            if !options.route(&row).too_close {
                return Ok(row);
            }
        }
        bail!("found no logits with a clear ranking")
    };
    let rows: Result<Vec<_>> = (0..leading.iter().product()).map(|_: usize| row()).collect();
    tensor(&rows?.concat(), dims, dtype)
}

fn check_random(backend: &Backend, options: &Options, tokens: usize, experts: usize) -> Result<()> {
    let logits = logits(&mut Random::new(experts as u64), options, &[tokens, experts], F32)?;
    check_in(backend, options, &logits, View::Contiguous).map(drop)
}

fn sparsemixer(backend: &Backend) -> Result<()> {
    let mut random = Random::new(9);
    for (jitter, experts) in [(0.01, 16), (0.2, 2), (0.2, 45), (0.7, 16), (0.0, 5)] {
        let options = Options { scale: 1.5, ..Options::sparsemixer(jitter) };
        let dtype = random.pick(backend.float_types());
        let logits = logits(&mut random, &options, &[3, 3, experts], dtype)?;
        check_in(backend, &options, &logits, random.pick(&VIEWS))?;
    }
    let rows = [
        [1., 1., 1., 0.9],
        [0., 0., -1., 0.],
        [-3., -3.1, -9., NAN],
        [INF, 1., INF, 0.9],
        [NAN, 2., -INF, NAN],
        [-INF; 4],
    ];
    rows.iter().try_for_each(|row| check_row(backend, &Options::sparsemixer(0.1), row).map(drop))
}

fn bias(experts: usize) -> Option<Vec<f64>> {
    Some(Random::new(0).normals(experts, 0.1))
}

fn only_nan_logits(backend: &Backend) -> Result<()> {
    variants(2).try_for_each(|options| {
        let routing = check_row(backend, &options, &[NAN; 8])?;
        exactly(routing.ids(), &[0., 1.])?;
        exactly(routing.weights(), &[0., 0.])
    })
}

fn equal_logits(backend: &Backend) -> Result<()> {
    let routing = check_row(backend, &Options::top_k(2), &[0.; 4])?;
    exactly(routing.ids(), &[0., 1.])?;
    exactly(routing.weights(), &[0.5, 0.5])
}

fn best_first(backend: &Backend) -> Result<()> {
    variants(2).try_for_each(|o| exactly(check_row(backend, &o, &[1., 3., 2.])?.ids(), &[1., 2.]))
}

fn kept_groups_may_score_below_zero(backend: &Backend) -> Result<()> {
    GROUP_SCORES.into_iter().try_for_each(|score| {
        // Every sigmoid is 0.5, so the biased scores are 0.5, -0.1, -0.3 and -0.4.
        let options = Options {
            scoring: Scoring::Sigmoid,
            bias: Some(vec![0.0, -0.6, -0.8, -0.9]),
            groups: Some((2, 1, score)),
            ..Options::top_k(2)
        };
        exactly(check_row(backend, &options, &[0.; 4])?.ids(), &[0., 1.])?;
        // Nor does an expert of -inf lose to a good one in a dropped group.
        let options = Options { bias: None, ..options };
        exactly(check_row(backend, &options, &[-1., -1., -INF, 9.])?.ids(), &[3., 2.])
    })
}

fn uncommon_k_and_expert_counts(backend: &Backend) -> Result<()> {
    for (k, experts) in [1, 3, 6, 10].into_iter().flat_map(|k| [60, 160, 384].map(|e| (k, e))) {
        check_random(backend, &Options::top_k(k), 5, experts)?;
    }
    Ok(())
}

fn every_small_expert_count(backend: &Backend) -> Result<()> {
    (1..=67).zip(variants(1).collect::<Vec<_>>().iter().cycle()).try_for_each(
        |(experts, options)| {
            check_random(backend, &Options { k: experts.min(4), ..options.clone() }, 3, experts)
        },
    )
}

fn every_scoring(backend: &Backend) -> Result<()> {
    let ramp: Vec<_> = (-160..160).map(|step| 0.37 * f64::from(step)).collect();
    for options in variants(8) {
        for scale in [1.0, 2.5, -0.5, 0.0] {
            check_random(backend, &Options { scale, ..options.clone() }, 5, 128)?;
        }
        check_row(backend, &Options { k: ramp.len(), ..options }, &ramp)?;
    }
    Ok(())
}

fn many_experts(backend: &Backend) -> Result<()> {
    for experts in backend.sizes(&[513, 1025, 4096], &[10_000, 65_536]) {
        check_random(backend, &Options { renormalize: false, ..Options::top_k(9) }, 2, experts)?;
        let options =
            Options { scoring: Scoring::Sigmoid, bias: bias(experts), ..Options::top_k(33) };
        check_random(backend, &options, 2, experts)?;
    }
    for count in [2, 128, 4096] {
        let groups = Some((count, count / 2, GroupScore::TopTwoSum));
        check_random(backend, &Options { groups, ..Options::top_k(5) }, 1, 4096)?;
    }
    Ok(())
}

fn k_may_be_every_expert(backend: &Backend) -> Result<()> {
    for experts in backend.sizes(&[1, 33, 130], &[1000, 4096]) {
        check_random(backend, &Options::top_k(experts), 2, experts)?;
    }
    let groups = Some((5, 3, GroupScore::Max));
    check_random(backend, &Options { groups, bias: bias(60), ..Options::top_k(36) }, 3, 60)
}

/// Rows that leave a search by threshold or by digits few candidates, many, or only ties.
fn every_k_in_every_order(backend: &Backend) -> Result<()> {
    let (mut random, experts) = (Random::new(6), 600);
    let rows = [
        random.normals(experts, 2.0),
        (0..experts).map(|id| id as f64 / 64.0).collect(),
        (0..experts).map(|id| (id % 16 * 8) as f64 - id as f64 / 256.0).collect(),
        (0..experts).map(|_| random.pick(&[-1.0, 0.0, -0.0, 1.5])).collect(),
        (0..experts).map(|id| if id % 97 == 96 { 1.0 } else { 0.0 }).collect(),
        (0..experts).map(|id| if id + 3 < experts { -INF } else { 0.0 }).collect(),
    ];
    let logits = tensor(&rows.concat(), (rows.len(), experts), F32)?;
    let ks =
        backend.sizes(&[1, 16, 128, 129, 257, 599], &Vec::from_iter((2..100).chain([200, 600])));
    ks.into_iter().try_for_each(|k| {
        check_in(backend, &Options::top_k(k), &logits, View::Contiguous).map(drop)
    })
}

/// BF16 has few values, so most of these picks tie with others.
fn a_vocabulary(backend: &Backend) -> Result<()> {
    let (mut random, experts) = (Random::new(7), 151_936);
    let (few, more) =
        ([(40, F32), (1000, DType::BF16)], [(1, F32), (50, DType::F16), (experts, F32)]);
    for (k, dtype) in backend.sizes(&few, &more) {
        let options = Options { renormalize: k != 40, ..Options::top_k(k) };
        check_in(backend, &options, &random.normal(&[1, experts], 3.0, dtype)?, View::Offset)?;
    }
    Ok(())
}

/// One large score among many that a running f32 sum would round away.
fn a_long_peaked_row(backend: &Backend) -> Result<()> {
    let mut row = vec![0.0; 1 << 20];
    row[0] = 17.0;
    check_row(backend, &Options { renormalize: false, ..Options::top_k(3) }, &row).map(drop)
}

fn many_picks_with_every_option(backend: &Backend) -> Result<()> {
    let (mut random, experts, k) = (Random::new(8), 384, 130);
    let groups = [(8, 4), (96, 40), (384, 200)].into_iter().cycle();
    for (options, (count, keep)) in variants(k).zip(groups) {
        for (score, bias) in [(GroupScore::Max, None), (GroupScore::TopTwoSum, bias(experts))] {
            let groups = Some((count, keep, score));
            check_random(backend, &Options { groups, bias, ..options.clone() }, 2, experts)?;
        }
        check_row(backend, &options, &vec![NAN; experts])?;
        let wild: Vec<_> = (0..experts).map(|_| random.pick(&[NAN, -INF, -INF, -300.0])).collect();
        check_row(backend, &options, &wild)?;
    }
    Ok(())
}

fn bias_picks_but_does_not_weigh(backend: &Backend) -> Result<()> {
    for options in variants(6) {
        check_random(backend, &Options { bias: bias(70), ..options }, 6, 70)?;
    }
    for &dtype in backend.float_types() {
        let bias = backend.put(&tensor(&[0., 0., 4., 8.], 4, dtype)?)?;
        let router = Router::top_k(2).selection_bias(&bias).renormalize(false);
        let routing = router.route(&backend.put(&tensor(&[0.; 4], 4, F32)?)?)?;
        exactly(routing.ids(), &[3., 2.])?;
        probabilities(routing.weights(), &[0.25, 0.25])?;
    }
    Ok(())
}

fn groups(backend: &Backend) -> Result<()> {
    let shapes = [
        (256, 8, 4, 8),
        (160, 8, 3, 6),
        (21, 3, 1, 7),
        (40, 40, 5, 3),
        (12, 4, 4, 5),
        (9, 1, 1, 2),
    ];
    for (experts, count, keep, k) in shapes {
        for (scoring, score) in SCORINGS.into_iter().flat_map(|s| GROUP_SCORES.map(|g| (s, g))) {
            for bias in [None, bias(experts)] {
                let groups = Some((count, keep, score));
                let options = Options { scoring, groups, bias, ..Options::top_k(k) };
                check_random(backend, &options, 4, experts)?;
            }
        }
    }
    Ok(())
}

fn ties_go_to_the_lower_id(backend: &Backend) -> Result<()> {
    let mut random = Random::new(1);
    for experts in [12, 96, 1200] {
        let row: Vec<_> = (0..experts).map(|_| random.pick(&[-1.0, 0.0, -0.0, 1.5])).collect();
        for options in variants(experts.min(40)) {
            check_row(backend, &options, &row)?;
            check_row(backend, &Options { bias: Some(vec![0.25; experts]), ..options }, &row)?;
        }
    }
    GROUP_SCORES.into_iter().try_for_each(|score| {
        // The second best group ties with a later one, and its experts with the best group's.
        let options = Options { groups: Some((4, 2, score)), ..Options::top_k(3) };
        exactly(
            check_row(backend, &options, &[0., 0., 1., 1., 1., 1., 1., 2.])?.ids(),
            &[7., 2., 3.],
        )?;
        // Both of a group's best two count when they are equal.
        let ids = if score == GroupScore::Max { [0.] } else { [3.] };
        let options = Options { groups: Some((2, 1, score)), ..Options::top_k(1) };
        exactly(check_row(backend, &options, &[2.1, -5., -5., 2., 2., -5.])?.ids(), &ids)
    })
}

fn saturated_scores_do_not_tie(backend: &Backend) -> Result<()> {
    for options in variants(3) {
        exactly(check_row(backend, &options, &[40., 50., 60., 45.])?.ids(), &[2., 1., 3.])?;
        exactly(check_row(backend, &options, &[-900., -700., 0., -800.])?.ids(), &[2., 1., 3.])?;
        let options = Options { k: 1, groups: Some((2, 1, GroupScore::Max)), ..options };
        exactly(check_row(backend, &options, &[40., 50., 60., 45.])?.ids(), &[2.])?;
    }
    Ok(())
}

fn underflowing_scores_renormalise(backend: &Backend) -> Result<()> {
    for scoring in SCORINGS {
        let options = Options { scoring, ..Options::top_k(3) };
        for low in [-20., -87., -100., -250., -1e4] {
            check_row(backend, &options, &[low - 2., low, low - 9., low - 0.5])?;
        }
        // The bias passes over the one expert whose score does not underflow.
        let options = Options { bias: Some(vec![-9., 0.5, 0.25, 0.75]), ..options };
        check_row(backend, &options, &[0., -300., -301., -302.])?;
    }
    Ok(())
}

fn non_finite_logits(backend: &Backend) -> Result<()> {
    for options in variants(3) {
        exactly(check_row(backend, &options, &[-INF, NAN, -5., NAN])?.ids(), &[2., 0., 1.])?;
        check_row(backend, &options, &[NAN, 1., -NAN, 2., -INF, 0.])?;
        let groups = Some((2, 1, GroupScore::TopTwoSum));
        let biased =
            Options { bias: Some(vec![0., 1., 2., 3., 4., 5.]), groups, ..options.clone() };
        for options in [options, biased] {
            let routing = check_row(backend, &options, &[-INF, -INF, NAN, -INF, -INF, -INF])?;
            exactly(routing.ids(), &[0., 1., 2.])?;
            exactly(routing.weights(), &[0.; 3])?;
        }
    }
    Ok(())
}

fn infinite_logits_share_a_softmax(backend: &Backend) -> Result<()> {
    let row = [3e38, INF, 0., INF, NAN, INF, INF];
    probabilities(check_row(backend, &Options::top_k(2), &row)?.weights(), &[0.5, 0.5])?;
    let options = Options { renormalize: false, ..Options::top_k(5) };
    probabilities(check_row(backend, &options, &row)?.weights(), &[0.25, 0.25, 0.25, 0.25, 0.])?;
    check_row(backend, &Options { scoring: Scoring::Sigmoid, ..options }, &row).map(drop)
}

fn weights_stay_finite(backend: &Backend) -> Result<()> {
    let (mut random, experts, k) = (Random::new(2), 12, 4);
    let wild = [NAN, INF, -INF, 3e38, -3e38, 0.0, -200.0, 1e-40];
    let rows: Vec<_> = (0..40 * experts).map(|_| random.pick(&wild)).collect();
    let logits = backend.put(&tensor(&rows, (40, experts), F32)?)?;
    for plain in variants(k) {
        let bias = Some((0..experts).map(|_| random.pick(&wild)).collect());
        let grouped = Options { groups: Some((4, 2, GroupScore::TopTwoSum)), ..plain.clone() };
        let biased = Options { bias, ..grouped.clone() };
        for options in [Options { scale: 1e30, ..plain.clone() }, plain, grouped, biased] {
            let routing = build(backend, &options, View::Contiguous)?.route(&logits)?;
            let weights = values(routing.weights())?;
            ensure!(weights.iter().all(|w| (0.0..INF).contains(w)), "{options:?}: {weights:?}");
            for ids in values(routing.ids())?.chunks(k) {
                let fine = (0..k).all(|s| ids[s] < experts as f64 && !ids[..s].contains(&ids[s]));
                ensure!(fine, "{options:?}: ids {ids:?}");
            }
        }
    }
    Ok(())
}

fn non_finite_bias(backend: &Backend) -> Result<()> {
    variants(4).try_for_each(|options| {
        let options = Options { bias: Some(vec![-INF, NAN, 0., INF]), ..options };
        exactly(check_row(backend, &options, &[1., 2., 3., 0.])?.ids(), &[3., 2., 0., 1.])
    })
}

fn every_type_and_layout(backend: &Backend) -> Result<()> {
    let (mut random, options) = (Random::new(3), Options { bias: bias(20), ..Options::top_k(3) });
    for dims in [&[20][..], &[7, 20], &[2, 3, 20]] {
        for (&dtype, view) in backend.float_types().iter().flat_map(|t| VIEWS.map(|v| (t, v))) {
            check_in(backend, &options, &logits(&mut random, &options, dims, dtype)?, view)?;
        }
    }
    for dims in [[1, 20], [4, 1]] {
        let logits = backend.put(&random.normal(&dims, 2.0, F32)?)?.broadcast_as((4, 20))?;
        let routing = Router::top_k(3).route(&logits)?;
        let (weights, ids) = expected(&Options::top_k(3), &values(&logits)?, 20)?;
        exactly(routing.ids(), &ids)?;
        probabilities(routing.weights(), &weights)?;
        same_bits(routing.logits().context("no logits")?, &logits)?;
    }
    Ok(())
}

fn no_tokens(backend: &Backend) -> Result<()> {
    let routing = Router::top_k(2).route(&Tensor::zeros((3, 0, 8), F32, &backend.device)?)?;
    compare::shape_and_type(routing.weights(), &[3, 0, 2], F32)?;
    compare::shape_and_type(routing.ids(), &[3, 0, 2], DType::U32)
}

fn many_tokens(backend: &Backend) -> Result<()> {
    let logits = Random::new(4).normal(&[70_001, 6], 2.0, F32)?;
    check_in(backend, &Options::top_k(2), &logits, View::Contiguous).map(drop)
}

fn check_batches(backend: &Backend, tokens: usize, batch: usize) -> Result<()> {
    let logits = backend.put(&Random::new(5).normal(&[tokens, 100], 2.0, F32)?)?;
    variants(6).try_for_each(|options| {
        let router = build(backend, &options, View::Contiguous)?;
        let route =
            |first, len| Ok(router.route(&logits.narrow(0, first, len)?)?.weights().clone());
        same_bits(&in_batches(tokens, batch, route)?, &route(0, tokens)?)
    })
}

fn repeats_bit_for_bit(backend: &Backend) -> Result<()> {
    check_batches(backend, 9, 9)
}

fn tokens_do_not_depend_on_the_batch(backend: &Backend) -> Result<()> {
    check_batches(backend, 700, 1)
}

fn random_shapes_layouts_and_options(backend: &Backend) -> Result<()> {
    for_seeds(backend, 400, |random| {
        let (count, size) = (random.between(1, 9), random.between(1, 40));
        let keep = random.chance(0.5).then(|| random.between(1, count));
        let options = Options {
            k: random.between(1, (keep.unwrap_or(count) * size).min(20)),
            scoring: random.pick(&SCORINGS),
            renormalize: random.chance(0.5),
            bias: random.chance(0.5).then(|| random.normals(count * size, 0.3)),
            groups: keep.map(|keep| (count, keep, random.pick(&GROUP_SCORES))),
            scale: random.pick(&[1.0, 2.5]),
            sparsemixer: None,
        };
        let mut dims: Vec<_> = (0..random.between(0, 3)).map(|_| random.between(1, 3)).collect();
        dims.push(count * size);
        let dtype = random.pick(backend.float_types());
        let logits = logits(random, &options, &dims, dtype)?;
        check_in(backend, &options, &logits, random.pick(&VIEWS)).map(drop)
    })
}
