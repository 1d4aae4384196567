// How a job's sums go from registers to the output, and the kernel.

// The sums for the eight pairs of `octet`. Registers cannot be indexed, and a loop that is unrolled
// instead would not fit the instruction cache.
FN void pick_octet(const Sums& sums, u32 octet, float (&picked)[2][4]) {
#define PICK(r)                                                  \
    case r:                                                      \
        UNROLL for (int i = 0; i < 8; i++) {                     \
            picked[i / 4][i % 4] = sums[i / 4][4 * (r) + i % 4]; \
            pin(picked[i / 4][i % 4]);                           \
        }                                                        \
        break;
#define PICK_SIX(r) PICK(r) PICK(r + 1) PICK(r + 2) PICK(r + 3) PICK(r + 4) PICK(r + 5)
    switch (octet) {
        default:
            PICK_SIX(0) PICK_SIX(6) PICK_SIX(12)
    }
}

// A lane has sums for two pairs of each octet.
FN u32 pair_of(u32 octet, u32 own, u32 lane) { return 8 * octet + 2 * (lane % 4) + own; }

// Scales, activates and stores. A lane has two adjacent results of a pair if `FUSED`, or else four.
template <bool FUSED>
FN void finish_job(const Pass& pass, Thread t, const Job& job, bool valid, const Sums& sums,
                   MatrixData first, MatrixData second, u8* out) {
    enum : int { RESULTS = FUSED ? 2 : 4 };
    const u32 row = job.top + first_row(FUSED, t.warp, 0, t.lane / 4), count = job.count;
    if (row >= pass.parts[0].n) return;
    const u32 rows_left = pass.parts[0].n - row;
    float scales[2], biases[4];
    UNROLL for (int i = 0; i < 4; i++) {
        const bool up = FUSED && i >= 2;
        scales[i / 2] =
            valid ? scale_of(pass.parts[up], either(up, first, second), job.expert) : 0.0f;
        biases[i] = valid ? bias_of(pass.parts[up], either(up, first, second), job.expert,
                                    row + i % RESULTS)
                          : 0.0f;
    }
    NO_UNROLL for (u32 octet = 0; 8 * octet < count; octet++) {
        float picked[2][4];
        pick_octet(sums, octet, picked);
        // Of both pairs, one after the other.
        Floats<2 * RESULTS> gates, ups;
        UNROLL for (u32 own = 0; own < 2; own++) {
            const float factor = job.pairs[pair_of(octet, own, t.lane)].factor;
            float values[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                values[i] = picked[i / 2][i % 2 * 2 + own] * factor * scales[i / 2] + biases[i];
            }
            UNROLL for (u32 i = 0; i < RESULTS; i++) {
                gates.at[own * RESULTS + i] = values[i];
                ups.at[own * RESULTS + i] = values[FUSED ? 2 + i % 2 : i];
            }
        }
        if (FUSED) activate_all(pass, gates, ups);
        UNROLL for (u32 own = 0; own < 2; own++) {
            if (pair_of(octet, own, t.lane) >= count) continue;
            const u64 place = pass.out_offset + row +
                              job.pairs[pair_of(octet, own, t.lane)].pair * pass.out_stride;
            Floats<RESULTS> results;
            UNROLL for (u32 i = 0; i < RESULTS; i++) results.at[i] = gates.at[own * RESULTS + i];
            if (!FUSED && pass.activation.shape != NO_ACTIVATION) {
                const Floats<RESULTS> given = results;
                UNROLL for (u32 i = 0; i < RESULTS; i++) {
                    const bool stored = pass.gating == GATE_IN_OUTPUT && i < rows_left;
                    if (stored) results.at[i] = ((float*)out)[place + i];
                }
                activate_all(pass, results, given);
            }
            store_adjacent(out, pass.out_dtype, place, results, rows_left);
        }
    }
}

KERNEL(tile_wgmma, 512, 1, WgmmaArgs, IN(1, u32, groups), IN(2, u8, xs), IN(3, u8, weights),
       MATRIX_BUFFERS(4, 5, 6, first), MATRIX_BUFFERS(7, 8, 9, second), OUT(10, u8, out)) {
    Thread t = THIS_THREAD;
    t.warp = shuffle(t.warp, 0);
    const TileArgs& tiles = args.tiles;
    const MatrixData first = MATRIX_DATA(first), second = MATRIX_DATA(second);
    Rings rings = open_rings(args, t);
    if (t.warp < MULTIPLYING_WARPS) {
        raise_registers<216>();
        for_each_job(rings.jobs, t.lane, [&](const Job& job) {
            Sums sums = {};
            multiply_job(tiles, t, job, rings, sums);
            const bool valid = job.expert < tiles.route.experts;
            if (tiles.pass.gating == GATE_FUSED) {
                finish_job<true>(tiles.pass, t, job, valid, sums, first, second, out);
            } else finish_job<false>(tiles.pass, t, job, valid, sums, first, second, out);
        });
    } else {
        lower_registers<40>();
        const u32 thread = t.index % 128;
        if (t.warp == t.warps - 1) {
            find_jobs(args, t, rings.jobs, groups, xs, weights);
        } else if (t.warp >= MULTIPLYING_WARPS + WEIGHT_THREADS / WARP) {
            for_each_job(rings.jobs, t.lane, [&](const Job& job) {
                fetch_inputs(tiles, thread, rings.inputs, job, xs);
            });
        } else {
            for_each_job(rings.jobs, t.lane, [&](const Job& job) {
                if constexpr (IS_DENSE)
                    fetch_dense(tiles, thread, rings.weights, job, first, second);
                else fetch_panels(tiles, thread, rings.weights, job, first, second);
            });
        }
        // A thread that ended would drop the arrivals that its copies still owe.
        commit_copies();
        wait_for_copies<0>();
    }
}
