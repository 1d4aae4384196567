// Products for a few tokens. Blocks read ids directly.
//
// Each `LANES` lanes cover a block's `4 * LANES` rows, and take one piece of the input at a
// time. Single lanes are for calls with only dense weights, whose adjacent lanes read adjacent
// bytes.

// What a kernel does with quantised weights: it has none, it multiplies them in floats, or in
// integers.
enum : u32 { ONLY_DENSE, IN_FLOATS, IN_INTEGERS };

// Shared memory holds each warp's sums for up to 16 rows, and then any rounded input.
enum : u32 { MOST_WARPS = 8, SUMS_BYTES = MOST_WARPS * 16 * sizeof(float) };

// Rows `row..row + 4` times one piece of `x`, or of its `rounded` form in shared or device memory.
template <u32 KIND, class Bytes>
FN Floats<4> multiply_piece(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row,
                            Vector x, Bytes rounded, u32 piece) {
    if (KIND == ONLY_DENSE || is_dense(m)) return dense_piece(m, data, expert, row, x, piece);
    const DEVICE u8* panel = find_row(m, data, expert, row);
#ifdef DIALECT_CUDA
    if (KIND == IN_INTEGERS) {
        return rounded_piece(m, panel, row % PANEL_ROWS, (const Rounded*)rounded, piece);
    }
#endif
    const u32 own = row % PANEL_ROWS;
    if (is_float8(m.format)) return float8_piece(m, panel, own, x, piece);
    const Run<4, 4> run = is_grouped(m.format)
                              ? decode_integers<4, 4>(m.format, m.block_bytes, panel, piece, own, 0)
                              : decode<4, 4>(m.format, m.block_bytes, panel, piece, own, 0);
    return exact_piece(run, x, piece, m.k);
}

// Leaves each warp's sums for the block's rows in shared memory, behind a barrier.
template <int LANES> FN void share_sums(Thread t, Floats<4> sums) {
    Words<4> words;
    UNROLL for (int r = 0; r < 4; r++) {
        UNROLL for (u32 mask = LANES; mask < WARP; mask *= 2) {
            sums.at[r] += shuffle_xor(sums.at[r], mask);
        }
        words.at[r] = float_to_bits(sums.at[r]);
    }
    if (t.lane < LANES) ((SHARED Words<4>*)t.shared)[LANES * t.warp + t.lane] = words;
    block_barrier();
}

// The sum for the block's row `row` over a range of warps.
template <int LANES> FN float gather_sum(Thread t, u32 row, u32 first_warp, u32 warps) {
    float sum = 0.0f;
    UNROLL for (u32 warp = 0; warp < MOST_WARPS; warp++) {
        if (warp < warps) sum += ((SHARED float*)t.shared)[4 * LANES * (first_warp + warp) + row];
    }
    return sum;
}

// Grid: x runs over the row blocks of each slot, then of the shared expert; y over tokens.
struct MatvecArgs {
    Pass passes[2];     // routed, shared
    DeviceRoute route;  // with weights only if they multiply the input
    Inputs xs;
    u32 rounds_input[2];
    u32 rounds_output[2];  // a pair's results are `Rounded`, from where its floats would start
};

// A few rows of one pair. In a gated pass, half of the warps take gate and half take up.
template <u32 KIND, int LANES>
FN void matvec(CONSTANT MatvecArgs& args, Thread t, u32 set, const DEVICE u8* xs,
               const DEVICE u8* ids, const DEVICE u8* weights, MatrixData first, MatrixData second,
               DEVICE u8* out) {
    enum : u32 { ROWS = 4 * LANES };
    CONSTANT Pass& pass = args.passes[set];
    const bool shared = set == 1;
    const u32 block = shared ? t.block_x - args.route.slots * args.passes[0].row_blocks : t.block_x;
    const u32 token = t.block_y, slot = block / pass.row_blocks,
              top = block % pass.row_blocks * ROWS;
    Words<2> id = {{0, 0}};
    if (!shared) id = fetch_id(args.route, ids, token, slot);
    const Vector x = {xs, input_start(args.xs, token, slot), args.xs.rows.step, args.xs.rows.dtype};
#ifdef DIALECT_CUDA
    if (KIND == IN_INTEGERS && args.rounds_input[set]) {
        round_input(t, x, pass.parts[0].k, (Rounded*)(t.shared + SUMS_BYTES));
    }
#endif
    if (KIND == IN_INTEGERS) block_barrier();
    const u32 expert = shared ? 0 : fetched_expert(args.route, id);

    const bool valid = shared || expert < args.route.experts, fused = pass.gating == GATE_FUSED;
    const u32 warps = fused ? t.warps / 2 : t.warps, part = t.warp < warps ? 0 : 1;
    CONSTANT DeviceMatrices& m = pass.parts[part];
    const MatrixData data = either(part == 1, first, second);
    const u32 pieces = valid ? count_pieces(m) : 0, row = top + 4 * (t.lane % LANES);
    Floats<4> sums = {};
    NO_UNROLL for (u32 piece = (t.index - part * warps * WARP) / LANES; piece < pieces;
                   piece += warps * (WARP / LANES)) {
        const Floats<4> products =
            multiply_piece<KIND>(m, data, expert, row, x, t.shared + SUMS_BYTES, piece);
        UNROLL for (int r = 0; r < 4; r++) sums.at[r] += products.at[r];
    }
    share_sums<LANES>(t, sums);
    if (t.warp > 0) return;

    // The first lanes finish gate, and the next ones up.
    const u32 own = t.lane % ROWS, side = fused ? t.lane / ROWS % 2 : 0;
    float value = 0.0f;
    if (valid) {
        const MatrixData finished = either(side == 1, first, second);
        const float weight = shared ? 1.0f : pair_weight(args.route, weights, token, slot);
        value = gather_sum<LANES>(t, own, side * warps, warps) * weight *
                    scale_of(pass.parts[side], finished, expert) +
                bias_of(pass.parts[side], finished, expert, top + own);
        value = activate(pass, value, shuffle_xor(value, ROWS));
    }
    const u64 pair = shared ? token : u64(token) * args.route.slots + slot,
              start = pass.out_offset + pair * pass.out_stride;
#ifdef DIALECT_CUDA
    if (ROWS == 16 && args.rounds_output[set]) {
        return round_results(value, t.lane, top / 16, (Rounded*)(out + 4 * start));
    }
#endif
    if (t.lane < ROWS && top + own < pass.parts[0].n) {
        store_float(out, pass.out_dtype, start + top + own, value);
    }
}

#define MATVEC(name, KIND, LANES, blocks)                                                          \
    KERNEL(name, 256, blocks, MatvecArgs, IN(1, u8, xs), IN(2, u8, ids), IN(3, u8, weights),       \
           MATRIX_BUFFERS(4, 5, 6, first), MATRIX_BUFFERS(7, 8, 9, second),                        \
           MATRIX_BUFFERS(10, 11, 12, shared_first), MATRIX_BUFFERS(13, 14, 15, shared_second),    \
           OUT(16, u8, out)) {                                                                     \
        const Thread t = THIS_THREAD;                                                              \
        const bool shared = t.block_x >= args.route.slots * args.passes[0].row_blocks;             \
        matvec<KIND, LANES>(args, t, shared ? 1 : 0, xs, ids, weights,                             \
                            either(shared, MATRIX_DATA(first), MATRIX_DATA(shared_first)),         \
                            either(shared, MATRIX_DATA(second), MATRIX_DATA(shared_second)), out); \
    }

// Grid: x runs over row blocks, y over tokens.
struct MatvecSumArgs {
    DeviceMatrices downs[2];  // routed, shared
    DeviceRoute route;        // with weights only if they multiply the output
    DeviceIdentity identity;
    DeviceRows logits;
    u64 hidden_offsets[2], hidden_strides[2];
    u32 sets, out_dtype;
};

// A few rows of one token's output: the down projections of all its slots, weighed and summed.
// The lanes share out the pieces of every slot, so that short rows still keep the block busy.
template <u32 KIND, int LANES>
FN void matvec_sum(CONSTANT MatvecSumArgs& args, Thread t, const DEVICE u8* hidden,
                   const DEVICE u8* ids, const DEVICE u8* weights, const DEVICE u8* logits,
                   MatrixData routed, MatrixData shared, const DEVICE u8* xs, DEVICE u8* out) {
    const u32 token = t.block_y, top = t.block_x * 4 * LANES, row = top + 4 * (t.lane % LANES);
    Floats<4> sums = {};
    NO_UNROLL for (u32 set = 0; set < args.sets; set++) {
        CONSTANT DeviceMatrices& m = args.downs[set];
        const MatrixData data = either(set == 1, routed, shared);
        // A slot's first piece adds its bias, so it has one even if k is 0.
        const u32 slots = set == 1 ? 1 : args.route.slots, pieces = greater(count_pieces(m), 1u);
        NO_UNROLL for (u32 index = t.index / LANES; index < slots * pieces;
                       index += t.threads / LANES) {
            const u32 slot = index / pieces, piece = index % pieces;
            const float weight =
                set == 1 ? sigmoid_of_logit(args.logits, logits, args.route.first_token + token)
                         : pair_weight(args.route, weights, token, slot);
            const u32 expert = set == 1 ? 0 : pair_expert(args.route, ids, token, slot);
            if (set == 0 && expert == args.route.experts) continue;
            if (m.bias_dtype != DTYPE_NONE && piece == 0) {
                UNROLL for (int r = 0; r < 4; r++) {
                    sums.at[r] += weight * bias_of(m, data, expert, row + r);
                }
            }
            const float factor = weight * scale_of(m, data, expert);
            const u64 start =
                args.hidden_offsets[set] + (u64(token) * slots + slot) * args.hidden_strides[set];
            const Vector x = {hidden, start, 1, DTYPE_F32};
            Floats<4> products = {};
            if (m.k > 0) {
                products = multiply_piece<KIND>(m, data, expert, row, x, hidden + 4 * start, piece);
            }
            UNROLL for (int r = 0; r < 4; r++) sums.at[r] += factor * products.at[r];
        }
    }
    share_sums<LANES>(t, sums);
    const u32 n = args.downs[0].n;
    if (t.index < 4 * LANES && top + t.index < n) {
        float sum = gather_sum<LANES>(t, t.index, 0, t.warps);
        if (args.identity.route.experts > 0) {
            sum += identity_term(args.identity, ids, weights, xs, token, top + t.index);
        }
        store_float(out, args.out_dtype, u64(token) * n + top + t.index, sum);
    }
}

#define MATVEC_SUM(name, KIND, LANES, blocks)                                       \
    KERNEL(name, 256, blocks, MatvecSumArgs, IN(1, u8, hidden), IN(2, u8, ids),     \
           IN(3, u8, weights), IN(4, u8, logits), MATRIX_BUFFERS(5, 6, 7, routed),  \
           MATRIX_BUFFERS(8, 9, 10, shared), IN(11, u8, xs), OUT(12, u8, out)) {    \
        matvec_sum<KIND, LANES>(args, THIS_THREAD, hidden, ids, weights, logits,    \
                                MATRIX_DATA(routed), MATRIX_DATA(shared), xs, out); \
    }

#if VARIANT_floats
MATVEC(matvec_dense, ONLY_DENSE, 1, 3)
MATVEC(matvec_floats, IN_FLOATS, 4, 2)
MATVEC_SUM(matvec_sum_dense, ONLY_DENSE, 1, 3)
MATVEC_SUM(matvec_sum_floats, IN_FLOATS, 2, 2)
#else
// On other cards three blocks would spill.
MATVEC(matvec_int16, IN_INTEGERS, 4, __CUDA_ARCH__ == 900 ? 3 : 2)
MATVEC_SUM(matvec_sum_int16, IN_INTEGERS, 2, 2)
#endif
