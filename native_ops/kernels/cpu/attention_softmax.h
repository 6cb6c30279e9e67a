// The softmax over the energies of one query.
#pragma once

#include "kernels/cpu/simd.h"

namespace rtf::RTF_ISA {

// `energies` has room for `count` rounded up to whole vectors. That room gets zeros.
inline void softmax_in_place(float* energies, int64_t count) {
  const int64_t padded = round_up(count, kLanes);
  std::fill(energies + count, energies + padded, -kInfinity);
  // With one running maximum, each vector would wait for the one before.
  Floats peaks[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
  int64_t j = 0;
  for (; j + 4 * kLanes <= padded; j += 4 * kLanes) {
    for (int v = 0; v < 4; ++v) peaks[v] = max(load(energies + j + v * kLanes), peaks[v]);
  }
  for (; j < padded; j += kLanes) peaks[0] = max(load(energies + j), peaks[0]);
  const float peak = greatest_lane(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])));
  Floats total{};
#pragma GCC unroll 4
  for (j = 0; j < padded; j += kLanes) {
    const Floats weights = exp(load(energies + j) - peak);
    store(energies + j, weights);
    total += weights;
  }
  const float factor = 1 / sum_of_lanes(total);
  for (j = 0; j < padded; j += kLanes) store(energies + j, load(energies + j) * factor);
}

}  // namespace rtf::RTF_ISA
