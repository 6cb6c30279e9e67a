// A convolution as products of its windows with the weights (im2col). Only a block of windows is laid out at a time,
// which stays in the L2 cache.
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/windows.h"

namespace rtf::RTF_ISA {
namespace {

constexpr int64_t kBlockWindows = 192;

int64_t window_size(const RtfWindows& p) { return p.time.taps * p.width.taps * p.channels; }

int threads_for_rows(const RtfWindows& p, int64_t rows) {
  return threads_for(matmul_cycles(rows * p.width.outputs, window_size(p) + 16, p.out_channels));
}

// Up to kBlockWindows outputs. Each is named by its index in y, taken as [B U V, O].
class Block {
 public:
  explicit Block(const RtfWindows& p) : p_(p), size_(window_size(p)), memory_(kBlockWindows * size_) {
    for (int64_t v = 0; v < p.width.outputs; ++v) taps_across_.push_back(width_axis(p).taps_of(v));
  }

  std::vector<int64_t> outputs;

  // Takes the block `number` of the outputs in `rows`.
  void select(const std::vector<int64_t>& rows, int64_t number) {
    const int64_t width = p_.width.outputs;
    const int64_t end = std::min<int64_t>((number + 1) * kBlockWindows, rows.size() * width);
    outputs.clear();
    for (int64_t at = number * kBlockWindows; at < end;) {
      const int64_t first = rows[at / width] * width;
      for (int64_t v = at % width; v < width && at < end; ++v, ++at) outputs.push_back(first + v);
    }
  }

  template <typename T>
  Rows<T> windows() const {
    return Rows<T>(memory_.data(), outputs.size(), size_);
  }

  // The block's rows of y or d_y.
  template <typename T>
  Rows<T> rows_of(T* data) const {
    Rows<T> rows(p_.out_channels);
    for (const int64_t output : outputs) rows.add(data + output * p_.out_channels);
    return rows;
  }

  // Copies the windows out of x.
  void gather() {
    const float* x = p_.x;
    for_each_run<true>({0, p_.time.inputs}, [x](float* window, int64_t at, int64_t size) {
      if (size < kLanes) {  // A loop of unknown length would become a call of memmove, for as few as three floats.
#pragma GCC unroll 16
        for (int i = 0; i < kLanes - 1; ++i) {
          if (i == size) break;
          window[i] = x[at + i];
        }
        return;
      }
      for (int64_t i = 0; i + kLanes < size; i += kLanes) store(window + i, load(x + at + i));
      store(window + size - kLanes, load(x + at + size - kLanes));
    });
  }

  // Adds the windows to those `frames` of d_x.
  void scatter(Range frames) {
    float* d_x = p_.d_x;
    for_each_run<false>(frames, [d_x](float* window, int64_t at, int64_t size) { add_to(d_x + at, window, size); });
  }

 private:
  // Calls visit(part of a window, its index in x, size) for each part that lies in one piece within `frames` of x.
  template <bool kClearsRest, typename Visit>
  void for_each_run(Range frames, Visit visit) {
    const Axis across = width_axis(p_);
    const int64_t channels = p_.channels, frame_size = across.length * channels, width = p_.width.outputs;
    const int64_t size = size_, total = outputs.size();
    for (int64_t index = 0, count; index < total; index += count) {  // one row of y at a time
      const int64_t row = outputs[index] / width, first = outputs[index] % width;
      const int64_t b = row / p_.time.outputs, u = row % p_.time.outputs;
      count = std::min(width - first, total - index);
      const Axis down = time_axis(p_, b);
      const Range lines = down.taps_within(u, frames), *taps = taps_across_.data() + first;
      float* windows = memory_.data() + index * size;
      for (int64_t i = 0; kClearsRest && i < count; ++i) {
        const int64_t inside = (lines.end - lines.first) * (taps[i].end - taps[i].first) * channels;
        if (inside < size) std::fill_n(windows + i * size, size, 0.f);
      }
      for (int64_t line = lines.first; line < lines.end; ++line) {
        const int64_t frame = (b * p_.time.inputs + down.start(u) + line * down.dilation) * frame_size;
        for (int64_t i = 0; i < count; ++i) {
          const int64_t run = across.dilation == 1 ? taps[i].end - taps[i].first : 1;
          for (int64_t tap = taps[i].first; tap < taps[i].end; tap += run) {
            const int64_t at = frame + (across.start(first + i) + tap * across.dilation) * channels;
            visit(windows + i * size + (line * across.taps + tap) * channels, at, run * channels);
          }
        }
      }
    }
  }

  const RtfWindows& p_;
  const int64_t size_;
  Scratch memory_;
  std::vector<Range> taps_across_;  // for each v
};

int64_t count_blocks(const RtfWindows& p, int64_t rows) { return ceil_div(rows * p.width.outputs, kBlockWindows); }

// Calls visit(part, block) for all blocks of the real rows. Each of `parts` takes its blocks in order, on one thread.
template <typename Visit>
void for_each_block(const RtfWindows& p, const RealRows& rows, int64_t parts, Visit visit) {
  const int64_t blocks = count_blocks(p, rows.count());
  parallel_for(parts, threads_for_rows(p, rows.count()), [&](int64_t part) {
    Block block(p);
    for (int64_t number = blocks * part / parts; number < blocks * (part + 1) / parts; ++number) {
      block.select(rows.indices(), number);
      block.gather();
      visit(part, block);
    }
  });
}

}  // namespace

void conv(const RtfWindows& p) {
  check_windows(p);
  const int64_t row_size = p.width.outputs * p.out_channels;
  const RealRows rows(p.rows, row_size);
  const PackedFactor w(Rows(p.w, window_size(p), p.out_channels).view());
  const int64_t parts = std::min<int64_t>(count_blocks(p, rows.count()), 256);
  prefer_huge_pages(p.y, p.rows.count * row_size);
  for_each_block(p, rows, parts, [&](int64_t, const Block& block) {
    const Rows y = block.rows_of(p.y);
    w.multiply(block.windows<const float>().view(), y.view(), Write::kSet, 0, 1);
    for (float* output : y.pointers) {
      if (p.bias) add_to(output, p.bias, p.out_channels);
    }
  });
  rows.fill_padding(p.y, row_size);
}

void conv_input_grad(const RtfWindows& p) {
  check_windows(p);
  const PackedFactor w(Rows(p.w, window_size(p), p.out_channels).view().transpose());
  for_each_stretch(p, threads_for_rows(p, p.rows.count), [&](int64_t b, Range frames) {
    const Range readers = time_axis(p, b).outputs_over(frames, p.time.outputs);
    std::vector<int64_t> rows;
    for (int64_t row = b * p.time.outputs + readers.first; row < b * p.time.outputs + readers.end; ++row) {
      if (is_real(p.rows, row)) rows.push_back(row);
    }
    Block block(p);
    for (int64_t number = 0; number < count_blocks(p, rows.size()); ++number) {
      block.select(rows, number);
      w.multiply(block.rows_of(p.d_y).view(), block.windows<float>().view(), Write::kSet, 0, 1);
      block.scatter(frames);
    }
  });
}

void conv_weight_grad(const RtfWindows& p) {
  check_windows(p);
  const RealRows rows(p.rows, p.width.outputs * p.out_channels);
  // Each part has sums of its own, for the weights and then the bias. All together take about 16 MB at most.
  const int64_t weights = window_size(p) * p.out_channels, size = weights + p.out_channels;
  const int64_t parts = std::min(count_blocks(p, rows.count()), std::clamp<int64_t>((1 << 22) / (size + 1), 4, 32));
  std::vector<float> sums(parts * size);
  for_each_block(p, rows, parts, [&](int64_t part, const Block& block) {
    float* own = sums.data() + part * size;
    const Rows d_y = block.rows_of(p.d_y);
    PackedFactor(d_y.view())
        .multiply(block.windows<const float>().view().transpose(), Rows(own, window_size(p), p.out_channels).view(),
                  Write::kAdd, 0, 1);
    for (const float* output : d_y.pointers) add_to(own + weights, output, p.out_channels);
  });
  std::vector<float> total(size);
  for (int64_t part = 0; part < parts; ++part) add_to(total.data(), sums.data() + part * size, size);
  std::copy_n(total.data(), weights, p.d_w);
  if (p.bias) std::copy_n(total.data() + weights, p.out_channels, p.d_bias);
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(conv, RtfWindows)
RTF_EXPORT(conv_input_grad, RtfWindows)
RTF_EXPORT(conv_weight_grad, RtfWindows)
