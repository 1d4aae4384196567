//! The best k of a row of keys: a threshold leaves a few more than k candidates, which are ranked.

use crate::cpu::simd::{LANES, Lanes, Simd, floats, floats_mut};

const NOTHING: f32 = f32::NEG_INFINITY;
/// Up to this many vectors of values are ranked by counting; more are sorted.
const COUNTED_VECTORS: usize = 8;
const MAX_COUNTED: usize = COUNTED_VECTORS * LANES;

/// Working memory. The lists grow to what the rows need.
pub(super) struct Scratch {
    counted: [Lanes; COUNTED_VECTORS],
    ranked: [u32; MAX_COUNTED],
    maxima: Vec<Lanes>,
    candidates: Vec<u32>,
    sorted: Vec<(u32, u32)>,
}

impl Scratch {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            counted: [Lanes::ZERO; COUNTED_VECTORS],
            ranked: [0; MAX_COUNTED],
            maxima: Vec::new(),
            candidates: Vec::new(),
            sorted: Vec::new(),
        }
    }
}

/// Fills `best` with the indices of the largest keys, best first, a tie going to the lower index.
/// `keys` holds `len` keys, none NaN, padded with `-inf`; `len` is at least `best.len()`. Padding has
/// a higher index than any key, so it ranks last.
#[inline(always)]
pub(super) fn top<S: Simd>(
    s: S,
    (keys, len): (&[Lanes], usize),
    best: &mut [u32],
    scratch: &mut Scratch,
) {
    if let [only] = best {
        return *only = first_largest(s, keys);
    }
    let Scratch { counted, ranked, maxima, candidates, sorted } = scratch;
    let (k, width) = (best.len(), (3 * best.len()).div_ceil(2 * LANES));
    // Here a threshold would cost more than it saves.
    if 3 * width > 2 * keys.len() {
        return match len {
            ..=MAX_COUNTED => rank_by_counting(s, keys, 0..len as u32, best, ranked),
            _ => rank_by_sorting(floats(keys), 0..len as u32, best, sorted),
        };
    }
    let maxima = counted.get_mut(..width).unwrap_or_else(|| {
        maxima.resize(width, Lanes::ZERO);
        maxima
    });
    find_candidates(s, keys, threshold(s, keys, k, maxima), k, candidates);
    let indices = candidates.iter().copied();
    if indices.len() > MAX_COUNTED {
        return rank_by_sorting(floats(keys), indices, best, sorted);
    }
    for (value, index) in floats_mut(counted).iter_mut().zip(indices.clone()) {
        *value = floats(keys)[index as usize];
    }
    rank_by_counting(s, &counted[..indices.len().div_ceil(LANES)], indices, best, ranked);
}

#[inline(always)]
fn first_largest<S: Simd>(s: S, keys: &[Lanes]) -> u32 {
    let mut maxima = [Lanes::ZERO];
    deal(s, keys, &mut maxima);
    let max = s.splat(s.reduce_max(s.load(&maxima[0])));
    for (first, lanes) in (0..).step_by(LANES).zip(keys) {
        let found = s.bits(s.eq(s.load(lanes), max));
        if found != 0 {
            return first + found.trailing_zeros();
        }
    }
    unreachable!("some key is the largest")
}

/// Deals the vectors of `keys` out in turn, and leaves the largest key in each lane of `maxima`.
#[inline(always)]
fn deal<S: Simd>(s: S, keys: &[Lanes], maxima: &mut [Lanes]) {
    let width = maxima.len();
    for (mut at, lanes) in maxima.iter_mut().enumerate() {
        let mut max = s.splat(NOTHING);
        while let Some(keys) = keys.get(at) {
            (max, at) = (s.max(max, s.load(keys)), at + width);
        }
        s.store(lanes, max);
    }
}

/// A lower bound on the k-th best key: the k-th largest of the maxima of as many sets of keys as
/// `maxima` has lanes. With 1.5 k sets of keys in random order, about 1.65 k keys reach it.
#[inline(always)]
fn threshold<S: Simd>(s: S, keys: &[Lanes], k: usize, maxima: &mut [Lanes]) -> f32 {
    deal(s, keys, maxima);
    if maxima.len() > COUNTED_VECTORS {
        return kth_largest(floats_mut(maxima), k);
    }
    let mut bounds = s.splat(NOTHING);
    for own in &*maxima {
        let (own, mut at_least) = (s.load(own), s.splat_int(0));
        for others in &*maxima {
            for &other in &others.0 {
                at_least = s.count(at_least, s.ge(s.splat(other), own));
            }
        }
        let is_bound = s.ge(s.to_float(at_least), s.splat(k as f32));
        bounds = s.max(bounds, s.select(is_bound, own, s.splat(NOTHING)));
    }
    s.reduce_max(bounds)
}

fn kth_largest(values: &mut [f32], k: usize) -> f32 {
    *values.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1
}

/// Lists, in order, the keys above `threshold` and at least the first `k` that equal it.
#[inline(always)]
fn find_candidates<S: Simd>(s: S, keys: &[Lanes], threshold: f32, k: usize, found: &mut Vec<u32>) {
    let (threshold, mut ties_left) = (s.splat(threshold), k);
    found.clear();
    for (word, vectors) in keys.chunks(4).enumerate() {
        let mut reach = 0u64;
        for (vector, lanes) in vectors.iter().enumerate() {
            reach |= u64::from(s.bits(s.ge(s.load(lanes), threshold))) << (LANES * vector);
        }
        // So many are a sign of ties, which are then worth telling apart.
        if reach != 0 && found.len() + reach.count_ones() as usize > 2 * k {
            let mut ties = 0u64;
            for (vector, lanes) in vectors.iter().enumerate() {
                ties |= u64::from(s.bits(s.eq(s.load(lanes), threshold))) << (LANES * vector);
            }
            while ties != 0 && ties_left > 0 {
                (ties, ties_left) = (ties & (ties - 1), ties_left - 1);
            }
            reach &= !ties;
        }
        found.reserve(64);
        let (len, count) = (found.len(), reach.count_ones() as usize);
        for place in &mut found.spare_capacity_mut()[..count] {
            place.write(64 * word as u32 + reach.trailing_zeros());
            reach &= reach - 1;
        }
        // SAFETY: that many more have just been written.
        unsafe { found.set_len(len + count) };
    }
}

/// Each candidate finds its rank by counting those above it, so no step waits for the one before.
/// `indices` ascend, and have an entry for each of `values` but its padding.
#[inline(always)]
fn rank_by_counting<S: Simd>(
    s: S,
    values: &[Lanes],
    indices: impl ExactSizeIterator<Item = u32>,
    best: &mut [u32],
    ranked: &mut [u32; MAX_COUNTED],
) {
    let mut ranks = [[0u8; LANES]; COUNTED_VECTORS];
    for (ranks, own) in ranks.iter_mut().zip(values) {
        let (own, mut above) = (s.load(own), s.splat_int(0));
        for &other in &floats(values)[..indices.len()] {
            above = s.count(above, s.gt(s.splat(other), own));
        }
        *ranks = s.narrow_u8(above);
    }
    // Equal values have the same count, and take the places from there on in turn.
    let mut taken = [0u8; MAX_COUNTED];
    for (&rank, index) in ranks.as_flattened().iter().zip(indices) {
        let taken = &mut taken[usize::from(rank) % MAX_COUNTED];
        ranked[usize::from(rank + *taken) % MAX_COUNTED] = index;
        *taken += 1;
    }
    best.copy_from_slice(&ranked[..best.len()]);
}

/// Ascends as keys descend. Adding zero makes -0 equal to 0.
fn order(key: f32) -> u32 {
    let bits = (key + 0.0).to_bits();
    if bits >> 31 == 0 { !bits & !(1 << 31) } else { bits }
}

/// `indices` ascend, and the sort is stable.
fn rank_by_sorting(
    keys: &[f32],
    indices: impl Iterator<Item = u32>,
    best: &mut [u32],
    sorted: &mut Vec<(u32, u32)>,
) {
    sorted.clear();
    sorted.extend(indices.map(|index| (order(keys[index as usize]), index)));
    sorted.sort_by_key(|entry| entry.0);
    best.iter_mut().zip(sorted).for_each(|(index, entry)| *index = entry.1);
}
