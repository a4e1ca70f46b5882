/* The 16-bit conversions that LLVM calls where a CPU has no instruction. glibc lacks them. */
#pragma once

#include <stdint.h>

#define BITS_AS(To, From, value) (((union { From from; To to; }){.from = (value)}).to)

/* Round `value` to a 16-bit float with `fraction_bits` fraction bits, ties to even. */
static uint16_t round_to_16_bits(double value, int fraction_bits) {
    uint64_t bits = BITS_AS(uint64_t, double, value), magnitude = bits & INT64_MAX;
    int max_exponent = (1 << (15 - fraction_bits)) - 1;
    uint16_t sign = bits >> 48 & 0x8000, infinity = max_exponent << fraction_bits;
    int exponent = (int)(magnitude >> 52) - 1023 + max_exponent / 2;
    if (magnitude > 0x7ffull << 52) return sign | infinity | 1 << (fraction_bits - 1);
    if (exponent >= max_exponent) return sign | infinity;
    if (exponent < -fraction_bits) return sign;
    int dropped_bits = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
    uint64_t significand = (magnitude & ((1ull << 52) - 1)) | 1ull << 52;
    significand += (1ull << (dropped_bits - 1)) - 1 + (significand >> dropped_bits & 1);
    /* The leading one, and any carry out of the fraction, add to the exponent. */
    return sign |
           (((exponent < 1 ? 0 : exponent - 1) << fraction_bits) + (significand >> dropped_bits));
}

_Float16 __truncdfhf2(double value) {
    return BITS_AS(_Float16, uint16_t, round_to_16_bits(value, 10));
}
_Float16 __truncsfhf2(float value) { return __truncdfhf2(value); }
/* A bfloat is returned in the register that holds a half. */
_Float16 __truncdfbf2(double value) {
    return BITS_AS(_Float16, uint16_t, round_to_16_bits(value, 7));
}
_Float16 __truncsfbf2(float value) { return __truncdfbf2(value); }

float __extendhfsf2(_Float16 value) {
    uint32_t bits = BITS_AS(uint16_t, _Float16, value), magnitude = bits & 0x7fff;
    uint32_t wide = magnitude < 0x0400   ? BITS_AS(uint32_t, float, magnitude * 0x1p-24f)
                    : magnitude < 0x7c00 ? (magnitude << 13) + ((127 - 15) << 23)
                                         : magnitude << 13 | 0x7f800000;
    return BITS_AS(float, uint32_t, wide | (bits & 0x8000) << 16);
}

double __extendhfdf2(_Float16 value) { return __extendhfsf2(value); }
