// Routers with a rule of their own. A warp takes a token, and needs no shared memory.

struct RuleArgs {
    RouterArgs router;
    DeviceRows table, token_ids;
    u64 vocabulary;
    float sparsemixer_gap;
    u32 unused;
};

// Picks the best two logits, and gives each its share of a softmax over those near it.
KERNEL(sparsemixer, 128, 8, RuleArgs, IN(1, u8, logits), OUT(2, float, weights), OUT(3, u32, ids)) {
    const Thread t = THIS_THREAD;
    for (u64 token = (u64)t.block_x * t.warps + t.warp; token < args.router.tokens;
         token += args.router.at_once) {
        const u64 start = row_start(args.router.logits, token);
        u32 pick = args.router.experts;
        NO_UNROLL for (u32 slot = 0; slot < 2; slot++) {
            Candidate best = {0, 0};
            for (u32 expert = t.lane; expert < args.router.experts; expert += WARP) {
                const u32 key = logit_key(args.router, logits, start, expert);
                if (expert != pick && key > best.key) best = Candidate{key, expert};
            }
            const u32 key = warp_max_u32(best.key);
            pick = ~warp_max_u32(best.key == key ? ~best.index : 0u);
            const float top = from_key(key);
            Sum sum = {0.0f, 0.0f};
            for (u32 expert = t.lane; expert < args.router.experts; expert += WARP) {
                const float logit = from_key(logit_key(args.router, logits, start, expert));
                sum = plus(sum, sparsemixer_share(args.sparsemixer_gap, pick, top, expert, logit));
            }
            const float total = warp_sum(sum.value);
            if (t.lane == 0) {
                ids[2 * token + slot] = pick;
                weights[2 * token + slot] =
                    weight_of_slot(args.router, 1.0f, top == -infinity() ? 0.0f : total);
            }
        }
    }
}

// A token's row of the table. One that is negative comes out too large.
FN u64 table_row(CONSTANT RuleArgs& args, const DEVICE u8* token_ids, u64 token) {
    const u64 at = row_start(args.token_ids, token);
    if (args.token_ids.dtype == DTYPE_I64) return ((const DEVICE u64*)token_ids)[at];
    const u32 word = ((const DEVICE u32*)token_ids)[at];
    return args.token_ids.dtype == DTYPE_I32 ? u64(i64(i32(word))) : u64(word);
}

// Takes the experts from a table, by token id, and weighs them as the router does its picks.
KERNEL(router_by_token, 128, 8, RuleArgs, IN(1, u8, logits), IN(2, u8, table), IN(3, u8, token_ids),
       OUT(4, float, weights), OUT(5, u32, ids)) {
    const Thread t = THIS_THREAD;
    const u32 experts = args.router.experts, k = args.router.k;
    for (u64 token = (u64)t.block_x * t.warps + t.warp; token < args.router.tokens;
         token += args.router.at_once) {
        const u64 start = row_start(args.router.logits, token);
        u32 top_key = 0;
        for (u32 expert = t.lane; expert < experts; expert += WARP) {
            top_key = greater(top_key, logit_key(args.router, logits, start, expert));
        }
        Spread spread = {from_key(warp_max_u32(top_key)), 1.0f};
        const bool has_scores = spread.top != -infinity();
        if (has_scores && needs_denominator(args.router)) {
            Sum sum = {0.0f, 0.0f};
            for (u32 expert = t.lane; expert < experts; expert += WARP) {
                const float logit = from_key(logit_key(args.router, logits, start, expert));
                sum = plus(sum, relative_weight(logit, spread.top, 1.0f));
            }
            spread.sum = warp_sum(sum.value);
        }

        // `shares` holds the picked logits, and then their shares.
        DEVICE float* shares = weights + token * k;
        const u64 row = table_row(args, token_ids, token);
        top_key = 0;
        NO_UNROLL for (u32 slot = t.lane; slot < k; slot += WARP) {
            float entry = -1.0f;
            if (has_scores && row < args.vocabulary) {
                entry = load_float(table, args.table.dtype,
                                   row_start(args.table, row) + slot * args.table.step);
            }
            const bool is_expert = entry >= 0.0f && entry < float(experts);
            const u32 key =
                is_expert ? logit_key(args.router, logits, start, u32(entry)) : to_key(-infinity());
            ids[token * k + slot] = is_expert ? u32(entry) : slot;
            shares[slot] = from_key(key);
            top_key = greater(top_key, key);
        }
        const float top = from_key(warp_max_u32(top_key));
        Sum sum = {0.0f, 0.0f};
        NO_UNROLL for (u32 slot = t.lane; slot < k; slot += WARP) {
            const float share = share_of_slot(args.router, spread, shares[slot], top);
            shares[slot] = share;
            sum = plus(sum, share);
        }
        const float total = args.router.renormalize ? warp_sum(sum.value) : 1.0f;
        NO_UNROLL for (u32 slot = t.lane; slot < k; slot += WARP) {
            shares[slot] = weight_of_slot(args.router, shares[slot], total);
        }
    }
}
