// Quantised weights against activations that were rounded to 16 bits, with `dp2a`. Metal lacks that
// instruction. Eight bits would round an outlier's neighbours to zero. Sixteen keep them without a
// look at the whole row, which no block that gives 16 results could take.
//
// A call is short, so each instruction that a warp runs adds to its latency. So an activation
// is rounded once for a block or a launch, and each format has its own straight stretch of code.

// 32 activations. Each half has its own scale, so that a block that gives 16 results can round
// them.
struct Rounded {
    Words<4> codes[2][2];
    Words<2> terms[2];  // floats: the half's scale, and the sum of its rounded values
};

// sum + the dot product of eight signed bytes and as many 16-bit codes.
FN i32 dot_eight(u32 low_bytes, u32 high_bytes, Words<4> codes, i32 sum) {
    UNROLL for (int i = 0; i < 4; i += 2) {
        const i32 bytes = i == 0 ? low_bytes : high_bytes;
        sum = __dp2a_hi(i32(codes.at[i + 1]), bytes, __dp2a_lo(i32(codes.at[i]), bytes, sum));
    }
    return sum;
}

FN Words<2> terms_of(u32 largest, i32 sum) {
    const float scale = bits_to_float(largest) * (1.0f / top_code<16>());
    return {{float_to_bits(scale), float_to_bits(scale * float(sum))}};
}

// Rounds a row of `len` activations, 16 to a thread.
FN void round_input(Thread t, Vector x, u32 len, Rounded* out) {
    NO_UNROLL for (u32 index = t.index; index < len / 16; index += t.threads) {
        Floats<8> values[2];
        UNROLL for (u32 i = 0; i < 2; i++) {
            values[i] = load_eight(x.buffer, x.dtype, x.start, x.step, 16 * index + 8 * i, len);
        }
        const u32 largest = largest_bits(values[1], largest_bits(values[0], 0));
        i32 sum = 0;
        UNROLL for (u32 i = 0; i < 2; i++) {
            const Words<4> codes = round_to_codes<16>(values[i], bits_to_float(largest));
            sum = dot_eight(0x01010101u, 0x01010101u, codes, sum);
            out[index / 2].codes[index % 2][i] = codes;
        }
        out[index / 2].terms[index % 2] = terms_of(largest, sum);
    }
}

// Rounds the values of a warp's first 16 lanes, as entries `16 * index` and up. Every lane must
// call.
FN void round_results(float value, u32 lane, u32 index, Rounded* out) {
    const u32 largest = warp_max_u32(lane < 16 ? magnitude_bits(value) : 0);
    const i32 code =
        lane < 16 ? i16(round_to_codes<16>(Floats<8>{{value}}, bits_to_float(largest)).at[0]) : 0;
    const i32 sum = warp_sum(code);
    if (lane < 16) ((i16*)out[index / 2].codes[index % 2])[lane] = i16(code);
    if (lane == 0) out[index / 2].terms[index % 2] = terms_of(largest, sum);
}

template <bool SPLIT> FN Floats<4> rounded_products(const Run<4, 4> run, const Rounded x) {
    const float totals[2] = {bits_to_float(x.terms[0].at[1]), bits_to_float(x.terms[1].at[1])};
    Floats<4> sums;
    UNROLL for (int r = 0; r < 4; r++) {
        float halves[2];
        UNROLL for (int h = 0; h < 2; h++) {
            i32 sum = 0;
            UNROLL for (int i = 0; i < 2; i++) {
                sum = dot_eight(run.codes[h][2 * i][r], run.codes[h][2 * i + 1][r], x.codes[h][i],
                                sum);
            }
            halves[h] = float(sum) * bits_to_float(x.terms[h].at[0]);
        }
        if (SPLIT) {
            sums.at[r] = run.scale[0][r] * halves[0] + run.offset[0][r] * totals[0] +
                         run.scale[1][r] * halves[1] + run.offset[1][r] * totals[1];
        } else {
            sums.at[r] = run.scale[0][r] * (halves[0] + halves[1]) +
                         run.offset[0][r] * (totals[0] + totals[1]);
        }
    }
    return sums;
}

// Rows `row..row + 4` of a panel times one piece, in whichever of formats `FIRST..=LAST` it has.
// The first grouped format stands for them all.
template <u32 FIRST = FIRST_QUANTISED, u32 LAST = FIRST_GROUPED>
FN Floats<4> rounded_piece(const DeviceMatrices& m, const u8* panel, u32 row, const Rounded* xs,
                           u32 piece) {
    if constexpr (FIRST == FIRST_GROUPED) {
        const Run<4, 4> run = decode_integers<4, 4>(m.format, m.block_bytes, panel, piece, row, 0);
        return rounded_products<false>(run, xs[piece]);
    } else if constexpr (FIRST == LAST) {
        const Run<4, 4> run = decode<4, 4>(FIRST, m.block_bytes, panel, piece, row, 0);
        return rounded_products<has_split_scales(FIRST)>(run, xs[piece]);
    } else {
        constexpr u32 MIDDLE = (FIRST + LAST) / 2;
        if (m.format <= MIDDLE) return rounded_piece<FIRST, MIDDLE>(m, panel, row, xs, piece);
        return rounded_piece<MIDDLE + 1, LAST>(m, panel, row, xs, piece);
    }
}
