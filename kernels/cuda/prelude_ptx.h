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
FN u32 pack_bf16(float low, float high) {
    return float_to_bf16(low) | u32(float_to_bf16(high)) << 16;
}
#endif

#if __CUDA_ARCH__ >= 900
// The blocks of a cluster run together. Each thread calls `enter_cluster`, then `cluster_entered`
// before it stores to another block's shared memory, and `cluster_barrier` before it reads or ends.
#define HAS_CLUSTERS 1

FN void enter_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
FN void cluster_entered() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
FN void cluster_barrier() {
    asm volatile("barrier.cluster.arrive.aligned;\n\tbarrier.cluster.wait.aligned;" ::: "memory");
}

// Stores two floats where `place` would be in the cluster's block `rank`.
FN void store_in_block(u32 rank, void* place, float first, float second) {
    asm volatile(
        "{\n\t.reg .b32 remote;\n\tmapa.shared::cluster.u32 remote, %0, %1;\n\t"
        "st.shared::cluster.v2.f32 [remote], {%2, %3};\n\t}" ::"r"(
            (u32)__cvta_generic_to_shared(place)),
        "r"(rank), "f"(first), "f"(second)
        : "memory");
}
#endif
