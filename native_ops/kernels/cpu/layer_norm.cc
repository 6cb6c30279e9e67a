// Layer and RMS normalisation. The gradient finds the moments again, which costs less than storing the normalised rows.
#include <cmath>

#include "kernels/cpu/real_rows.h"

namespace rtf::RTF_ISA {
namespace {

struct Moments {
  float mean, inverse_deviation;

  Moments(const float* x, int64_t size, float epsilon, bool rms) {
    Floats sum{}, squares{};
    for (int64_t i = 0; i < size && !rms; i += kLanes) sum += load(x + i, size - i);
    mean = sum_of_lanes(sum) / size;
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats centred = load(x + i, size - i, mean) - mean;
      squares += centred * centred;
    }
    inverse_deviation = 1 / std::sqrt(sum_of_lanes(squares) / size + epsilon);
  }

  RTF_INLINE Floats normalized(const float* x, int64_t count) const {
    return (load(x, count, mean) - mean) * inverse_deviation;
  }
};

// Writes the row's d_x, and adds its shares to `d_scale` and `d_bias`.
void undo_row(const RtfFrameNorm& p, int64_t row, float* d_scale, float* d_bias) {
  const int64_t size = p.features;
  const float *x = p.x + row * size, *d_y = p.d_y + row * size, *scale = p.scale;
  float* d_x = p.d_x + row * size;
  const Moments moments(x, size, p.epsilon, p.rms);
  Floats sum{}, slope{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t count = size - i;
    const Floats z = moments.normalized(x + i, count), d = load(d_y + i, count), d_z = d * load(scale + i, count);
    store(d_scale + i, load(d_scale + i, count) + d * z, count);
    store(d_bias + i, load(d_bias + i, count) + d, count);
    sum += d_z;
    slope += d_z * z;
  }
  const float mean = p.rms ? 0 : sum_of_lanes(sum) / size, mean_slope = sum_of_lanes(slope) / size;
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t count = size - i;
    const Floats z = moments.normalized(x + i, count), d_z = load(d_y + i, count) * load(scale + i, count);
    store(d_x + i, (d_z - mean - z * mean_slope) * moments.inverse_deviation, count);
  }
}

}  // namespace

void frame_norm(const RtfFrameNorm& p) {
  const RealRows rows(p.rows, p.features);
  rows.for_each(0, [&](int64_t row, float*) {
    const int64_t size = p.features;
    const float *x = p.x + row * size, *scale = p.scale, *bias = p.bias;
    float* y = p.y + row * size;
    const Moments moments(x, size, p.epsilon, p.rms);
    for (int64_t i = 0; i < size; i += kLanes) {
      const int64_t count = size - i;
      const Floats shift = bias ? load(bias + i, count) : Floats{};
      store(y + i, moments.normalized(x + i, count) * load(scale + i, count) + shift, count);
    }
  });
  rows.fill_padding(p.y, p.features);
}

void frame_norm_grad(const RtfFrameNorm& p) {
  const int64_t size = p.features;
  const RealRows rows(p.rows, size);
  const auto totals = rows.sum(2 * size, [&](int64_t row, float* sums) { undo_row(p, row, sums, sums + size); });
  rows.zero_padding(p.d_x, size);
  std::copy_n(totals.data(), size, p.d_scale);
  if (p.d_bias) std::copy_n(totals.data() + size, size, p.d_bias);
}

void layer_norm(const RtfLayerNorm& p) {
  frame_norm({{p.rows, nullptr}, p.features, p.epsilon, false, p.x, p.scale, p.bias, p.y});
}

void layer_norm_grad(const RtfLayerNormGrad& p) {
  frame_norm_grad({{p.rows, nullptr},
                   p.features,
                   p.epsilon,
                   false,
                   p.x,
                   p.scale,
                   nullptr,
                   nullptr,
                   p.d_y,
                   p.d_x,
                   p.d_scale,
                   p.d_bias});
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(frame_norm, RtfFrameNorm)
RTF_EXPORT(frame_norm_grad, RtfFrameNorm)
RTF_EXPORT(layer_norm, RtfLayerNorm)
RTF_EXPORT(layer_norm_grad, RtfLayerNormGrad)
