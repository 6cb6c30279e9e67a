// Matrix products on lists of row pointers, so that padded frames are left out without a copy.
// Each sum is taken in the same order whatever the number of rows or threads, so results repeat to the bit.
#pragma once

#include <vector>

#include "kernels/cpu/simd.h"
#include "kernels/runtime/memory.h"

namespace rtf::RTF_ISA {

// A view of a matrix. Each of `lines` points to a row or, if `transposed`, to a column, which begins at `offset`.
template <typename T>
struct View {
  T* const* lines;
  int64_t rows, cols;
  bool transposed = false;
  int64_t offset = 0;

  T* line(int64_t index) const { return lines[index] + offset; }
  View transpose() const { return {lines, cols, rows, !transposed, offset}; }

  // At most `height` rows and `width` columns, from (row, col) on.
  View block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    return {lines + (transposed ? col : row), std::min(height, rows - row), std::min(width, cols - col), transposed,
            offset + (transposed ? row : col)};
  }
};
using Factor = View<const float>;
using Product = View<float>;  // Never transposed.

// The row pointers that a view needs.
template <typename T>
struct Rows {
  int64_t cols;
  std::vector<T*> pointers{};

  explicit Rows(int64_t cols) : cols(cols) {}
  Rows(T* dense, int64_t rows, int64_t cols) : cols(cols) {
    for (int64_t row = 0; row < rows; ++row) add(dense + row * cols);
  }
  void clear() { pointers.clear(); }
  void add(T* row) { pointers.push_back(row); }
  View<T> view() const { return {pointers.data(), int64_t(pointers.size()), cols}; }
};

enum class Write { kSet, kAdd };

// A right factor, copied into the order in which products read it. Worth it for weights that serve many steps.
class PackedFactor {
 public:
  explicit PackedFactor(Factor b);
  // One that `pack` has left in `data`, for a product with `cols` columns or fewer.
  PackedFactor(const float* data, int64_t depth, int64_t cols);

  // Writes `b` to `data` [b.rows, b.cols rounded up to two vectors].
  static void pack(Factor b, float* data);

  // One of `parts` shares of the columns of c. The last ones may have none.
  static Product share(Product c, int part, int parts);

  // c = a b, or c += a b, on this thread, for such a share.
  void multiply(Factor a, Product c, Write write, int part, int parts) const;

 private:
  int64_t depth_, padded_cols_;
  Scratch memory_;
  const float* data_;
};

// c = a b, on all threads. A `bias` [c.cols] is added to each row.
void matmul(Factor a, Factor b, Product c, const float* bias = nullptr);

// About how long one thread takes for that many multiply-adds.
constexpr double matmul_cycles(double rows, double depth, double cols) { return rows * depth * cols / (2 * kLanes); }

}  // namespace rtf::RTF_ISA
