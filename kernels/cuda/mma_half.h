// Tiles for F16 or BF16 weights, by variant. Three stages of 64 columns are in flight; the four
// warps each sum 64 rows for half of the pairs.

#if __CUDA_ARCH__ >= 800 && !defined(VARIANT_int8)

enum : u32 { HALF_STAGES = 3, HALF_STEP = 64, HALF_ROW_BYTES = 2 * HALF_STEP };

// A warp for each row. An F16 row is divided by the power of two that brings its largest entry
// just under 2^15, so that nothing overflows and little underflows.
KERNEL(prepare_half, 128, 8, PrepareArgs, IN(1, u8, xs), OUT(2, u8, prepared)) {
    const Thread t = THIS_THREAD;
    const u32 row = t.block_x * t.warps + t.warp;
    if (row >= args.rows) return;
    const u64 start = input_start(args.xs, row / args.used, row % args.used);
#ifdef VARIANT_f16
    u32 largest = 0;
    for (u32 column = 8 * t.lane; column < args.k; column += 8 * WARP) {
        largest = largest_bits(load_input(args, xs, start, column), largest);
    }
    const u32 exponent = greater(warp_max_u32(largest) >> 23, 15u) - 14;
    const float inverse = bits_to_float((254 - exponent) << 23);
    if (t.lane == 0) ((float*)prepared)[args.factor_offset + row] = bits_to_float(exponent << 23);
#else
    const float inverse = 1.0f;
#endif
    for (u32 column = 8 * t.lane; column < args.k; column += 8 * WARP) {
        const Floats<8> values = load_input(args, xs, start, column);
        Words<4> words;
        UNROLL for (int i = 0; i < 4; i++) {
            words.at[i] =
                JOIN(pack_, VARIANT)(values.at[2 * i] * inverse, values.at[2 * i + 1] * inverse);
        }
        *(Words<4>*)(prepared + row * args.stride + 2 * column) = words;
    }
}

template <int HEIGHT>
FN void multiply_half(const TileArgs& args, Thread t, Tile tile, const u8* xs) {
    // A stage holds the rows of weights, then those of the pairs. A thread copies one chunk of
    // every 16th.
    enum : u32 {
        ROWS = MMA_WIDTH + HEIGHT,
        STAGE_BYTES = ROWS * HALF_ROW_BYTES,
        RUNS = HEIGHT / 16
    };
    const u32 k = args.pass.parts[0].k, steps = (k + HALF_STEP - 1) / HALF_STEP,
              chunk = t.index % 8;
    const u8* sources[ROWS / 16];
    UNROLL for (u32 i = 0; i < MMA_WIDTH / 16; i++) {
        const TileRow source = tile_row<MMA_WIDTH>(args, tile, 16 * i + t.index / 8);
        sources[i] = find_row(args.pass.parts[source.part], source.data, tile.expert, source.row);
    }
    UNROLL for (u32 i = 0; i < HEIGHT / 16; i++) {
        sources[MMA_WIDTH / 16 + i] = xs + 2 * tile.pairs[16 * i + t.index / 8].start;
    }

    const auto request = [&](u32 step) {
        if (step < steps) {
            const u32 column = step * HALF_STEP + 8 * chunk;
            u8* stage = tile.memory + step % HALF_STAGES * STAGE_BYTES +
                        swizzled(t.index / 8, HALF_ROW_BYTES, chunk);
            UNROLL for (u32 i = 0; i < ROWS / 16; i++) {
                copy_async(stage + 16 * i * HALF_ROW_BYTES,
                           sources[i] + (column < k ? 2 * column : 0), column < k);
            }
        }
        commit_copies();
    };

    const u32 first_row = t.warp % 2 * (MMA_WIDTH / 2), first_pair = t.warp / 2 * (HEIGHT / 2);
    float sums[4][RUNS][4] = {};
    UNROLL for (u32 step = 0; step < HALF_STAGES - 1; step++) request(step);
    NO_UNROLL for (u32 step = 0; step < steps; step++) {
        wait_for_copies<HALF_STAGES - 2>();
        // Also frees the last step's stage, which the next request fills.
        block_barrier();
        request(step + HALF_STAGES - 1);
        if (first_pair >= tile.count) continue;
        const u8* stage = tile.memory + step % HALF_STAGES * STAGE_BYTES;
        UNROLL for (u32 base = 0; base < 8; base += 2) {
            u32 weights[4][4];
            UNROLL for (u32 r = 0; r < 4; r++) {
                load_matrices(weights[r], stage + swizzled(first_row + 16 * r + t.lane % 16,
                                                           HALF_ROW_BYTES, base + t.lane / 16));
            }
            UNROLL for (u32 run = 0; run < RUNS; run += 2) {
                u32 inputs[4];
                load_matrices(inputs, stage + pairs_operand(MMA_WIDTH + first_pair + 8 * run,
                                                            HALF_ROW_BYTES, base, t.lane));
                UNROLL for (u32 i = 0; i < 8; i++) {
                    JOIN(mma_, VARIANT)(sums[i / 2][run + i % 2], weights[i / 2],
                                        inputs[2 * (i % 2)], inputs[2 * (i % 2) + 1]);
                }
            }
        }
    }
    block_barrier();
    float* out = (float*)tile.memory + (first_pair + 2 * (t.lane % 4)) * sums_stride<MMA_WIDTH>() +
                 first_row + t.lane / 4;
    UNROLL for (u32 r = 0; r < 4; r++) {
        UNROLL for (u32 run = 0; run < RUNS; run++) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                out[(8 * run + i % 2) * sums_stride<MMA_WIDTH>() + 16 * r + 8 * (i / 2)] =
                    sums[r][run][i];
            }
        }
    }
}

TILE_KERNEL(tile_half_32, MMA_WIDTH, 3, multiply_half<32>)
TILE_KERNEL(tile_half_64, MMA_WIDTH, 3, multiply_half<64>)
TILE_KERNEL(tile_half_128, MMA_WIDTH, 2, multiply_half<128>)

#endif
