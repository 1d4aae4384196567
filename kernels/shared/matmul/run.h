// What the block decoders give, and how they read a panel.
//
// Weights lie in panels of 16 rows: the unit (byte, f16 or word) at offset `o` of a stored block
// of row `r` is at `16 * o + r * sizeof(unit)` of the panel's block. One load therefore gives the
// same four bytes of up to four adjacent rows.
//
// The formats' enum, their properties (`block_len`, `has_split_scales` and so on) and their lookup
// tables come from Rust's table, through src/gpu/format_header.rs.

// Part of 32 adjacent weights of `R` adjacent rows. A run has two halves of four words, and a
// word holds four signed bytes or E4M3 codes; `W` words of each half are here. A weight is
// `scale * level + offset`, with the scale and the offset of its half.
template <int R, int W> struct Run {
    u32 codes[2][W][R];
    float scale[2][R], offset[2][R];
};

FN float code_value(u32 codes, int byte) { return float(i32(codes << (24 - 8 * byte)) >> 24); }

// An E4M3 code's value over 256: its bits are an f16's, less the top bit of the exponent.
FN float float8_value(u32 codes, int byte) {
    return f16_to_float(u16(u32(i32(codes << (24 - 8 * byte)) >> 17) & 0xbf80u));
}

// What a `Run`'s scale multiplies.
FN float level_of(bool is_float8, u32 codes, int byte) {
    return is_float8 ? float8_value(codes, byte) : code_value(codes, byte);
}

// The levels of the low nibbles and of the high ones.
#ifdef DIALECT_CUDA
FN Words<2> look_up_nibbles(u32 bits, CONSTANT i8 (&levels)[16]) {
    // These fold to constants.
    u32 table[4] = {};
    UNROLL for (int i = 0; i < 16; i++) table[i / 4] |= u32(u8(levels[i])) << (8 * (i % 4));
    u32 values[2];
    UNROLL for (int h = 0; h < 2; h++) {
        // A permute picks among eight bytes; a code's top bit then picks between two permutes.
        const u32 codes = bits >> (16 * h), within = codes & 0x7777u;
        values[h] =
            __byte_perm(__byte_perm(table[0], table[1], within),
                        __byte_perm(table[2], table[3], within), 0x3210u | (codes >> 1 & 0x4444u));
    }
    return {
        {__byte_perm(values[0], values[1], 0x6420u), __byte_perm(values[0], values[1], 0x7531u)}};
}
#else
FN Words<2> look_up_nibbles(u32 bits, CONSTANT i8 (&levels)[16]) {
    Words<2> values = {{0, 0}};
    UNROLL for (int i = 0; i < 8; i++) {
        values.at[i % 2] |= u32(u8(levels[bits >> (4 * i) & 15])) << (8 * (i / 2));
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

// One byte of each row, from the lowest byte on.
FN u32 row_bytes(const DEVICE u8* block, u32 offset, u32 row) {
    return *(const DEVICE u32*)(block + PANEL_ROWS * offset + (row & ~3u)) >> (8 * (row % 4));
}

// The block of `panel` that has run `index`. `block_bytes` is the size of one row's block.
FN const DEVICE u8* find_block(u32 format, u32 block_bytes, const DEVICE u8* panel, u32 index) {
    return panel + u64(index >> log2_runs(format)) * (PANEL_ROWS * block_bytes);
}

// The place of run `index` in its block.
FN u32 run_in_block(u32 format, u32 index) { return index & ((1u << log2_runs(format)) - 1); }
