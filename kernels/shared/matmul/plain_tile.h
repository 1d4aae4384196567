// The tiled product with no matrix instructions. A thread sums four rows for four pairs.

FN void multiply_plain(CONSTANT TileArgs& args, Thread t, Tile tile, const DEVICE u8* xs) {
    const u32 row = 4 * (t.index % 16), pair = 4 * (t.index / 16);
    float sums[4][4] = {};
    for (u32 column = 0; column < args.pass.parts[0].k; column += RUN_LEN) {
        stage_floats(args, t, tile, xs, column);
        block_barrier();
        for (u32 base = 0; base < RUN_LEN && pair < tile.count; base += 4) {
            Words<4> weights[4], inputs[4];
            UNROLL for (int i = 0; i < 4; i++) {
                weights[i] =
                    *(SHARED Words<4>*)(staged_weights(tile) + (base + i) * WEIGHTS_STRIDE + row);
                inputs[i] =
                    *(SHARED Words<4>*)(staged_inputs(tile) + (pair + i) * INPUTS_STRIDE + base);
            }
            UNROLL for (int i = 0; i < 64; i++) {
                const int step = i / 16, p = i / 4 % 4, r = i % 4;
                sums[p][r] +=
                    bits_to_float(weights[step].at[r]) * bits_to_float(inputs[p].at[step]);
            }
        }
        block_barrier();
    }
    UNROLL for (int i = 0; i < 16; i++) {
        ((SHARED float*)tile.memory)[(pair + i / 4) * sums_stride<FLOAT_WIDTH>() + row + i % 4] =
            sums[i / 4][i % 4];
    }
}

TILE_KERNEL(tile_plain, FLOAT_WIDTH, 4, multiply_plain)
