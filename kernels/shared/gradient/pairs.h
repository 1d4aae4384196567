// The steps between the products of a training pass, which go along the rows of pairs.

// Entries `column..column + 8` of the row of `len` that starts at element `start`, times `factor`.
FN void store_eight(DEVICE u8* out, u32 dtype, u64 start, u32 column, u32 len, Floats<8> values,
                    float factor) {
    UNROLL for (u32 h = 0; h < 2; h++) {
        Floats<4> four;
        UNROLL for (u32 i = 0; i < 4; i++) four.at[i] = values.at[4 * h + i] * factor;
        if (column + 4 * h < len) {
            store_adjacent(out, dtype, start + column + 4 * h, four, len - column - 4 * h);
        }
    }
}

// Grid: a thread for each eight columns of each of `rows`, of which a token has `per_token`.
struct SumPairsArgs {
    DeviceRoute route;
    DeviceRows terms;  // F32, a row for each pair
    u64 rows, out_offset;
    u32 per_token, width, out_dtype, unused;
};

// Adds slot s, times its weight, to the token's row `s % per_token`, in slot order.
KERNEL(sum_pairs, 256, 4, SumPairsArgs, IN(1, u8, terms), IN(2, u8, ids), IN(3, u8, weights),
       OUT(4, u8, out)) {
    const Thread t = THIS_THREAD;
    const u64 index = u64(t.block_x) * t.threads + t.index, across = (args.width + 7) / 8,
              row = divide(index, across);
    if (row >= args.rows) return;
    const u32 column = 8 * u32(index - row * across), token = u32(divide(row, args.per_token));
    Floats<8> sums = {};
    for (u32 slot = u32(row - u64(token) * args.per_token); slot < args.route.slots;
         slot += args.per_token) {
        if (pair_expert(args.route, ids, token, slot) == args.route.experts) continue;
        const u64 start = row_start(args.terms, u64(token) * args.route.slots + slot);
        const Floats<8> values =
            load_eight(terms, DTYPE_F32, start, args.terms.step, column, args.width);
        const float weight = pair_weight(args.route, weights, token, slot);
        UNROLL for (int i = 0; i < 8; i++) sums.at[i] = fma32(weight, values.at[i], sums.at[i]);
    }
    store_eight(out, args.out_dtype, args.out_offset + row * args.width, column, args.width, sums,
                1.0f);
}

// Grid: a warp for each pair. All rows are F32.
struct ActivationArgs {
    DeviceRows gate, up, weights, grads;  // without a gate, `gate` is up as well
    u64 pairs;
    DeviceActivation activation;
    u32 width, is_gated;
};

// The weighed activations or, with `grads`, the gradients of gate, up and the weights.
KERNEL(activation_step, 128, 4, ActivationArgs, IN(1, u8, gate), IN(2, u8, up), IN(3, u8, weights),
       IN(4, u8, grads), OUT(5, u8, out), OUT(6, float, of_weights)) {
    const Thread t = THIS_THREAD;
    const u64 pair = u64(t.block_x) * t.warps + t.warp;
    if (pair >= args.pairs) return;
    const bool backward = args.grads.dtype != DTYPE_NONE, both = backward && args.is_gated;
    const bool weighed = args.weights.dtype != DTYPE_NONE;
    const float weight =
        weighed ? load_float(weights, DTYPE_F32, row_start(args.weights, pair)) : 1.0f;
    const u64 gate_start = row_start(args.gate, pair), up_start = row_start(args.up, pair);
    const u64 grads_start = row_start(args.grads, pair),
              out_start = pair * args.width * (both ? 2 : 1);
    float total = 0.0f;
    for (u32 column = 8 * t.lane; column < args.width; column += 8 * WARP) {
        Floats<8> gates =
            load_eight(gate, DTYPE_F32, gate_start, args.gate.step, column, args.width);
        Floats<8> ups = load_eight(up, DTYPE_F32, up_start, args.up.step, column, args.width),
                  given = {};
        if (backward) {
            given = load_eight(grads, DTYPE_F32, grads_start, args.grads.step, column, args.width);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            const Derivatives d =
                derivatives(args.activation, gates.at[i], ups.at[i], args.is_gated);
            total += given.at[i] * d.value;
            gates.at[i] = backward ? given.at[i] * d.by_gate : d.value;
            ups.at[i] = given.at[i] * d.by_up;
        }
        store_eight(out, DTYPE_F32, out_start, column, args.width, gates, weight);
        if (both) {
            store_eight(out, DTYPE_F32, out_start + args.width, column, args.width, ups, weight);
        }
    }
    total = warp_sum(total);
    if (backward && t.lane == 0) of_weights[pair] = total;
}
