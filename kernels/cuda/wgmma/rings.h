// Hopper's tiles, with one variant for each format. A block stays on its multiprocessor and works
// through jobs: up to 144 pairs of one expert by 256 rows, half of them gate's in a fused pass.
//
// Its warps have roles, and hand work on through rings of buffers in shared memory, so that the
// next job is found and fetched while this one is multiplied and stored:
//
//   0 to 7    multiply, 32 rows each      12 to 14  copy the pairs' inputs
//   8 to 11   copy weights                15        finds the jobs

enum : u32 {
    FORMAT = VARIANT,
    IS_DENSE = is_dense_format(FORMAT),
    JOB_HEIGHT = 144,
    JOB_WIDTH = 256,
    MULTIPLYING_WARPS = 8,
    WEIGHT_THREADS = 128,
    INPUT_THREADS = 96,
    JOB_SLOTS = 3,
    MOST_STAGES = 8,
    // Columns in a stage. One of quantised weights holds whole blocks.
    INPUT_STEP = 64,
    WEIGHT_STEP = block_len(FORMAT) > INPUT_STEP ? block_len(FORMAT) : INPUT_STEP,
    ROW_BYTES = 2 * INPUT_STEP,
    INPUT_STAGE_BYTES = JOB_HEIGHT * ROW_BYTES,
};

// Grid: any number of blocks, which take the jobs in turn.
struct WgmmaArgs {
    TileArgs tiles;
    u32 blocks, input_stages, weight_stages, weight_stage_bytes;
};

// A job with no pairs ends the block.
struct Job {
    u32 expert, count, top, unused;
    TilePair pairs[JOB_HEIGHT];
};

// One thread's place in a ring. A slot has a signal for when it is full, and one for when it is
// free.
struct Ring {
    Signal* signals;
    u8* slots;
    u32 slot_bytes, len, slot, parity;

    FN Signal* full() const { return signals + 2 * slot; }
    FN Signal* free() const { return signals + 2 * slot + 1; }
    FN u8* await_full() const { return await_phase(full(), parity), slots + slot * slot_bytes; }
    FN u8* await_free() const { return await_phase(free(), parity ^ 1), slots + slot * slot_bytes; }

    FN void advance() {
        if (++slot == len) slot = 0, parity ^= 1;
    }

    FN void init(u32 writers, u32 readers) const {
        for (u32 i = 0; i < len; i++) {
            init_signal(signals + 2 * i, writers), init_signal(signals + 2 * i + 1, readers);
        }
    }
};

// Arrives once for the warp, after all its lanes.
FN void release(Signal* signal, u32 lane) {
    warp_barrier();
    if (lane == 0) arrive(signal);
}

struct Rings {
    Ring jobs, inputs, weights;
};

// Shared memory: padding to 1,024 bytes, input stages, weight stages, jobs, signals.
FN Rings open_rings(const WgmmaArgs& args, Thread t) {
    u8* inputs = t.shared + -shared_address(t.shared) % 1024;
    u8* weights = inputs + args.input_stages * INPUT_STAGE_BYTES;
    u8* jobs = weights + args.weight_stages * args.weight_stage_bytes;
    Signal* signals = (Signal*)(jobs + JOB_SLOTS * sizeof(Job));
    const Rings rings = {
        {signals, jobs, sizeof(Job), JOB_SLOTS, 0, 0},
        {signals + 2 * MOST_STAGES, inputs, INPUT_STAGE_BYTES, args.input_stages, 0, 0},
        {signals + 4 * MOST_STAGES, weights, args.weight_stage_bytes, args.weight_stages, 0, 0}};
    if (t.index == 0) {
        rings.jobs.init(WARP, t.warps - 1);
        rings.inputs.init(INPUT_THREADS, MULTIPLYING_WARPS);
        rings.weights.init(WEIGHT_THREADS, MULTIPLYING_WARPS);
    }
    block_barrier();
    return rings;
}

// Calls `work` on each of the block's jobs. Every warp but the one that finds them does this.
template <class Work> FN void for_each_job(Ring jobs, u32 lane, Work work) {
    for (;; jobs.advance()) {
        const Job& job = *(const Job*)jobs.await_full();
        if (job.count == 0) return;
        work(job);
        release(jobs.free(), lane);
    }
}

// Stages of weights that a job takes: none if its ids are out of range.
FN u32 count_steps(const TileArgs& args, const Job& job) {
    return job.expert < args.route.experts ? (args.pass.parts[0].k + WEIGHT_STEP - 1) / WEIGHT_STEP
                                           : 0;
}

// A multiplying warp runs two instructions, `side` 0 and 1, and lanes 4g to 4g + 3 get rows g and
// g + 8 of each. Those stand for the job's row `first_row` and the next, so that a lane's results
// are adjacent. In a fused pass the sides are gate and up.
FN u32 first_row(bool fused, u32 warp, u32 side, u32 g) {
    return fused ? 16 * warp + 2 * g : 32 * warp + 4 * g + 2 * side;
}
