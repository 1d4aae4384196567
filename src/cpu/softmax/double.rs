//! Softmax in F64: a pass for the maximum, one for the weights and their sum, and one to scale.
//! A strip that is too long to hold waits in the output between them.

use super::SoftmaxCall;
use super::strips::{self, Strip, Sums, View};
use crate::cpu::buffer::row_of;
use crate::cpu::math;
use crate::cpu::simd::Simd;

const EXCLUDED: f64 = f64::NEG_INFINITY;

pub(super) fn run<S: Simd>(s: S, call: SoftmaxCall) {
    let spec = call.spec;
    strips::for_each(
        s,
        spec,
        ([(call.buffers[spec.xs.buffer], &spec.xs), (call.out, &spec.out)], 2),
        #[inline(always)]
        // SAFETY: the views are the strip's, and this job alone has its rows.
        |strip, views, scratch| unsafe { one_strip(s, call, strip, views, scratch) },
    );
}

/// Turns the inputs of a strip, from entry `first` on, into logits.
#[inline(never)]
fn to_logits(call: SoftmaxCall, strip: Strip, first: usize, values: &mut [f64]) {
    let spec = call.spec;
    for column in 0..strip.rows {
        let row = strip.row(column);
        let mask = spec.mask.as_ref().map(|mask| row_of(call.buffers, mask, row));
        let (limit, slope, position) = (spec.limit(row), call.slope(row), spec.position(row));
        for (index, value) in
            (first / strip.rows..).zip(values[column..].iter_mut().step_by(strip.rows))
        {
            // SAFETY: the mask has the shape of `xs`.
            let mask = mask.map_or(0.0, |mask| unsafe { mask.get(index) });
            if index >= limit || *value == EXCLUDED || mask == EXCLUDED {
                *value = EXCLUDED;
                continue;
            }
            let scaled = *value * spec.scale;
            *value = spec.softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh()) + mask;
            *value -= slope.map_or(0.0, |slope| slope * (position - index as i64).abs() as f64);
        }
    }
}

/// Both policies treat NaN as `+inf`.
#[inline(always)]
fn nan_to_inf(logit: f64) -> f64 {
    if logit.is_nan() { f64::INFINITY } else { logit }
}

#[inline(always)]
fn larger(max: f64, logit: f64) -> f64 {
    if logit > max { logit } else { max }
}

#[inline(always)]
fn shift(logit: f64, max: f64) -> f64 {
    if logit == max { 0.0 } else { logit - max }
}

/// # Safety
/// The views are the strip's. `out` is writable, and this thread's alone.
#[inline(always)]
unsafe fn one_strip<S: Simd>(
    s: S,
    call: SoftmaxCall,
    strip: Strip,
    [xs, out]: [View; 2],
    scratch: &mut [f64],
) {
    let (spec, log) = (call.spec, call.spec.log);
    let (logits, rest) = scratch.split_at_mut(strip.span);
    let (weights, rest) = rest.split_at_mut(strip.span);
    let (maxima, sums) = rest.split_at_mut(strip.width);
    let sink = |column: usize| call.sink(strip.row(column)).map_or(EXCLUDED, nan_to_inf);

    maxima.fill(f64::MIN);
    for span in strip.spans() {
        let logits = &mut logits[..span.len()];
        // SAFETY: the caller's promise.
        unsafe { xs.load(strip, &span, logits) };
        if !call.is_plain() || spec.causal || spec.valid_len < spec.len {
            to_logits(call, strip, span.start, logits);
        }
        strip.by_column(logits, maxima, |logit, max| {
            *logit = nan_to_inf(*logit);
            *max = larger(*max, *logit);
        });
        if !strip.is_held() {
            // SAFETY: the caller's promise.
            unsafe { out.store(strip, &span, logits) };
        }
    }
    strip.join(maxima, larger);
    if spec.sinks.is_some() {
        (0..strip.rows).for_each(|column| maxima[column] = larger(maxima[column], sink(column)));
    }
    strip.spread(maxima);

    let mut sums = Sums::new(sums);
    for span in strip.spans() {
        let (logits, weights) = (&mut logits[..span.len()], &mut weights[..span.len()]);
        if !strip.is_held() {
            // SAFETY: the first pass has written it.
            unsafe { out.load(strip, &span, logits) };
        }
        strip.by_column(logits, maxima, |logit, max| *logit = shift(*logit, *max));
        for (weight, &logit) in weights.iter_mut().zip(&*logits) {
            *weight = math::exp_f64(s, logit);
        }
        sums.add(weights);
        if !strip.is_held() {
            // SAFETY: the caller's promise.
            unsafe { out.store(strip, &span, if log { logits } else { weights }) };
        }
    }

    // The factor of each row, or the logarithm to subtract.
    let norms = sums.of_rows(strip);
    if spec.sinks.is_some() {
        (0..strip.rows)
            .for_each(|column| norms[column] += shift(sink(column), maxima[column]).exp());
    }
    let saturates = call.saturates();
    for (total, &max) in norms[..strip.rows].iter_mut().zip(&*maxima) {
        let is_nan = !saturates & ((max == f64::INFINITY) | (*total == 0.0));
        *total = if is_nan { f64::NAN } else { larger(*total, 1.0) };
    }
    match log {
        true => norms[..strip.rows].iter_mut().for_each(|total| *total = total.ln()),
        false => norms[..strip.rows].iter_mut().for_each(|total| *total = 1.0 / *total),
    }
    strip.spread(norms);

    let values = if log { logits } else { weights };
    for span in strip.spans() {
        let values = &mut values[..span.len()];
        if !strip.is_held() {
            // SAFETY: the second pass has written it.
            unsafe { out.load(strip, &span, values) };
        }
        match log {
            true => strip.by_column(values, norms, |value, norm| *value -= *norm),
            false => strip.by_column(values, norms, |value, norm| *value *= *norm),
        }
        // SAFETY: the caller's promise.
        unsafe { out.store(strip, &span, values) };
    }
}
