// Dropout masks from Philox 4x32-10 (Salmon et al., 2011), seeded and read as TensorFlow's stateless_uniform does it.
// Any part of a mask can be drawn on its own, so a gradient draws it again and nothing stores it.
#pragma once

#include <array>
#include <cmath>

#include "kernels/cpu/simd.h"

namespace rtf::RTF_ISA {

class DropoutMask {
 public:
  // A value that is kept is multiplied by `scale` / (1 - `rate`).
  DropoutMask(const int64_t* seed, float rate, float scale)
      : threshold_(std::ceil(double(rate) * (1 << 23))), factor_(scale / (1 - double(rate))) {
    const Words counter{uint32_t(seed[0]), uint32_t(seed[0] >> 32), uint32_t(seed[1]), uint32_t(seed[1] >> 32)};
    stream_ = philox(counter, 0x3ec8f720, 0x02461e29);
  }

  // Writes the factors of `count` values, from the one with the number `first` on.
  void write(int64_t first, int64_t count, float* factors) const {
    constexpr int kCounters = 32;
    const auto [key0, key1, high0, high1] = stream_;
    for (int64_t at = first / 4 * 4; at < first + count; at += 4 * kCounters) {
      float drawn[4 * kCounters];
      for (int i = 0; i < kCounters; ++i) {
        const uint64_t counter = at / 4 + i;
        const Words words = philox({uint32_t(counter), uint32_t(counter >> 32), high0, high1}, key0, key1);
        for (int j = 0; j < 4; ++j) drawn[4 * i + j] = int32_t(words[j] & 0x7fffff) >= threshold_ ? factor_ : 0;
      }
      const int64_t begin = std::max(at, first), end = std::min(at + 4 * kCounters, first + count);
      std::copy(drawn + (begin - at), drawn + (end - at), factors + (begin - first));
    }
  }

 private:
  using Words = std::array<uint32_t, 4>;

  static RTF_INLINE Words philox(Words counter, uint32_t key0, uint32_t key1) {
    auto [a, b, c, d] = counter;
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
      const uint32_t high_a = uint64_t(a) * 0xd2511f53u >> 32, low_a = a * 0xd2511f53u;
      const uint32_t high_c = uint64_t(c) * 0xcd9e8d57u >> 32, low_c = c * 0xcd9e8d57u;
      a = high_c ^ b ^ key0, b = low_c, c = high_a ^ d ^ key1, d = low_a;
    }
    return {a, b, c, d};
  }

  int32_t threshold_;  // for the 23 bits that make a uniform float
  float factor_;
  Words stream_;  // the key, and the upper half of the counter
};

}  // namespace rtf::RTF_ISA
