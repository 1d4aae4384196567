// The block decoders. Every quantised format comes out in one shape, a `Run`, so a kernel is
// written once and switches on the format at run time.

// The runs in the longest block. A `read` gets its run's number modulo this.
enum : u32 { MOST_RUNS = 8 };

// Stands for one format, to choose among overloads.
template <u32 FORMAT> struct Tag {
    static_assert(MOST_RUNS * RUN_LEN % block_len(FORMAT) == 0, "MOST_RUNS are whole blocks");
    static_assert(group_len(FORMAT) % (RUN_LEN / 2) == 0, "a `Run` has one scale for each half");
    static_assert(max_code(FORMAT) <= 127, "a `Run` holds signed bytes");
    enum : u32 { ZERO = zero_code(FORMAT) };
};

// The steps that the formats share, then a `read` for each. Offsets are those of GGUF's blocks.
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

    // As `nibbles`, through a lookup table.
    FN void table_nibbles(u32 offset, CONSTANT i8 (&levels)[16]) {
        UNROLL for (int w = 0; w < W; w++) {
            Words<R> bits = row_words<R>(block, offset + 4 * (word + w), row);
            UNROLL for (int r = 0; r < R; r++) {
                const Words<2> values = look_up_nibbles(bits.at[r], levels);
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
        UNROLL for (int r = 0; r < R; r++) {
            set_both(r, f16_to_float(d.at[r]), -zero * f16_to_float(d.at[r]));
        }
    }

    FN void scale_and_offset() {
        Words<R> d = row_shorts<R>(block, 0, row), m = row_shorts<R>(block, 2, row);
        UNROLL for (int r = 0; r < R; r++) {
            set_both(r, f16_to_float(d.at[r]), f16_to_float(m.at[r]));
        }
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
                set_half(h, r, scale, -float(Tag<Q3K>::ZERO) * scale);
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
            set_both(r, f16_to_float(d.at[r]) * float(scale),
                     -f16_to_float(m.at[r]) * float(minimum));
        }
    }

    FN void q6k_scales(u32 run) {
        Words<R> d = row_shorts<R>(block, 208, row);
        Words<R> packed = row_words<R>(block, 192 + 4 * (run / 2), row);
        UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int r = 0; r < R; r++) {
                float scale =
                    f16_to_float(d.at[r]) * code_value(packed.at[r] >> (16 * (run % 2)), h);
                set_half(h, r, scale, -float(Tag<Q6K>::ZERO) * scale);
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

    // 2^(e - 128): half the block's scale, because the levels are doubled.
    FN void mxfp4_scale() {
        u32 exponents = row_bytes(block, 0, row);
        UNROLL for (int r = 0; r < R; r++) {
            u32 e = exponents >> (8 * r) & 255;
            set_both(r, bits_to_float(e < 2 ? 0x00200000u << e : (e - 1) << 23), 0.0f);
        }
    }

    FN void read(Tag<Q8_0> format, u32) {
        plane<8, 0>(2, 0);
        centred_scale(format.ZERO);
    }

    FN void read(Tag<Q4_0> format, u32) {
        nibbles(2);
        centred_scale(format.ZERO);
    }

    FN void read(Tag<Q4_1>, u32) {
        nibbles(4);
        scale_and_offset();
    }

    FN void read(Tag<Q5_0> format, u32) {
        nibbles(6);
        fifth_bits(2);
        centred_scale(format.ZERO);
    }

    FN void read(Tag<Q5_1>, u32) {
        nibbles(8);
        fifth_bits(4);
        scale_and_offset();
    }

    FN void read(Tag<Q2K>, u32 run) {
        plane<2, 0>(16 + 32 * (run / 4), 2 * (run % 4));
        q2k_scales(run);
    }

    FN void read(Tag<Q3K>, u32 run) {
        plane<2, 0>(32 + 32 * (run / 4), 2 * (run % 4));
        plane<1, 2>(0, run);
        q3k_scales(run);
    }

    FN void read(Tag<Q4K>, u32 run) {
        plane<4, 0>(16 + 32 * (run / 2), 4 * (run % 2));
        q4k_scales(run);
    }

    FN void read(Tag<Q5K>, u32 run) {
        plane<4, 0>(48 + 32 * (run / 2), 4 * (run % 2));
        plane<1, 4>(16, run);
        q4k_scales(run);
    }

    FN void read(Tag<Q6K>, u32 run) {
        plane<4, 0>(64 * (run / 4) + 32 * (run % 2), 4 * (run / 2 % 2));
        plane<2, 4>(128 + 32 * (run / 4), 2 * (run % 4));
        q6k_scales(run);
    }

    FN void read(Tag<IQ4NL> format, u32) {
        table_nibbles(2, IQ4NL_LEVELS);
        centred_scale(format.ZERO);
    }

    FN void read(Tag<IQ4XS>, u32 run) {
        table_nibbles(8 + 16 * run, IQ4XS_LEVELS);
        iq4xs_scales(run);
    }

    FN void read(Tag<MXFP4>, u32) {
        table_nibbles(1, MXFP4_LEVELS);
        mxfp4_scale();
    }

    // Each half has its own eight bytes, whose low nibbles come first, and its own scale.
    FN void read(Tag<NVFP4>, u32 run) {
        run %= 2;
        const Words<R> scales = row_shorts<R>(block, 2 * run, row);
        UNROLL for (int h = 0; h < 2; h++) {
            UNROLL for (int w = 0; w < W; w++) {
                const u32 own = word + w;
                Words<R> bits = row_words<R>(block, 4 + 16 * run + 8 * h + 4 * (own % 2), row);
                UNROLL for (int r = 0; r < R; r++) {
                    const Words<2> values = look_up_nibbles(bits.at[r], NVFP4_LEVELS);
                    out.codes[h][w][r] = own < 2 ? values.at[0] : values.at[1];
                }
            }
            UNROLL for (int r = 0; r < R; r++) {
                set_half(h, r, 128.0f * float8_value(scales.at[r], h), 0.0f);
            }
        }
    }

#define READ_GRID(FORMAT)                                                                    \
    FN void read(Tag<FORMAT>, u32 run) {                                                     \
        out = grid_run<FORMAT, R, W>(block, run, row, word, FORMAT##_GRID, FORMAT##_LEVELS); \
    }
    EACH_GRID(READ_GRID)
#undef READ_GRID
};

// Words `word..word + W` of each half of run `index`, for rows `row..row + R` of `panel`.
// `R` is 2 or 4 and divides `row`. `block_bytes` is the size of one row's block. The format is no
// grouped one.
template <int R, int W>
FN Run<R, W> decode(u32 format, u32 block_bytes, const DEVICE u8* panel, u32 index, u32 row,
                    u32 word) {
    const u32 run = index % MOST_RUNS;
    Decoder<R, W> d;
    d.block = find_block(format, block_bytes, panel, index);
    d.row = row;
    d.word = word;
#define READ(FORMAT)                \
    case FORMAT:                    \
        d.read(Tag<FORMAT>(), run); \
        break;
#define READ_LAST(FORMAT) \
    default:              \
        d.read(Tag<FORMAT>(), run);
    // A format without a `read` does not compile.
    switch (format) { EACH_UNGROUPED(READ, READ_LAST) }
#undef READ
#undef READ_LAST
    return d.out;
}

// The same for any quantised format, for the kernels that multiply in floats.
template <int R, int W>
FN Run<R, W> decode_any(u32 format, u32 block_bytes, const DEVICE u8* panel, u32 index, u32 row,
                        u32 word) {
    if (is_float8(format)) return decode_float8<R, W>(format, block_bytes, panel, index, row, word);
    if (is_grouped(format))
        return decode_integers<R, W>(format, block_bytes, panel, index, row, word);
    return decode<R, W>(format, block_bytes, panel, index, row, word);
}
