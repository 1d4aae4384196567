// The weighted sum that follows the tiled products.

// Grid: x runs over tokens, y over runs of four columns a thread.
struct SumArgs {
    DeviceRoute route;  // with weights only if they multiply the output
    DeviceIdentity identity;
    DeviceRows logits;
    u64 shared_offset, stride;  // in `products`, multiples of 4
    u32 has_shared, width, out_dtype, unused;
};

// What slot `slot` is multiplied by. The shared expert comes after the token's own slots.
FN float slot_weight(CONSTANT SumArgs& args, const DEVICE u8* ids, const DEVICE u8* weights,
                     const DEVICE u8* logits, u32 token, u32 slot) {
    if (slot >= args.route.slots) {
        return sigmoid_of_logit(args.logits, logits, args.route.first_token + token);
    }
    const float weight = pair_weight(args.route, weights, token, slot);
    // The products of an id that is out of range are zeros, and must stay so.
    return pair_expert(args.route, ids, token, slot) < args.route.experts ? weight : 0.0f;
}

// Sums each token's weighed products in slot order, then the shared expert's. Each lane looks up
// one slot's weight for the warp.
KERNEL(sum_slots, 256, 4, SumArgs, IN(1, u32, products), IN(2, u8, ids), IN(3, u8, weights),
       IN(4, u8, logits), IN(5, u8, xs), OUT(6, u8, out)) {
    enum : u32 { IN_FLIGHT = 4 };
    const Thread t = THIS_THREAD;
    const u32 token = t.block_x, column = 4 * (t.block_y * t.threads + t.index),
              slots = args.route.slots;
    const u32 all = slots + args.has_shared, count = column < args.width ? args.width - column : 0;
    Floats<4> sums = {};
    float own_weight = 0.0f;
    NO_UNROLL for (u32 first = 0; first < all; first += IN_FLIGHT) {
        Words<4> loaded[IN_FLIGHT] = {};
        UNROLL for (u32 v = 0; v < IN_FLIGHT; v++) {
            if (first + v >= all) break;
            const u64 start = first + v == slots ? args.shared_offset + token * args.stride
                                                 : (u64(token) * slots + first + v) * args.stride;
            const DEVICE u32* entries = products + start + column;
            if (count >= 4) loaded[v] = *(const DEVICE Words<4>*)entries;
            else UNROLL for (u32 i = 0; i < 4; i++) loaded[v].at[i] = i < count ? entries[i] : 0;
        }
        if (first % WARP == 0 && first + t.lane < all) {
            own_weight = slot_weight(args, ids, weights, logits, token, first + t.lane);
        }
        UNROLL for (u32 v = 0; v < IN_FLIGHT; v++) {
            if (first + v >= all) break;
            const float weight = shuffle(own_weight, (first + v) % WARP);
            UNROLL for (int i = 0; i < 4; i++) {
                sums.at[i] = fma32(weight, bits_to_float(loaded[v].at[i]), sums.at[i]);
            }
        }
    }
    if (args.identity.route.experts > 0) {
        UNROLL for (u32 i = 0; i < 4; i++) {
            if (i < count)
                sums.at[i] += identity_term(args.identity, ids, weights, xs, token, column + i);
        }
    }
    store_adjacent(out, args.out_dtype, (args.route.first_token + token) * args.width + column,
                   sums, count);
}
