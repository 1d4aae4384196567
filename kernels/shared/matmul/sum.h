// The weighted sum that follows the tiled products.

// Grid: x runs over tokens, y over runs of 16 bytes a thread.
struct SumArgs {
    Picks picks;  // with weights only if they multiply the output
    DeviceRows logits;
    u64 shared_offset, stride;  // in elements of `products`, multiples of 8
    u32 has_shared, width, out_dtype, products_dtype;
};

// What slot `slot` is multiplied by. The shared expert comes after the token's own slots.
FN float slot_weight(CONSTANT SumArgs& args, const DEVICE u8* ids, const DEVICE u8* weights, const DEVICE u8* logits, u32 token, u32 slot) {
    if (slot >= args.picks.slots) return sigmoid_of_logit(args.logits, logits, args.picks.first_token + token);
    const float weight = picked_weight(args.picks, weights, token, slot);
    // The products of an id that is out of range are zeros, and must stay so.
    return picked_expert(args.picks, ids, token, slot) < args.picks.experts ? weight : 0.0f;
}

// `N` products fill 16 bytes. Each lane looks up one slot's weight for the warp.
template <int N>
FN void sum_products(CONSTANT SumArgs& args, Thread t, const DEVICE u8* products, const DEVICE u8* ids,
                     const DEVICE u8* weights, const DEVICE u8* logits, DEVICE u8* out) {
    enum : u32 { IN_FLIGHT = 4 };
    const u32 token = t.block_x, column = N * (t.block_y * t.threads + t.index), slots = args.picks.slots;
    const u32 all = slots + args.has_shared, count = column < args.width ? args.width - column : 0;
    Floats<4> sums[N / 4] = {};
    float own_weight = 0.0f;
    NO_UNROLL for (u32 first = 0; first < all; first += IN_FLIGHT) {
        Words<4> loaded[IN_FLIGHT] = {};
        UNROLL for (u32 v = 0; v < IN_FLIGHT; v++) {
            if (first + v >= all) break;
            const u64 start = first + v == slots ? args.shared_offset + token * args.stride : (u64(token) * slots + first + v) * args.stride;
            const DEVICE u8* entries = products + (start + column) * (16 / N);
            if (count >= N) {
                loaded[v] = *(const DEVICE Words<4>*)entries;
                continue;
            }
            UNROLL for (u32 i = 0; i < 8; i++) {
                if (i * N / 8 < count) loaded[v].at[i / 2] |= u32(((const DEVICE u16*)entries)[i]) << 16 * (i % 2);
            }
        }
        if (first % WARP == 0 && first + t.lane < all) own_weight = slot_weight(args, ids, weights, logits, token, first + t.lane);
        UNROLL for (u32 v = 0; v < IN_FLIGHT; v++) {
            const float weight = shuffle(own_weight, (first + v) % WARP);
            if (first + v >= all) break;
            const Floats<8> values = N == 8 ? widen(loaded[v], false) : join(loaded[v], loaded[v]);
            UNROLL for (int i = 0; i < N; i++) sums[i / 4].at[i % 4] = fma32(weight, values.at[i], sums[i / 4].at[i % 4]);
        }
    }
    const u64 place = (args.picks.first_token + token) * args.width + column;
    UNROLL for (u32 i = 0; i < N; i += 4) {
        if (i < count) store_four(out, args.out_dtype, place + i, sums[i / 4], count - i);
    }
}

// Sums each token's weighed products, which are F32 or BF16, in slot order, then the shared expert's.
KERNEL(sum_slots, 256, 4, SumArgs, IN(1, u8, products), IN(2, u8, ids), IN(3, u8, weights), IN(4, u8, logits),
       OUT(5, u8, out)) {
    const Thread t = THIS_THREAD;
    if (args.products_dtype == DTYPE_F32) sum_products<4>(args, t, products, ids, weights, logits, out);
    else sum_products<8>(args, t, products, ids, weights, logits, out);
}
