// The part of CUDA's header of this name that the kernels use.
#pragma once

struct __nv_bfloat16 { unsigned short bits; };

inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
    if (value != value) return {0x7fff};
    const unsigned bits = __float_as_uint(value), kept = bits >> 16, dropped = bits & 0xffff;
    return {(unsigned short)(kept + (dropped > 0x8000 || (dropped == 0x8000 && kept % 2 == 1)))};
}
