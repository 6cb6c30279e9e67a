// The pointwise maths of an LSTM step, for one vector of units:
//   c = forget * c0 + in * cell,  h = out * tanh(c)
#pragma once

#include "kernels/cpu/simd.h"

namespace rtf::RTF_ISA {

// About how long a step takes for each unit, without its matrix product.
constexpr double kCellCycles = 80.0 / kLanes;

struct Gates {
  Floats cell, in, forget, out;

  // From unit j on, of a row [4 * units]. A loop that knows its vector to be whole saves the checks by giving `count`.
  static RTF_INLINE Gates read(const float* row, int64_t j, int64_t units) { return read(row, j, units, units - j); }
  static RTF_INLINE Gates read(const float* row, int64_t j, int64_t units, int64_t count) {
    return {load(row + j, count), load(row + units + j, count), load(row + 2 * units + j, count),
            load(row + 3 * units + j, count)};
  }

  RTF_INLINE void write(float* row, int64_t j, int64_t units) const { write(row, j, units, units - j); }
  RTF_INLINE void write(float* row, int64_t j, int64_t units, int64_t count) const {
    store(row + j, cell, count);
    store(row + units + j, in, count);
    store(row + 2 * units + j, forget, count);
    store(row + 3 * units + j, out, count);
  }

  RTF_INLINE Gates operator+(const Gates& other) const {
    return {cell + other.cell, in + other.in, forget + other.forget, out + other.out};
  }

  RTF_INLINE Gates activated() const { return {tanh(cell), sigmoid(in), sigmoid(forget), sigmoid(out)}; }

  // These two are for activated gates.
  RTF_INLINE Floats next_c(Floats c0) const { return forget * c0 + in * cell; }
  RTF_INLINE Floats next_h(Floats c) const { return out * tanh(c); }
};

struct CellGradient {
  Gates d_gates;  // before the activations
  Floats d_c0;
};

RTF_INLINE CellGradient cell_gradient(const Gates& activated, Floats c0, Floats c, Floats d_h, Floats d_c) {
  const auto& [cell, in, forget, out] = activated;
  const Floats tanh_c = tanh(c);
  d_c += d_h * out * (1.f - tanh_c * tanh_c);
  return {{d_c * in * (1.f - cell * cell), d_c * cell * in * (1.f - in), d_c * c0 * forget * (1.f - forget),
           d_h * tanh_c * out * (1.f - out)},
          d_c * forget};
}

}  // namespace rtf::RTF_ISA
