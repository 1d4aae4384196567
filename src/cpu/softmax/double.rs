//! Softmax in F64, with the standard library's `exp`.

use super::Call;
use crate::cpu::buffer::row_of;
use crate::cpu::pool;

const JOB_ENTRIES: usize = 4096;

pub(super) fn run(call: Call) {
    let per_job = JOB_ENTRIES.div_ceil(call.spec.len);
    pool::run(call.spec.rows.div_ceil(per_job), call.parallel(), &|jobs| {
        jobs.shares(call.spec.rows, per_job).flatten().for_each(|row| one_row(call, row));
    });
}

fn one_row(call: Call, row: usize) {
    let spec = call.spec;
    let (xs, out) = (row_of(call.buffers, &spec.xs, row), call.out.row(&spec.out, row));
    let mask = spec.mask.as_ref().map(|mask| row_of(call.buffers, mask, row));
    let (limit, slope, position) = (spec.limit(row), call.slope(row), spec.position(row));
    let nan_to_inf = |logit: f64| if logit.is_nan() { f64::INFINITY } else { logit };
    let sink = call.sink(row).map_or(f64::NEG_INFINITY, nan_to_inf);

    // SAFETY: every index is below the row length, and this job alone has the row.
    unsafe {
        let mut max = sink.max(f64::MIN);
        for index in 0..spec.len {
            let (input, mask) = (xs.get(index), mask.map_or(0.0, |mask| mask.get(index)));
            let mut logit = f64::NEG_INFINITY;
            if index < limit && input != logit && mask != logit {
                let scaled = input * spec.scale;
                logit = spec.softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh()) + mask;
                logit -= slope.map_or(0.0, |slope| slope * (position - index as i64).abs() as f64);
                logit = nan_to_inf(logit);
            }
            out.set(index, logit);
            max = max.max(logit);
        }
        let shifted = |logit: f64| if logit == max { 0.0 } else { logit - max };
        let mut total = shifted(sink).exp();
        for index in 0..spec.len {
            let shifted = shifted(out.get(index));
            let weight = shifted.exp();
            out.set(index, if spec.log { shifted } else { weight });
            total += weight;
        }
        if !call.saturates() && (max == f64::INFINITY || total == 0.0) {
            total = f64::NAN;
        } else if total == 0.0 {
            total = 1.0;
        }
        let log_total = total.ln();
        for index in 0..spec.len {
            let value = out.get(index);
            out.set(index, if spec.log { value - log_total } else { value / total });
        }
    }
}
