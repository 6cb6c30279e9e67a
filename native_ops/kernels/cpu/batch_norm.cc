// Batch normalisation in training (Ioffe and Szegedy, 2015).
#include <cmath>

#include "kernels/cpu/real_rows.h"

namespace rtf::RTF_ISA {
namespace {

std::vector<float> inverse_deviations(const RtfBatchNorm& p) {
  std::vector<float> inverse(p.features);
  for (int64_t i = 0; i < p.features; ++i) inverse[i] = 1 / std::sqrt(p.variance[i] + p.epsilon);
  return inverse;
}

// Two passes, because the mean of the squares would lose the variance of a feature that is far from 0.
void write_moments(const RtfBatchNorm& p) {
  const int64_t size = p.features;
  const RealRows counted(p.counted, size);
  const float count = std::max<int64_t>(counted.count(), 1);
  const std::vector<float> sums = counted.column_sums(p.x);
  for (int64_t i = 0; i < size; ++i) p.mean[i] = sums[i] / count;
  const std::vector<float> squares = counted.sum(size, [&](int64_t row, float* total) {
    const float *x = p.x + row * size, *mean = p.mean;
    for (int64_t i = 0; i < size; ++i) total[i] += (x[i] - mean[i]) * (x[i] - mean[i]);
  });
  for (int64_t i = 0; i < size; ++i) p.variance[i] = squares[i] / count;
}

}  // namespace

void batch_norm(const RtfBatchNorm& p) {
  const int64_t size = p.features;
  const RealRows rows(p.rows, size);
  write_moments(p);
  std::vector<float> gain = inverse_deviations(p);
  for (int64_t i = 0; i < size; ++i) gain[i] *= p.scale[i];
  rows.for_each(0, [&](int64_t row, float*) {
    const float *x = p.x + row * size, *mean = p.mean, *bias = p.bias;
    float* y = p.y + row * size;
    for (int64_t i = 0; i < size; ++i) y[i] = (x[i] - mean[i]) * gain[i] + bias[i];
  });
  rows.fill_padding(p.y, size);
}

void batch_norm_grad(const RtfBatchNorm& p) {
  const int64_t size = p.features;
  const RealRows rows(p.rows, size);
  const std::vector<float> inverse = inverse_deviations(p);
  const std::vector<float> totals = rows.sum(2 * size, [&](int64_t row, float* sums) {
    const float *x = p.x + row * size, *d_y = p.d_y + row * size, *mean = p.mean;
    for (int64_t i = 0; i < size; ++i) sums[i] += d_y[i] * (x[i] - mean[i]);
    add_to(sums + size, d_y, size);
  });
  // A row that counts also acts through the moments: d_x = gain * (d_y - shift - slope * (x - mean)).
  const float count = std::max<int64_t>(RealRows(p.counted, size).count(), 1);
  std::vector<float> gain(size), shift(size), slope(size);
  for (int64_t i = 0; i < size; ++i) {
    p.d_scale[i] = totals[i] * inverse[i];
    p.d_bias[i] = totals[size + i];
    gain[i] = p.scale[i] * inverse[i];
    shift[i] = p.d_bias[i] / count;
    slope[i] = p.d_scale[i] * inverse[i] / count;
  }
  rows.for_each(size, [&](int64_t row, float* d_z) {
    const float *x = p.x + row * size, *mean = p.mean;
    float* d_x = p.d_x + row * size;
    std::copy_n(p.d_y + row * size, size, d_z);
    if (is_real(p.counted, row)) {
      for (int64_t i = 0; i < size; ++i) d_z[i] -= shift[i] + slope[i] * (x[i] - mean[i]);
    }
    for (int64_t i = 0; i < size; ++i) d_x[i] = gain[i] * d_z[i];
  });
  rows.zero_padding(p.d_x, size);
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(batch_norm, RtfBatchNorm)
RTF_EXPORT(batch_norm_grad, RtfBatchNorm)
