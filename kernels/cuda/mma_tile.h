// What the tensor-core tiles share. Weights are the instructions' 16-row operand and pairs their
// 8-column one, so that an expert with few pairs wastes little.

enum : u32 { MMA_WIDTH = 128 };

// Where 16-byte chunk `chunk` of staged row `row` lies, for rows of a multiple of 128 bytes. The
// same chunk of eight adjacent rows covers every bank once.
FN u32 swizzled(u32 row, u32 row_bytes, u32 chunk) {
    return row * row_bytes + 16 * (chunk ^ row % 8);
}

// The row that a lane names to load 32 bytes of 16 pairs, from chunk `chunk` on, as two operands.
FN u32 pairs_operand(u32 first_pair, u32 row_bytes, u32 chunk, u32 lane) {
    return swizzled(first_pair + lane / 16 * 8 + lane % 8, row_bytes, chunk + lane / 8 % 2);
}

// Rewrites the first `used` input rows of each token for the tensor cores, `stride` bytes apart.
struct PrepareArgs {
    Inputs xs;
    u64 stride, factor_offset;
    u32 rows, used, k, unused;
};

FN Floats<8> load_input(const PrepareArgs& args, const u8* xs, u64 start, u32 column) {
    return load_eight(xs, args.xs.rows.dtype, start, args.xs.rows.step, column, args.k);
}
