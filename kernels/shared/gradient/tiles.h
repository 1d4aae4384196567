// The two gradients of a grouped product, as tiles of 64 rows by 128 columns in f32.
//
// Both sum along the rows of their right operand: the weights for the input's gradient, and the
// inputs for the weights'. A step takes 16 of those rows, which is one panel of quantised weights.
// Its operands go from registers to one of two stages in shared memory, and the next step's are
// requested before it is multiplied. A thread keeps 8 by 8 sums, so four 16-byte reads of shared
// memory feed 64 multiplications. No sum is shared between blocks, so none needs an atomic.

enum : u32 {
    TILE_ROWS = 64,
    TILE_COLUMNS = 128,
    TILE_DEPTH = PANEL_ROWS,
    LEFT_STRIDE = TILE_ROWS + 4,  // floats from one depth to the next
    RIGHT_STRIDE = TILE_COLUMNS + 4,
    STAGE_FLOATS = TILE_DEPTH * (LEFT_STRIDE + RIGHT_STRIDE),
};

// Eight adjacent rows, by four adjacent columns in each half of the tile.
struct Sums {
    Floats<4> at[8][2];
};

// One thread's share of a step's operands.
struct Fetched {
    Floats<8> left;
    Floats<8> right[2];
};

FN SHARED float* left_stage(Thread t, u32 step) {
    return (SHARED float*)t.shared + step % 2 * STAGE_FLOATS;
}
FN SHARED float* right_stage(Thread t, u32 step) {
    return left_stage(t, step) + TILE_DEPTH * LEFT_STRIDE;
}

// The first four of `values` go to `to`, and the others `apart` floats later.
FN void stage_eight(SHARED float* to, u32 apart, Floats<8> values) {
    UNROLL for (int h = 0; h < 2; h++) {
        Words<4> words;
        UNROLL for (int i = 0; i < 4; i++) words.at[i] = float_to_bits(values.at[4 * h + i]);
        *(SHARED Words<4>*)(to + h * apart) = words;
    }
}

// A warp has 16 rows, and rests if none of them is among the tile's first `rows`.
FN void multiply_stage(Thread t, u32 step, u32 rows, PRIVATE Sums& sums) {
    if (16 * t.warp >= rows) return;
    const SHARED float* left = left_stage(t, step) + 8 * (t.index / 16);
    const SHARED float* right = right_stage(t, step) + 4 * (t.index % 16);
    UNROLL for (u32 depth = 0; depth < TILE_DEPTH; depth++) {
        Words<4> a[2], b[2];
        UNROLL for (int h = 0; h < 2; h++) {
            a[h] = *(const SHARED Words<4>*)(left + depth * LEFT_STRIDE + 4 * h);
            b[h] = *(const SHARED Words<4>*)(right + depth * RIGHT_STRIDE + TILE_COLUMNS / 2 * h);
        }
        UNROLL for (int i = 0; i < 64; i++) {
            const int row = i / 8, h = i / 4 % 2, column = i % 4;
            sums.at[row][h].at[column] +=
                bits_to_float(a[row / 4].at[row % 4]) * bits_to_float(b[h].at[column]);
        }
    }
}

// One of a thread's rows of sums, in a tile from column `first` on, to the row of `len` entries
// that starts at element `start`.
FN void store_sums(Thread t, DEVICE u8* out, u32 dtype, u64 start, u32 first, u32 len,
                   const PRIVATE Floats<4>* sums, float scale) {
    UNROLL for (int h = 0; h < 2; h++) {
        const u32 column = first + TILE_COLUMNS / 2 * h + 4 * (t.index % 16);
        Floats<4> values;
        UNROLL for (int i = 0; i < 4; i++) values.at[i] = sums[h].at[i] * scale;
        if (column < len) store_adjacent(out, dtype, start + column, values, len - column);
    }
}

// Grid: the column blocks of each of `group_pairs`' tiles in turn. Without ids, tiles are runs of
// tokens. Pair p's result is the F32 row at element `out_offset + p * k`.
struct InputGradientArgs {
    DeviceMatrices weights;
    DeviceRoute route;
    Inputs grads;
    u64 out_offset;
    u32 pairs, tiles, column_blocks, unused;
};

// Where a thread's eight weights of a row start in the tile: adjacent ones if they are dense, or
// else a word of each half of a run.
FN u32 weights_column(CONSTANT DeviceMatrices& m, Thread t) {
    return is_dense(m) ? 8 * (t.index % 16) : RUN_LEN * (t.index % 16 / 4) + 4 * (t.index % 4);
}

// Eight gradients of one pair, and eight weights of each of two rows. Zeros past the matrix.
FN Fetched fetch_for_input(CONSTANT InputGradientArgs& args, Thread t, const DEVICE u8* grads,
                           u64 start, MatrixData data, u32 expert, u32 first, u32 step) {
    CONSTANT DeviceMatrices& m = args.weights;
    const u32 top = step * TILE_DEPTH, row = top + 2 * (t.index / 16),
              column = first + weights_column(m, t);
    Fetched next = {};
    next.left = load_eight(grads, args.grads.rows.dtype, start, args.grads.rows.step,
                           top + 8 * (t.index / TILE_ROWS), m.n);
    if (row >= m.n || column >= m.k) return next;
    if (is_dense(m)) {
        const DenseBlock<2> block = load_dense<2>(m, data, expert, row, column);
        UNROLL for (int r = 0; r < 2; r++) next.right[r] = block.rows[r];
    } else {
        const Run<2, 1> run =
            decode_any<2, 1>(m.format, m.block_bytes, find_row(m, data, expert, row),
                             column / RUN_LEN, row % PANEL_ROWS, t.index % 4);
        UNROLL for (int i = 0; i < 16; i++) {
            const int r = i / 8, h = i / 4 % 2;
            next.right[r].at[i % 8] =
                fma32(run.scale[h][r], level_of(is_float8(m.format), run.codes[h][0][r], i % 4),
                      run.offset[h][r]);
        }
    }
    return next;
}

KERNEL(input_gradient, 128, 3, InputGradientArgs, IN(1, u32, groups), IN(2, u8, grads),
       MATRIX_BUFFERS(3, 4, 5, matrix), OUT(6, u8, out)) {
    const Thread t = THIS_THREAD;
    CONSTANT DeviceMatrices& m = args.weights;
    const bool grouped = args.route.ids.dtype != DTYPE_NONE;
    const u32 tile = t.block_x / args.column_blocks,
              first = t.block_x % args.column_blocks * TILE_COLUMNS;
    Words<4> entry = {
        {0, tile * TILE_ROWS, lesser(args.pairs - tile * TILE_ROWS, u32(TILE_ROWS)), 0}};
    if (grouped) entry = ((const DEVICE Words<4>*)groups)[tile];
    const u32 expert = entry.at[0], count = entry.at[2];
    if (count == 0) return;
    const u64 order = 4 * u64(args.tiles);

    // Rows past the tile's last pair repeat it, and are not stored.
    const u32 place = entry.at[1] + lesser(t.index % TILE_ROWS, count - 1);
    const u32 mine = grouped ? groups[order + place] : place;
    const u64 start = input_start(args.grads, mine / args.route.slots, mine % args.route.slots);
    const MatrixData data = MATRIX_DATA(matrix);
    const bool is_valid = expert < args.route.experts;
    const u32 steps = is_valid ? (m.n + TILE_DEPTH - 1) / TILE_DEPTH : 0;
    Sums sums = {};
    NO_UNROLL for (u32 step = 0; step <= steps; step++) {
        Fetched next = {};
        if (step < steps) next = fetch_for_input(args, t, grads, start, data, expert, first, step);
        if (step > 0) multiply_stage(t, step - 1, count, sums);
        SHARED float* left =
            left_stage(t, step) + 8 * (t.index / TILE_ROWS) * LEFT_STRIDE + t.index % TILE_ROWS;
        SHARED float* right =
            right_stage(t, step) + 2 * (t.index / 16) * RIGHT_STRIDE + weights_column(m, t);
        UNROLL for (int i = 0; i < 8; i++) left[i * LEFT_STRIDE] = next.left.at[i];
        UNROLL for (int r = 0; r < 2; r++) {
            stage_eight(right + r * RIGHT_STRIDE, is_dense(m) ? 4 : 16, next.right[r]);
        }
        block_barrier();
    }

    const float scale = is_valid ? scale_of(m, data, expert) : 1.0f;
    UNROLL for (u32 i = 0; i < 8; i++) {
        const u32 row = 8 * (t.index / 16) + i;
        if (row >= count) continue;
        const u32 pair = grouped ? groups[order + entry.at[1] + row] : entry.at[1] + row;
        store_sums(t, out, DTYPE_F32, args.out_offset + u64(pair) * m.k, first, m.k, sums.at[i],
                   scale);
    }
}

// Grid: column blocks, then row blocks, then parts, then experts. `groups` has one tile for each
// expert, whose pairs are cut into `parts`. The output is `[experts, n, parts, k]`.
struct WeightGradientArgs {
    DeviceRoute route;
    Inputs grads, xs;
    u64 scale_offset;
    u32 pairs, n, k, parts;
    u32 row_blocks, column_blocks, has_scale, out_dtype;
};

KERNEL(weight_gradient, 128, 3, WeightGradientArgs, IN(1, u32, groups), IN(2, u8, grads),
       IN(3, u8, xs), IN(4, float, scales), OUT(5, u8, out)) {
    const Thread t = THIS_THREAD;
    const bool grouped = args.route.ids.dtype != DTYPE_NONE;
    const u32 strip = t.block_x / args.column_blocks,
              first = t.block_x % args.column_blocks * TILE_COLUMNS;
    const u32 top = strip % args.row_blocks * TILE_ROWS;
    const u32 part = strip / args.row_blocks % args.parts,
              expert = strip / args.row_blocks / args.parts;
    Words<4> entry = {{0, 0, expert == 0 ? args.pairs : 0, 0}};
    if (grouped) entry = ((const DEVICE Words<4>*)groups)[expert];
    const u32 share = (entry.at[2] + args.parts - 1) / args.parts,
              begin = lesser(part * share, entry.at[2]);
    const u32 count = lesser(share, entry.at[2] - begin),
              steps = (count + TILE_DEPTH - 1) / TILE_DEPTH;

    // Eight threads share a pair.
    const u32 depth = t.index / 8, column = 8 * (t.index % 8);
    Sums sums = {};
    NO_UNROLL for (u32 step = 0; step <= steps; step++) {
        Fetched next = {};
        if (step * TILE_DEPTH + depth < count) {
            const u32 place = entry.at[1] + begin + step * TILE_DEPTH + depth;
            const u32 pair = grouped ? groups[4 * (u64(args.route.experts) + 1) + place] : place;
            const u32 token = pair / args.route.slots, slot = pair % args.route.slots;
            const u64 start = input_start(args.xs, token, slot);
            next.left =
                load_eight(grads, args.grads.rows.dtype, input_start(args.grads, token, slot),
                           args.grads.rows.step, top + column, args.n);
            UNROLL for (int h = 0; h < 2; h++) {
                next.right[h] = load_eight(xs, args.xs.rows.dtype, start, args.xs.rows.step,
                                           first + TILE_COLUMNS / 2 * h + column, args.k);
            }
        }
        if (step > 0) multiply_stage(t, step - 1, args.n - top, sums);
        stage_eight(left_stage(t, step) + depth * LEFT_STRIDE + column, 4, next.left);
        UNROLL for (int h = 0; h < 2; h++) {
            stage_eight(right_stage(t, step) + depth * RIGHT_STRIDE + TILE_COLUMNS / 2 * h + column,
                        4, next.right[h]);
        }
        block_barrier();
    }

    const float scale = args.has_scale && count > 0 ? scales[args.scale_offset + expert] : 1.0f;
    UNROLL for (u32 i = 0; i < 8; i++) {
        const u32 row = top + 8 * (t.index / 16) + i;
        const u64 start = ((u64(expert) * args.n + row) * args.parts + part) * args.k;
        if (row < args.n) {
            store_sums(t, out, args.out_dtype, start, first, args.k, sums.at[i], scale);
        }
    }
}
