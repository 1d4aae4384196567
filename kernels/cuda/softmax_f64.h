// The arithmetic and the elements of a softmax in F64. shared/softmax_f32.h documents each name.

typedef double Real;
typedef u64 Element;

FN Real real_max(Real a, Real b) { return fmax(a, b); }
FN Real real_min(Real a, Real b) { return fmin(a, b); }
FN Real real_exp(Real x) { return exp(x); }
FN Real real_log(Real x) { return log(x); }
FN Real real_tanh(Real x) { return tanh(x); }
FN Real real_product(Real a, Real b) { return __dmul_rn(a, b); }

FN Real real_from_bits(u64 bits) { return __longlong_as_double((i64)bits); }
FN Real load_real(const u8* buffer, u32 dtype, u64 index) {
    return dtype == DTYPE_F64 ? ((const double*)buffer)[index]
                              : (Real)load_float(buffer, dtype, index);
}

FN Real to_real(Element bits) { return real_from_bits(bits); }
FN Element to_element(Real value) { return (u64)__double_as_longlong(value); }

FN Element get(const u32* words, u32 i) { return (u64)words[2 * i + 1] << 32 | words[2 * i]; }
FN void put(u32* words, u32 i, Element bits) {
    words[2 * i] = (u32)bits, words[2 * i + 1] = (u32)(bits >> 32);
}

FN uint4 pack(const Real* values) {
    const Element low = to_element(values[0]), high = to_element(values[1]);
    return make_uint4((u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32));
}
