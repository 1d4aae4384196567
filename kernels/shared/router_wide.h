// The router for long rows or a large k: a block takes a token, with router.h's keys in device
// memory.
//
// A key and its index make a rank, which no two entries share. A radix search finds the k-th best
// rank, and a sorting network orders those that reach it, so neither k nor ties multiply the passes
// over the row. Thread i owns entries i, i + threads, .. of each list.
//
// Shared memory has DIGITS words for each thread, and DIGITS more. Each function that uses it
// starts with a barrier, which also shows it what the block has written to device memory.

enum : u32 { DIGIT_BITS = 4, DIGITS = 1 << DIGIT_BITS };

FN u32 block_max(Thread t, u32 value) {
    SHARED u32* of_warps = (SHARED u32*)t.shared;
    value = warp_max_u32(value);
    block_barrier();
    if (t.lane == 0) of_warps[t.warp] = value;
    block_barrier();
    for (u32 warp = 0; warp < t.warps; warp++) value = greater(value, (u32)of_warps[warp]);
    return value;
}

FN float block_sum(Thread t, float value) {
    SHARED float* of_warps = (SHARED float*)t.shared;
    value = warp_sum(value);
    block_barrier();
    if (t.lane == 0) of_warps[t.warp] = value;
    block_barrier();
    float sum = 0.0f;
    for (u32 warp = 0; warp < t.warps; warp++) sum += of_warps[warp];
    return sum;
}

// Higher is better, so a tie goes to the lower index.
FN u64 rank_of(u32 key, u32 index) { return (u64)key << 32 | (u64)(~index); }

// A rank that exactly `wanted` of the keys reach, found a digit at a time from the top.
FN u64 cutoff_rank(Thread t, const DEVICE u32* keys, u32 count, u32 wanted) {
    SHARED u32* totals = (SHARED u32*)t.shared;
    SHARED u32* counts = totals + DIGITS;
    u64 cutoff = 0;
    NO_UNROLL for (u32 shift = 64; shift > 0;) {
        shift -= DIGIT_BITS;
        block_barrier();
        for (u32 digit = 0; digit < DIGITS; digit++) counts[digit * t.threads + t.index] = 0;
        for (u32 index = t.index; index < count; index += t.threads) {
            // Larger than a digit if the rank starts otherwise than the cutoff.
            const u64 digit = (rank_of(keys[index], index) ^ cutoff) >> shift;
            if (digit < DIGITS) counts[(u32)digit * t.threads + t.index] += 1;
        }
        block_barrier();
        for (u32 digit = t.warp; digit < DIGITS; digit += t.warps) {
            u32 total = 0;
            for (u32 owner = t.lane; owner < t.threads; owner += WARP) {
                total += counts[digit * t.threads + owner];
            }
            total = warp_sum(total);
            if (t.lane == 0) totals[digit] = total;
        }
        block_barrier();
        u32 digit = DIGITS - 1;
        for (; digit > 0 && totals[digit] < wanted; digit--) wanted -= totals[digit];
        cutoff |= (u64)digit << shift;
        if (totals[digit] == wanted) break;
    }
    return cutoff;
}

// Fills `ranks` with those of the best k keys, in any order.
FN void list_best(Thread t, const DEVICE u32* keys, u32 count, u32 k, DEVICE u64* ranks) {
    const u64 cutoff = cutoff_rank(t, keys, count, k);
    u32 own = 0, place = 0;
    for (u32 index = t.index; index < count; index += t.threads) {
        own += rank_of(keys[index], index) >= cutoff ? 1 : 0;
    }
    SHARED u32* counts = (SHARED u32*)t.shared;
    block_barrier();
    counts[t.index] = own;
    block_barrier();
    for (u32 owner = 0; owner < t.index; owner++) place += counts[owner];
    for (u32 index = t.index; index < count; index += t.threads) {
        const u64 rank = rank_of(keys[index], index);
        if (rank >= cutoff) ranks[place++] = rank;
    }
}

// A bitonic sort, best first. Each merge starts by mirroring, so every exchange puts the better
// rank lower, and those that reach past `count` can be left out.
FN void sort_ranks(Thread t, DEVICE u64* ranks, u32 count) {
    NO_UNROLL for (u32 run = 1; run < count; run *= 2) {
        NO_UNROLL for (u32 gap = run; gap > 0; gap /= 2) {
            block_barrier();
            for (u32 pair = t.index; 2 * pair - (pair & (gap - 1)) < count; pair += t.threads) {
                const u32 low = 2 * pair - (pair & (gap - 1)),
                          high = gap == run ? low ^ (2 * run - 1) : low + gap;
                if (high >= count) continue;
                const u64 first = ranks[low], second = ranks[high];
                if (first < second) ranks[low] = second, ranks[high] = first;
            }
        }
    }
    block_barrier();
}

// Clears the keys of the experts outside the best groups. A large group gets a warp, and a small
// one a thread.
FN void keep_groups_wide(CONSTANT RouterArgs& args, Spread spread, Thread t, DEVICE u32* keys) {
    DEVICE u32* group_keys = keys + args.experts;
    const u32 size = args.experts / args.groups, group_threads = size >= WARP ? (u32)WARP : 1u;
    block_barrier();
    for (u32 group = t.index / group_threads; group < args.groups;
         group += t.threads / group_threads) {
        u32 first = 0, second = 0;
        for (u32 at = t.index % group_threads; at < size; at += group_threads) {
            const u32 key = keys[group * size + at];
            second = greater(second, lesser(first, key));
            first = greater(first, key);
        }
        if (group_threads > 1) {
            const u32 best = warp_max_u32(first),
                      winner = warp_max_u32(first == best ? t.lane : 0u);
            second = warp_max_u32(t.lane == winner ? second : first);
            first = best;
        }
        if (t.index % group_threads == 0) {
            group_keys[group] = group_key(args, spread, first, second);
        }
    }
    const u64 cutoff = cutoff_rank(t, group_keys, args.groups, args.keep);
    for (u32 expert = t.index; expert < args.experts; expert += t.threads) {
        if (rank_of(group_keys[expert / size], expert / size) < cutoff) keys[expert] = 0;
    }
}

FN void route_token_wide(CONSTANT RouterArgs& args, u64 token, Thread t, DEVICE u32* keys,
                         DEVICE u64* ranks, const DEVICE u8* logits, const DEVICE u8* bias,
                         DEVICE float* weights, DEVICE u32* ids) {
    const u64 start = row_start(args.logits, token);
    u32 top_key = 0;
    for (u32 expert = t.index; expert < args.experts; expert += t.threads) {
        const u32 key = logit_key(args, logits, start, expert);
        keys[expert] = key;
        top_key = greater(top_key, key);
    }
    Spread spread = {from_key(block_max(t, top_key)), 1.0f};
    if (spread.top == -infinity()) {
        for (u32 slot = t.index; slot < args.k; slot += t.threads) {
            weights[slot] = 0.0f, ids[slot] = slot;
        }
        return;
    }

    if (needs_denominator(args)) {
        Sum sum = {0.0f, 0.0f};
        for (u32 expert = t.index; expert < args.experts; expert += t.threads) {
            sum = plus(sum, relative_weight(from_key(keys[expert]), spread.top, 1.0f));
        }
        spread.sum = block_sum(t, sum.value);
    }
    for (u32 expert = t.index; args.bias.dtype != DTYPE_NONE && expert < args.experts;
         expert += t.threads) {
        keys[expert] = biased_key(args, spread, bias, keys[expert], expert);
    }
    if (args.groups > 0) keep_groups_wide(args, spread, t, keys);
    list_best(t, keys, args.experts, args.k, ranks);
    sort_ranks(t, ranks, args.k);

    // `weights` holds the picked logits, and then their shares.
    top_key = 0;
    for (u32 slot = t.index; slot < args.k; slot += t.threads) {
        const u32 expert = ~(u32)ranks[slot], key = logit_key(args, logits, start, expert);
        ids[slot] = expert;
        weights[slot] = from_key(key);
        top_key = greater(top_key, key);
    }
    const float top = from_key(block_max(t, top_key));
    Sum sum = {0.0f, 0.0f};
    for (u32 slot = t.index; slot < args.k; slot += t.threads) {
        const float share = share_of_slot(args, spread, weights[slot], top);
        weights[slot] = share;
        sum = plus(sum, share);
    }
    const float total = args.renormalize ? block_sum(t, sum.value) : 1.0f;
    for (u32 slot = t.index; slot < args.k; slot += t.threads) {
        weights[slot] = weight_of_slot(args, weights[slot], total);
    }
}

// Each block has `experts + groups` of `keys`, and k of `ranks`.
KERNEL(router_wide, 256, 2, RouterArgs, ROUTER_BUFFERS, OUT(5, u32, keys), OUT(6, u64, ranks)) {
    const Thread t = THIS_THREAD;
    const u64 block = t.block_x;
    for (u64 token = block; token < args.tokens; token += args.at_once) {
        route_token_wide(args, token, t, keys + block * (args.experts + args.groups),
                         ranks + block * args.k, logits, bias, weights + token * args.k,
                         ids + token * args.k);
    }
}
