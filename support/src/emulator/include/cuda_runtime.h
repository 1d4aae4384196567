// The part of CUDA that the kernels use, as host C++. nvcc includes this header unasked, too.
#pragma once

#include <emulator.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Turns the by-value arguments into a reference, so that every parameter is an address.
#define __grid_constant__ &
// Turns the prelude's declaration of dynamic shared memory into that of a function.
#define __shared__
#define block_memory (*emu_block_memory())
inline unsigned char (*emu_block_memory())[] { return (unsigned char (*)[])emu_place()->shared; }

struct uint3 { unsigned x, y, z; };
#define threadIdx (uint3{emu_thread(), 0, 0})
#define blockDim (uint3{emu_place()->threads, 1, 1})
#define blockIdx (uint3{emu_place()->block[0], emu_place()->block[1], emu_place()->block[2]})

// Not structs, whose copies the alignment sanitiser does not check.
#define EMU_VECTORS(name, T)                                               \
    typedef T name##2 __attribute__((ext_vector_type(2)));                 \
    typedef T name##4 __attribute__((ext_vector_type(4)));                 \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }             \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(uint, unsigned)
EMU_VECTORS(int, int)
EMU_VECTORS(float, float)

inline void __syncthreads() { emu_barrier(); }
inline void __syncwarp() { emu::warp_barrier(); }

inline void emu_whole_warp(unsigned mask) {
    if (mask != ~0u) emu_fail("only shuffles of a whole warp are modelled");
}
template <class T> inline T __shfl_sync(unsigned mask, T value, unsigned lane) {
    return emu_whole_warp(mask), emu::shuffle(value, lane);
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, unsigned flip) {
    return __shfl_sync(mask, value, emu_lane() ^ flip);
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
    emu_whole_warp(mask);
    const bool* votes = (const bool*)emu_gather(&vote, 1);
    unsigned bits = 0;
    for (unsigned lane = 0; lane < 32; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}
inline unsigned __popc(unsigned bits) { return __builtin_popcount(bits); }
#if __CUDA_ARCH__ >= 800
inline unsigned __reduce_max_sync(unsigned mask, unsigned value) { return emu_whole_warp(mask), emu::largest(value); }
inline unsigned __reduce_or_sync(unsigned mask, unsigned value) {
    emu_whole_warp(mask);
    const unsigned* values = (const unsigned*)emu_gather(&value, 4);
    for (unsigned lane = 0; lane < 32; lane++) value |= values[lane];
    return value;
}
#endif

inline int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

inline int __dp2a_lo(int shorts, int bytes, int sum) {
    return sum + short(shorts) * (signed char)bytes + (shorts >> 16) * (signed char)(bytes >> 8);
}
inline int __dp2a_hi(int shorts, int bytes, int sum) { return __dp2a_lo(shorts, bytes >> 16, sum); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    const unsigned long bytes = (unsigned long)high << 32 | low;
    unsigned result = 0;
    for (int byte = 0; byte < 4; byte++) result |= (bytes >> (picks >> 4 * byte & 7) * 8 & 0xff) << 8 * byte;
    return result;
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }

// The barrier keeps the product from fusing with a sum.
template <class T> inline T emu_rounded(T value) {
    asm("" : "+x"(value));
    return value;
}
inline float __fmul_rn(float a, float b) { return emu_rounded(a * b); }
inline double __dmul_rn(double a, double b) { return emu_rounded(a * b); }

extern "C" {
float fmaxf(float, float), fminf(float, float), fabsf(float), rintf(float), fmaf(float, float, float);
float expf(float), logf(float), sqrtf(float), tanhf(float);
double fmax(double, double), fmin(double, double), exp(double), log(double), tanh(double);
}
