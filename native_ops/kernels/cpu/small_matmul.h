// Products of matrices that fit the caches, on one thread. Their sizes are padded to whole tiles, so there are no
// edges.
#pragma once

#include "kernels/cpu/simd.h"
#include "kernels/runtime/memory.h"

namespace rtf::RTF_ISA::small {

constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr int kPanel = 2 * kLanes;  // the columns of a tile

// A left factor: element (row, k) is data[row * row_step + k * depth_step].
struct Left {
  const float* data;
  int64_t row_step, depth_step;
};

// A right factor: element (k, col) is data[col / kPanel * panel_step + k * depth_step + col % kPanel].
struct Right {
  const float* data;
  int64_t panel_step, depth_step;
};

// A row-major matrix that starts as zeros, with room for whole tiles.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t cols)
      : stride_(round_up(cols, kPanel)), size_(round_up(rows, kTileRows) * stride_), memory_(size_) {
    clear();
  }
  void clear() { std::fill_n(row(0), size_, 0.f); }
  float* row(int64_t index) const { return memory_.data() + index * stride_; }
  int64_t stride() const { return stride_; }
  Left left() const { return {row(0), stride_, 1}; }
  Left transposed() const { return {row(0), 1, stride_}; }
  Right right(int64_t first_row = 0) const { return {row(first_row), kPanel, stride_}; }

 private:
  int64_t stride_, size_;
  Scratch memory_;
};

// A right factor that is written column by column, and kept panel by panel.
class Columns {
 public:
  Columns(int64_t depth, int64_t cols) : depth_(depth), memory_(depth * round_up(cols, kPanel)) {
    if (cols % kPanel) std::fill_n(panel_of(cols), depth * kPanel, 0.f);
  }
  void set(int64_t col, const float* values) {
    float* to = panel_of(col) + col % kPanel;
    for (int64_t k = 0; k < depth_; ++k) to[k * kPanel] = values[k];
  }
  // `first_col` is a multiple of kPanel.
  Right right(int64_t first_col = 0) const { return {panel_of(first_col), depth_ * kPanel, kPanel}; }

 private:
  float* panel_of(int64_t col) const { return memory_.data() + col / kPanel * kPanel * depth_; }

  int64_t depth_;
  Scratch memory_;
};

__attribute__((noinline)) inline void multiply_tile(const float* a, int64_t row_step, int64_t a_step, const float* b,
                                                    int64_t b_step, int64_t depth, float* c, int64_t stride, bool add) {
  Floats sums[kTileRows][2] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, a += a_step, b += b_step) {
    const Floats low = load(b), high = load(b + kLanes);
#pragma GCC unroll 12
    for (int row = 0; row < kTileRows; ++row) {
      sums[row][0] += a[row * row_step] * low;
      sums[row][1] += a[row * row_step] * high;
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kTileRows; ++row, c += stride) {
    store(c, add ? sums[row][0] + load(c) : sums[row][0]);
    store(c + kLanes, add ? sums[row][1] + load(c + kLanes) : sums[row][1]);
  }
}

// c = a b, or c += a b if `add`, from row `first_row` of c on. `rows` and `cols` are rounded up to whole tiles.
inline void multiply(Left a, Right b, int64_t rows, int64_t depth, int64_t cols, const Matrix& c, bool add = false,
                     int64_t first_row = 0) {
  constexpr int64_t kDepth = 128, kRows = 8 * kTileRows;  // What a panel meets stays in the L1 cache.
  for (int64_t k = 0; k == 0 || k < depth; k += kDepth) {
    for (int64_t top = 0; top < rows; top += kRows) {
      for (int64_t col = 0; col < cols; col += kPanel) {
        const float* panel = b.data + col / kPanel * b.panel_step + k * b.depth_step;
        for (int64_t row = top; row < std::min(top + kRows, rows); row += kTileRows) {
          multiply_tile(a.data + row * a.row_step + k * a.depth_step, a.row_step, a.depth_step, panel, b.depth_step,
                        std::min(kDepth, depth - k), c.row(first_row + row) + col, c.stride(), add || k > 0);
        }
      }
    }
  }
}

}  // namespace rtf::RTF_ISA::small
