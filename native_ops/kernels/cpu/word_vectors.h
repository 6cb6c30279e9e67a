// Vectors of 32-bit words that each hold several small numbers, and the instructions that multiply those.
// Instructions beyond a variant's flags are inline assembly, so that they need no further build of all kernels.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels/cpu/simd.h"

namespace rtf::RTF_ISA {

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

RTF_INLINE FloatBits load_words(const void* from) {
  FloatBits words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

RTF_INLINE void store_words(void* to, FloatBits words) { std::memcpy(to, &words, sizeof words); }

RTF_INLINE FloatBits splat_word(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return word + FloatBits{};
}

RTF_INLINE Floats magnitude(Floats x) { return Floats(FloatBits(x) & 0x7fffffff); }

// The nearest whole numbers, in two's complement, for |x| < 2^22.
RTF_INLINE FloatBits to_integer(Floats x) { return FloatBits(x + kRounder) - FloatBits(splat(kRounder)); }

// The nearest bfloat16, with ties to even, in the high half of each word.
RTF_INLINE FloatBits to_bfloat16(Floats x) {
  const FloatBits bits = FloatBits(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// The float16 of values that it holds exactly, in the low half of each word. Other values give some finite float16.
RTF_INLINE FloatBits exact_float16(Floats x) {
  const Floats size = min(magnitude(x), splat(65504));
  const FloatBits rest = size < 0x1p-14f ? to_integer(size * 0x1p24f) : (FloatBits(size) >> 13) - (112 << 10);
  return (FloatBits(x) >> 16 & 0x8000) | rest;
}

// The finite float16 in the low half of each word.
RTF_INLINE Floats from_float16(FloatBits bits) {
  const FloatBits rest = bits & 0x7fff;
  const Floats subnormal = __builtin_convertvector(Ints(rest), Floats) * 0x1p-24f;
  return Floats((bits & 0x8000) << 16 | (rest < 0x400 ? FloatBits(subnormal) : (rest + (112 << 10)) << 13));
}

// Whether `load_float16` is one instruction. Otherwise it would cost more than the smaller weights save.
#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kWidensFloat16 = true;
#else
constexpr bool kWidensFloat16 = false;
#endif

RTF_INLINE Floats load_float16(const void* from) {
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  Floats wide;
#ifdef __AVX2__
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(halves));  // Every CPU with AVX2 has F16C.
#elif defined(__aarch64__)
  asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(halves));
#else
  wide = from_float16(__builtin_convertvector(halves, FloatBits));
#endif
  return wide;
}

// Bytes 0 and 2 of each word, or with `kOdd` bytes 1 and 3, as two int16.
template <bool kOdd>
RTF_INLINE FloatBits widen_bytes(FloatBits words) {
#ifdef __AVX512F__
  if constexpr (!kOdd) words <<= 8;
  asm("vpsraw $8, %1, %0" : "=v"(words) : "v"(words));  // Every CPU with AVX-512 DQ has BW.
  return words;
#else
  return FloatBits(Shorts(kOdd ? words : words << 8) >> 8);
#endif
}

// sum += the dot product of the two int16 in each word of `a` and `b`. Unlike vpmaddubsw, this cannot saturate.
RTF_INLINE void add_int16_pairs(FloatBits& sum, FloatBits a, FloatBits b) {
#ifdef __AVX2__
  FloatBits products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif defined(__x86_64__) && RTF_LANES == 4
  sum += FloatBits(__builtin_ia32_pmaddwd128(Shorts(a), Shorts(b)));
#else
  sum += FloatBits((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) + FloatBits((Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

// Older compilers come with assemblers that lack these instructions.
#if defined(__AVX2__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define RTF_VNNI
// Whether bit `bit` of eax is set in the second list of extended features.
inline bool has_extended_feature(int bit) {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> bit & 1);
}

// The same as `add_int16_pairs`, in one instruction.
#ifdef __AVX512F__
inline bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
RTF_INLINE void add_int16_pairs_vnni(FloatBits& sum, FloatBits a, FloatBits b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

#define RTF_BFLOAT16_DOT
inline bool has_bfloat16_dot() { return has_extended_feature(5); }
RTF_INLINE void add_bfloat16_pairs(Floats& sum, FloatBits a, FloatBits b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#else
// A CPU with AVX-512 gets here only if it is held to AVX2, and then takes nothing beyond that.
inline bool has_vnni() { return has_extended_feature(4) && !__builtin_cpu_supports("avx512f"); }
RTF_INLINE void add_int16_pairs_vnni(FloatBits& sum, FloatBits a, FloatBits b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}
#endif
#endif

#if defined(__aarch64__) && defined(__linux__)
#define RTF_INT8_DOT
inline bool has_int8_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

// sum += the dot product of the four int8 in each word of `a` and `b`.
RTF_INLINE void add_int8_quads(FloatBits& sum, FloatBits a, FloatBits b) {
  asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
}
#endif

}  // namespace rtf::RTF_ISA
