//! The router: each token's logits are read once, and ranked and weighed in cache.

mod select;
pub(super) mod sparsemixer;

use super::buffer::{Buffer, row_of};
use super::scratch::Vectors;
use super::simd::{LANES, Lanes, Simd, floats, floats_mut};
use super::{math, pool};
use crate::spec::{GroupScore, Groups, LookupSpec, RouterSpec, Scoring};

/// Logits in a job; one job runs without the pool.
const JOB_LOGITS: usize = 4096;
/// A token costs about as much as this many logits, however few it has.
const LEAST_LOGITS: usize = 32;
/// Jobs grow rather than pass this many.
const JOBS_PER_THREAD: usize = 8;
/// Vectors of scores that are added in f32, which bounds the rounding error of their sum.
const SUM_RUN: usize = 64;
const NOTHING: f32 = f32::NEG_INFINITY;
const NO_EXPERT: u32 = u32::MAX;

/// Writes `spec.tokens * spec.k` F32 `weights` and U32 `ids`.
///
/// # Safety
/// `buffers` are the live storages that `spec` was validated against. The outputs are writable,
/// of that size and type, and no one else uses them.
pub(super) unsafe fn run<S: Simd>(
    s: S,
    spec: &RouterSpec,
    buffers: &[Buffer],
    weights: Buffer,
    ids: Buffer,
) {
    let least = JOB_LOGITS.div_ceil(spec.experts.max(LEAST_LOGITS));
    let per_job = least.max(spec.tokens / (JOBS_PER_THREAD * pool::threads()));
    pool::run(spec.tokens.div_ceil(per_job), true, &|jobs| {
        s.run(
            #[inline(always)]
            || {
                let (row, slots) = (spec.experts.div_ceil(LANES), spec.k.div_ceil(LANES));
                let sizes = [needs_scores(spec), spec.bias.is_some(), spec.groups.is_some()]
                    .map(|is_needed| if is_needed { row } else { 0 });
                let mut vectors = Vectors::new();
                let vectors = vectors.zeroed(row + sizes.iter().sum::<usize>() + slots);
                let (logits, rest) = vectors.split_at_mut(row);
                let (scores, rest) = rest.split_at_mut(sizes[0]);
                let (bias, rest) = rest.split_at_mut(sizes[1]);
                let (kept, picked) = rest.split_at_mut(sizes[2]);
                if let Some(rows) = &spec.bias {
                    // SAFETY: the bias has an entry for each expert.
                    unsafe { row_of(buffers, rows, 0).read(s, spec.experts, NOTHING, bias) };
                }
                let keep = spec.groups.map_or(0, |groups| groups.keep);
                let mut indices = vec![0; spec.k + keep];
                let (best, groups) = indices.split_at_mut(spec.k);
                let spare = select::Scratch::new();
                let mut token = Token { logits, scores, bias, kept, picked, best, groups, spare };

                for tokens in jobs.shares(spec.tokens, per_job) {
                    for t in tokens {
                        // SAFETY: `t` is a token, and this job alone writes its `k` results.
                        unsafe {
                            row_of(buffers, &spec.logits, t).read(
                                s,
                                spec.experts,
                                NOTHING,
                                token.logits,
                            );
                            if let Some(lookup) = &spec.lookup {
                                look_up(lookup, buffers, t, spec.experts, token.best);
                            }
                            token.route(s, spec);
                            let (weights, ids) =
                                (weights.strided(t * spec.k, 1), ids.strided(t * spec.k, 1));
                            for (slot, (&id, &weight)) in
                                token.best.iter().zip(floats(token.picked)).enumerate()
                            {
                                ids.set(slot, id);
                                weights.set(slot, weight);
                            }
                        }
                    }
                }
            },
        );
    });
}

/// Fills `ids` with the table's for token `t`, and with [`NO_EXPERT`] where it has none in range.
///
/// # Safety
/// `buffers` are the live storages of `lookup`, `t` is a token, and there are k `ids`.
unsafe fn look_up(
    lookup: &LookupSpec,
    buffers: &[Buffer],
    t: usize,
    experts: usize,
    ids: &mut [u32],
) {
    // SAFETY: the caller's promise.
    let token = unsafe { row_of(buffers, &lookup.token_ids, t).id(0) };
    let row = usize::try_from(token).ok().filter(|&row| row < lookup.vocabulary);
    for (slot, id) in ids.iter_mut().enumerate() {
        // SAFETY: the table has this row, of k entries.
        let entry = row.map(|row| unsafe { row_of(buffers, &lookup.table, row).get(slot) });
        *id =
            entry.filter(|id| (0.0..experts as f64).contains(id)).map_or(NO_EXPERT, |id| id as u32);
    }
}

/// Whether every expert's score is needed, and not only those of the picked ones.
#[inline(always)]
fn needs_scores(spec: &RouterSpec) -> bool {
    spec.bias.is_some()
        || spec.groups.is_some_and(|groups| groups.score == GroupScore::TopTwoSum)
        || (spec.scoring == Scoring::Softmax && !spec.renormalize && spec.sparsemixer_gap.is_none())
}

/// One token's working memory. Rows of experts are padded with `-inf`, or empty if not needed.
struct Token<'a> {
    logits: &'a mut [Lanes],
    scores: &'a mut [Lanes],
    bias: &'a [Lanes],
    /// The groups' scores, and then the keys of the kept groups, side by side.
    kept: &'a mut [Lanes],
    /// The chosen experts' logits, and then their weights.
    picked: &'a mut [Lanes],
    best: &'a mut [u32],
    groups: &'a mut [u32],
    spare: select::Scratch,
}

/// Scores divided by that of the logit `top`, or by a like amount, so that they cannot all
/// underflow. `top` is at least every logit and above `-inf`; 0 gives plain sigmoid and softplus
/// scores.
#[inline(always)]
fn score<S: Simd>(s: S, scoring: Scoring, logit: S::F, top: f32) -> S::F {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    if scoring == Scoring::Softmax {
        return math::exp(s, s.select(s.eq(logit, s.splat(top)), zero, s.sub(logit, s.splat(top))));
    }
    let decay = math::exp(s, s.sub(zero, math::abs(s, logit)));
    let exponent = s.sub(s.min(logit, zero), s.splat(top.min(0.0)));
    if scoring == Scoring::Sigmoid {
        let lead = if top >= 0.0 {
            s.select(s.gt(zero, logit), decay, one)
        } else {
            math::exp(s, exponent)
        };
        return s.div(lead, s.add(one, decay));
    }
    let ratio = math::ln_1p_ratio(s, decay);
    let positive = s.mul_add(decay, ratio, s.min(logit, s.splat(f32::MAX)));
    let root = s.sqrt(s.select(s.gt(zero, logit), ratio, positive));
    s.mul(root, math::exp(s, s.mul(exponent, s.splat(0.5))))
}

/// Replaces logits with their [`score`]s, and returns the sum.
#[inline(always)]
fn score_all<S: Simd>(s: S, scoring: Scoring, values: &mut [Lanes], top: f32) -> f32 {
    let mut total = 0.0;
    for run in values.chunks_mut(SUM_RUN) {
        let mut sums = s.splat(0.0);
        for lanes in run {
            s.store(lanes, score(s, scoring, s.load(lanes), top));
            sums = s.add(sums, s.load(lanes));
        }
        total += f64::from(s.reduce_sum(sums));
    }
    total as f32
}

/// A group's best key, or the sum of its best two.
fn group_score(keys: &[f32], score: GroupScore) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let smaller = |a: f32, b: f32| if a < b { a } else { b };
    let push = |(first, second): (f32, f32), key: f32| {
        (larger(first, key), larger(second, smaller(first, key)))
    };
    // Four independent chains, which the compiler keeps in one vector.
    let (quads, rest) = keys.as_chunks::<4>();
    let (mut firsts, mut seconds) = ([NOTHING; 4], [NOTHING; 4]);
    for quad in quads {
        for i in 0..4 {
            (firsts[i], seconds[i]) = push((firsts[i], seconds[i]), quad[i]);
        }
    }
    let start = (NOTHING, seconds.into_iter().fold(NOTHING, larger));
    let (first, second) = firsts.iter().chain(rest).fold(start, |top, &key| push(top, key));
    match score {
        GroupScore::TopTwoSum if keys.len() > 1 => larger(first + second, NOTHING),
        _ => first,
    }
}

impl Token<'_> {
    /// From `logits` to `best` and `picked`.
    #[inline(always)]
    fn route<S: Simd>(&mut self, s: S, spec: &RouterSpec) {
        let mut maxima = s.splat(NOTHING);
        for lanes in &mut *self.logits {
            let logits = math::nan_to_least(s, s.load(lanes));
            s.store(lanes, logits);
            maxima = s.max(maxima, logits);
        }
        let max = s.reduce_max(maxima);
        if max == NOTHING {
            self.picked.fill(Lanes::ZERO);
            return (0..).zip(&mut *self.best).for_each(|(id, best)| *best = id);
        }

        let softmax = spec.scoring == Scoring::Softmax;
        let top = if softmax { max } else { 0.0 };
        let mut unit = 1.0;
        if needs_scores(spec) {
            self.scores.copy_from_slice(self.logits);
            let total = score_all(s, spec.scoring, self.scores, top);
            unit = if softmax { total } else { 1.0 };
        }
        if spec.bias.is_some() {
            for (lanes, bias) in self.scores.iter_mut().zip(self.bias) {
                let score =
                    if softmax { s.div(s.load(lanes), s.splat(unit)) } else { s.load(lanes) };
                s.store(lanes, math::nan_to_least(s, s.add(score, s.load(bias))));
            }
        }
        match spec.groups {
            None if spec.lookup.is_some() => {}
            None => {
                let keys = if spec.bias.is_some() { &*self.scores } else { &*self.logits };
                select::top(s, (keys, spec.experts), self.best, &mut self.spare);
            }
            Some(groups) => s.run(
                #[inline(always)]
                || self.pick_from_groups(s, spec, groups),
            ),
        }

        let mut picked_max = NOTHING;
        *self.picked.last_mut().expect("k is at least 1") = Lanes([NOTHING; LANES]);
        let logits = &floats(self.logits)[..spec.experts];
        if let Some(gap) = spec.sparsemixer_gap {
            for (picked, &id) in floats_mut(self.picked).iter_mut().zip(&*self.best) {
                let weight = sparsemixer::weight(gap, logits, id as usize) * spec.scale;
                *picked = if weight.is_nan() { 0.0 } else { weight.clamp(f32::MIN, f32::MAX) };
            }
            return;
        }
        for ((slot, picked), id) in (0..).zip(floats_mut(self.picked)).zip(&mut *self.best) {
            *picked = logits.get(*id as usize).copied().unwrap_or(NOTHING);
            *id = if *id == NO_EXPERT { slot } else { *id };
            picked_max = if *picked > picked_max { *picked } else { picked_max };
        }
        let top = if spec.renormalize { picked_max.max(f32::MIN) } else { top };
        let total = score_all(s, spec.scoring, self.picked, top);
        let unit = if spec.renormalize { total.max(f32::MIN_POSITIVE) } else { unit };
        for lanes in &mut *self.picked {
            let weights = s.mul(s.div(s.load(lanes), s.splat(unit)), s.splat(spec.scale));
            s.store(lanes, math::clamp(s, weights, f32::MAX));
        }
    }

    #[inline(always)]
    fn pick_from_groups<S: Simd>(&mut self, s: S, spec: &RouterSpec, groups: Groups) {
        let size = spec.experts / groups.count;
        let keys = floats(if spec.bias.is_some() { &*self.scores } else { &*self.logits });
        let judged = if groups.score == GroupScore::TopTwoSum { floats(self.scores) } else { keys };
        let group_keys = &mut self.kept[..groups.count.div_ceil(LANES)];
        group_keys.fill(Lanes([NOTHING; LANES]));
        for (key, group) in
            floats_mut(group_keys).iter_mut().zip(judged[..spec.experts].chunks_exact(size))
        {
            *key = group_score(group, groups.score);
        }
        select::top(s, (group_keys, groups.count), self.groups, &mut self.spare);
        self.groups.sort_unstable();

        let len = groups.keep * size;
        let kept = &mut self.kept[..len.div_ceil(LANES)];
        kept[kept.len() - 1] = Lanes([NOTHING; LANES]);
        for (to, &group) in floats_mut(kept).chunks_exact_mut(size).zip(&*self.groups) {
            to.copy_from_slice(&keys[group as usize * size..][..size]);
        }
        select::top(s, (kept, len), self.best, &mut self.spare);
        let size = size as u32;
        for id in &mut *self.best {
            *id = self.groups[(*id / size) as usize] * size + *id % size;
        }
    }
}
