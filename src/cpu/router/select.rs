//! The best k of a row of keys.

use crate::cpu::simd::{LANES, Lanes, Simd, floats};

/// Up to this many candidates are ranked by counting; more are sorted.
const MAX_RANKED: usize = 2 * LANES;

/// Sorts ascending to best first, ties by index. Adding zero makes -0 equal to 0.
fn order(key: f32, index: usize) -> u64 {
    let bits = (key + 0.0).to_bits();
    let descending = if bits >> 31 == 0 { !bits & !(1 << 31) } else { bits };
    u64::from(descending) << 32 | index as u64
}

/// Fills `best` with the indices of the largest keys, best first, a tie going to the lower index.
/// `keys` holds `len` keys, none NaN, padded with `-inf`; `len` is at least `best.len()`.
#[inline(always)]
pub(super) fn top<S: Simd>(
    s: S,
    keys: &[Lanes],
    len: usize,
    best: &mut [u32],
    spare: &mut Vec<u64>,
) {
    if best.len() > LANES || !top_by_threshold(s, keys, best) {
        top_by_sorting(&floats(keys)[..len], best, spare);
    }
}

fn top_by_sorting(keys: &[f32], best: &mut [u32], spare: &mut Vec<u64>) {
    spare.clear();
    spare.extend(keys.iter().enumerate().map(|(index, &key)| order(key, index)));
    spare.select_nth_unstable(best.len() - 1);
    spare[..best.len()].sort_unstable();
    for (index, &entry) in best.iter_mut().zip(&*spare) {
        *index = entry as u32;
    }
}

/// The k-th largest of the 16 lanes' maxima is a lower bound on the k-th best key, and few keys
/// reach it: about 11 for k = 8. Each then finds its rank by counting those ahead of it, so no
/// step waits for the one before. Returns false if too many keys reach the bound.
#[inline(always)]
fn top_by_threshold<S: Simd>(s: S, keys: &[Lanes], best: &mut [u32]) -> bool {
    let mut maxima = s.splat(f32::NEG_INFINITY);
    for lanes in keys {
        maxima = s.max(maxima, s.load(lanes));
    }
    // From memory, a broadcast is only a load.
    let spilled = Lanes(s.to_array(maxima));
    let mut at_least = s.splat_int(0);
    for &other in &std::hint::black_box(&spilled).0 {
        at_least = s.count(at_least, s.ge(s.splat(other), maxima));
    }
    let bounds = s.ge(s.to_float(at_least), s.splat(best.len() as f32));
    let threshold = s.reduce_max(s.select(bounds, maxima, s.splat(f32::NEG_INFINITY)));

    let mut values = [Lanes([f32::NEG_INFINITY; LANES]); MAX_RANKED / LANES];
    let (mut indices, mut count) = ([0u32; MAX_RANKED], 0);
    for (word, vectors) in keys.chunks(4).enumerate() {
        let mut reach = 0u64;
        for (vector, lanes) in vectors.iter().enumerate() {
            reach |= u64::from(s.bits(s.ge(s.load(lanes), s.splat(threshold)))) << (LANES * vector);
        }
        if count + reach.count_ones() as usize > MAX_RANKED {
            return false;
        }
        while reach != 0 {
            let bit = reach.trailing_zeros() as usize;
            indices[count % MAX_RANKED] = (64 * word + bit) as u32;
            values[count % MAX_RANKED / LANES].0[count % LANES] = floats(vectors)[bit];
            (count, reach) = (count + 1, reach & (reach - 1));
        }
    }

    // Padding that reached the bound has a higher index than any key, so it ranks last.
    let mut ranked = [0u32; MAX_RANKED];
    let (low, high) = (s.load(&values[0]), s.load(&values[1]));
    for (place, (&value, &index)) in floats(&values)[..count].iter().zip(&indices).enumerate() {
        let value = s.splat(value);
        let (mut above, mut level) = (s.bits(s.gt(low, value)), s.bits(s.eq(low, value)));
        if count > LANES {
            above |= s.bits(s.gt(high, value)) << LANES;
            level |= s.bits(s.eq(high, value)) << LANES;
        }
        ranked[(above | level & ((1 << place) - 1)).count_ones() as usize % MAX_RANKED] = index;
    }
    best.copy_from_slice(&ranked[..best.len()]);
    true
}
