// Where the windows of a convolution or a pooling lie in their input.
#pragma once

#include "kernels/cpu/real_rows.h"

namespace rtf::RTF_ISA {

// The whole numbers from `first`, short of `end`.
struct Range {
  int64_t first, end;
};

// One axis of one sequence. The tap k of the output u reads the input `start(u) + k * dilation`.
struct Axis {
  int64_t length, taps, stride, dilation, before;

  Axis(const RtfSlide& slide, int64_t length)
      : length(length), taps(slide.taps), stride(slide.stride), dilation(slide.dilation), before(slide.before) {
    if (before < 0) before = std::max<int64_t>(span() - 1 - (length + stride - 1) % stride, 0) / 2;
  }

  int64_t span() const { return (taps - 1) * dilation + 1; }
  int64_t start(int64_t output) const { return output * stride - before; }

  // The taps of `output` that read one of `inputs`.
  Range taps_within(int64_t output, Range inputs) const {
    const auto taps_before = [&](int64_t input) {
      const int64_t distance = std::max<int64_t>(input - start(output), 0);
      return std::min(dilation == 1 ? distance : ceil_div(distance, dilation), taps);
    };
    return {taps_before(std::min(inputs.first, length)), taps_before(std::min(inputs.end, length))};
  }

  Range taps_of(int64_t output) const { return taps_within(output, {0, length}); }

  // Of `count` outputs, those whose windows overlap `inputs`.
  Range outputs_over(Range inputs, int64_t count) const {
    return {ceil_div(std::max<int64_t>(inputs.first + before - span() + 1, 0), stride),
            std::min(ceil_div(inputs.end + before, stride), count)};
  }
};

inline void check_windows(const RtfWindows& p) {
  for (const RtfSlide& slide : {p.time, p.width}) {
    if (std::min({slide.taps, slide.stride, slide.dilation}) < 1) fail("sizes, strides and dilations must be positive");
  }
  if (p.lengths) check_lengths("lengths", p.lengths, p.batch, p.time.inputs);
}

inline Axis time_axis(const RtfWindows& p, int64_t b) { return {p.time, p.lengths ? p.lengths[b] : p.time.inputs}; }
inline Axis width_axis(const RtfWindows& p) { return {p.width, p.width.inputs}; }

// For the gradient of the input: calls visit(b, frames) for each stretch of each sequence, once it is cleared in d_x.
// Windows overlap, so a call may add only to its own frames.
template <typename Visit>
void for_each_stretch(const RtfWindows& p, int threads, Visit visit) {
  const int64_t frame_size = p.width.inputs * p.channels;
  // A window that lies across two stretches is worked out for both, so they are long.
  const int64_t frames = 32 * ((p.time.taps - 1) * p.time.dilation + p.time.stride);
  const int64_t stretches = ceil_div(p.time.inputs, frames);
  prefer_huge_pages(p.d_x, p.batch * p.time.inputs * frame_size);
  parallel_for(p.batch * stretches, threads, [&](int64_t task) {
    const int64_t b = task / stretches, first = task % stretches * frames;
    const int64_t end = std::min(first + frames, p.time.inputs);
    std::fill_n(p.d_x + (b * p.time.inputs + first) * frame_size, (end - first) * frame_size, 0.f);
    visit(b, Range{first, end});
  });
}

}  // namespace rtf::RTF_ISA
