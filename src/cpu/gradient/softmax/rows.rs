//! The gradient of any operand, with vectors along the row. They serve rows in which all is finite.
//! The others, and F64, go an entry at a time.

use candle_core::DType;

use super::SoftmaxGradientCall;
use crate::cpu::buffer::{Strided, row_of};
use crate::cpu::gradient::{BLANK, PIECE, Piece, for_rows, read, spans};
use crate::cpu::math;
use crate::cpu::simd::{LANES, Simd};
use crate::spec::{NonFinite, Rows, SoftmaxGradientSpec, SoftmaxOperand};

pub(super) fn run<S: Simd>(s: S, call: SoftmaxGradientCall) {
    let spec = call.spec;
    for_rows(spec.forward.rows, spec.forward.len, &|rows| {
        s.run(
            #[inline(always)]
            || {
                let mut pieces = Pieces { ys: BLANK, grads: BLANK, logits: BLANK, rates: BLANK };
                for index in rows {
                    // SAFETY: this job alone has these rows.
                    let row = unsafe { Row::new(call, index) };
                    if spec.out_dtype == DType::F64 || !row.in_vectors(s, &mut pieces) {
                        row.in_scalars();
                    }
                }
            },
        );
    });
}

/// Writes row `index`, whatever it holds.
///
/// # Safety
/// As [`Row::new`].
#[inline(never)]
pub(super) unsafe fn in_scalars(call: SoftmaxGradientCall, index: usize) {
    // SAFETY: the caller's promise.
    unsafe { Row::new(call, index) }.in_scalars();
}

/// One row, whose views are readable for its length. `out` is writable, and this thread's alone.
struct Row<'a> {
    spec: &'a SoftmaxGradientSpec,
    xs: Strided,
    mask: Option<Strided>,
    ys: Strided,
    grads: Strided,
    out: Strided,
    limit: usize,
    position: i64,
    slope: f64,
    sink: f64,
    nothing: f32,
    factor: f32,
}

struct Pieces {
    ys: Piece,
    grads: Piece,
    logits: Piece,
    /// The derivative of the softcap.
    rates: Piece,
}

impl<'a> Row<'a> {
    /// # Safety
    /// `index` is one of the call's rows, and this thread's alone.
    #[inline(always)]
    unsafe fn new(call: SoftmaxGradientCall<'a>, index: usize) -> Self {
        let SoftmaxGradientCall { spec, buffers, out } = call;
        let (forward, row) = (&spec.forward, |rows: &Rows| row_of(buffers, rows, index));
        // SAFETY: slopes and sinks have an entry for each head.
        let of_head = |rows: &Rows| unsafe { row_of(buffers, rows, 0).get(forward.head(index)) };
        Self {
            spec,
            xs: row(&forward.xs),
            mask: forward.mask.as_ref().map(row),
            ys: row(&spec.ys),
            grads: row(&spec.grads),
            out: if spec.wanted.is_per_row() {
                out.strided(index, 1)
            } else {
                out.row(&forward.out, index)
            },
            limit: forward.limit(index),
            position: forward.position(index),
            slope: forward.slopes.as_ref().map_or(0.0, of_head),
            sink: forward.sinks.as_ref().map_or(f64::NEG_INFINITY, of_head),
            nothing: call.nothing(),
            factor: call.factor() as f32,
        }
    }

    #[inline(always)]
    fn distances<S: Simd>(&self, s: S, first: usize) -> S::F {
        math::abs(s, s.sub(s.splat((self.position - first as i64) as f32), math::lane_numbers(s)))
    }

    /// Reads entries within the limit. The gradient of a constant becomes 0.
    #[inline(always)]
    fn read<S: Simd>(&self, s: S, span: (usize, usize), with_logits: bool, to: &mut Pieces) {
        let (forward, nothing) = (&self.spec.forward, self.nothing);
        // SAFETY: the entries lie within the row.
        unsafe {
            let ys = read(s, self.ys, span, nothing, &mut to.ys);
            for (grad, y) in read(s, self.grads, span, 0.0, &mut to.grads).iter_mut().zip(ys) {
                s.store(
                    grad,
                    s.select(s.eq(s.load(y), s.splat(nothing)), s.splat(0.0), s.load(grad)),
                );
            }
            if !with_logits {
                return;
            }
            read(s, self.xs, span, 0.0, &mut to.logits);
            match self.mask {
                Some(mask) => _ = read(s, mask, span, 0.0, &mut to.rates),
                None => to.rates = BLANK,
            }
        }
        for at in 0..span.1.div_ceil(LANES) {
            let mut logit = s.mul(s.load(&to.logits[at]), s.splat(forward.scale as f32));
            let (mask, mut rate) = (s.load(&to.rates[at]), s.splat(1.0));
            if let Some(cap) = forward.softcap {
                logit = math::softcap(s, logit, cap as f32);
                let tanh = s.div(logit, s.splat(cap as f32));
                rate = s.sub(rate, s.mul(tanh, tanh));
            }
            let bias = s.mul(self.distances(s, span.0 + at * LANES), s.splat(self.slope as f32));
            let is_constant = s.eq(s.load(&to.ys[at]), s.splat(nothing));
            let logit = s.sub(s.add(logit, mask), bias);
            s.store(&mut to.logits[at], s.select(is_constant, s.splat(f32::NEG_INFINITY), logit));
            s.store(&mut to.rates[at], s.select(is_constant, s.splat(0.0), rate));
        }
    }

    /// Returns false, with nothing written, if the row holds something that is not finite.
    #[inline(always)]
    fn in_vectors<S: Simd>(&self, s: S, pieces: &mut Pieces) -> bool {
        let (spec, forward) = (self.spec, &self.spec.forward);
        let (zero, infinity) = (s.splat(0.0), s.splat(f32::INFINITY));
        let (mut total, mut odds) = (0.0, 0.0);
        for span in spans(self.limit, PIECE) {
            self.read(s, span, spec.needs_logits(), pieces);
            let (mut sums, mut ratios) = (zero, zero);
            for at in 0..span.1.div_ceil(LANES) {
                let (y, grad) = (s.load(&pieces.ys[at]), s.load(&pieces.grads[at]));
                let term = if forward.log { s.select(s.eq(y, y), grad, y) } else { s.mul(y, grad) };
                sums = s.add(sums, term);
                if spec.needs_logits() {
                    let logit = s.load(&pieces.logits[at]);
                    sums = s.select(s.gt(infinity, logit), sums, infinity);
                    if spec.wanted == SoftmaxOperand::Sinks {
                        let lead = s.sub(logit, s.splat((self.sink as f32).max(f32::MIN)));
                        ratios = s.add(ratios, math::exp(s, s.min(s.splat(88.0), lead)));
                    }
                }
            }
            total += f64::from(s.reduce_sum(sums));
            odds += f64::from(s.reduce_sum(ratios));
        }
        if !total.is_finite() || self.sink.is_nan() {
            return false;
        }
        if spec.wanted == SoftmaxOperand::Sinks {
            self.set_only(self.of_sink(total, odds));
            return true;
        }

        let is_input = spec.wanted == SoftmaxOperand::Input;
        let (is_capped, total) = (is_input && forward.softcap.is_some(), s.splat(total as f32));
        let mut of_slope = 0.0;
        for (first, len) in spans(self.limit, PIECE) {
            // A short row is still there from the first pass.
            if self.limit > PIECE {
                self.read(s, (first, len), is_capped, pieces);
            }
            let mut sums = zero;
            for at in 0..len.div_ceil(LANES) {
                let (y, grad) = (s.load(&pieces.ys[at]), s.load(&pieces.grads[at]));
                let mut value = match forward.log {
                    true => s.sub(grad, s.mul(math::exp(s, y), total)),
                    false => s.mul(y, s.sub(grad, total)),
                };
                if is_capped {
                    value = s.mul(value, s.load(&pieces.rates[at]));
                } else if spec.wanted == SoftmaxOperand::Slopes {
                    sums = s.mul_add(value, self.distances(s, first + at * LANES), sums);
                }
                s.store(&mut pieces.grads[at], value);
            }
            if spec.wanted == SoftmaxOperand::Slopes {
                of_slope -= f64::from(s.reduce_sum(sums));
            } else {
                // SAFETY: the entries lie within the row.
                unsafe { self.out.skip(first).write(s, len, &pieces.grads, self.factor) };
            }
        }
        if spec.wanted == SoftmaxOperand::Slopes {
            self.set_only(of_slope);
        } else {
            // SAFETY: as above.
            unsafe { self.out.skip(self.limit).fill(forward.len - self.limit, 0.0) };
        }
        true
    }

    /// `odds` are those of all the entries against the sink, which has no output of its own.
    fn of_sink(&self, total: f64, odds: f64) -> f64 {
        if total == 0.0 || self.sink == f64::NEG_INFINITY { 0.0 } else { -total / (1.0 + odds) }
    }

    /// Writes the one result that a slope or a sink has for each row.
    fn set_only(&self, value: f64) {
        // SAFETY: there is an output, so each row of it has a first entry.
        unsafe { self.set(0, value) }
    }

    /// # Safety
    /// `index` is within the output's row.
    unsafe fn set(&self, index: usize, value: f64) {
        // SAFETY: `out` is writable there, and holds the spec's type.
        unsafe {
            match self.spec.out_dtype {
                DType::F64 => self.out.set(index, value),
                _ => self.out.skip(index).fill(1, value as f32),
            }
        }
    }

    /// The result, its gradient, the logit and the softcap's derivative; `None` for a constant.
    fn entry(&self, index: usize) -> Option<[f64; 4]> {
        if index >= self.limit {
            return None;
        }
        let forward = &self.spec.forward;
        // SAFETY: the limit is within the row.
        let [x, mask, y, grad] = [Some(self.xs), self.mask, Some(self.ys), Some(self.grads)]
            .map(|view| view.map_or(0.0, |view| unsafe { view.get(index) }));
        if [x, mask].contains(&f64::NEG_INFINITY) || y == f64::from(self.nothing) {
            return None;
        }
        let round = |x: f64| if forward.xs.dtype == DType::F64 { x } else { f64::from(x as f32) };
        let (mut logit, mut rate) = (round(x * forward.scale), 1.0);
        if let Some(cap) = forward.softcap {
            let tanh = (logit / cap).tanh();
            (logit, rate) = (cap * tanh, 1.0 - tanh * tanh);
        }
        Some([y, grad, round(logit + mask - self.slope * self.distance(index)), rate])
    }

    fn distance(&self, index: usize) -> f64 {
        (self.position - index as i64).abs() as f64
    }

    #[inline(never)]
    fn in_scalars(&self) {
        let (wanted, forward) = (self.spec.wanted, &self.spec.forward);
        let (mut total, mut odds, mut is_wild) = (0.0, 0.0, false);
        for [y, grad, logit, _] in (0..self.limit).filter_map(|index| self.entry(index)) {
            total += if forward.log { grad } else { y * grad };
            if wanted == SoftmaxOperand::Sinks {
                odds += (logit - self.sink).exp();
            }
            is_wild |= logit.is_nan() || logit == f64::INFINITY;
        }
        let is_saturated = is_wild && forward.non_finite == NonFinite::Saturate;
        if wanted == SoftmaxOperand::Sinks {
            return self.set_only(if is_saturated { 0.0 } else { self.of_sink(total, odds) });
        }
        let mut of_slope = 0.0;
        for index in 0..forward.len {
            let value =
                self.entry(index).filter(|_| !is_saturated).map_or(0.0, |[y, grad, _, rate]| {
                    let value =
                        if forward.log { grad - y.exp() * total } else { y * (grad - total) };
                    if wanted == SoftmaxOperand::Input {
                        value * rate * forward.scale
                    } else {
                        value
                    }
                });
            match wanted {
                SoftmaxOperand::Slopes => of_slope -= value * self.distance(index),
                // SAFETY: the other operands have a result for each entry.
                _ => unsafe { self.set(index, value) },
            }
        }
        if wanted == SoftmaxOperand::Slopes {
            self.set_only(of_slope);
        }
    }
}
