//! Sparsemixer's softmax over the logits near a pick, for the forward and the backward pass.

/// What `expert`'s logit counts in the softmax of `pick`'s, which counts 1. Each is an id and a logit
/// that is not NaN. Those that rank above the pick were taken before it.
#[inline(always)]
pub(in crate::cpu) fn share(gap: f32, pick: (usize, f32), expert: (usize, f32)) -> f32 {
    let (top, logit) = (pick.1, expert.1);
    if logit == top {
        return f32::from(expert.0 >= pick.0);
    }
    let is_out = logit > top || (top - logit) / logit.abs().max(top) > gap;
    if is_out { 0.0 } else { (logit - top).exp() }
}

/// The weight of expert `id`, before the scale.
#[inline(always)]
pub(super) fn weight(gap: f32, logits: &[f32], id: usize) -> f32 {
    if logits[id] == f32::NEG_INFINITY {
        return 0.0;
    }
    let shares = logits.iter().copied().enumerate().map(|each| share(gap, (id, logits[id]), each));
    shares.map(f64::from).sum::<f64>().recip() as f32
}
