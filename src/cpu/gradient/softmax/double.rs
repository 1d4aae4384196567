//! The gradient in F64.

use std::ops::Range;

use super::{SoftmaxGradientCall, rows};
use crate::cpu::math;
use crate::cpu::simd::Simd;
use crate::cpu::softmax::strips::{self, Strip, Sums, View};

pub(super) fn run<S: Simd>(s: S, call: SoftmaxGradientCall) {
    let spec = call.spec;
    let [ys, grads] = [&spec.ys, &spec.grads].map(|view| (call.buffers[view.buffer], view));
    strips::for_each(
        s,
        &spec.forward,
        ([ys, grads, (call.out, &spec.forward.out)], 3),
        #[inline(always)]
        // SAFETY: the views are the strip's, and this job alone has its rows.
        |strip, views, scratch| unsafe { one_strip(s, call, strip, views, scratch) },
    );
}

/// Loads a span of results and their gradients. The gradient of a constant becomes 0.
///
/// # Safety
/// As [`View::load`].
#[inline(always)]
unsafe fn load_pairs(
    (strip, span): (Strip, &Range<usize>),
    [(of_ys, ys), (of_grads, grads)]: [(View, &mut [f64]); 2],
    nothing: f64,
) {
    // SAFETY: the caller's promise.
    unsafe {
        of_ys.load(strip, span, ys);
        of_grads.load(strip, span, grads);
    }
    for (grad, &y) in grads.iter_mut().zip(&*ys) {
        *grad = if y == nothing { 0.0 } else { *grad };
    }
}

/// # Safety
/// The views are the strip's. `out` is writable, and this thread's alone.
#[inline(always)]
unsafe fn one_strip<S: Simd>(
    s: S,
    call: SoftmaxGradientCall,
    strip: Strip,
    [of_ys, of_grads, out]: [View; 3],
    scratch: &mut [f64],
) {
    let (log, nothing, factor) = (call.spec.forward.log, call.nothing().into(), call.factor());
    let (ys, rest) = scratch.split_at_mut(strip.span);
    let (grads, rest) = rest.split_at_mut(strip.span);
    let (terms, rest) = rest.split_at_mut(strip.span);

    let mut sums = Sums::new(&mut rest[..2 * strip.width]);
    for span in strip.spans() {
        let (ys, grads) = (&mut ys[..span.len()], &mut grads[..span.len()]);
        // SAFETY: the caller's promise.
        unsafe { load_pairs((strip, &span), [(of_ys, ys), (of_grads, grads)], nothing) };
        for ((term, &y), &grad) in terms.iter_mut().zip(&*ys).zip(&*grads) {
            *term = if log & !y.is_nan() { grad } else { y * grad };
        }
        sums.add(&terms[..span.len()]);
    }
    let totals = sums.of_rows(strip);
    strip.spread(totals);

    for span in strip.spans() {
        let (ys, grads) = (&mut ys[..span.len()], &mut grads[..span.len()]);
        if !strip.is_held() {
            // SAFETY: the caller's promise.
            unsafe { load_pairs((strip, &span), [(of_ys, ys), (of_grads, grads)], nothing) };
        }
        if log {
            for y in &mut *ys {
                *y = math::exp_f64(s, *y);
            }
            strip.by_column(ys, totals, |share, total| *share *= *total);
            grads.iter_mut().zip(ys).for_each(|(grad, share)| *grad = (*grad - *share) * factor);
        } else {
            strip.by_column(grads, totals, |grad, total| *grad -= *total);
            grads.iter_mut().zip(ys).for_each(|(grad, y)| *grad = *grad * *y * factor);
        }
        // SAFETY: the caller's promise.
        unsafe { out.store(strip, &span, grads) };
    }
    for column in (0..strip.rows).filter(|&column| !totals[column].is_finite()) {
        // SAFETY: the caller's promise.
        unsafe { rows::in_scalars(call, strip.row(column)) };
    }
}
