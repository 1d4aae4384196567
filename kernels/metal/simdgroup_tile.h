// The tiled product on simdgroup matrices. Each of four SIMD-groups sums 16 rows for all 32 pairs,
// and skips the runs of 8 pairs that the tile lacks.

FN void multiply_simdgroup(CONSTANT TileArgs& args, Thread t, Tile tile, const DEVICE u8* xs) {
    metal::simdgroup_float8x8 sums[4][2];
    UNROLL for (int i = 0; i < 8; i++) {
        sums[i / 2][i % 2] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
    for (u32 column = 0; column < args.pass.parts[0].k; column += RUN_LEN) {
        stage_floats(args, t, tile, xs, column);
        block_barrier();
        UNROLL for (u32 base = 0; base < RUN_LEN; base += 8) {
            metal::simdgroup_float8x8 weights[2], inputs;
            UNROLL for (u32 r = 0; r < 2; r++) {
                metal::simdgroup_load(
                    weights[r], staged_weights(tile) + base * WEIGHTS_STRIDE + 16 * t.warp + 8 * r,
                    WEIGHTS_STRIDE);
            }
            UNROLL for (u32 p = 0; p < 4; p++) {
                if (8 * p >= tile.count) continue;
                metal::simdgroup_load(inputs, staged_inputs(tile) + 8 * p * INPUTS_STRIDE + base,
                                      INPUTS_STRIDE);
                UNROLL for (u32 r = 0; r < 2; r++) {
                    metal::simdgroup_multiply_accumulate(sums[p][r], inputs, weights[r],
                                                         sums[p][r]);
                }
            }
        }
        block_barrier();
    }
    const u32 stride = sums_stride<FLOAT_WIDTH>();
    UNROLL for (u32 i = 0; i < 8; i++) {
        metal::simdgroup_store(
            sums[i / 2][i % 2],
            (SHARED float*)tile.memory + 8 * (i / 2) * stride + 16 * t.warp + 8 * (i % 2), stride);
    }
}

TILE_KERNEL(tile_simdgroup, FLOAT_WIDTH, 4, multiply_simdgroup)
