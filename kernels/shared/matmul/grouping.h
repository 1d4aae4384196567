// The steps around the tiled products: sorting pairs by expert, and the weighted sum.

// Grid: a block for each expert, and one more for the pairs whose id is out of range.
struct GroupArgs {
    Picks picks;
    u32 pairs, height, tiles, unused;
};

// Fills `groups` with `tiles` entries (expert, first place, pairs, 0), then the pair at each place.
//
// Blocks need nothing from each other. Each counts the pairs of lower experts, `start`, and owns
// the entries from `start / height + expert` on, which leaves room for its last partial tile.
// Entries that it does not need hold no pairs.
KERNEL(group_pairs, 512, 2, GroupArgs, IN(1, u8, ids), OUT(2, u32, groups)) {
    const Thread t = THIS_THREAD;
    const u32 expert = t.block_x, slots = args.picks.slots;
    u32 lower = 0, mine = 0;
    for (u32 pair = t.index; pair < args.pairs; pair += t.threads) {
        const u32 picked = picked_expert(args.picks, ids, pair / slots, pair % slots);
        lower += picked < expert ? 1 : 0;
        mine += picked == expert ? 1 : 0;
    }
    u32 through = mine;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 before = shuffle(through, (t.lane - distance) % WARP);
        through += t.lane >= distance ? before : 0;
    }
    lower = warp_sum(lower);
    SHARED u32* counts = (SHARED u32*)t.shared;
    if (t.lane == WARP - 1) {
        counts[2 * t.warp] = lower;
        counts[2 * t.warp + 1] = through;
    }
    block_barrier();

    u32 start = 0, count = 0, place = through - mine;
    for (u32 warp = 0; warp < t.warps; warp++) {
        start += counts[2 * warp];
        count += counts[2 * warp + 1];
        place += warp < t.warp ? counts[2 * warp + 1] : 0;
    }
    DEVICE u32* order = groups + 4 * u64(args.tiles) + start;
    for (u32 pair = t.index; mine > 0; pair += t.threads) {
        if (picked_expert(args.picks, ids, pair / slots, pair % slots) != expert) continue;
        order[place++] = pair;
        mine--;
    }
    const u32 first = start / args.height, owned = (start + count) / args.height - first + 1;
    for (u32 tile = t.index; tile < owned; tile += t.threads) {
        const u32 done = lesser(tile * args.height, count);
        const Words<4> entry = {{expert, start + done, lesser(count - done, args.height), 0}};
        ((DEVICE Words<4>*)groups)[first + expert + tile] = entry;
    }
}

// Grid: x runs over tokens, y over runs of four columns a thread.
struct SumArgs {
    Picks picks;  // with weights only if they multiply the output
    DeviceRows logits;
    u64 shared_offset, stride;  // in `products`, multiples of 4
    u32 has_shared, width, out_dtype, unused;
};

// Sums each token's weighed products in slot order, then the shared expert's.
KERNEL(sum_slots, 256, 4, SumArgs, IN(1, u8, products), IN(2, u8, ids), IN(3, u8, weights), IN(4, u8, logits),
       OUT(5, u8, out)) {
    const Thread t = THIS_THREAD;
    const u32 token = t.block_x, column = 4 * (t.block_y * t.threads + t.index), slots = args.picks.slots;
    if (column >= args.width) return;
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    for (u32 slot = 0; slot < slots + args.has_shared; slot++) {
        const bool shared = slot == slots;
        if (!shared && picked_expert(args.picks, ids, token, slot) == args.picks.experts) continue;
        const u64 start = shared ? args.shared_offset + token * args.stride : (u64(token) * slots + slot) * args.stride;
        const DEVICE u32* entries = (const DEVICE u32*)products + start + column;
        Words<4> product;
        if (column + 4 <= args.width) product = *(const DEVICE Words<4>*)entries;
        else UNROLL for (u32 i = 0; i < 4; i++) product.at[i] = column + i < args.width ? entries[i] : 0;
        const float weight = shared ? sigmoid_of_logit(args.logits, logits, args.picks.first_token + token)
                                    : picked_weight(args.picks, weights, token, slot);
        UNROLL for (int i = 0; i < 4; i++) sums.at[i] = fma32(weight, bits_to_float(product.at[i]), sums.at[i]);
    }
    store_four(out, args.out_dtype, (args.picks.first_token + token) * args.width + column, sums, args.width - column);
}
