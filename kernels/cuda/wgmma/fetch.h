// The warps that find jobs and copy their operands to shared memory.

// Job j is row block j % row_blocks of the (j / row_blocks)th tile that has pairs. Skipping the
// empty entries of the table gives every block an equal share.
FN void find_jobs(const WgmmaArgs& all, Thread t, Ring jobs, const u32* groups, const u8* xs,
                  const u8* weights) {
    const TileArgs& args = all.tiles;
    const u32 row_blocks = args.pass.row_blocks,
              rows = args.pass.gating == GATE_FUSED ? JOB_WIDTH / 2 : JOB_WIDTH;
    // Each lane looks at one entry from `window` on. `passed` tiles with pairs come before those.
    u32 window = 0, passed = 0;
    for (u32 index = t.block_x;; index += all.blocks, jobs.advance()) {
        Words<4> entry;
        u32 owner = 0;
        for (; window < args.tiles; window += WARP) {
            entry = window + t.lane < args.tiles ? tile_entry(args, groups, window + t.lane)
                                                 : Words<4>{};
            const u32 used = __ballot_sync(~0u, entry.at[2] > 0),
                      before = __popc(used & ((1u << t.lane) - 1));
            owner = __ballot_sync(~0u, entry.at[2] > 0 && passed + before == index / row_blocks);
            if (owner != 0) break;
            passed += __popc(used);
        }
        Job& job = *(Job*)jobs.await_free();
        if (owner == 0) {
            if (t.lane == 0) job.count = 0;
            return arrive(jobs.full());
        }
        UNROLL for (int i = 0; i < 3; i++) entry.at[i] = shuffle(entry.at[i], __popc(owner - 1));
        if (t.lane == 0) {
            job.expert = entry.at[0], job.count = entry.at[2], job.top = index % row_blocks * rows;
        }
        NO_UNROLL for (u32 i = t.lane; i < entry.at[2]; i += WARP) {
            job.pairs[i] = tile_pair(args, groups, xs, weights, entry.at[1] + i);
            if (entry.at[0] == args.route.experts) job.pairs[i].factor = 0.0f;
        }
        arrive(jobs.full());
    }
}

// Eight threads share a pair. Rows past the job's pairs keep stale bytes, which reach no result.
FN void fetch_inputs(const TileArgs& args, u32 thread, Ring& ring, const Job& job, const u8* xs) {
    enum : u32 { AT_ONCE = INPUT_THREADS / 8 };
    const u32 steps = count_steps(args, job) * (WEIGHT_STEP / INPUT_STEP), count = job.count,
              chunk = thread % 8;
    NO_UNROLL for (u32 step = 0; step < steps; step++, ring.advance()) {
        const u32 column = step * INPUT_STEP + 8 * chunk;
        u8* stage = ring.await_free();
        UNROLL for (u32 base = 0; base < JOB_HEIGHT; base += 4 * AT_ONCE) {
            if (base >= count) break;
            u64 starts[4];
            UNROLL for (u32 i = 0; i < 4; i++) {
                starts[i] = job.pairs[base + i * AT_ONCE + thread / 8].start;
            }
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 pair = base + i * AT_ONCE + thread / 8;
                if (pair >= count) continue;
                copy_async(stage + swizzled(pair, ROW_BYTES, chunk), xs + 2 * (starts[i] + column),
                           column < args.pass.parts[0].k);
            }
        }
        arrive_after_copies(ring.full());
    }
}

// A stage holds 64 rows for each side of each warpgroup. Eight threads share a row.
FN void fetch_dense(const TileArgs& args, u32 thread, Ring& ring, const Job& job, MatrixData first,
                    MatrixData second) {
    const bool fused = args.pass.gating == GATE_FUSED;
    const u32 steps = count_steps(args, job), n = args.pass.parts[0].n, chunk = thread % 8,
              place = thread / 8;
    const u32 row = job.top + first_row(fused, 0, 0, place % 8) + place / 8,
              apart = first_row(fused, 1, 0, 0);
    const u8* sources[2];
    UNROLL for (u32 side = 0; side < 2; side++) {
        const bool up = fused && side == 1;
        sources[side] = find_row(args.pass.parts[up], either(up, first, second), job.expert,
                                 row + first_row(fused, 0, side, 0));
    }
    NO_UNROLL for (u32 step = 0; step < steps; step++, ring.advance()) {
        const u32 column = step * WEIGHT_STEP + 8 * chunk;
        u8* stage = ring.await_free() + swizzled(place, ROW_BYTES, chunk);
        UNROLL for (u32 side = 0; side < 2; side++) {
            const u64 stride = apart * args.pass.parts[fused && side == 1].row_stride;
            const i32 rows_left =
                column < args.pass.parts[0].k ? i32(n - row - first_row(fused, 0, side, 0)) : 0;
            const u8* from = sources[side] + 2 * column;
            UNROLL for (u32 warp = 0; warp < MULTIPLYING_WARPS; warp++, from += stride) {
                copy_async(stage + (warp / 4 * 128 + 64 * side + warp % 4 * 16) * ROW_BYTES, from,
                           i32(warp * apart) < rows_left);
            }
        }
        arrive_after_copies(ring.full());
    }
}

// A stage holds 16 panels as they are stored, two for each warp. Eight threads share a panel.
FN void fetch_panels(const TileArgs& args, u32 thread, Ring& ring, const Job& job, MatrixData first,
                     MatrixData second) {
    const bool fused = args.pass.gating == GATE_FUSED;
    const u32 steps = count_steps(args, job), panel = thread / 8, bytes = ring.slot_bytes / 16;
    const bool up = fused && panel % 2 == 1;
    const u32 row = job.top + PANEL_ROWS * (fused ? panel / 2 : panel);
    const u8* from = find_row(args.pass.parts[up], either(up, first, second), job.expert, row);
    NO_UNROLL for (u32 step = 0; step < steps; step++, from += bytes, ring.advance()) {
        static_assert(
            IS_DENSE || WEIGHT_STEP == block_len(FORMAT) || WEIGHT_STEP == 2 * block_len(FORMAT),
            "the last step is whole, or has one block of two");
        const u32 stored = (step + 1) * WEIGHT_STEP <= args.pass.parts[0].k ? bytes : bytes / 2;
        u8* stage = ring.await_free() + panel * bytes;
        for (u32 offset = 16 * (thread % 8); offset < bytes; offset += 128) {
            copy_async(stage + offset, from + offset, offset < stored);
        }
        arrive_after_copies(ring.full());
    }
}
