// Quantised weights against activations that were rounded to 8 bits, with `dp4a`. Metal lacks that
// instruction.
//
// A call is short, so each instruction that a warp runs adds to its latency. So an activation
// is rounded once for a block or a launch, and each format has its own straight run of code.

// 32 activations. Each half has its own scale, so that a block that gives 16 results can round them.
struct Rounded {
    Words<4> codes[2];
    Words<2> terms[2];  // floats: the half's scale, and the sum of its rounded values
};

FN Words<2> terms_of(u32 largest, i32 sum) {
    const float scale = bits_to_float(largest) * (1.0f / 127.0f);
    return {{float_to_bits(scale), float_to_bits(scale * float(sum))}};
}

// Rounds a row of `len` activations, 16 to a thread.
FN void round_input(Thread t, Vector x, u32 len, Rounded* out) {
    NO_UNROLL for (u32 index = t.index; index < len / 16; index += t.threads) {
        Floats<8> values[2];
        UNROLL for (u32 i = 0; i < 2; i++) values[i] = load_eight(x.buffer, x.dtype, x.start, x.step, 16 * index + 8 * i, len);
        const u32 largest = largest_bits(values[1], largest_bits(values[0], 0));
        const Words<2> low = round_to_bytes(values[0], bits_to_float(largest)), high = round_to_bytes(values[1], bits_to_float(largest));
        const Words<4> codes = {{low.at[0], low.at[1], high.at[0], high.at[1]}};
        i32 sum = 0;
        UNROLL for (int w = 0; w < 4; w++) sum = dp4a(0x01010101u, codes.at[w], sum);
        out[index / 2].codes[index % 2] = codes;
        out[index / 2].terms[index % 2] = terms_of(largest, sum);
    }
}

// Rounds the values of a warp's first 16 lanes, as entries `16 * index` and up. Every lane must call.
FN void round_results(float value, u32 lane, u32 index, Rounded* out) {
    const u32 largest = warp_max_u32(lane < 16 ? magnitude_bits(value) : 0);
    const i32 code = lane < 16 ? i8(round_to_bytes(Floats<8>{{value}}, bits_to_float(largest)).at[0]) : 0;
    const i32 sum = warp_sum(code);
    if (lane < 16) ((i8*)&out[index / 2].codes[index % 2])[lane] = i8(code);
    if (lane == 0) out[index / 2].terms[index % 2] = terms_of(largest, sum);
}

template <u32 FORMAT> FN Floats<4> rounded_piece_of(u32 block_bytes, const u8* panel, u32 row, const Rounded* xs, u32 piece) {
    const Group<4, 4> group = decode<4, 4>(FORMAT, block_bytes, panel, piece, row, 0);
    const Rounded x = xs[piece];
    const float totals[2] = {bits_to_float(x.terms[0].at[1]), bits_to_float(x.terms[1].at[1])};
    Floats<4> sums;
    UNROLL for (int r = 0; r < 4; r++) {
        float halves[2];
        UNROLL for (int h = 0; h < 2; h++) {
            i32 sum = 0;
            UNROLL for (int w = 0; w < 4; w++) sum = dp4a(group.codes[h][w][r], x.codes[h].at[w], sum);
            halves[h] = float(sum) * bits_to_float(x.terms[h].at[0]);
        }
        if (has_split_scales(FORMAT)) {
            sums.at[r] = group.scale[0][r] * halves[0] + group.offset[0][r] * totals[0] +
                         group.scale[1][r] * halves[1] + group.offset[1][r] * totals[1];
        } else {
            sums.at[r] = group.scale[0][r] * (halves[0] + halves[1]) + group.offset[0][r] * (totals[0] + totals[1]);
        }
    }
    return sums;
}

// Rows `row..row + 4` of a panel times one piece, in whichever of formats `FIRST..=LAST` it has.
template <u32 FIRST = Q8_0, u32 LAST = FORMATS - 1>
FN Floats<4> rounded_piece(const DeviceMatrices& m, const u8* panel, u32 row, const Rounded* xs, u32 piece) {
    if constexpr (FIRST == LAST) {
        return rounded_piece_of<FIRST>(m.block_bytes, panel, row, xs, piece);
    } else {
        constexpr u32 MIDDLE = (FIRST + LAST) / 2;
        if (m.format <= MIDDLE) return rounded_piece<FIRST, MIDDLE>(m, panel, row, xs, piece);
        return rounded_piece<MIDDLE + 1, LAST>(m, panel, row, xs, piece);
    }
}
