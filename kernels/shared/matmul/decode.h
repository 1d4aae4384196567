// The block decoders. Every quantised format comes out in one shape, a `Run`, so a kernel is
// written once and switches on the format at run time.
//
// Weights lie in panels of 16 rows: the unit (byte, f16 or word) at offset `o` of a GGUF block
// of row `r` is at `16 * o + r * sizeof(unit)` of the panel's block. One load therefore gives the
// same four bytes of up to four adjacent rows.

// In the order of `Format`'s variants.
enum : u32 {
    F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, IQ4NL, IQ4XS, MXFP4, FORMATS
};
enum : u32 { PANEL_ROWS = 16, RUN_LEN = 32 };

// Part of 32 adjacent weights of `R` adjacent rows. A run has two halves of four words, and a
// word holds four signed 8-bit codes; `W` words of each half are here. A weight is
// `scale * code + offset`, with the scale and the offset of its half.
template <int R, int W> struct Run {
    u32 codes[2][W][R];
    float scale[2][R], offset[2][R];
};

// Whether a block is eight runs, and not one.
FN constexpr bool has_long_blocks(u32 format) { return (format >= Q2K && format <= Q6K) || format == IQ4XS; }

// Whether the two halves of a run can differ in scale.
FN bool has_split_scales(u32 format) { return format == Q2K || format == Q3K || format == Q6K; }

// Whether a code can be negative.
FN bool has_signed_codes(u32 format) { return format == Q8_0 || format == IQ4NL || format == IQ4XS || format == MXFP4; }

FN float code_value(u32 codes, int byte) { return float(i32(codes << (24 - 8 * byte)) >> 24); }

// The values of IQ4's 16 codes, then twice those of MXFP4's, for the low and the high nibbles.
#ifdef DIALECT_CUDA
FN Words<2> look_up_nibbles(u32 bits, bool mxfp4) {
    const u32 a = mxfp4 ? 0x03020100u : 0xbfad9881u, b = mxfp4 ? 0x0c080604u : 0xf6eaddcfu;
    const u32 c = mxfp4 ? 0xfdfeff00u : 0x26190d01u, d = mxfp4 ? 0xf4f8fafcu : 0x71594535u;
    u32 values[2];
    UNROLL for (int h = 0; h < 2; h++) {
        // A permute picks among eight bytes; a code's top bit then picks between two permutes.
        const u32 codes = bits >> (16 * h), within = codes & 0x7777u;
        values[h] = __byte_perm(__byte_perm(a, b, within), __byte_perm(c, d, within),
                            0x3210u | (codes >> 1 & 0x4444u));
    }
    return {{__byte_perm(values[0], values[1], 0x6420u), __byte_perm(values[0], values[1], 0x7531u)}};
}
#else
TABLE i8 NIBBLE_GRIDS[32] = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
    0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,
};

FN Words<2> look_up_nibbles(u32 bits, bool mxfp4) {
    const u32 grid = mxfp4 ? 16 : 0;
    Words<2> values = {{0, 0}};
    UNROLL for (int i = 0; i < 8; i++) {
        values.at[i % 2] |= u32(u8(NIBBLE_GRIDS[grid + (bits >> (4 * i) & 15)])) << (8 * (i / 2));
    }
    return values;
}
#endif

template <int R> FN Words<R> row_words(const DEVICE u8* block, u32 offset, u32 row) {
    return *(const DEVICE Words<R>*)(block + PANEL_ROWS * offset + 4 * row);
}

// One 16-bit field of each row, zero-extended.
template <int R> FN Words<R> row_shorts(const DEVICE u8* block, u32 offset, u32 row) {
    Words<R / 2> pairs = *(const DEVICE Words<R / 2>*)(block + PANEL_ROWS * offset + 2 * row);
    Words<R> fields;
    UNROLL for (int r = 0; r < R; r++) fields.at[r] = pairs.at[r / 2] >> (16 * (r % 2)) & 0xffffu;
    return fields;
}

// The steps that the formats share. Offsets are those of GGUF's blocks.
template <int R, int W> struct Decoder {
    const DEVICE u8* block;
    u32 row, word;
    Run<R, W> out;

    // Both halves from 16 bytes: the first in the low nibbles, the second in the high ones.
    FN void nibbles(u32 offset) {
        UNROLL for (int w = 0; w < W; w++) {
            Words<R> bits = row_words<R>(block, offset + 4 * (word + w), row);
            UNROLL for (int r = 0; r < R; r++) {
                out.codes[0][w][r] = bits.at[r] & 0x0f0f0f0fu;
                out.codes[1][w][r] = bits.at[r] >> 4 & 0x0f0f0f0fu;
            }
        }
    }

    // As `nibbles`, through IQ4's grid or twice MXFP4's.
    FN void grid_nibbles(u32 offset, bool mxfp4) {
        UNROLL for (int w = 0; w < W; w++) {
            Words<R> bits = row_words<R>(block, offset + 4 * (word + w), row);
            UNROLL for (int r = 0; r < R; r++) {
                const Words<2> values = look_up_nibbles(bits.at[r], mxfp4);
                out.codes[0][w][r] = values.at[0];
                out.codes[1][w][r] = values.at[1];
            }
        }
    }

    // Bits `shift..shift + BITS` of each of 32 bytes become bits `PLACE..` of the codes.
    template <int BITS, int PLACE> FN void plane(u32 offset, u32 shift) {
        // From here on the loads' offsets are constants.
        const DEVICE u8* first = block + (PANEL_ROWS * (offset + 4 * word) + 4 * row);
        UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int w = 0; w < W; w++) {
                Words<R> bits = row_words<R>(first, 16 * h + 4 * w, 0);
                UNROLL for (int r = 0; r < R; r++) {
                    u32 part = (bits.at[r] >> shift & ((1u << BITS) - 1) * 0x01010101u) << PLACE;
                    out.codes[h][w][r] = PLACE == 0 ? part : out.codes[h][w][r] | part;
                }
            }
        }
    }

    // Q5_0's and Q5_1's word of fifth bits, which a panel keeps at bit `w` of byte `b` for weight
    // `4 * w + b`.
    FN void fifth_bits(u32 offset) {
        Words<R> bits = row_words<R>(block, offset, row);
        UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int w = 0; w < W; w++) {
                UNROLL for (int r = 0; r < R; r++) {
                    out.codes[h][w][r] |= (bits.at[r] >> (4 * h + word + w) & 0x01010101u) << 4;
                }
            }
        }
    }

    FN void set_half(int h, int r, float scale, float offset) {
        out.scale[h][r] = scale;
        out.offset[h][r] = offset;
    }

    FN void set_both(int r, float scale, float offset) {
        set_half(0, r, scale, offset);
        set_half(1, r, scale, offset);
    }

    // A leading f16 scale, for codes whose zero is `zero`.
    FN void centred_scale(float zero) {
        Words<R> d = row_shorts<R>(block, 0, row);
        UNROLL for (int r = 0; r < R; r++) set_both(r, f16_to_float(d.at[r]), -zero * f16_to_float(d.at[r]));
    }

    FN void scale_and_offset() {
        Words<R> d = row_shorts<R>(block, 0, row), m = row_shorts<R>(block, 2, row);
        UNROLL for (int r = 0; r < R; r++) set_both(r, f16_to_float(d.at[r]), f16_to_float(m.at[r]));
    }

    FN void q2k_scales(u32 run) {
        Words<R> d = row_shorts<R>(block, 80, row), m = row_shorts<R>(block, 82, row);
        Words<R> packed = row_words<R>(block, 4 * (run / 2), row);
        UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int r = 0; r < R; r++) {
                u32 both = packed.at[r] >> (16 * (run % 2) + 8 * h);
                set_half(h, r, f16_to_float(d.at[r]) * float(both & 15),
                         -f16_to_float(m.at[r]) * float(both >> 4 & 15));
            }
        }
    }

    FN void q3k_scales(u32 run) {
        Words<R> d = row_shorts<R>(block, 108, row);
        Words<R> low = row_words<R>(block, 96 + 4 * (run / 2 % 2), row);
        Words<R> high = row_words<R>(block, 104, row);
        UNROLL for (int h = 0; h < 2; h++) {
            u32 byte = 16 * (run % 2) + 8 * h;
            UNROLL for (int r = 0; r < R; r++) {
                u32 six = (low.at[r] >> (byte + 4 * (run / 4)) & 15) |
                          (high.at[r] >> (byte + 2 * (run / 2)) & 3) << 4;
                float scale = f16_to_float(d.at[r]) * float(i32(six) - 32);
                set_half(h, r, scale, -4.0f * scale);
            }
        }
    }

    // Q4_K's and Q5_K's 6-bit scales and minima. The last four runs keep their low bits in the
    // third word, and their top bits above those of the first four.
    FN void q4k_scales(u32 run) {
        Words<R> d = row_shorts<R>(block, 0, row), m = row_shorts<R>(block, 2, row);
        Words<R> scales = row_words<R>(block, 4, row), minima = row_words<R>(block, 8, row);
        Words<R> low = row_words<R>(block, 12, row);
        u32 byte = 8 * (run % 4);
        UNROLL for (int r = 0; r < R; r++) {
            u32 a = scales.at[r] >> byte, b = minima.at[r] >> byte, c = low.at[r] >> byte;
            u32 scale = run < 4 ? a & 63 : (c & 15) | (a >> 2 & 48);
            u32 minimum = run < 4 ? b & 63 : (c >> 4 & 15) | (b >> 2 & 48);
            set_both(r, f16_to_float(d.at[r]) * float(scale), -f16_to_float(m.at[r]) * float(minimum));
        }
    }

    FN void q6k_scales(u32 run) {
        Words<R> d = row_shorts<R>(block, 208, row);
        Words<R> packed = row_words<R>(block, 192 + 4 * (run / 2), row);
        UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int r = 0; r < R; r++) {
                float scale = f16_to_float(d.at[r]) * code_value(packed.at[r] >> (16 * (run % 2)), h);
                set_half(h, r, scale, -32.0f * scale);
            }
        }
    }

    FN void iq4xs_scales(u32 run) {
        Words<R> d = row_shorts<R>(block, 0, row), high = row_shorts<R>(block, 2, row);
        Words<R> low = row_words<R>(block, 4, row);
        UNROLL for (int r = 0; r < R; r++) {
            u32 six = (low.at[r] >> (4 * run) & 15) | (high.at[r] >> (2 * run) & 3) << 4;
            set_both(r, f16_to_float(d.at[r]) * float(i32(six) - 32), 0.0f);
        }
    }

    // 2^(e - 128): half the block's scale, because the grid is doubled.
    FN void mxfp4_scale() {
        u32 exponents = *(const DEVICE u32*)(block + (row & ~3u)) >> (8 * (row % 4));
        UNROLL for (int r = 0; r < R; r++) {
            u32 e = exponents >> (8 * r) & 255;
            set_both(r, bits_to_float(e < 2 ? 0x00200000u << e : (e - 1) << 23), 0.0f);
        }
    }
};

// Words `word..word + W` of each half of run `index`, for rows `row..row + R` of `panel`.
// `R` is 2 or 4 and divides `row`. `block_bytes` is the size of one row's block.
template <int R, int W>
FN Run<R, W> decode(u32 format, u32 block_bytes, const DEVICE u8* panel, u32 index, u32 row,
                      u32 word) {
    u32 run = index % 8;
    Decoder<R, W> d;
    d.block = panel + u64(has_long_blocks(format) ? index / 8 : index) * (PANEL_ROWS * block_bytes);
    d.row = row;
    d.word = word;
    switch (format) {
        case Q8_0:
            d.template plane<8, 0>(2, 0);
            d.centred_scale(0.0f);
            break;
        case Q4_0:
            d.nibbles(2);
            d.centred_scale(8.0f);
            break;
        case Q4_1:
            d.nibbles(4);
            d.scale_and_offset();
            break;
        case Q5_0:
            d.nibbles(6);
            d.fifth_bits(2);
            d.centred_scale(16.0f);
            break;
        case Q5_1:
            d.nibbles(8);
            d.fifth_bits(4);
            d.scale_and_offset();
            break;
        case Q2K:
            d.template plane<2, 0>(16 + 32 * (run / 4), 2 * (run % 4));
            d.q2k_scales(run);
            break;
        case Q3K:
            d.template plane<2, 0>(32 + 32 * (run / 4), 2 * (run % 4));
            d.template plane<1, 2>(0, run);
            d.q3k_scales(run);
            break;
        case Q4K:
            d.template plane<4, 0>(16 + 32 * (run / 2), 4 * (run % 2));
            d.q4k_scales(run);
            break;
        case Q5K:
            d.template plane<4, 0>(48 + 32 * (run / 2), 4 * (run % 2));
            d.template plane<1, 4>(16, run);
            d.q4k_scales(run);
            break;
        case Q6K:
            d.template plane<4, 0>(64 * (run / 4) + 32 * (run % 2), 4 * (run / 2 % 2));
            d.template plane<2, 4>(128 + 32 * (run / 4), 2 * (run % 4));
            d.q6k_scales(run);
            break;
        case IQ4NL:
            d.grid_nibbles(2, false);
            d.centred_scale(0.0f);
            break;
        case IQ4XS:
            d.grid_nibbles(8 + 16 * run, false);
            d.iq4xs_scales(run);
            break;
        default:
            d.grid_nibbles(1, true);
            d.mxfp4_scale();
    }
    return d.out;
}
