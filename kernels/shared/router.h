// The router: a warp takes a token from its logits to its weights and ids.
//
// The warp works in `experts + groups + k` shared words: a key for each expert, one for each group,
// and the picked ids. Keys are floats mapped to integers of the same order, so that picking one is
// two integer maxima across the warp, and 0 is free to mean "taken, or not to be had". Lane l owns
// words l, l + 32, .. of each list, and only the wide loads and the groups make it touch the
// others'.

struct RouterArgs {
    DeviceRows logits, bias;
    u64 tokens;
    u64 at_once;  // tokens that the grid takes at a time
    u32 experts, k;
    u32 groups, keep;  // no groups if 0
    u32 top_two;       // a group scores the sum of its best two, not its best
    u32 scoring, renormalize;
    float scale;
    u32 vector;  // logits in a 16-byte load, or 0 if they are read one by one
    u32 unused;
};

// A NaN ranks as -inf, and -0 as 0.
FN u32 to_key(float value) {
    const u32 bits = float_to_bits(max32(value, -infinity()));
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

FN float from_key(u32 key) { return bits_to_float(key & 0x80000000u ? key & 0x7fffffffu : ~key); }

FN float largest_float() { return bits_to_float(0x7f7fffffu); }

// Below this logit, sigmoid and softplus equal exp to within a rounding.
FN bool in_exponential_tail(float logit) { return logit < -17.0f; }

// exp(rate * (logit - top)). Logits at +inf weigh 1 each, and those at -inf nothing.
FN float relative_weight(float logit, float top, float rate) {
    return logit == -infinity() ? 0.0f : logit == top ? 1.0f : exp32(rate * (logit - top));
}

// A token's largest logit and, if softmax scores are needed, their denominator.
struct Spread {
    float top, sum;
};

FN float score(CONSTANT RouterArgs& args, Spread spread, float logit) {
    if (args.scoring == SCORING_SOFTMAX) {
        return relative_weight(logit, spread.top, 1.0f) / spread.sum;
    }
    if (in_exponential_tail(logit)) {
        return exp32(args.scoring == SCORING_SIGMOID ? logit : 0.5f * logit);
    }
    if (args.scoring == SCORING_SIGMOID) return 1.0f / (1.0f + exp32(-logit));
    // ln(1 + small), corrected for the rounding of the sum: Metal has no log1p.
    const float small = exp32(-abs32(logit)), rounded = 1.0f + small;
    const float tail = rounded == 1.0f ? small : log32(rounded) * (small / (rounded - 1.0f));
    return sqrt32(min32(max32(logit, 0.0f), largest_float()) + tail);
}

FN u32 logit_key(CONSTANT RouterArgs& args, const DEVICE u8* logits, u64 start, u32 expert) {
    return to_key(load_float(logits, args.logits.dtype, start + expert * args.logits.step));
}

FN bool needs_denominator(CONSTANT RouterArgs& args) {
    return args.scoring == SCORING_SOFTMAX &&
           (args.bias.dtype != DTYPE_NONE || args.top_two || !args.renormalize);
}

// From the key of an expert's logit to that of its biased score.
FN u32 biased_key(CONSTANT RouterArgs& args, Spread spread, const DEVICE u8* bias, u32 key,
                  u32 expert) {
    const float shift =
        load_float(bias, args.bias.dtype, args.bias.offset + expert * args.bias.step);
    return to_key(score(args, spread, from_key(key)) + shift);
}

// From a group's best two keys. `second` is 0 in a group of one.
FN u32 group_key(CONSTANT RouterArgs& args, Spread spread, u32 first, u32 second) {
    if (!args.top_two || second == 0) return first;
    const float a = from_key(first), b = from_key(second);
    return to_key(args.bias.dtype != DTYPE_NONE ? a + b
                                                : score(args, spread, a) + score(args, spread, b));
}

// A picked expert's score. Those that will be renormalised are taken relative to the largest picked
// logit, `top`, wherever scores are exponential, so that it does not matter if they all underflow.
FN float share_of_slot(CONSTANT RouterArgs& args, Spread spread, float logit, float top) {
    const bool relative =
        args.renormalize && (args.scoring == SCORING_SOFTMAX || in_exponential_tail(top));
    const float rate = args.scoring == SCORING_SQRT_SOFTPLUS ? 0.5f : 1.0f;
    return relative ? relative_weight(logit, top, rate) : score(args, spread, logit);
}

FN float weight_of_slot(CONSTANT RouterArgs& args, float share, float total) {
    const float scaled = total > 0.0f ? share / total * args.scale : 0.0f;
    return max32(min32(scaled, largest_float()), -largest_float());
}

struct Candidate {
    u32 key, index;
};

// A lane's best two keys. Few lanes win twice, so most wins need no new look at the keys.
struct Leaders {
    Candidate best, next;
};

FN Leaders leaders_of_lane(SHARED u32* keys, u32 count, u32 lane) {
    Leaders own = {{0, 0}, {0, 0}};
    NO_UNROLL for (u32 first = lane; first < count; first += 4 * WARP) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 index = first + i * WARP;
            const Candidate seen = {index < count ? (u32)keys[index] : 0u, index};
            if (seen.key > own.best.key) own.next = own.best, own.best = seen;
            else if (seen.key > own.next.key) own.next = seen;
        }
    }
    return own;
}

// Takes the warp's best key, the lowest index on a tie. `own.best` is each lane's best, and stays
// so.
FN u32 take_best(SHARED u32* keys, u32 count, u32 lane, PRIVATE Leaders& own) {
    const u32 key = warp_max_u32(own.best.key);
    const u32 index = ~warp_max_u32(own.best.key == key ? ~own.best.index : 0u);
    if (index % WARP == lane) {
        keys[index] = 0;
        own.best = own.next, own.next.key = 0;
        if (own.best.key == 0) own = leaders_of_lane(keys, count, lane);
    }
    return index;
}

// Clears the keys of the experts outside the best groups.
FN void keep_groups(CONSTANT RouterArgs& args, Spread spread, SHARED u32* keys, u32 lane) {
    SHARED u32* group_keys = keys + args.experts;
    const u32 size = args.experts / args.groups;
    warp_barrier();
    for (u32 group = lane; group < args.groups; group += WARP) {
        u32 first = 0, second = 0;
        // Each lane starts elsewhere in its group, and so in another bank.
        for (u32 seen = 0, at = lane % size; seen < size; seen++, at = at + 1 < size ? at + 1 : 0) {
            const u32 key = keys[group * size + at];
            second = greater(second, lesser(first, key));
            first = greater(first, key);
        }
        group_keys[group] = group_key(args, spread, first, second);
    }
    Leaders own = leaders_of_lane(group_keys, args.groups, lane);
    NO_UNROLL for (u32 kept = 0; kept < args.keep; kept++) {
        take_best(group_keys, args.groups, lane, own);
    }
    warp_barrier();
    for (u32 expert = lane; expert < args.experts; expert += WARP) {
        if (group_keys[expert / size] != 0) keys[expert] = 0;
    }
}

// Turns the picked logits in `picked` into weights.
FN void weigh_slots(CONSTANT RouterArgs& args, Spread spread, SHARED u32* picked, u32 lane,
                    u32 top_key, DEVICE float* weights) {
    Sum sum = {0.0f, 0.0f};
    NO_UNROLL for (u32 slot = lane; slot < args.k; slot += WARP) {
        const float share = share_of_slot(args, spread, from_key(picked[slot]), from_key(top_key));
        picked[slot] = float_to_bits(share);
        sum = plus(sum, share);
    }
    const float total = args.renormalize ? warp_sum(sum.value) : 1.0f;
    NO_UNROLL for (u32 slot = lane; slot < args.k; slot += WARP) {
        weights[slot] = weight_of_slot(args, bits_to_float(picked[slot]), total);
    }
}

// Keys the logits that come in whole 16-byte loads, and returns how many those are.
FN u32 key_vectors(CONSTANT RouterArgs& args, const DEVICE u8* logits, u64 start, SHARED u32* keys,
                   u32 lane) {
    if (args.vector == 0) return 0;
    const u32 count = args.experts & ~(args.vector - 1), dtype = args.logits.dtype;
    for (u32 first = lane * args.vector; first < count; first += WARP * args.vector) {
        const uint4 loaded = load16(logits + (start + first) * (dtype == DTYPE_F32 ? 4 : 2));
        const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (dtype == DTYPE_F32) {
                keys[first + i] = to_key(bits_to_float(words[i]));
                continue;
            }
            UNROLL for (u32 side = 0; side < 2; side++) {
                const u16 bits = (u16)(words[i] >> 16 * side);
                keys[first + 2 * i + side] =
                    to_key(dtype == DTYPE_F16 ? f16_to_float(bits) : bf16_to_float(bits));
            }
        }
    }
    warp_barrier();
    return count;
}

FN void route_token(CONSTANT RouterArgs& args, u64 token, u32 lane, SHARED u32* keys,
                    const DEVICE u8* logits, const DEVICE u8* bias, DEVICE float* weights,
                    DEVICE u32* ids) {
    const u64 start = row_start(args.logits, token);
    const u32 keyed = key_vectors(args, logits, start, keys, lane);
    u32 top_key = 0;
    for (u32 expert = lane; expert < args.experts; expert += WARP) {
        if (expert >= keyed) keys[expert] = logit_key(args, logits, start, expert);
        top_key = greater(top_key, (u32)keys[expert]);
    }
    Spread spread = {from_key(warp_max_u32(top_key)), 1.0f};
    if (spread.top == -infinity()) {
        NO_UNROLL for (u32 slot = lane; slot < args.k; slot += WARP) {
            weights[slot] = 0.0f, ids[slot] = slot;
        }
        return;
    }

    if (needs_denominator(args)) {
        Sum sum = {0.0f, 0.0f};
        for (u32 expert = lane; expert < args.experts; expert += WARP) {
            sum = plus(sum, relative_weight(from_key(keys[expert]), spread.top, 1.0f));
        }
        spread.sum = warp_sum(sum.value);
    }
    for (u32 expert = lane; args.bias.dtype != DTYPE_NONE && expert < args.experts;
         expert += WARP) {
        keys[expert] = biased_key(args, spread, bias, keys[expert], expert);
    }
    if (args.groups > 0) keep_groups(args, spread, keys, lane);

    SHARED u32* picked = keys + args.experts + args.groups;
    Leaders own = leaders_of_lane(keys, args.experts, lane);
    NO_UNROLL for (u32 slot = 0; slot < args.k; slot++) {
        const u32 expert = take_best(keys, args.experts, lane, own);
        if (slot % WARP == lane) picked[slot] = expert;
    }
    top_key = 0;
    NO_UNROLL for (u32 slot = lane; slot < args.k; slot += WARP) {
        const u32 expert = picked[slot];
        const u32 key = logit_key(args, logits, start, expert);
        ids[slot] = expert;
        picked[slot] = key;
        top_key = greater(top_key, key);
    }
    weigh_slots(args, spread, picked, lane, warp_max_u32(top_key), weights);
}

#define ROUTER_BUFFERS IN(1, u8, logits), IN(2, u8, bias), OUT(3, float, weights), OUT(4, u32, ids)

KERNEL(router, 128, 8, RouterArgs, ROUTER_BUFFERS) {
    const Thread t = THIS_THREAD;
    SHARED u32* keys = (SHARED u32*)t.shared + t.warp * (args.experts + args.groups + args.k);
    for (u64 token = (u64)t.block_x * t.warps + t.warp; token < args.tokens;
         token += args.at_once) {
        route_token(args, token, t.lane, keys, logits, bias, weights + token * args.k,
                    ids + token * args.k);
        warp_barrier();
    }
}
