// A few adjacent values of a row: how they are read, written, and rounded to integers.

// `N` words that move in one access.
template <int N> struct alignas(4 * N) Words {
    u32 at[N];
};

template <int N> struct Floats {
    float at[N];
};

FN Floats<8> widen(Words<4> bits, bool f16) {
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) {
        const u16 entry = u16(bits.at[i / 2] >> (16 * (i % 2)));
        values.at[i] = f16 ? f16_to_float(entry) : bf16_to_float(entry);
    }
    return values;
}

FN Floats<8> join(Words<4> first, Words<4> second) {
    Floats<8> values;
    UNROLL for (int i = 0; i < 4; i++) {
        values.at[i] = bits_to_float(first.at[i]);
        values.at[4 + i] = bits_to_float(second.at[i]);
    }
    return values;
}

// Entries `column..column + 8` of a row of `len` that starts at element `start`; zeros past its
// end.
FN Floats<8> load_eight(const DEVICE u8* buffer, u32 dtype, u64 start, u64 step, u32 column,
                        u32 len) {
    const bool single = dtype == DTYPE_F32;
    const u32 size = single ? 4 : 2;
    const u64 offset = (start + column * step) * size;
    if (step == 1 && offset % 16 == 0 && column + 8 <= len) {
        const DEVICE Words<4>* words = (const DEVICE Words<4>*)(buffer + offset);
        return single ? join(words[0], words[1]) : widen(words[0], dtype == DTYPE_F16);
    }
    Floats<8> values;
    UNROLL for (int i = 0; i < 8; i++) {
        values.at[i] = 0.0f;
        if (column + i >= len) continue;
        const DEVICE u8* entry = buffer + offset + i * step * size;
        if (single) values.at[i] = *(const DEVICE float*)entry;
        else if (dtype == DTYPE_F16) values.at[i] = f16_to_float(*(const DEVICE u16*)entry);
        else values.at[i] = bf16_to_float(*(const DEVICE u16*)entry);
    }
    return values;
}

// The first `count` of two or four values, or all of them, from element `index` on.
template <int N>
FN void store_adjacent(DEVICE u8* buffer, u32 dtype, u64 index, Floats<N> values, u32 count) {
    if (index % N != 0 || count < N) {
        UNROLL for (int i = 0; i < N; i++) {
            if (u32(i) < count) store_float(buffer, dtype, index + i, values.at[i]);
        }
    } else if (dtype == DTYPE_F32) {
        Words<N> words;
        UNROLL for (int i = 0; i < N; i++) words.at[i] = float_to_bits(values.at[i]);
        *(DEVICE Words<N>*)(buffer + 4 * index) = words;
    } else {
        Words<N / 2> words;
        UNROLL for (int i = 0; i < N; i += 2) {
            words.at[i / 2] = dtype == DTYPE_F16 ? pack_f16(values.at[i], values.at[i + 1])
                                                 : pack_bf16(values.at[i], values.at[i + 1]);
        }
        *(DEVICE Words<N / 2>*)(buffer + 2 * index) = words;
    }
}

// As an integer, a NaN is larger than any number.
FN u32 magnitude_bits(float value) { return float_to_bits(value) & 0x7fffffffu; }

FN u32 largest_bits(Floats<8> values, u32 largest) {
    UNROLL for (int i = 0; i < 8; i++) largest = greater(largest, magnitude_bits(values.at[i]));
    return largest;
}

// The largest code of `BITS` bits.
template <int BITS> FN float top_code() { return float((1 << (BITS - 1)) - 1); }

// Signed codes of 8 or 16 bits that stand for multiples of `largest / top_code`. They are all zero
// if `largest` is not finite, which makes every product NaN, or if it is too small to invert.
template <int BITS> FN Words<BITS / 4> round_to_codes(Floats<8> values, float largest) {
    const bool usable = largest > (BITS == 8 ? 1e-36f : 1e-34f) && largest < infinity();
    const float inverse = top_code<BITS>() / largest;
    Words<BITS / 4> codes = {};
    UNROLL for (int i = 0; i < 8; i++) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        const u32 code =
            float_to_bits(fma32(values.at[i], inverse, 12582912.0f)) & ((1u << BITS) - 1);
        codes.at[i * BITS / 32] |= code << (i * BITS % 32);
    }
    UNROLL for (int i = 0; i < BITS / 4; i++) codes.at[i] = usable ? codes.at[i] : 0;
    return codes;
}
