// The decoder of the grouped formats, whose block is any scale, any zero point or bias, and then
// plain codes. They share this code, and differ by tests that a whole launch answers alike.

// The scale or the bias at `offset` of each row.
template <int R> FN Floats<R> row_numbers(u32 format, const DEVICE u8* block, u32 offset, u32 row) {
    Floats<R> numbers;
    if (scale_bytes(format) == 4) {
        const Words<R> bits = row_words<R>(block, offset, row);
        UNROLL for (int r = 0; r < R; r++) numbers.at[r] = bits_to_float(bits.at[r]);
    } else {
        const Words<R> bits = row_shorts<R>(block, offset, row);
        UNROLL for (int r = 0; r < R; r++) {
            numbers.at[r] =
                has_bf16_scales(format) ? bf16_to_float(bits.at[r]) : f16_to_float(bits.at[r]);
        }
    }
    return numbers;
}

// As `decode`, for E4M3 codes, which a panel keeps in twos.
template <int R, int W>
FN Run<R, W> decode_float8(u32 format, u32 block_bytes, const DEVICE u8* panel, u32 index, u32 row,
                           u32 word) {
    const DEVICE u8* block = find_block(format, block_bytes, panel, index);
    const u32 first = scale_bytes(format) + RUN_LEN * run_in_block(format, index) + 4 * word;
    Words<R> scales = {};
    if (scale_bytes(format) != 0) scales = row_words<R>(block, 0, row);
    Run<R, W> out;
    UNROLL for (int h = 0; h < 2; h++) {
        UNROLL for (int w = 0; w < W; w++) {
            const Words<R> low = row_shorts<R>(block, first + 16 * h + 4 * w, row);
            const Words<R> high = row_shorts<R>(block, first + 16 * h + 4 * w + 2, row);
            UNROLL for (int r = 0; r < R; r++) out.codes[h][w][r] = low.at[r] | high.at[r] << 16;
        }
        UNROLL for (int r = 0; r < R; r++) {
            out.scale[h][r] = 256.0f * (scale_bytes(format) != 0 ? bits_to_float(scales.at[r]) : 1);
            out.offset[h][r] = 0.0f;
        }
    }
    return out;
}

// As `decode`, for integer codes. Those of 8 bits are lowered by 128, to be signed.
template <int R, int W>
FN Run<R, W> decode_integers(u32 format, u32 block_bytes, const DEVICE u8* panel, u32 index,
                             u32 row, u32 word) {
    const DEVICE u8* block = find_block(format, block_bytes, panel, index);
    const bool is_wide = max_code(format) > 15;
    const u32 size = scale_bytes(format), header = size + (has_zero_point(format) ? 1 : size);
    const u32 first = header + (is_wide ? 32 : 16) * run_in_block(format, index) + 4 * word;
    Run<R, W> out;
    UNROLL for (int w = 0; w < W; w++) {
        const Words<R> low = row_words<R>(block, first + 4 * w, row);
        Words<R> high = low;
        if (is_wide) high = row_words<R>(block, first + 16 + 4 * w, row);
        UNROLL for (int r = 0; r < R; r++) {
            out.codes[0][w][r] = is_wide ? low.at[r] ^ 0x80808080u : low.at[r] & 0x0f0f0f0fu;
            out.codes[1][w][r] = is_wide ? high.at[r] ^ 0x80808080u : high.at[r] >> 4 & 0x0f0f0f0fu;
        }
    }
    const Floats<R> scales = row_numbers<R>(format, block, 0, row);
    Floats<R> biases = {};
    u32 zeros = 0;
    if (has_zero_point(format)) zeros = row_bytes(block, size, row);
    else biases = row_numbers<R>(format, block, size, row);
    UNROLL for (int r = 0; r < R; r++) {
        const float shift = float((is_wide ? 128 : 0) - i32(zeros >> (8 * r) & 255));
        out.scale[0][r] = out.scale[1][r] = scales.at[r];
        out.offset[0][r] = out.offset[1][r] = fma32(shift, scales.at[r], biases.at[r]);
    }
    return out;
}
