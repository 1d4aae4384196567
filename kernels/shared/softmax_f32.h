// The arithmetic and the elements of a softmax in F32, F16 or BF16. cuda/softmax_f64.h defines the
// same names for F64.

typedef float Real;

FN Real real_max(Real a, Real b) { return max32(a, b); }
FN Real real_min(Real a, Real b) { return min32(a, b); }
FN Real real_exp(Real x) { return quick_exp(x); }
FN Real real_log(Real x) { return log32(x); }
FN Real real_tanh(Real x) { return tanh32(x); }
FN Real real_product(Real a, Real b) { return mul_rounded(a, b); }

// The host passes an option in this type's own bits.
FN Real real_from_bits(u64 bits) { return bits_to_float((u32)bits); }
FN Real load_real(const DEVICE u8* buffer, u32 dtype, u64 index) {
    return load_float(buffer, dtype, index);
}

#if VARIANT_f32
typedef u32 Element;
FN Real to_real(Element bits) { return bits_to_float(bits); }
FN Element to_element(Real value) { return float_to_bits(value); }
#elif VARIANT_f16
typedef u16 Element;
FN Real to_real(Element bits) { return f16_to_float(bits); }
FN Element to_element(Real value) { return float_to_f16(value); }
#else
typedef u16 Element;
FN Real to_real(Element bits) { return bf16_to_float(bits); }
FN Element to_element(Real value) { return float_to_bf16(value); }
#endif

// Element `i` of 16 bytes. `put` needs it to be zero so far.
FN Element get(const PRIVATE u32* words, u32 i) {
    return (Element)(words[i * sizeof(Element) / 4] >> i * sizeof(Element) % 4 * 8);
}
FN void put(PRIVATE u32* words, u32 i, Element bits) {
    words[i * sizeof(Element) / 4] |= (u32)bits << i * sizeof(Element) % 4 * 8;
}

FN uint4 pack(const PRIVATE Real* values) {
#if VARIANT_f32
    return make_uint4(to_element(values[0]), to_element(values[1]), to_element(values[2]),
                      to_element(values[3]));
#else
    u32 words[4];
    UNROLL for (u32 i = 0; i < 4; i++) {
        words[i] = JOIN(pack_, VARIANT)(values[2 * i], values[2 * i + 1]);
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
#endif
}
