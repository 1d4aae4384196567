// Tiles of 32 pairs by 64 rows whose operands pass through shared memory as floats, 32 columns at
// a time. Nothing is rounded, so they serve every format and exact activations.

enum : u32 {
    FLOAT_WIDTH = 64,
    FLOAT_HEIGHT = 32,
    WEIGHTS_STRIDE = FLOAT_WIDTH + 4,  // floats from one column of weights to the next
    INPUTS_STRIDE = RUN_LEN + 4,       // floats from one pair's inputs to the next
};

FN SHARED float* staged_weights(Tile tile) { return (SHARED float*)tile.memory; }
FN SHARED float* staged_inputs(Tile tile) {
    return staged_weights(tile) + RUN_LEN * WEIGHTS_STRIDE;
}

// Stages columns `column..column + 32`, zeros past k. Four threads share two rows, and one pair.
FN void stage_floats(CONSTANT TileArgs& args, Thread t, Tile tile, const DEVICE u8* xs,
                     u32 column) {
    const u32 quarter = t.index % 4, index = t.index / 4;
    const TileRow source = tile_row<FLOAT_WIDTH>(args, tile, 2 * index);
    CONSTANT DeviceMatrices& m = args.pass.parts[source.part];
    SHARED float* weights = staged_weights(tile) + 2 * index;
    if (is_dense(m)) {
        DenseBlock<2> block = {};
        if (column + 8 * quarter < m.k) {
            block = load_dense<2>(m, source.data, tile.expert, source.row, column + 8 * quarter);
        }
        UNROLL for (int i = 0; i < 16; i++) {
            weights[(8 * quarter + i / 2) * WEIGHTS_STRIDE + i % 2] = block.rows[i % 2].at[i / 2];
        }
    } else {
        const DEVICE u8* panel = find_row(m, source.data, tile.expert, source.row);
        const Run<2, 1> run = decode_any<2, 1>(m.format, m.block_bytes, panel, column / RUN_LEN,
                                               source.row % PANEL_ROWS, quarter);
        UNROLL for (int i = 0; i < 16; i++) {
            const int h = i / 8, byte = i / 2 % 4, r = i % 2;
            weights[(16 * h + 4 * quarter + byte) * WEIGHTS_STRIDE + r] =
                fma32(run.scale[h][r], level_of(is_float8(m.format), run.codes[h][0][r], byte),
                      run.offset[h][r]);
        }
    }
    const Floats<8> values = load_eight(xs, args.xs.rows.dtype, tile.pairs[index].start,
                                        args.xs.rows.step, column + 8 * quarter, m.k);
    UNROLL for (int i = 0; i < 8; i++) {
        staged_inputs(tile)[index * INPUTS_STRIDE + 8 * quarter + i] = values.at[i];
    }
}
