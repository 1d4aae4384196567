// The names of the prelude that need inline assembly. The emulator has a model of each.

// Within two units in the last place. Subnormal results are flushed to zero.
FN float quick_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FN float quick_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Two rounded values in a word, `low` at the lower address.
#if __CUDA_ARCH__ >= 800
FN u32 pack_f16(float low, float high) {
    u32 word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}

FN u32 pack_bf16(float low, float high) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
}
#else
FN u32 pack_f16(float low, float high) { return float_to_f16(low) | u32(float_to_f16(high)) << 16; }
FN u32 pack_bf16(float low, float high) { return float_to_bf16(low) | u32(float_to_bf16(high)) << 16; }
#endif
