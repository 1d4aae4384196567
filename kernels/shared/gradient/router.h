// The gradient of a router's logits, from its weights: src/cpu/gradient/router.rs has the
// reasoning.

// Grid: a warp for each token.
struct RouterGradientArgs {
    DeviceRows logits, weights, ids, grads;
    u64 tokens;
    u32 experts, k, scoring, renormalize;
    float scale;
    u32 by_token;
    float sparsemixer_gap;
    u32 unused;
};

// A NaN counts as -inf.
FN float logit_at(CONSTANT RouterGradientArgs& args, const DEVICE u8* logits, u64 start,
                  u32 expert) {
    return max32(load_float(logits, args.logits.dtype, start + expert * args.logits.step),
                 -infinity());
}

// The derivative of a score's logarithm, apart from a softmax's denominator.
FN float log_slope(u32 scoring, float logit) {
    if (scoring == SCORING_SOFTMAX) return 1.0f;
    if (scoring == SCORING_SIGMOID) return 1.0f / (1.0f + exp32(logit));
    // ln(1 + u) / u, by a series where the sum would round u away.
    const float u = exp32(-abs32(logit));
    const float ratio =
        u < 0.03f ? 1.0f - u * (0.5f - u * (1.0f / 3.0f - 0.25f * u)) : log32(1.0f + u) / u;
    return 0.5f / ((1.0f + u) * (logit > 0.0f ? logit + u * ratio : ratio));
}

#define ROUTER_GRADIENT_BUFFERS                                                     \
    IN(1, u8, logits), IN(2, float, weights), IN(3, u32, ids), IN(4, float, grads), \
        OUT(5, float, out)

KERNEL(router_gradient, 128, 4, RouterGradientArgs, ROUTER_GRADIENT_BUFFERS) {
    const Thread t = THIS_THREAD;
    const u64 token = u64(t.block_x) * t.warps + t.warp;
    if (token >= args.tokens) return;
    const u64 start = row_start(args.logits, token), weights_start = row_start(args.weights, token);
    const u64 ids_start = row_start(args.ids, token), grads_start = row_start(args.grads, token);
    Sum terms = {0.0f, 0.0f};
    for (u32 slot = t.lane; slot < args.k; slot += WARP) {
        const float weight = weights[weights_start + slot * args.weights.step];
        if (weight != 0.0f) {
            terms = plus(terms, weight * grads[grads_start + slot * args.grads.step]);
        }
    }
    const float total = warp_sum(terms.value);

    float top = 0.0f, sum = 0.0f;
    if (args.scoring == SCORING_SOFTMAX) {
        top = -infinity();
        for (u32 e = t.lane; e < args.experts; e += WARP) {
            top = max32(top, logit_at(args, logits, start, e));
        }
        top = warp_max(top);
    }
    const bool is_constant = abs32(top) == infinity();
    const bool reaches_all = args.scoring == SCORING_SOFTMAX && !args.renormalize && !is_constant;
    if (reaches_all) {
        Sum shares = {0.0f, 0.0f};
        for (u32 e = t.lane; e < args.experts; e += WARP) {
            shares = plus(shares, exp32(logit_at(args, logits, start, e) - top));
        }
        sum = warp_sum(shares.value);
    }
    DEVICE float* row = out + token * args.experts;
    for (u32 e = t.lane; e < args.experts; e += WARP) {
        const float share =
            reaches_all ? exp32(logit_at(args, logits, start, e) - top) / sum : 0.0f;
        row[e] = share == 0.0f ? 0.0f : -total * share;
    }
    warp_barrier();

    // No two lanes may add to one entry, so one lane takes all of a table's ids, which may repeat.
    if (args.by_token && t.lane > 0) return;
    const float mean = args.renormalize ? total / args.scale : 0.0f;
    for (u32 slot = t.lane; slot < args.k && !is_constant; slot += args.by_token ? 1u : (u32)WARP) {
        const float weight = weights[weights_start + slot * args.weights.step];
        if (weight == 0.0f) continue;
        const u32 expert = ids[ids_start + slot * args.ids.step];
        // The caller holds the ids too, and may have overwritten them since the forward pass.
        if (expert >= args.experts) continue;
        const float grad = grads[grads_start + slot * args.grads.step];
        row[expert] +=
            weight * (grad - mean) * log_slope(args.scoring, logit_at(args, logits, start, expert));
    }
}

// Each pick has a softmax of its own, whose denominator is the scale over its weight.
KERNEL(sparsemixer_gradient, 128, 4, RouterGradientArgs, ROUTER_GRADIENT_BUFFERS) {
    const Thread t = THIS_THREAD;
    const u64 token = u64(t.block_x) * t.warps + t.warp;
    if (token >= args.tokens) return;
    const u64 start = row_start(args.logits, token), weights_start = row_start(args.weights, token);
    const u64 ids_start = row_start(args.ids, token), grads_start = row_start(args.grads, token);
    for (u32 e = t.lane; e < args.experts; e += WARP) {
        float total = 0.0f;
        for (u32 slot = 0; slot < args.k; slot++) {
            const float weight = weights[weights_start + slot * args.weights.step];
            const u32 pick = ids[ids_start + slot * args.ids.step];
            if (weight == 0.0f || pick >= args.experts) continue;
            const float top = logit_at(args, logits, start, pick);
            const float share = sparsemixer_share(args.sparsemixer_gap, pick, top, e,
                                                  logit_at(args, logits, start, e));
            if (abs32(top) == infinity() || share == 0.0f) continue;
            total += weight * grads[grads_start + slot * args.grads.step] *
                     ((e == pick ? 1.0f : 0.0f) - share * (weight / args.scale));
        }
        out[token * args.experts + e] = total;
    }
}
