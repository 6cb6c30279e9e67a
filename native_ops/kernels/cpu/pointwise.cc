// Activation functions with what follows them: dropout, a residual connection, or a gate.
// A row passes through all stages while it is in the L1 cache.
#include <optional>

#include "kernels/cpu/philox.h"
#include "kernels/cpu/real_rows.h"

namespace rtf::RTF_ISA {
namespace {

struct Point {
  Floats value, slope;
};

// The normal distribution function and its density, by formula 26.2.17 of Abramowitz and Stegun: good to 1e-7.
RTF_INLINE Point normal_distribution(Floats x) {
  const Floats density = 0.39894228f * exp(-0.5f * x * x), t = 1.f / (1.f + 0.2316419f * max(-x, x));
  const Floats series = 0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
  const Floats tail = density * t * series;
  return {x < 0.f ? tail : 1.f - tail, density};
}

template <int kActivation>
RTF_INLINE Point evaluate(Floats x) {
  const Floats rectified = max(splat(0), x);
  if constexpr (kActivation == RTF_POINTWISE_RELU) return {rectified, x > 0.f ? splat(1) : splat(0)};
  if constexpr (kActivation == RTF_POINTWISE_RELU_SQUARE) return {rectified * rectified, 2.f * rectified};
  if constexpr (kActivation == RTF_POINTWISE_SIGMOID) {
    const Floats y = sigmoid(x);
    return {y, y * (1.f - y)};
  }
  if constexpr (kActivation == RTF_POINTWISE_TANH) {
    const Floats y = tanh(x);
    return {y, 1.f - y * y};
  }
  if constexpr (kActivation == RTF_POINTWISE_SWISH) {
    const Floats gate = sigmoid(x);
    return {x * gate, gate * (1.f + x * (1.f - gate))};
  }
  if constexpr (kActivation == RTF_POINTWISE_GELU) {
    const auto [share, density] = normal_distribution(x);
    return {x * share, share + x * density};
  }
  return {x, splat(1)};
}

// out = f(x) * factors, where f is the activation or its slope. `out` may be either input.
using RowFunction = void (*)(const float* x, const float* factors, int64_t size, float* out);

template <int kActivation, bool kSlope>
void apply_to_row(const float* x, const float* factors, int64_t size, float* out) {
  const auto apply = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    const Point point = evaluate<kActivation>(load(x + i, count));
    store(out + i, (kSlope ? point.slope : point.value) * load(factors + i, count), count);
  };
  const int64_t whole = size / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) apply(i, kLanes);
  if (whole < size) apply(whole, size - whole);
}

template <bool kSlope, int kActivation = 0>
RowFunction row_function(int64_t activation) {
  if constexpr (kActivation == RTF_NUM_ACTIVATIONS) {
    fail("there is no activation with the number ", activation);
  } else {
    return activation == kActivation ? apply_to_row<kActivation, kSlope>
                                     : row_function<kSlope, kActivation + 1>(activation);
  }
}

RowFunction times_value(int64_t activation) { return row_function<false>(activation); }
RowFunction times_slope(int64_t activation) { return row_function<true>(activation); }
constexpr RowFunction multiply = apply_to_row<RTF_POINTWISE_IDENTITY, false>;

// What the dropout and the scale multiply each row by.
class Factors {
 public:
  explicit Factors(const RtfPointwise& p) : shared_(p.features, p.scale) {
    if (!(p.rate >= 0 && p.rate < 1)) fail("rate is ", p.rate, ", but must be at least 0 and below 1");
    if (p.rate == 0) return;
    const DropoutMask mask(p.seed, p.rate, p.scale);
    if (p.shares_mask) {
      mask.write(0, p.features, shared_.data());
    } else {
      mask_ = mask;
    }
  }

  const float* of(int64_t row, float* scratch) const {
    if (!mask_) return shared_.data();
    mask_->write(row * shared_.size(), shared_.size(), scratch);
    return scratch;
  }

 private:
  std::vector<float> shared_;
  std::optional<DropoutMask> mask_;
};

}  // namespace

void pointwise(const RtfPointwise& p) {
  const int64_t size = p.features;
  const RealRows rows(p.rows, size);
  const Factors factors(p);
  const RowFunction activate = times_value(p.activation);
  prefer_huge_pages(p.y, p.rows.count * size);
  rows.for_each(size, [&](int64_t row, float* scratch) {
    activate(p.x + row * size, factors.of(row, scratch), size, p.y + row * size);
    if (p.residual) add_to(p.y + row * size, p.residual + row * size, size);
  });
  if (!p.residual) return rows.fill_padding(p.y, size);
  for (const int64_t row : rows.padded()) std::copy_n(p.residual + row * size, size, p.y + row * size);
}

void pointwise_grad(const RtfPointwise& p) {
  const int64_t size = p.features;
  const RealRows rows(p.rows, size);
  const Factors factors(p);
  const RowFunction undo = times_slope(p.activation);
  prefer_huge_pages(p.d_x, p.rows.count * size);
  rows.for_each(size, [&](int64_t row, float* scratch) {
    multiply(p.d_y + row * size, factors.of(row, scratch), size, scratch);
    undo(p.x + row * size, scratch, size, p.d_x + row * size);
  });
  rows.zero_padding(p.d_x, size);
}

void gate(const RtfGate& p) {
  const int64_t size = p.features;
  const RealRows rows(p.rows, 2 * size);
  const RowFunction activate = times_value(p.activation), open = times_value(p.gate_activation);
  const std::vector<float> ones(size, 1);
  rows.for_each(0, [&](int64_t row, float*) {
    const float* values = p.x + 2 * row * size;
    activate(values, ones.data(), size, p.y + row * size);
    open(values + size, p.y + row * size, size, p.y + row * size);
  });
  rows.fill_padding(p.y, size);
}

void gate_grad(const RtfGate& p) {
  const int64_t size = p.features;
  const RealRows rows(p.rows, 2 * size);
  const RowFunction activate = times_value(p.activation), open = times_value(p.gate_activation);
  const RowFunction undo_activation = times_slope(p.activation), undo_gate = times_slope(p.gate_activation);
  rows.for_each(2 * size, [&](int64_t row, float* scratch) {
    const float *values = p.x + 2 * row * size, *gates = values + size, *d_y = p.d_y + row * size;
    float *d_activated = scratch, *d_opened = scratch + size, *d_x = p.d_x + 2 * row * size;
    open(gates, d_y, size, d_activated);
    activate(values, d_y, size, d_opened);
    undo_activation(values, d_activated, size, d_x);
    undo_gate(gates, d_opened, size, d_x + size);
  });
  rows.zero_padding(p.d_x, 2 * size);
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(pointwise, RtfPointwise)
RTF_EXPORT(pointwise_grad, RtfPointwise)
RTF_EXPORT(gate, RtfGate)
RTF_EXPORT(gate_grad, RtfGate)
