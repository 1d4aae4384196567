// Models of the wrappers in kernels/cuda/prelude_ptx.h.

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0.0f * x : x; }
inline float quick_exp2(float x) { return flushed(__builtin_exp2f(x)); }
inline float quick_inverse(float x) { return flushed(1.0f / x); }

inline u32 pack_f16(float low, float high) { return float_to_f16(low) | u32(float_to_f16(high)) << 16; }
inline u32 pack_bf16(float low, float high) { return float_to_bf16(low) | u32(float_to_bf16(high)) << 16; }

#if __CUDA_ARCH__ >= 900
#define HAS_CLUSTERS 1

inline void enter_cluster() {}
inline void cluster_entered() { emu_cluster_barrier(); }
inline void cluster_barrier() { emu_cluster_barrier(); }

inline void store_in_block(u32 rank, void* place, float first, float second) {
    *(float2*)emu_in_block(rank, place, sizeof(float2)) = make_float2(first, second);
}
#endif
