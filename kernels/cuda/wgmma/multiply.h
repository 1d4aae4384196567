// The multiplying warps' loop over a job's columns. Weights are the instruction's 64-row operand
// and pairs its columns, whose number follows the job's, so that little is spent on padding.

// For each side, eight floats for each 16 pairs.
typedef float Sums[2][JOB_HEIGHT / 2];

template <int N> FN void pin_sums(Sums& sums) {
    UNROLL for (int i = 0; i < N; i++) pin(sums[i % 2][i / 2]);
}

// A step's stages are released when the next step's products have started.
template <int N> FN void multiply_dense(Thread t, u32 steps, Rings& rings, Sums& sums) {
    static_assert(!IS_DENSE || FORMAT == F16 || FORMAT == BF16, "dense weights are one of these");
    Signal *last_weights = nullptr, *last_inputs = nullptr;
    pin_sums<N>(sums);
    NO_UNROLL for (u32 step = 0; step < steps; step++) {
        const u64 weights = describe(rings.weights.await_full() + t.warp / 4 * 128 * ROW_BYTES);
        const u64 inputs = describe(rings.inputs.await_full());
        publish_to_products();
        open_products();
        UNROLL for (u32 chunk = 0; chunk < 8; chunk += 2) {
            UNROLL for (u32 side = 0; side < 2; side++) {
                const u64 rows = weights + side * (64 * ROW_BYTES / 16) + chunk;
                if (FORMAT == F16) Wgmma<N>::f16(sums[side], rows, inputs + chunk);
                else Wgmma<N>::bf16(sums[side], rows, inputs + chunk);
            }
        }
        commit_products();
        await_products<1>();
        if (step > 0 && t.lane == 0) arrive(last_weights), arrive(last_inputs);
        last_weights = rings.weights.free(), last_inputs = rings.inputs.free();
        rings.weights.advance(), rings.inputs.advance();
    }
    await_products<0>();
    pin_sums<N>(sums);
    if (t.lane == 0) arrive(last_weights), arrive(last_inputs);
}

// The weights of bytes `byte` and `byte + 1` of `codes`, as BF16. An integer becomes a float by
// being placed in the mantissa of a power of two.
FN u32 weights_of(u32 codes, u32 byte, float scale, float offset) {
    static_assert(!has_signed_codes(FORMAT) || !has_offsets(FORMAT),
                  "signed codes get no offset here");
    float values[2];
    UNROLL for (u32 i = 0; i < 2; i++) {
        if (is_float8(FORMAT)) {
            values[i] = float8_value(codes, byte + i) * scale;
        } else if (has_signed_codes(FORMAT)) {
            const u32 raised =
                __byte_perm(codes ^ 0x80808080u, 0x47000000u, 0x7404u + 0x10u * (byte + i));
            values[i] = (bits_to_float(raised) - 32896.0f) * scale;
        } else {
            const u32 raised = __byte_perm(codes, 0x43000000u, 0x7044u + 0x100u * (byte + i));
            values[i] = fma32(bits_to_float(raised), scale, fma32(-128.0f, scale, offset));
        }
    }
    return pack_bf16(values[0], values[1]);
}

// Run `index` of two rows of a staged panel, as the operands for its two halves.
FN void decode_operands(u32 (&operands)[2][4], u32 block_bytes, const u8* panel, u32 index, u32 row,
                        u32 lane) {
    UNROLL for (u32 far = 0; far < 2; far++) {
        const Run<2, 1> run =
            decode_any<2, 1>(FORMAT, block_bytes, panel, index, row, lane / 2 % 2 + 2 * far);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const u32 h = i / 2, r = i % 2;
            operands[h][2 * far + r] =
                weights_of(run.codes[h][0][r], 2 * (lane % 2), run.scale[h][r], run.offset[h][r]);
        }
    }
}

// One side's run is decoded into registers while the other side's is multiplied.
template <int N>
FN void multiply_quantised(const TileArgs& args, Thread t, u32 steps, Rings& rings, Sums& sums) {
    const bool fused = args.pass.gating == GATE_FUSED;
    u32 operands[2][2][4];
    Signal* last_inputs = nullptr;
    pin_sums<N>(sums);
    NO_UNROLL for (u32 step = 0; step < steps; step++, rings.weights.advance()) {
        const u8* stage = rings.weights.await_full();
        u64 inputs = 0;
        UNROLL for (u32 turn = 0; turn < 2 * WEIGHT_STEP / RUN_LEN; turn++) {
            const u32 index = turn / 2, side = turn % 2,
                      row = first_row(fused, t.warp, side, t.lane / 4);
            const u32 panel = fused ? 2 * t.warp + side : row / PANEL_ROWS;
            decode_operands(operands[side], args.pass.parts[0].block_bytes,
                            stage + panel * (rings.weights.slot_bytes / 16), index,
                            row % PANEL_ROWS, t.lane);
            UNROLL for (u32 i = 0; i < 8; i++) pin(operands[side][i / 4][i % 4]);
            if (turn % 4 == 0) {
                inputs = describe(rings.inputs.await_full());
                publish_to_products();
            }
            open_products();
            UNROLL for (u32 h = 0; h < 2; h++) {
                Wgmma<N>::bf16(sums[side], operands[side][h], inputs + 4 * (index % 2) + 2 * h);
            }
            commit_products();
            await_products<1>();
            if (turn % 4 == 0) {
                if ((step > 0 || turn > 0) && t.lane == 0) arrive(last_inputs);
                last_inputs = rings.inputs.free();
                rings.inputs.advance();
            }
        }
        release(rings.weights.free(), t.lane);
    }
    await_products<0>();
    pin_sums<N>(sums);
    if (t.lane == 0) arrive(last_inputs);
}

FN void multiply_job(const TileArgs& args, Thread t, const Job& job, Rings& rings, Sums& sums) {
    // The shuffles tell the compiler that the warp does not diverge.
    const u32 steps = shuffle(count_steps(args, job), 0), count = shuffle(job.count, 0);
    if (steps == 0) return;
    if constexpr (IS_DENSE) {
        if (count <= 32) multiply_dense<32>(t, steps, rings, sums);
        else if (count <= 64) multiply_dense<64>(t, steps, rings, sums);
        else if (count <= 96) multiply_dense<96>(t, steps, rings, sums);
        else if (count <= 128) multiply_dense<128>(t, steps, rings, sums);
        else multiply_dense<144>(t, steps, rings, sums);
    } else {
        // Decoding takes as long as some 90 columns do, and each size adds seconds to the build.
        if (count <= 64) multiply_quantised<64>(args, t, steps, rings, sums);
        else multiply_quantised<144>(args, t, steps, rings, sums);
    }
}
