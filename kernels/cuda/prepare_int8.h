// Rounds activations to 8 bits, for the tiles of mma_int8.h.
//
// A run's one scale rounds an outlier's neighbours to zero. So a run whose largest entry stands
// out from those of its row is marked, and what its rounding lost, the residual, is rounded too.

#if __CUDA_ARCH__ >= 800 && defined(VARIANT_int8)

// A record is 256 activations: their codes, then for each run four floats: its scale, and the sums
// of its rounded values, of their first half and of their second. The lowest byte of every scale
// holds the record's marks, a bit for each run.
//
// Record `2 * step` of a row has its activations. If that has marks, the next record has the marked
// runs' residuals and zeros for the others; if not, the next is never written or read.
enum : u32 {
    INT8_STEP = 256,
    STEP_RUNS = INT8_STEP / RUN_LEN,
    RECORD_BYTES = INT8_STEP + 16 * STEP_RUNS
};
enum : u32 { MARK_BITS = (1 << STEP_RUNS) - 1 };

// A run is marked if its largest entry is over 2^3 times the geometric mean of the row's runs'
// largest entries, which a few outliers hardly move. If one run in eight of a Gaussian row lies
// just below that, the NMSE is about 4e-4. A float's bits stand in for its logarithm.
enum : u32 { OUTLIER_MARGIN = 3 << 23 };

// The bits of the largest magnitude in a run, which four adjacent lanes hold.
FN u32 largest_in_run(Floats<8> values) {
    u32 largest = largest_bits(values, 0);
    UNROLL for (u32 mask = 1; mask < 4; mask *= 2) {
        largest = greater(largest, shuffle_xor(largest, mask));
    }
    return largest;
}

// Writes a warp's values as a record, and returns what the rounding lost.
FN Floats<8> store_record(u8* record, u32 lane, Floats<8> values, u32 largest, u32 marks) {
    const Words<2> codes = round_to_codes<8>(values, bits_to_float(largest));
    i32 sum = __dp4a(0x01010101, i32(codes.at[0]), __dp4a(0x01010101, i32(codes.at[1]), 0));
    sum += shuffle_xor(sum, 1);
    const i32 other = shuffle_xor(sum, 2);

    ((Words<2>*)record)[lane] = codes;
    const float scale = bits_to_float(
        (float_to_bits(bits_to_float(largest) * (1.0f / top_code<8>())) & ~u32(MARK_BITS)) | marks);
    const Floats<4> terms = {
        {scale, scale * float(sum + other), scale * float(sum), scale * float(other)}};
    if (lane % 4 == 0) store_adjacent(record + INT8_STEP, DTYPE_F32, lane, terms, 4);
    UNROLL for (int i = 0; i < 8; i++) {
        values.at[i] = fma32(-scale, code_value(codes.at[i / 4], i % 4), values.at[i]);
    }
    return values;
}

// A block for each row, whose warps take its steps in turn. Shared memory has two floats for each
// warp.
KERNEL(prepare_int8, 256, 6, PrepareArgs, IN(1, u8, xs), OUT(2, u8, prepared)) {
    const Thread t = THIS_THREAD;
    const u32 steps = (args.k + INT8_STEP - 1) / INT8_STEP, row = t.block_x;
    const u64 start = input_start(args.xs, row / args.used, row % args.used);

    // Runs of zeros, padding among them, have no logarithm and do not count.
    float logs = 0.0f, count = 0.0f;
    NO_UNROLL for (u32 step = t.warp; step < steps; step += t.warps) {
        const u32 largest =
            largest_in_run(load_input(args, xs, start, step * INT8_STEP + 8 * t.lane));
        logs += float(largest);
        count += largest > 0 ? 1.0f : 0.0f;
    }
    // Even lanes sum the logarithms and odd lanes the count: first of a warp's runs, then of all.
    float* sums = (float*)t.shared;
    float sum = t.lane % 2 == 0 ? logs : count;
    UNROLL for (u32 mask = 4; mask < WARP; mask *= 2) sum += shuffle_xor(sum, mask);
    if (t.lane < 2) sums[2 * t.warp + t.lane] = sum;
    block_barrier();
    sum = t.lane < 2 * t.warps ? sums[t.lane] : 0.0f;
    UNROLL for (u32 mask = 2; mask < 16; mask *= 2) sum += shuffle_xor(sum, mask);
    const float limit =
        shuffle(sum, 0) * quick_inverse(max32(shuffle(sum, 1), 1.0f)) + float(OUTLIER_MARGIN);

    NO_UNROLL for (u32 step = t.warp; step < steps; step += t.warps) {
        const Floats<8> values = load_input(args, xs, start, step * INT8_STEP + 8 * t.lane);
        const u32 largest = largest_in_run(values);
        const bool marked = float(largest) > limit;
        const u32 marks = __reduce_or_sync(~0u, marked ? 1u << t.lane / 4 : 0);
        u8* record = prepared + row * args.stride + u64(2 * step) * RECORD_BYTES;
        Floats<8> residual = store_record(record, t.lane, values, largest, marks);
        if (marks == 0) continue;
        UNROLL for (int i = 0; i < 8; i++) residual.at[i] = marked ? residual.at[i] : 0.0f;
        store_record(record + RECORD_BYTES, t.lane, residual, largest_in_run(residual), 0);
    }
}

#endif
