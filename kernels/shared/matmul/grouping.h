// Sorts pairs by expert, for the tiled products.

// Grid: a block for each expert, and one more for the pairs whose id is out of range.
struct GroupArgs {
    DeviceRoute route;
    u32 pairs, height, tiles;
    u32 even;  // an expert's tiles are of like size, in runs of 16, and not full but for the last
};

// The experts of pairs `first..first + 4`, or ~0 past the last pair.
FN Words<4> four_experts(CONSTANT GroupArgs& args, const DEVICE u8* ids, u32 first) {
    Words<4> experts;
    UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 pair = first + i, slots = args.route.slots;
        experts.at[i] =
            pair < args.pairs ? pair_expert(args.route, ids, pair / slots, pair % slots) : ~0u;
    }
    return experts;
}

// One thread's walk over its pairs, four at a time. It counts those of lower experts and those of
// `expert`, and lists the latter if `LIST`.
struct Census {
    u32 lower, mine;
};

template <bool LIST>
FN void take_four(Words<4> experts, u32 first, u32 expert, PRIVATE Census& census,
                  DEVICE u32* order) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        if (LIST && experts.at[i] == expert) order[census.mine] = first + i;
        census.lower += experts.at[i] < expert ? 1 : 0;
        census.mine += experts.at[i] == expert ? 1 : 0;
    }
}

template <bool LIST>
FN Census take_census(CONSTANT GroupArgs& args, Thread t, const DEVICE u8* ids, DEVICE u32* order) {
    enum : u32 { IN_FLIGHT = 8 };
    CONSTANT DeviceRows& rows = args.route.ids;
    const u64 start = row_start(rows, args.route.first_token);
    // The router's ids lie like this.
    const bool flat = rows.dtype == DTYPE_U32 && rows.step == 1 && rows.axes == 1 &&
                      rows.strides[0] == args.route.slots && start % 4 == 0;
    const u32 stride = 4 * t.threads, whole = flat ? args.pairs / 4 * 4 : 0;
    Census census = {0, 0};
    u32 first = 4 * t.index;
    NO_UNROLL while (first < whole) {
        Words<4> loaded[IN_FLIGHT];
        UNROLL for (u32 v = 0; v < IN_FLIGHT; v++) {
            loaded[v] = *(
                const DEVICE Words<4>*)(ids + 4 * (start + lesser(first + v * stride, whole - 4)));
        }
        UNROLL for (u32 v = 0; v < IN_FLIGHT; v++) {
            if (first >= whole) break;
            UNROLL for (u32 i = 0; i < 4; i++) {
                loaded[v].at[i] = local_expert(args.route, loaded[v].at[i]);
            }
            take_four<LIST>(loaded[v], first, t.block_x, census, order);
            first += stride;
        }
    }
    NO_UNROLL for (; first < args.pairs; first += stride) {
        take_four<LIST>(four_experts(args, ids, first), first, t.block_x, census, order);
    }
    return census;
}

// Fills `groups` with `tiles` entries (expert, first place, pairs, 0), then the pair at each place.
//
// Blocks need nothing from each other. Each counts the pairs of lower experts, `start`, and owns
// the entries from `start / height + expert` on, which leaves room for its last partial tile.
// Entries that it does not need hold no pairs.
KERNEL(group_pairs, 512, 2, GroupArgs, IN(1, u8, ids), OUT(2, u32, groups)) {
    const Thread t = THIS_THREAD;
    const Census own = take_census<false>(args, t, ids, groups);
    const u32 expert = t.block_x, mine = own.mine, lower = warp_sum(own.lower);
    u32 through = mine;
    UNROLL for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 before = shuffle(through, (t.lane - distance) % WARP);
        through += t.lane >= distance ? before : 0;
    }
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
    if (mine > 0) take_census<true>(args, t, ids, groups + 4 * u64(args.tiles) + start + place);
    const u32 first = start / args.height, owned = (start + count) / args.height - first + 1;
    const u32 needed = greater((count + args.height - 1) / args.height, 1u);
    const u32 size = args.even ? ((count + needed - 1) / needed + 15) / 16 * 16 : args.height;
    for (u32 tile = t.index; tile < owned; tile += t.threads) {
        const u32 done = lesser(tile * size, count);
        const Words<4> entry = {{expert, start + done, lesser(count - done, size), 0}};
        ((DEVICE Words<4>*)groups)[first + expert + tile] = entry;
    }
}
