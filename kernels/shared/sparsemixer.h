// Sparsemixer's softmax over the logits near a pick, for the forward and the backward pass.

// What the logit of `expert` counts in the softmax of `pick`, whose own logit `top` counts 1. No
// logit is NaN. Those that rank above the pick were taken before it.
FN float sparsemixer_share(float gap, u32 pick, float top, u32 expert, float logit) {
    if (logit == top) return expert >= pick ? 1.0f : 0.0f;
    return logit > top || (top - logit) / max32(abs32(logit), top) > gap ? 0.0f
                                                                         : exp32(logit - top);
}
