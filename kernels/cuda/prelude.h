// The CUDA spelling of what shared device code uses. metal/prelude.h defines the same names.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define DIALECT_CUDA 1

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

// Metal needs an address space on every pointer, reference and pointer cast.
#define DEVICE          // a buffer
#define SHARED          // a block's shared memory
#define PRIVATE         // a local variable
#define CONSTANT const  // the arguments, or a TABLE
#define TABLE static __device__ const

#define FN __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// The parameters of a kernel, numbered from 1 in order.
#define IN(index, type, name) const type* name
#define OUT(index, type, name) type* name

// `blocks` of at most `threads` threads should fit one multiprocessor, which bounds the registers.
#define ENTRY_POINT(name, threads, blocks, Args, ...)             \
    extern "C" __global__ void __launch_bounds__(threads, blocks) \
        name(const Args __grid_constant__ args, __VA_ARGS__)

extern __shared__ __align__(128) u8 block_memory[];

#define THIS_THREAD                                                                          \
    make_thread(threadIdx.x % 32, threadIdx.x / 32, blockDim.x / 32, blockIdx.x, blockIdx.y, \
                blockIdx.z, block_memory)

// Barriers order accesses to shared and device memory. Every thread of the block or warp must reach
// them.
FN void block_barrier() { __syncthreads(); }
FN void warp_barrier() { __syncwarp(); }

// Every lane of the warp must take part. T is float, u32 or i32.
template <class T> FN T shuffle(T value, u32 lane) { return __shfl_sync(~0u, value, lane); }
template <class T> FN T shuffle_xor(T value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }

FN u32 warp_max_u32(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0u, value);
#else
    UNROLL for (u32 mask = 16; mask > 0; mask /= 2) {
        const u32 other = shuffle_xor(value, mask);
        value = other > value ? other : value;
    }
    return value;
#endif
}

FN u32 float_to_bits(float value) { return __float_as_uint(value); }
FN float bits_to_float(u32 bits) { return __uint_as_float(bits); }
FN float f16_to_float(u16 bits) { return __half2float(__ushort_as_half(bits)); }
FN u16 float_to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }
FN u16 float_to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
FN float f64_to_float(u64 bits) { return (float)__longlong_as_double((i64)bits); }

// max32 and min32 drop a NaN.
FN float max32(float a, float b) { return fmaxf(a, b); }
FN float min32(float a, float b) { return fminf(a, b); }
FN float abs32(float x) { return fabsf(x); }
FN float rint32(float x) { return rintf(x); }
FN float fma32(float a, float b, float c) { return fmaf(a, b, c); }
FN float exp32(float x) { return expf(x); }
FN float log32(float x) { return logf(x); }
FN float sqrt32(float x) { return sqrtf(x); }
FN float tanh32(float x) { return tanhf(x); }

// A product that is rounded even if a sum follows.
FN float mul_rounded(float a, float b) { return __fmul_rn(a, b); }
