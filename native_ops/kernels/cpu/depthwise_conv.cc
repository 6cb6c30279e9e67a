// A convolution over time that keeps the channels apart, as in a Conformer.
// A task copies one vector of channels into strips with zeros around them. The result and both gradients are then the
// same correlation of two strips, within the L1 cache.
#include "kernels/cpu/windows.h"

namespace rtf::RTF_ISA {
namespace {

constexpr int64_t kTile = 8;  // sums side by side, to hide the latency of a multiply-add

// One vector for each frame or tap.
class Strip {
 public:
  explicit Strip(int64_t size) : size_(size), values_((size + kTile) * kLanes) {}

  RTF_INLINE Floats operator[](int64_t index) const { return load(values_.data() + index * kLanes); }
  RTF_INLINE void set(int64_t index, Floats value) { store(values_.data() + index * kLanes, value); }

  template <typename Function>
  void fill(Function value_at) {
    for (int64_t index = 0; index < size_; ++index) set(index, value_at(index));
  }

  // this[i] += the sum over k < taps of signal[i + k] * filter[k], for i < count. It may add to a few more.
  void add_correlation(const Strip& signal, const Strip& filter, int64_t taps, int64_t count) {
    for (int64_t first = 0; first < count; first += kTile) {
      Floats sums[kTile] = {};
      for (int64_t k = 0; k < taps; ++k) {
        const Floats weight = filter[k];
        for (int64_t i = 0; i < kTile; ++i) sums[i] += signal[first + k + i] * weight;
      }
      for (int64_t i = 0; i < kTile; ++i) set(first + i, (*this)[first + i] + sums[i]);
    }
  }

 private:
  int64_t size_;
  std::vector<float> values_;
};

// One vector of channels, from `first` on.
struct Channels {
  const RtfWindows& p;
  int64_t first;

  RTF_INLINE Floats read(const float* data, int64_t row) const {
    return load(data + row * p.channels + first, p.channels - first);
  }

  RTF_INLINE void write(float* data, int64_t row, Floats value) const {
    store(data + row * p.channels + first, value, p.channels - first);
  }

  // The sequence b of x, with the padding before it.
  void read_input(int64_t b, Strip& strip) const {
    const Axis axis = time_axis(p, b);
    strip.fill([&](int64_t index) {
      const int64_t t = index - axis.before;
      return t >= 0 && t < axis.length ? read(p.x, b * p.time.inputs + t) : Floats{};
    });
  }

  // The sequence b of d_y, after that many `zeros`.
  void read_gradient(int64_t b, int64_t zeros, Strip& strip) const {
    strip.fill([&](int64_t index) {
      const int64_t u = index - zeros, row = b * p.time.outputs + u;
      return u >= 0 && u < p.time.outputs && is_real(p.rows, row) ? read(p.d_y, row) : Floats{};
    });
  }
};

// How many outputs of the sequence b it takes to reach its last real one.
int64_t count_outputs(const RtfWindows& p, int64_t b) {
  int64_t count = p.time.outputs;
  while (count > 0 && !is_real(p.rows, b * p.time.outputs + count - 1)) --count;
  return count;
}

// Calls visit(b, channels) for each of `sequences` and each vector of channels. A task takes whole cache lines.
template <typename Visit>
void for_each_strip(const RtfWindows& p, int64_t sequences, Visit visit) {
  check_windows(p);
  if (p.width.inputs != 1 || p.width.outputs != 1 || p.width.taps != 1 || p.width.before > 0 || p.time.stride != 1 ||
      p.time.dilation != 1 || p.out_channels != p.channels) {
    fail("a depthwise convolution takes one axis, no stride or dilation, and one filter for each channel");
  }
  constexpr int64_t kTaskChannels = 32;
  const int64_t groups = ceil_div(p.channels, kTaskChannels);
  const int threads = threads_for(double(p.rows.count) * p.channels * p.time.taps / kLanes);
  parallel_for(sequences * groups, threads, [&](int64_t task) {
    const int64_t first = task % groups * kTaskChannels, end = std::min(first + kTaskChannels, p.channels);
    for (int64_t channel = first; channel < end; channel += kLanes) visit(task / groups, Channels{p, channel});
  });
}

// The convolution of `RtfDepthwiseConv` or its gradient.
template <typename Args>
RtfWindows without_lengths(const Args& p) {
  if (p.left < 0 || p.left >= p.window) fail("left is ", p.left, ", but must be in 0..", p.window - 1);
  const RtfSlide time{p.frames, p.frames, p.window, 1, 1, p.left}, width{1, 1, 1, 1, 1, 0};
  return {p.batch, p.channels, p.channels, time, width, nullptr, {p.batch * p.frames, nullptr}, p.x};
}

}  // namespace

void depthwise(const RtfWindows& p) {
  for_each_strip(p, p.batch, [&](int64_t b, Channels channels) {
    const int64_t taps = p.time.taps, count = count_outputs(p, b);
    Strip x(count + taps), w(taps), y(count);
    channels.read_input(b, x);
    w.fill([&](int64_t k) { return channels.read(p.w, k); });
    if (p.bias) y.fill([bias = channels.read(p.bias, 0)](int64_t) { return bias; });
    y.add_correlation(x, w, taps, count);
    for (int64_t u = 0; u < count; ++u) channels.write(p.y, b * p.time.outputs + u, y[u]);
  });
  RealRows(p.rows, p.channels).fill_padding(p.y, p.channels);
}

void depthwise_input_grad(const RtfWindows& p) {
  for_each_strip(p, p.batch, [&](int64_t b, Channels channels) {
    const Axis axis = time_axis(p, b);
    Strip d_y(axis.length + axis.taps), reversed(axis.taps), d_x(axis.length);
    channels.read_gradient(b, axis.taps - 1 - axis.before, d_y);
    reversed.fill([&](int64_t k) { return channels.read(p.w, axis.taps - 1 - k); });
    d_x.add_correlation(d_y, reversed, axis.taps, axis.length);
    for (int64_t t = 0; t < p.time.inputs; ++t) {
      channels.write(p.d_x, b * p.time.inputs + t, t < axis.length ? d_x[t] : Floats{});
    }
  });
}

void depthwise_weight_grad(const RtfWindows& p) {
  for_each_strip(p, 1, [&](int64_t, Channels channels) {
    Strip x(p.time.outputs + p.time.taps), d_y(p.time.outputs), d_w(p.time.taps);
    Floats d_bias{};
    for (int64_t b = 0; b < p.batch; ++b) {
      const int64_t count = count_outputs(p, b);
      channels.read_input(b, x);
      channels.read_gradient(b, 0, d_y);
      d_w.add_correlation(x, d_y, count, p.time.taps);
      for (int64_t u = 0; u < count; ++u) d_bias += d_y[u];
    }
    for (int64_t k = 0; k < p.time.taps; ++k) channels.write(p.d_w, k, d_w[k]);
    if (p.bias) channels.write(p.d_bias, 0, d_bias);
  });
}

void depthwise_conv(const RtfDepthwiseConv& p) {
  RtfWindows windows = without_lengths(p);
  windows.w = p.w;
  windows.y = p.y;
  depthwise(windows);
}

void depthwise_conv_weight_grad(const RtfDepthwiseConvWeightGrad& p) {
  RtfWindows windows = without_lengths(p);
  windows.d_y = p.d_y;
  windows.d_w = p.d_w;
  depthwise_weight_grad(windows);
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(depthwise, RtfWindows)
RTF_EXPORT(depthwise_input_grad, RtfWindows)
RTF_EXPORT(depthwise_weight_grad, RtfWindows)
RTF_EXPORT(depthwise_conv, RtfDepthwiseConv)
RTF_EXPORT(depthwise_conv_weight_grad, RtfDepthwiseConvWeightGrad)
