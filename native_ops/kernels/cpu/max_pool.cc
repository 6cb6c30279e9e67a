// Max pooling. The gradient finds the greatest inputs again, so nothing but the input is kept for it.
#include "kernels/cpu/windows.h"

namespace rtf::RTF_ISA {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

// The inputs of one output, each by the index in x of its first channel.
class Window {
 public:
  Window(const RtfWindows& p, int64_t b)
      : down_(time_axis(p, b)), across_(width_axis(p)), first_frame_(b * p.time.inputs), channels_(p.channels) {}

  std::vector<int64_t> inputs;

  void move_to(int64_t u, int64_t v) {
    const Range lines = down_.taps_of(u), taps = across_.taps_of(v);
    inputs.clear();
    for (int64_t line = lines.first; line < lines.end; ++line) {
      const int64_t origin =
          (first_frame_ + down_.start(u) + line * down_.dilation) * across_.length + across_.start(v);
      for (int64_t tap = taps.first; tap < taps.end; ++tap)
        inputs.push_back((origin + tap * across_.dilation) * channels_);
    }
  }

  // Of `count` channels from `x` on. It passes NaN on.
  RTF_INLINE Floats greatest(const float* x, int64_t count) const {
    Floats best = splat(kLowest);
    for (const int64_t at : inputs) {
      const Floats value = load(x + at, count);
      best = (value > best) | (value != value) ? value : best;
    }
    return best;
  }

 private:
  const Axis down_, across_;
  const int64_t first_frame_, channels_;
};

int threads_for_pooling(const RtfWindows& p) {
  return threads_for(double(p.rows.count) * p.width.outputs * p.channels * p.time.taps * p.width.taps);
}

}  // namespace

void max_pool(const RtfWindows& p) {
  check_windows(p);
  const int64_t channels = p.channels, row_size = p.width.outputs * channels;
  const RealRows rows(p.rows, row_size);
  prefer_huge_pages(p.y, p.rows.count * row_size);
  rows.for_each(0, [&](int64_t row, float*) {
    Window window(p, row / p.time.outputs);
    for (int64_t v = 0, u = row % p.time.outputs; v < p.width.outputs; ++v) {
      window.move_to(u, v);
      float* y = p.y + row * row_size + v * channels;
      for (int64_t c = 0; c < channels; c += kLanes) store(y + c, window.greatest(p.x + c, channels - c), channels - c);
    }
  });
  rows.zero_padding(p.y, row_size);
}

void max_pool_grad(const RtfWindows& p) {
  check_windows(p);
  const int64_t channels = p.channels, frame_size = p.width.inputs * channels;
  for_each_stretch(p, threads_for_pooling(p), [&](int64_t b, Range frames) {
    const Range readers = time_axis(p, b).outputs_over(frames, p.time.outputs);
    const Range own{(b * p.time.inputs + frames.first) * frame_size, (b * p.time.inputs + frames.end) * frame_size};
    const float* x = p.x;
    float* d_x = p.d_x;
    Window window(p, b);
    for (int64_t u = readers.first; u < readers.end; ++u) {
      const int64_t row = b * p.time.outputs + u;
      for (int64_t v = 0; v < p.width.outputs && is_real(p.rows, row); ++v) {
        window.move_to(u, v);
        const float* d_y = p.d_y + (row * p.width.outputs + v) * channels;
        for (int64_t c = 0; c < channels; c += kLanes) {
          const int64_t count = channels - c;
          const Floats best = window.greatest(x + c, count);
          Floats unclaimed = load(d_y + c, count);
          for (const int64_t at : window.inputs) {
            const auto wins = load(x + at + c, count) == best;
            const Floats share = wins ? unclaimed : Floats{};
            if (at >= own.first && at < own.end) store(d_x + at + c, load(d_x + at + c, count) + share, count);
            unclaimed = wins ? Floats{} : unclaimed;
          }
        }
      }
    }
  });
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(max_pool, RtfWindows)
RTF_EXPORT(max_pool_grad, RtfWindows)
