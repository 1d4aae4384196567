// The decoder of the IQ1, IQ2 and IQ3 formats. It follows their `Grid`, whose terms are explained
// in src/format/description.rs.

template <u32 FIRST, u32 RUN, u32 PAIR, u32 ITEM, u32 BITS> struct Bits {
    enum : u32 { WIDTH = BITS };

    FN u32 place_of(u32 run, u32 item) const {
        return FIRST + run / 2 * PAIR + run % 2 * RUN + item * ITEM;
    }

    // Item `item` of a run of each row.
    template <int R> FN Words<R> read(const DEVICE u8* words, u32 run, u32 item, u32 row) const {
        Words<R> items = {};
        if (BITS == 0) return items;
        const u32 place = place_of(run, item);
        items = row_words<R>(words, 4 * (place / 32), row);
        UNROLL for (int r = 0; r < R; r++) {
            items.at[r] = items.at[r] >> (place % 32) & u32((u64(1) << BITS) - 1);
        }
        return items;
    }
};

template <u32 FORMAT, int R>
FN Words<R> grid_entries(const DEVICE u8* words, u32 run, u32 item, u32 row, CONSTANT u32* grid) {
    const u32 low = row_bytes(words, typename Grid<FORMAT>::Low().place_of(run, item) / 8, row);
    const Words<R> high = typename Grid<FORMAT>::High().template read<R>(words, run, item, row);
    Words<R> entries;
    UNROLL for (int r = 0; r < R; r++) entries.at[r] =
        grid[(low >> (8 * r) & 255) | high.at[r] << 8];
    return entries;
}

// The bits of each row's f16 scale. IQ1_M has them in the top nibbles of its last four halves.
template <u32 FORMAT, int R> FN Words<R> grid_scales(const DEVICE u8* block, u32 row) {
    if (FORMAT != IQ1M) return row_shorts<R>(block, 0, row);
    const Words<R> first = row_words<R>(block, 48, row), second = row_words<R>(block, 52, row);
    Words<R> bits;
    UNROLL for (int r = 0; r < R; r++) {
        const u32 nibbles = (first.at[r] >> 12 & 0x000f000fu) | (second.at[r] >> 4 & 0x0f000f00u);
        bits.at[r] = (nibbles | nibbles >> 12) & 0xffffu;
    }
    return bits;
}

template <u32 FORMAT, int R, int W>
FN Run<R, W> grid_run(const DEVICE u8* block, u32 run, u32 row, u32 word, CONSTANT u32* grid,
                      CONSTANT i8 (&levels)[16]) {
    typedef Grid<FORMAT> G;
    const DEVICE u8* words = block + (FORMAT == IQ1M ? 0 : 2 * PANEL_ROWS);
    const Words<R> scales = grid_scales<FORMAT, R>(block, row);
    Words<R> signs = typename G::Signs().template read<R>(words, run, 0, row);
    UNROLL for (int r = 0; r < R; r++) {
        if (G::Signs::WIDTH == 28) signs.at[r] ^= signs.at[r] << 4;
    }
    Run<R, W> out;
    UNROLL for (int h = 0; h < 2; h++) {
        UNROLL for (int w = 0; w < W; w++) {
            // Two words have eight weights, the second in the high nibbles.
            const u32 own = 4 * h + word + w, eight = own / 2;
            const Words<R> entries =
                grid_entries<FORMAT, R>(words, run, G::ENTRY_LEN == 8 ? eight : own, row, grid);
            const Words<R> lowered = typename G::Lowered().template read<R>(words, run, eight, row);
            UNROLL for (int r = 0; r < R; r++) {
                u32 codes = entries.at[r] << (G::ENTRY_LEN == 8 ? 0 : 4 * (own % 2));
                codes |= signs.at[r] << (3 - eight) & 0x88888888u;
                if (G::Lowered::WIDTH != 0) codes |= (lowered.at[r] - 1) & 0x11111111u;
                const Words<2> values = look_up_nibbles(codes, levels);
                out.codes[h][w][r] = own % 2 == 0 ? values.at[0] : values.at[1];
            }
        }
        const Words<R> steps = typename G::Scales().template read<R>(words, run, h, row);
        UNROLL for (int r = 0; r < R; r++) {
            out.scale[h][r] =
                f16_to_float(scales.at[r]) * (float(2 * steps.at[r] + 1) * (1.0f / G::UNITS));
            out.offset[h][r] = 0.0f;
        }
    }
    return out;
}
