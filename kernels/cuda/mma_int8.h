// Tiles for quantised weights, against activations rounded to 8 bits. One instruction multiplies
// a run of a whole panel by 8 pairs, and its integer sums are then scaled into floats.
//
// Panels are staged as they are stored, 256 columns at a time, in two stages. Each warp decodes
// two of them straight into operands: rows 2g and 2g + 1 stand for the instruction's rows g and
// g + 8, so a warp's 8-byte loads cover 256 adjacent bytes.
//
// A step in which a pair has marks takes a second turn, for the marked runs alone: the panels stay,
// and the records are residuals, or zeros for the pairs that have none. So the stage of the records
// changes with each turn, and that of the panels with each step.

#if __CUDA_ARCH__ >= 800 && defined(VARIANT_int8)

// The marks of a pair's staged record.
FN u32 marks_of(const u8* inputs, u32 pair) {
    return *(const u32*)(inputs + swizzled(pair, RECORD_BYTES, INT8_STEP / 16)) & MARK_BITS;
}

// The runs that any of a stage's `count` records marks. Every lane must call.
template <int HEIGHT> FN u32 marked_runs(const u8* inputs, u32 count, u32 lane) {
    u32 marks = 0;
    UNROLL for (u32 first = 0; first < HEIGHT; first += WARP) {
        marks |= marks_of(inputs, lesser(first + lane, count - 1));
    }
    return __reduce_or_sync(~0u, marks);
}

// Adds the products of half `h` of a run, or of both if `h` is 2, for one panel and 8 pairs.
// `terms` are those of the lane's two pairs.
template <int h>
FN void add_products(float (&sums)[4], const Run<2, 1>& run, u32 b0, u32 b1,
                     const Words<4> (&terms)[2]) {
    // Sums start at the bits of 1.5 * 2^23, so that a subtraction converts them: they stay under
    // 2^22.
    const i32 origin = 0x4b400000;
    i32 products[4] = {origin, origin, origin, origin};
    const u32 a[4] = {h == 1 ? 0 : run.codes[0][0][0], h == 1 ? 0 : run.codes[0][0][1],
                      h == 0 ? 0 : run.codes[1][0][0], h == 0 ? 0 : run.codes[1][0][1]};
    mma_int8(products, a, b0, b1);
    UNROLL for (int i = 0; i < 4; i++) {
        const float product = (bits_to_float(products[i]) - bits_to_float(origin)) *
                              bits_to_float(terms[i % 2].at[0]);
        const float total = bits_to_float(terms[i % 2].at[h == 2 ? 1 : 2 + h]);
        sums[i] = fma32(run.scale[h % 2][i / 2], product,
                        fma32(run.offset[h % 2][i / 2], total, sums[i]));
    }
}

// Adds run `index` of a stage, for each 16 pairs that the tile has.
template <int HEIGHT, bool SPLIT>
FN void add_run(float (&sums)[2][HEIGHT / 8][4], const Run<2, 1> (&runs)[2], const u8* inputs,
                u32 index, u32 count, u32 lane) {
    UNROLL for (u32 first = 0; first < HEIGHT; first += 16) {
        if (first >= count) continue;
        u32 codes[4];
        load_matrices(codes, inputs + pairs_operand(first, RECORD_BYTES, 2 * index, lane));
        UNROLL for (u32 octet = 0; octet < 2; octet++) {
            Words<4> terms[2];
            UNROLL for (u32 i = 0; i < 2; i++) {
                const u32 pair = first + 8 * octet + 2 * (lane % 4) + i;
                terms[i] = *(const Words<4>*)(inputs +
                                              swizzled(pair, RECORD_BYTES, INT8_STEP / 16 + index));
            }
            UNROLL for (u32 p = 0; p < 2; p++) {
                float(&target)[4] = sums[p][first / 8 + octet];
                if (SPLIT) {
                    add_products<0>(target, runs[p], codes[2 * octet], codes[2 * octet + 1], terms);
                    add_products<1>(target, runs[p], codes[2 * octet], codes[2 * octet + 1], terms);
                } else {
                    add_products<2>(target, runs[p], codes[2 * octet], codes[2 * octet + 1], terms);
                }
            }
        }
    }
}

template <int HEIGHT, bool GROUPED>
FN void multiply_stages(const TileArgs& args, Thread t, Tile tile, const u8* xs) {
    // A stage holds the pairs' records, then eight panels. Both parts of a pass have one format.
    const DeviceMatrices& m = args.pass.parts[0];
    const u32 format = m.format, block_bytes = m.block_bytes, all_runs = m.k / RUN_LEN;
    const u32 run_bytes = PANEL_ROWS * block_bytes >> log2_runs(format);
    const u32 panel_bytes = STEP_RUNS * run_bytes,
              stage_bytes = HEIGHT * RECORD_BYTES + 8 * panel_bytes;
    const u32 steps = (all_runs + STEP_RUNS - 1) / STEP_RUNS;
    const u32 own_panels = HEIGHT * RECORD_BYTES + 2 * t.warp * panel_bytes;
    const u8* panels[2];
    UNROLL for (u32 p = 0; p < 2; p++) {
        const TileRow source = tile_row<MMA_WIDTH>(args, tile, PANEL_ROWS * (2 * t.warp + p));
        panels[p] = find_row(args.pass.parts[source.part], source.data, tile.expert, source.row);
    }

    const auto request_panels = [&](u32 step) {
        if (step >= steps) return;
        u8* to = tile.memory + step % 2 * stage_bytes + own_panels;
        const u32 bytes = lesser(all_runs - step * STEP_RUNS, u32(STEP_RUNS)) * run_bytes;
        for (u32 offset = 16 * t.lane; offset < bytes; offset += 16 * WARP) {
            UNROLL for (u32 p = 0; p < 2; p++) {
                copy_async(to + p * panel_bytes + offset,
                           panels[p] + u64(step) * panel_bytes + offset, true);
            }
        }
    };
    // Record `index` of each pair. For residuals, `last` has the records before them.
    const auto request_records = [&](u32 index, u8* to, const u8* last) {
        if (index >= 2 * steps) return;
        for (u32 first = 0; first < tile.count; first += 16) {
            const u32 pair = first + t.index / 8;
            const u8* record = xs + 4 * tile.pairs[pair].start + u64(index) * RECORD_BYTES;
            const bool present = index % 2 == 0 || marks_of(last, pair) != 0;
            UNROLL for (u32 i = 0; i < RECORD_BYTES / 128; i++) {
                const u32 chunk = 8 * i + t.index % 8;
                copy_async(to + swizzled(pair, RECORD_BYTES, chunk), record + 16 * chunk, present);
            }
        }
        commit_copies();
    };

    float sums[2][HEIGHT / 8][4] = {};
    request_panels(0);
    request_records(0, tile.memory, nullptr);
    NO_UNROLL for (u32 record = 0, side = 0, marks = 0; record < 2 * steps; side ^= 1) {
        wait_for_copies<0>();
        // Also frees the stages that the next requests fill.
        block_barrier();
        const u32 step = record / 2;
        const u8 *inputs = tile.memory + side * stage_bytes,
                 *weights = tile.memory + step % 2 * stage_bytes + own_panels;
        // A bit for each run of this turn.
        u32 wanted = marks;
        if (record % 2 == 0) {
            request_panels(step + 1);
            wanted = (1u << lesser(all_runs - step * STEP_RUNS, u32(STEP_RUNS))) - 1;
        }
        // Residuals have no marks.
        marks = marked_runs<HEIGHT>(inputs, tile.count, t.lane);
        record = 2 * step + (marks != 0 ? 1 : 2);
        request_records(record, tile.memory + (side ^ 1) * stage_bytes, inputs);
        NO_UNROLL for (u32 index = 0; wanted != 0; index++, wanted /= 2) {
            if (wanted % 2 == 0) continue;
            Run<2, 1> runs[2];
            UNROLL for (u32 p = 0; p < 2; p++) {
                const u8* panel = weights + p * panel_bytes;
                const u32 row = 2 * (t.lane / 4), word = t.lane % 4;
                runs[p] = GROUPED
                              ? decode_integers<2, 1>(format, block_bytes, panel, index, row, word)
                              : decode<2, 1>(format, block_bytes, panel, index, row, word);
            }
            if (!GROUPED && has_split_scales(format)) {
                add_run<HEIGHT, true>(sums, runs, inputs, index, tile.count, t.lane);
            } else add_run<HEIGHT, false>(sums, runs, inputs, index, tile.count, t.lane);
        }
    }
    block_barrier();
    float* out = (float*)tile.memory + 2 * (t.lane % 4) * sums_stride<MMA_WIDTH>() +
                 2 * PANEL_ROWS * t.warp + 2 * (t.lane / 4);
    UNROLL for (u32 p = 0; p < 2; p++) {
        UNROLL for (u32 octet = 0; octet < HEIGHT / 8; octet++) {
            UNROLL for (u32 i = 0; i < 4; i++) {
                out[(8 * octet + i % 2) * sums_stride<MMA_WIDTH>() + PANEL_ROWS * p + i / 2] =
                    sums[p][octet][i];
            }
        }
    }
}

// The grouped formats have a loop of their own, as their layout would take registers from the
// others.
template <int HEIGHT>
FN void multiply_int8(const TileArgs& args, Thread t, Tile tile, const u8* xs) {
    if (is_grouped(args.pass.parts[0].format)) multiply_stages<HEIGHT, true>(args, t, tile, xs);
    else multiply_stages<HEIGHT, false>(args, t, tile, xs);
}

// Before Hopper, the registers of four blocks would spill, and shared memory seldom holds four.
TILE_KERNEL(tile_int8_16, MMA_WIDTH, (__CUDA_ARCH__ >= 900 ? 4 : 3), multiply_int8<16>)
TILE_KERNEL(tile_int8_32, MMA_WIDTH, 3, multiply_int8<32>)
TILE_KERNEL(tile_int8_64, MMA_WIDTH, 2, multiply_int8<64>)

#endif
