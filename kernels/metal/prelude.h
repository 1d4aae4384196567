// The Metal spelling of what shared device code uses. cuda/prelude.h and cuda/prelude_ptx.h
// document each name.
//
// Metal's library takes hundreds of everyday names, such as `plus` and `divide`, so each use of it
// says `metal::`. Scalar and vector types and `as_type` belong to the language, and are global.

// Before the macros below, which must not reach Apple's headers.
#include <metal_stdlib>
#include <metal_simdgroup_matrix>

#define DIALECT_METAL 1

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;

#define DEVICE device
#define SHARED threadgroup
#define PRIVATE thread
#define CONSTANT constant
#define TABLE constant

#define FN inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")

#define IN(index, type, name) const device type* name [[buffer(index)]]
#define OUT(index, type, name) device type* name [[buffer(index)]]

#define ENTRY_POINT(name, threads, blocks, Args, ...)                \
    [[max_total_threads_per_threadgroup(threads)]] kernel void name( \
        constant Args& args [[buffer(0)]], __VA_ARGS__,              \
        threadgroup uint4* block_memory [[threadgroup(0)]],          \
        uint builtin_lane [[thread_index_in_simdgroup]],             \
        uint builtin_warp [[simdgroup_index_in_threadgroup]],        \
        uint builtin_warps [[simdgroups_per_threadgroup]],           \
        uint3 builtin_block [[threadgroup_position_in_grid]])

#define THIS_THREAD                                                                          \
    make_thread(builtin_lane, builtin_warp, builtin_warps, builtin_block.x, builtin_block.y, \
                builtin_block.z, (threadgroup u8*)block_memory)

FN uint2 make_uint2(u32 x, u32 y) { return uint2(x, y); }
FN uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return uint4(x, y, z, w); }
FN float2 make_float2(float x, float y) { return float2(x, y); }
FN float4 make_float4(float x, float y, float z, float w) { return float4(x, y, z, w); }

FN void block_barrier() {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}
FN void warp_barrier() {
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}

template <class T> FN T shuffle(T value, u32 lane) {
    return metal::simd_shuffle(value, (ushort)lane);
}
template <class T> FN T shuffle_xor(T value, u32 mask) {
    return metal::simd_shuffle_xor(value, (ushort)mask);
}
FN u32 warp_max_u32(u32 value) { return metal::simd_max(value); }

FN u32 float_to_bits(float value) { return as_type<uint>(value); }
FN float bits_to_float(u32 bits) { return as_type<float>(bits); }
FN float f16_to_float(u16 bits) { return (float)as_type<half>(bits); }
FN u16 float_to_f16(float value) { return as_type<ushort>((half)value); }

// In integers, as `bfloat` needs Metal 3.1.
FN u16 float_to_bf16(float value) {
    const u32 bits = float_to_bits(value);
    if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fff;
    return (u16)((bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}

// Metal has no double, but candle can hold F64 tensors there. Rounds to nearest even, and flushes
// what would be subnormal, as Apple's GPUs do.
FN float f64_to_float(u64 bits) {
    const u32 sign = (u32)(bits >> 32) & 0x80000000u;
    const u64 size = bits << 1 >> 1, rebias = (u64)(1023 - 127) << 52;
    if (size > (u64)0x7ff << 52) return bits_to_float(0x7fc00000u);
    if (size < rebias + ((u64)1 << 52)) return bits_to_float(sign);
    const u64 rounded = (size - rebias + 0x0fffffffu + (size >> 29 & 1)) >> 29;
    return bits_to_float(sign | (rounded < 0x7f800000u ? (u32)rounded : 0x7f800000u));
}

FN float max32(float a, float b) { return metal::fmax(a, b); }
FN float min32(float a, float b) { return metal::fmin(a, b); }
FN float abs32(float x) { return metal::fabs(x); }
FN float rint32(float x) { return metal::rint(x); }
FN float fma32(float a, float b, float c) { return metal::fma(a, b, c); }
FN float exp32(float x) { return metal::precise::exp(x); }
FN float log32(float x) { return metal::precise::log(x); }
FN float sqrt32(float x) { return metal::precise::sqrt(x); }

// From 10 on the result rounds to 1; the limit keeps any exponential inside from overflowing.
FN float tanh32(float x) {
    return metal::precise::tanh(x > 10.0f ? 10.0f : x < -10.0f ? -10.0f : x);
}

FN float mul_rounded(float a, float b) { return metal::fma(a, b, 0.0f); }

FN float quick_exp2(float x) { return metal::precise::exp2(x); }
FN float quick_inverse(float x) { return 1.0f / x; }

FN u32 pack_f16(float low, float high) {
    return (u32)float_to_f16(low) | (u32)float_to_f16(high) << 16;
}
FN u32 pack_bf16(float low, float high) {
    return (u32)float_to_bf16(low) | (u32)float_to_bf16(high) << 16;
}
