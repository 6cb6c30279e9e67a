// The rows of a matrix that are no padding, and sums over them that do not depend on the number of threads.
#pragma once

#include <vector>

#include "kernels/cpu/simd.h"
#include "kernels/runtime/memory.h"
#include "kernels/runtime/threads.h"
#include "kernels/training_api.h"

namespace rtf::RTF_ISA {

inline bool is_real(RtfRealRows rows, int64_t row) { return !rows.is_real || rows.is_real[row]; }

// to += from
RTF_INLINE void add_to(float* to, const float* from, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) store(to + i, load(to + i, size - i) + load(from + i, size - i), size - i);
}

// Rows of `width` floats, in blocks that are each one thread's task.
class RealRows {
 public:
  RealRows(RtfRealRows rows, int64_t width)
      : width_(width), block_rows_(std::max<int64_t>(32, 8192 / std::max<int64_t>(width, 1))) {
    for (int64_t row = 0; row < rows.count; ++row) (is_real(rows, row) ? real_ : padded_).push_back(row);
  }

  const std::vector<int64_t>& indices() const { return real_; }
  int64_t count() const { return real_.size(); }

  // Calls visit(row, scratch) for each real row. `scratch` has `scratch_size` floats, which are the thread's own.
  template <typename Visit>
  void for_each(int64_t scratch_size, Visit visit) const {
    for_each_block([&](int64_t, const int64_t* first, const int64_t* end) {
      const Scratch scratch(scratch_size);
      for (const int64_t* row = first; row != end; ++row) visit(*row, scratch.data());
    });
  }

  // Calls visit(row, sums) for each real row, which adds to `sums` [size]. Returns their total.
  template <typename Visit>
  std::vector<float> sum(int64_t size, Visit visit) const {
    std::vector<float> parts(blocks() * size);
    for_each_block([&](int64_t block, const int64_t* first, const int64_t* end) {
      for (const int64_t* row = first; row != end; ++row) visit(*row, parts.data() + block * size);
    });
    std::vector<double> total(size);
    for (int64_t block = 0; block < blocks(); ++block) {
      for (int64_t i = 0; i < size; ++i) total[i] += parts[block * size + i];
    }
    return {total.begin(), total.end()};
  }

  std::vector<float> column_sums(const float* data) const {
    return sum(width_, [&](int64_t row, float* sums) { add_to(sums, data + row * width_, width_); });
  }

  const std::vector<int64_t>& padded() const { return padded_; }

  // For a gradient with rows of `width` floats.
  void zero_padding(float* data, int64_t width) const {
    for (const int64_t row : padded_) std::fill_n(data + row * width, width, 0.f);
  }

  // For a result: each padded row repeats the last real one before it, or else the first.
  void fill_padding(float* data, int64_t width) const {
    if (real_.empty()) return zero_padding(data, width);
    parallel_for(padded_.size(), threads_for(padded_.size() * width), [&](int64_t index) {
      const int64_t row = padded_[index], real_before = row - index;
      std::copy_n(data + real_[std::max<int64_t>(real_before - 1, 0)] * width, width, data + row * width);
    });
  }

 private:
  int64_t blocks() const { return ceil_div(count(), block_rows_); }

  template <typename Visit>
  void for_each_block(Visit visit) const {
    parallel_for(blocks(), threads_for(count() * width_), [&](int64_t block) {
      visit(block, real_.data() + block * block_rows_, real_.data() + std::min((block + 1) * block_rows_, count()));
    });
  }

  int64_t width_, block_rows_;
  std::vector<int64_t> real_, padded_;
};

}  // namespace rtf::RTF_ISA
