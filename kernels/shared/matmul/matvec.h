// Products for a few tokens, bound by the bandwidth of reading weights. Blocks read ids directly.
//
// A lane multiplies four adjacent rows, so each of its 16-byte loads from a panel is one word of
// all four. A team of `TEAM` lanes covers a block's `4 * TEAM` rows and takes one piece of the
// input at a time: a group of 32 for quantised weights, 8 entries for dense ones, whose adjacent
// teams then read adjacent bytes. Teams of one are for calls with only dense weights.

// One row of activations.
struct Vector {
    const DEVICE u8* buffer;
    u64 start, step;
    u32 dtype;
};

FN u32 count_pieces(CONSTANT DeviceMatrices& m) { return is_dense(m) ? (m.k + 7) / 8 : m.k / GROUP_LEN; }

FN Floats<4> dense_piece(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row, Vector x, u32 piece) {
    const DenseBlock<4> block = load_dense<4>(m, data, expert, row, 8 * piece);
    const Floats<8> values = load_eight(x.buffer, x.dtype, x.start, x.step, 8 * piece, m.k);
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    UNROLL for (int r = 0; r < 4; r++) {
        UNROLL for (int i = 0; i < 8; i++) sums.at[r] = fma32(block.rows[r].at[i], values.at[i], sums.at[r]);
    }
    return sums;
}

// A group against activations as they are. Metal always comes here: it has no byte dot product.
FN Floats<4> exact_piece(Group<4, 4> group, Vector x, u32 piece, u32 len) {
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    UNROLL for (int eighth = 0; eighth < 4; eighth++) {
        const int h = eighth / 2;
        const Floats<8> values = load_eight(x.buffer, x.dtype, x.start, x.step, GROUP_LEN * piece + 8 * eighth, len);
        float total = 0.0f;
        UNROLL for (int i = 0; i < 8; i++) total += values.at[i];
        UNROLL for (int r = 0; r < 4; r++) {
            float sum = 0.0f;
            UNROLL for (int i = 0; i < 8; i++) {
                sum = fma32(code_value(group.codes[h][2 * (eighth % 2) + i / 4][r], i % 4), values.at[i], sum);
            }
            sums.at[r] += group.scale[h][r] * sum + group.offset[h][r] * total;
        }
    }
    return sums;
}

// 32 activations as multiples of `scale`.
struct RoundedGroup {
    u32 codes[8];
    float scale;
};

// Each lane of a team rounds its share, and all get the whole. Every lane of the warp must call.
template <int TEAM> FN RoundedGroup round_group(Vector x, u32 piece, u32 len, u32 lane) {
    enum { LOADS = 4 / TEAM };
    Floats<8> values[LOADS];
    u32 largest = 0;
    UNROLL for (int i = 0; i < LOADS; i++) {
        const u32 column = GROUP_LEN * piece + 8 * (LOADS * (lane % TEAM) + i);
        values[i] = load_eight(x.buffer, x.dtype, x.start, x.step, column, len);
        largest = largest_bits(values[i], largest);
    }
    UNROLL for (u32 mask = 1; mask < TEAM; mask *= 2) largest = greater(largest, shuffle_xor(largest, mask));
    RoundedGroup rounded;
    rounded.scale = bits_to_float(largest) * (1.0f / 127.0f);
    UNROLL for (int i = 0; i < LOADS; i++) {
        const Words<2> mine = round_to_bytes(values[i], bits_to_float(largest));
        UNROLL for (int word = 0; word < 2 * TEAM; word++) {
            const int owner = word / 2;
            rounded.codes[2 * (LOADS * owner + i) + word % 2] = shuffle(mine.at[word % 2], lane - lane % TEAM + owner);
        }
    }
    return rounded;
}

FN Floats<4> rounded_piece(Group<4, 4> group, RoundedGroup x) {
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    UNROLL for (int h = 0; h < 2; h++) {
        i32 total = 0;
        UNROLL for (int w = 0; w < 4; w++) total = dp4a(0x01010101u, x.codes[4 * h + w], total);
        UNROLL for (int r = 0; r < 4; r++) {
            i32 sum = 0;
            UNROLL for (int w = 0; w < 4; w++) sum = dp4a(group.codes[h][w][r], x.codes[4 * h + w], sum);
            sums.at[r] += group.scale[h][r] * float(sum) + group.offset[h][r] * float(total);
        }
    }
    UNROLL for (int r = 0; r < 4; r++) sums.at[r] *= x.scale;
    return sums;
}

// Rows `row..row + 4` times one piece of `x`, or zeros if not `live`. Every lane of the warp must
// call, with the same `m`.
template <int TEAM>
FN Floats<4> multiply_piece(CONSTANT DeviceMatrices& m, MatrixData data, u32 expert, u32 row, Vector x,
                            u32 piece, bool live, u32 lane) {
    const Floats<4> zeros = {{0.0f, 0.0f, 0.0f, 0.0f}};
    if (TEAM == 1 || is_dense(m)) {
        if (!live) return zeros;
        return dense_piece(m, data, expert, row, x, piece);
    }
#ifdef DIALECT_CUDA
    RoundedGroup rounded = {};
    if (!m.exact) rounded = round_group<TEAM>(x, piece, live ? m.k : 0, lane);
#endif
    if (!live) return zeros;
    const Group<4, 4> group =
        decode<4, 4>(m.format, m.block_bytes, find_row(m, data, expert, row), piece, row % PANEL_ROWS, 0);
#ifdef DIALECT_CUDA
    if (!m.exact) return rounded_piece(group, rounded);
#endif
    return exact_piece(group, x, piece, m.k);
}

// Leaves each warp's sums for the block's rows in shared memory, behind a barrier.
template <int TEAM> FN void share_sums(Thread t, Floats<4> sums) {
    UNROLL for (int r = 0; r < 4; r++) {
        UNROLL for (u32 mask = TEAM; mask < WARP; mask *= 2) sums.at[r] += shuffle_xor(sums.at[r], mask);
        if (t.lane < TEAM) ((SHARED float*)t.shared)[4 * (TEAM * t.warp + t.lane) + r] = sums.at[r];
    }
    block_barrier();
}

// The sum for row `t.index` of the block over a range of warps.
template <int TEAM> FN float gather_sum(Thread t, u32 first_warp, u32 warps) {
    float sum = 0.0f;
    for (u32 warp = first_warp; warp < first_warp + warps; warp++) {
        sum += ((SHARED float*)t.shared)[4 * TEAM * warp + t.index];
    }
    return sum;
}

// Grid: x runs over the row blocks of each slot, then of the shared expert; y over tokens.
struct MatvecArgs {
    Pass passes[2];  // routed, shared
    Picks picks;     // with weights only if they multiply the input
    Inputs xs;
};

// A few rows of one pair. In a gated pass, half of the warps take gate and half take up.
template <int TEAM>
FN void matvec(CONSTANT MatvecArgs& args, Thread t, bool shared, const DEVICE u8* xs, const DEVICE u8* ids,
               const DEVICE u8* weights, MatrixData first, MatrixData second, DEVICE u8* out) {
    CONSTANT Pass& pass = args.passes[shared ? 1 : 0];
    const u32 block = shared ? t.block_x - args.picks.slots * args.passes[0].row_blocks : t.block_x;
    const u32 token = t.block_y, slot = block / pass.row_blocks, top = block % pass.row_blocks * 4 * TEAM;
    const u32 expert = shared ? 0 : picked_expert(args.picks, ids, token, slot);
    const bool finishes = t.index < 4 * TEAM && top + t.index < pass.parts[0].n;
    const u64 pair = shared ? token : u64(token) * args.picks.slots + slot;
    const u64 place = pass.out_offset + pair * pass.out_stride + top + t.index;
    if (!shared && expert == args.picks.experts) {
        if (finishes) store_float(out, pass.out_dtype, place, 0.0f);
        return;
    }

    const bool fused = pass.gating == GATE_FUSED;
    const u32 warps = fused ? t.warps / 2 : t.warps, part = t.warp < warps ? 0 : 1;
    CONSTANT DeviceMatrices& m = pass.parts[part];
    const MatrixData data = either(part == 1, first, second);
    const Vector x = {xs, input_start(args.xs, token, slot), args.xs.rows.step, args.xs.rows.dtype};
    const u32 pieces = count_pieces(m), row = top + 4 * (t.lane % TEAM);
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    NO_UNROLL for (u32 base = (t.warp - part * warps) * (WARP / TEAM); base < pieces; base += warps * (WARP / TEAM)) {
        const u32 piece = base + t.lane / TEAM;
        const Floats<4> products = multiply_piece<TEAM>(m, data, expert, row, x, piece, piece < pieces, t.lane);
        UNROLL for (int r = 0; r < 4; r++) sums.at[r] += products.at[r];
    }
    share_sums<TEAM>(t, sums);
    if (!finishes) return;

    const float weight = shared ? 1.0f : picked_weight(args.picks, weights, token, slot);
    const float gate = gather_sum<TEAM>(t, 0, warps) * weight * scale_of(pass.parts[0], first, expert) +
                       bias_of(pass.parts[0], first, expert, top + t.index);
    float up = 0.0f;
    if (fused) {
        up = gather_sum<TEAM>(t, warps, warps) * weight * scale_of(pass.parts[1], second, expert) +
             bias_of(pass.parts[1], second, expert, top + t.index);
    }
    store_float(out, pass.out_dtype, place, activate(pass, gate, up));
}

#define MATVEC(name, TEAM, blocks)                                                                       \
    KERNEL(name, 256, blocks, MatvecArgs, IN(1, u8, xs), IN(2, u8, ids), IN(3, u8, weights),             \
           MATRIX_BUFFERS(4, 5, 6, first), MATRIX_BUFFERS(7, 8, 9, second),                              \
           MATRIX_BUFFERS(10, 11, 12, shared_first), MATRIX_BUFFERS(13, 14, 15, shared_second),          \
           OUT(16, u8, out)) {                                                                           \
        const Thread t = THIS_THREAD;                                                                    \
        const bool shared = t.block_x >= args.picks.slots * args.passes[0].row_blocks;                   \
        matvec<TEAM>(args, t, shared, xs, ids, weights,                                                  \
                     either(shared, MATRIX_DATA(first), MATRIX_DATA(shared_first)),                      \
                     either(shared, MATRIX_DATA(second), MATRIX_DATA(shared_second)), out);              \
    }

// Grid: x runs over row blocks, y over tokens.
struct MatvecSumArgs {
    DeviceMatrices downs[2];  // routed, shared
    Picks picks;              // with weights only if they multiply the output
    DeviceRows logits;
    u64 hidden_offsets[2], hidden_strides[2];
    u32 sets, out_dtype;
};

// A few rows of one token's output: the down projections of all its slots, weighed and summed.
// Teams share out the pieces of every slot, so that short rows still keep the block busy.
template <int TEAM>
FN void matvec_sum(CONSTANT MatvecSumArgs& args, Thread t, const DEVICE u8* hidden, const DEVICE u8* ids,
                   const DEVICE u8* weights, const DEVICE u8* logits, MatrixData routed, MatrixData shared,
                   DEVICE u8* out) {
    const u32 token = t.block_y, top = t.block_x * 4 * TEAM, row = top + 4 * (t.lane % TEAM);
    Floats<4> sums = {{0.0f, 0.0f, 0.0f, 0.0f}};
    NO_UNROLL for (u32 set = 0; set < args.sets; set++) {
        CONSTANT DeviceMatrices& m = args.downs[set];
        const MatrixData data = either(set == 1, routed, shared);
        // A slot's first piece adds its bias, so it has one even if k is 0.
        const u32 slots = set == 1 ? 1 : args.picks.slots, pieces = greater(count_pieces(m), 1u);
        NO_UNROLL for (u32 base = t.warp * (WARP / TEAM); base < slots * pieces; base += t.threads / TEAM) {
            const u32 slot = (base + t.lane / TEAM) / pieces, piece = (base + t.lane / TEAM) % pieces;
            const u32 expert = set == 1 || slot >= slots ? 0 : picked_expert(args.picks, ids, token, slot);
            const bool live = slot < slots && (set == 1 || expert < args.picks.experts);
            const u64 start = args.hidden_offsets[set] + (u64(token) * slots + slot) * args.hidden_strides[set];
            const Vector x = {hidden, start, 1, DTYPE_F32};
            const Floats<4> products = multiply_piece<TEAM>(m, data, expert, row, x, piece, live && m.k > 0, t.lane);
            if (!live) continue;
            const float weight = set == 1 ? sigmoid_of_logit(args.logits, logits, args.picks.first_token + token)
                                          : picked_weight(args.picks, weights, token, slot);
            const float scale = scale_of(m, data, expert);
            UNROLL for (int r = 0; r < 4; r++) {
                sums.at[r] += weight * (scale * products.at[r] + (piece == 0 ? bias_of(m, data, expert, row + r) : 0.0f));
            }
        }
    }
    share_sums<TEAM>(t, sums);
    const u32 n = args.downs[0].n;
    if (t.index < 4 * TEAM && top + t.index < n) {
        store_float(out, args.out_dtype, u64(token) * n + top + t.index, gather_sum<TEAM>(t, 0, t.warps));
    }
}

#define MATVEC_SUM(name, TEAM, blocks)                                                                      \
    KERNEL(name, 256, blocks, MatvecSumArgs, IN(1, u8, hidden), IN(2, u8, ids), IN(3, u8, weights),         \
           IN(4, u8, logits), MATRIX_BUFFERS(5, 6, 7, routed), MATRIX_BUFFERS(8, 9, 10, shared),            \
           OUT(11, u8, out)) {                                                                              \
        matvec_sum<TEAM>(args, THIS_THREAD, hidden, ids, weights, logits, MATRIX_DATA(routed),              \
                         MATRIX_DATA(shared), out);                                                         \
    }

MATVEC(matvec_dense, 1, 3)
MATVEC(matvec_any, 4, 2)
MATVEC_SUM(matvec_sum_dense, 1, 3)
MATVEC_SUM(matvec_sum_any, 2, 2)
