//! `Experts` in two passes over one grouping of the tokens.
//!
//! A job of the first pass is some rows of one expert's gate and up: it applies the activation and
//! stores the result in the encoding that down multiplies. A job of the second is some columns of the
//! output, for every expert in turn, so the weighted sum needs no buffer of terms and no atomics.
//! A token's terms are added by ascending expert, then slot, and the shared expert's last.

use std::ops::Range;

use candle_core::Result;

use super::activation::activate;
use super::buffer::{Buffer, Strided, row_of};
use super::grouping::{self, Group, Grouping, IdRange, Pair};
use super::lora::{Adapter, Scratch};
use super::matmul::inputs::{InputEncoding, Inputs};
use super::matmul::{self, Slice, Weights};
use super::pool;
use super::simd::{LANES, Lanes, Simd, floats_mut};
use crate::spec::{Activation, ExpertsSpec, Matrices, Mlp};

/// The most rows in a job of each pass. The results of all its tokens stay in L2.
const UP_ROWS: usize = 256;
const DOWN_ROWS: usize = 128;

/// Places in [`ExpertSet::adapters`].
const GATE: usize = 0;
const UP: usize = 1;
const DOWN: usize = 2;

/// The routed experts or the shared one, with a chunk's tokens.
struct ExpertSet<'a> {
    gate: Option<(Weights<'a>, &'a Inputs)>,
    up: (Weights<'a>, &'a Inputs),
    down: Weights<'a>,
    activation: Activation,
    grouping: Grouping,
    /// Each pair's routing weight.
    weights: Vec<f32>,
    weigh_input: bool,
    /// Each pair's activations, between the passes.
    hidden: Inputs,
    adapters: [Option<Adapter<'a>>; 3],
    /// The activations again, in F32, if down has an adapter and rounds its own.
    exact_hidden: Option<Inputs>,
}

impl ExpertSet<'_> {
    /// What multiplies the input of each pair of `group`; empty if nothing does.
    fn gains(&self, group: &Group) -> &[f32] {
        if self.weigh_input { &self.weights[group.pairs.clone()] } else { &[] }
    }
}

fn needs_exact_hidden<S: Simd>(s: S, mlp: &Mlp) -> bool {
    mlp.adapters[DOWN].is_some() && InputEncoding::of(s, &mlp.down) != InputEncoding::F32
}

/// Writes `spec.tokens` rows of the hidden size.
///
/// # Safety
/// `buffers` are the live storages that `spec` was validated against. `out` is writable, of that
/// size and of `xs`'s type, and no one else uses it.
pub(super) unsafe fn run<'a, S: Simd>(
    s: S,
    spec: &'a ExpertsSpec,
    buffers: &[Buffer],
    out: Buffer,
) -> Result<()> {
    let width = spec.routed.down.n;
    if width == 0 {
        return Ok(());
    }
    let shared = spec.shared.as_ref().map(|shared| &shared.mlp);
    let mut encodings = Vec::new();
    let of_inputs = |mlp: &'a Mlp| {
        let adapters = mlp.adapters[..DOWN].iter().flatten().map(|factors| &factors.a);
        mlp.gate.iter().chain([&mlp.up]).chain(adapters)
    };
    for weights in [&spec.routed].into_iter().chain(shared).flat_map(of_inputs) {
        if !encodings.contains(&InputEncoding::of(s, weights)) {
            encodings.push(InputEncoding::of(s, weights));
        }
    }
    let pair_bytes = |mlp: &Mlp| {
        let exact = needs_exact_hidden(s, mlp).then_some(InputEncoding::F32);
        let hidden = exact.into_iter().chain([InputEncoding::of(s, &mlp.down)]);
        let reduced = mlp.adapters.iter().flatten().map(Adapter::pair_bytes);
        hidden.map(|encoding| encoding.row_bytes(mlp.down.k)).chain(reduced).sum::<usize>()
            + size_of::<Pair>()
    };
    let fixed_bytes = encodings.iter().map(|encoding| encoding.row_bytes(width)).sum::<usize>()
        + shared.map_or(0, pair_bytes);
    let token_bytes =
        spec.slots.saturating_mul(pair_bytes(&spec.routed)).saturating_add(fixed_bytes);

    for tokens in grouping::chunks(spec.tokens, token_bytes) {
        let source = |row: usize| row_of(buffers, &spec.xs, tokens.start + row);
        // SAFETY: the caller's promise: the spec's views have these tokens.
        unsafe {
            let inputs = encodings
                .iter()
                .map(|&encoding| Inputs::convert(s, encoding, (tokens.len(), width), &source));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let sets = sets(s, spec, buffers, tokens.clone(), &inputs)?;
            let groups: Vec<_> = sets
                .iter()
                .flat_map(|set| set.grouping.groups.iter().map(move |group| (set, group)))
                .collect();
            let parallel =
                sets.iter().any(|set| matmul::worth_threads(set.weights.len(), set.down.spec));
            let exact = inputs.iter().find(|inputs| inputs.encoding == InputEncoding::F32);
            adapter_pass(s, &groups, parallel, GATE..DOWN, &|set, pair| {
                exact.expect("adapters take F32").row(set.grouping.pairs[pair].token)
            });
            first_pass(s, &groups, parallel);
            adapter_pass(s, &groups, parallel, DOWN..DOWN + 1, &|set, pair| {
                set.exact_hidden.as_ref().unwrap_or(&set.hidden).row(pair)
            });
            let identity = identity_terms(spec, buffers, tokens.clone());
            second_pass(s, &groups, &identity, parallel, (tokens, width), out);
        }
    }
    Ok(())
}

/// # Safety
/// As [`run`]; `inputs` hold `tokens` in every encoding that a gate or an up needs.
unsafe fn sets<'a, S: Simd>(
    s: S,
    spec: &'a ExpertsSpec,
    buffers: &'a [Buffer],
    tokens: Range<usize>,
    inputs: &'a [Inputs],
) -> Result<Vec<ExpertSet<'a>>> {
    // SAFETY: the caller's promise.
    let weights_of = |matrices: &'a Matrices| unsafe { Weights::new(matrices, buffers) };
    let with_inputs = |matrices: &'a Matrices| {
        let inputs = inputs.iter().find(|inputs| inputs.encoding == InputEncoding::of(s, matrices));
        (weights_of(matrices), inputs.expect("every encoding was converted"))
    };
    let set =
        |mlp: &'a Mlp, grouping: Grouping, weight: &dyn Fn(&Pair) -> f64, weigh_input: bool| {
            let (pairs, mut adapters) = (grouping.pairs.len(), [None, None, None]);
            for (adapter, factors) in adapters.iter_mut().zip(&mlp.adapters) {
                // With no hidden rows there is no product to add to.
                let factors = factors.as_ref().filter(|_| mlp.down.k > 0);
                // SAFETY: the caller's promise.
                *adapter =
                    factors.map(|of| unsafe { Adapter::new(of, buffers, pairs) }).transpose()?;
            }
            let exact_hidden = || Inputs::new(InputEncoding::F32, pairs, mlp.down.k);
            Result::Ok(ExpertSet {
                adapters,
                exact_hidden: needs_exact_hidden(s, mlp).then(exact_hidden).transpose()?,
                gate: mlp.gate.as_ref().map(with_inputs),
                up: with_inputs(&mlp.up),
                down: weights_of(&mlp.down),
                activation: mlp.activation,
                weights: grouping.pairs.iter().map(|pair| weight(pair) as f32).collect(),
                weigh_input,
                hidden: Inputs::new(InputEncoding::of(s, &mlp.down), pairs, mlp.down.k)?,
                grouping,
            })
        };

    let held = IdRange { first_id: spec.first_id, count: spec.routed.up.experts };
    // SAFETY: the ids, the weights and the shared logits have a row for each token.
    let (grouping, entry) = unsafe {
        (
            Grouping::by_id(buffers, &spec.ids, (tokens.clone(), spec.slots), held, |_, _| {})?,
            |rows, pair: &Pair| row_of(buffers, rows, tokens.start + pair.token).get(pair.slot),
        )
    };
    let mut sets =
        vec![set(&spec.routed, grouping, &|pair| entry(&spec.weights, pair), spec.weigh_input)?];
    if let Some(shared) = &spec.shared {
        let weight = |pair: &Pair| {
            shared.logits.as_ref().map_or(1.0, |rows| 1.0 / (1.0 + (-entry(rows, pair)).exp()))
        };
        sets.push(set(&shared.mlp, Grouping::everyone(tokens.len()), &weight, false)?);
    }
    Ok(sets)
}

/// Each token's input and the sum of its identity experts' weights, if there are such experts.
///
/// # Safety
/// As [`run`]; `tokens` are the spec's.
unsafe fn identity_terms(
    spec: &ExpertsSpec,
    buffers: &[Buffer],
    tokens: Range<usize>,
) -> Vec<(Strided, f32)> {
    let own = i64::from(spec.identity.start)..i64::from(spec.identity.end);
    let term = |token| {
        let [xs, ids, weights] =
            [&spec.xs, &spec.ids, &spec.weights].map(|rows| row_of(buffers, rows, token));
        // SAFETY: the ids and the weights have an entry for each slot.
        let weight = |slot| unsafe { own.contains(&ids.id(slot)).then(|| weights.get(slot)) };
        (xs, (0..spec.slots).filter_map(weight).sum::<f64>() as f32)
    };
    if own.is_empty() { Vec::new() } else { tokens.map(term).collect() }
}

fn largest(groups: &[(&ExpertSet, &Group)]) -> usize {
    groups.iter().map(|(_, group)| group.pairs.len()).max().unwrap_or(0)
}

/// Multiplies each pair's input by the `a` of any adapters at `places`.
///
/// # Safety
/// `input` gives a pair's written row of F32 `Inputs`, of the length that those take.
unsafe fn adapter_pass<S: Simd>(
    s: S,
    groups: &[(&ExpertSet, &Group)],
    parallel: bool,
    places: Range<usize>,
    input: &(dyn Fn(&ExpertSet, usize) -> *const u8 + Sync),
) {
    if groups.iter().all(|(set, _)| set.adapters[places.clone()].iter().all(Option::is_none)) {
        return;
    }
    pool::run(groups.len(), parallel, &|jobs| {
        let mut scratch = Scratch::default();
        for (set, group) in jobs.map(|job| groups[job]) {
            let gains = if places.start == DOWN { &[] } else { set.gains(group) };
            for adapter in set.adapters[places.clone()].iter().flatten() {
                let xs = group.pairs.clone().map(|pair| input(set, pair));
                // SAFETY: the caller's promise; this job alone has the group.
                unsafe { adapter.reduce(s, group, (xs, gains), &mut scratch) };
            }
        }
    });
}

/// Fills each set's `hidden`.
///
/// # Safety
/// The adapters of gate and up have had their pass.
unsafe fn first_pass<S: Simd>(s: S, groups: &[(&ExpertSet, &Group)], parallel: bool) {
    let widest = groups.iter().map(|(set, _)| set.down.spec.k).max().unwrap_or(0);
    let rows = matmul::rows_per_job(widest, groups.len(), UP_ROWS);
    let jobs: Vec<_> = groups
        .iter()
        .flat_map(|&(set, group)| {
            (0..set.down.spec.k).step_by(rows).map(move |first| (set, group, first))
        })
        .collect();
    let opening = |job: usize| {
        let (set, group, first) = jobs[job];
        set.gate.unwrap_or(set.up).0.slice(group.expert, first, rows)
    };
    pool::run(jobs.len(), parallel, &|queue| {
        let size = largest(groups) * rows / LANES;
        let (mut results, mut xs) = (vec![Lanes::ZERO; 2 * size], Vec::new());
        let ((gates, ups), mut scratch) = (results.split_at_mut(size), Scratch::default());
        for (job, next) in queue.with_next() {
            let (set, group, first) = jobs[job];
            let gains = set.gains(group);
            let mut multiply =
                |slice: &Slice, inputs: &Inputs, next: Option<&Slice>, out: &mut [Lanes]| {
                    xs.clear();
                    xs.extend(
                        set.grouping.pairs[group.pairs.clone()]
                            .iter()
                            .map(|pair| inputs.row(pair.token)),
                    );
                    // SAFETY: `sets` paired these weights with converted inputs in their encoding.
                    unsafe { slice.multiply(s, &xs, gains, next, out) };
                };
            let up = set.up.0.slice(group.expert, first, rows);
            if let Some((_, inputs)) = set.gate {
                multiply(&opening(job), inputs, Some(&up), gates);
            }
            multiply(&up, set.up.1, next.map(opening).as_ref(), ups);
            for (place, out) in [(GATE, &mut *gates), (UP, &mut *ups)] {
                if let Some(adapter) = &set.adapters[place] {
                    // SAFETY: the caller's promise.
                    unsafe { adapter.add(s, group, (first, rows), out, &mut scratch) };
                }
            }
            s.run(
                #[inline(always)]
                || {
                    let results =
                        ups.chunks_exact_mut(up.vectors()).zip(gates.chunks_exact(up.vectors()));
                    for (pair, (ups, gates)) in group.pairs.clone().zip(results) {
                        for (up, gate) in ups.iter_mut().zip(gates) {
                            let value = match set.gate {
                                Some(_) => {
                                    activate(s, set.activation, s.load(gate), Some(s.load(up)))
                                }
                                None => activate(s, set.activation, s.load(up), None),
                            };
                            s.store(up, value);
                        }
                        floats_mut(ups)[up.len()..].fill(0.0);
                        for hidden in [&set.hidden].into_iter().chain(&set.exact_hidden) {
                            // SAFETY: `rows` is whole blocks, and this job alone has them for this pair.
                            unsafe { hidden.write(s, pair, first, ups) };
                        }
                    }
                },
            );
        }
    });
}

/// # Safety
/// The first pass and that of down's adapter have run on `groups`. `out` has rows `tokens`, of `width`
/// entries, for this call alone. The `identity` terms' rows are as wide.
unsafe fn second_pass<S: Simd>(
    s: S,
    groups: &[(&ExpertSet, &Group)],
    identity: &[(Strided, f32)],
    parallel: bool,
    (tokens, width): (Range<usize>, usize),
    out: Buffer,
) {
    let rows = matmul::rows_per_job(width, 1, DOWN_ROWS);
    let slice_of = |group: usize, job: usize| {
        groups[group].0.down.slice(groups[group].1.expert, job * rows, rows)
    };
    pool::run(width.div_ceil(rows), parallel, &|jobs| {
        let mut vectors = vec![Lanes::ZERO; (largest(groups) + tokens.len()) * rows / LANES];
        let (sums, results) = vectors.split_at_mut(tokens.len() * rows / LANES);
        let (mut xs, mut scratch) = (Vec::new(), Scratch::default());
        for (job, next_job) in jobs.with_next() {
            let len = rows.min(width - job * rows);
            let count = len.div_ceil(LANES);
            sums.fill(Lanes::ZERO);
            for (&(xs, weight), sums) in identity.iter().zip(sums.chunks_exact_mut(count)) {
                s.run(
                    #[inline(always)]
                    || {
                        // SAFETY: the caller's promise.
                        unsafe { xs.skip(job * rows).read(s, len, 0.0, sums) };
                        for sum in sums {
                            s.store(sum, s.mul(s.load(sum), s.splat(weight)));
                        }
                    },
                );
            }
            for (index, &(set, group)) in groups.iter().enumerate() {
                let next = match index + 1 {
                    after if after < groups.len() => Some(slice_of(after, job)),
                    _ => next_job.map(|job| slice_of(0, job)),
                };
                xs.clear();
                xs.extend(group.pairs.clone().map(|pair| set.hidden.row(pair)));
                // SAFETY: the first pass wrote these rows, in down's encoding.
                unsafe { slice_of(index, job).multiply(s, &xs, &[], next.as_ref(), results) };
                if let Some(adapter) = &set.adapters[DOWN] {
                    // SAFETY: the caller's promise.
                    unsafe { adapter.add(s, group, (job * rows, rows), results, &mut scratch) };
                }
                s.run(
                    #[inline(always)]
                    || {
                        for (pair, terms) in group.pairs.clone().zip(results.chunks_exact(count)) {
                            let weight =
                                s.splat(if set.weigh_input { 1.0 } else { set.weights[pair] });
                            for (sum, term) in
                                sums[set.grouping.pairs[pair].token * count..].iter_mut().zip(terms)
                            {
                                s.store(sum, s.mul_add(s.load(term), weight, s.load(sum)));
                            }
                        }
                    },
                );
            }
            s.run(
                #[inline(always)]
                || {
                    for (token, sums) in tokens.clone().zip(sums.chunks_exact(count)) {
                        // SAFETY: the caller's promise; this job alone has these columns.
                        unsafe {
                            out.strided(token * width + job * rows, 1).write(s, len, sums, 1.0)
                        };
                    }
                },
            );
        }
    });
}
