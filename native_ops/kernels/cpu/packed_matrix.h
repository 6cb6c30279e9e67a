// Products with weights that were packed once, in 32, 16 or 8 bits, and with a fused epilogue.
// A row of the result depends on that row of the input alone: not on the other rows, their number, or the threads.
//
//   const PackedMatrix w(call.ints("matrix"), call.size('P'));
//   multiply({x, w.inputs()}, rows, w, {.bias = bias, .activation = RTF_RELU}, {y, w.outputs()});
#pragma once

#include <memory>

#include "kernels/cpu/simd.h"
#include "kernels/matrix_api.h"

namespace rtf::RTF_ISA {

// A view of the words that `rtf_pack_matrix` wrote. They are lines of 64 bytes: the header, the scales of int8, and
// panels of 16 columns. In a panel, a line has one word for each column, with the weights of 1, 2 or 4 inputs.
// Only in float16 a line has the 16 columns of one input and then those of the next, as the CPU widens them.
class PackedMatrix {
 public:
  static constexpr int kPanelCols = 16, kLineBytes = 64;

  struct Header {
    static constexpr int32_t kFormat = 0x52544d31;
    int32_t format, type, inputs, outputs;
    int32_t is_exact;  // Whether packing changed no value.

    int inputs_per_word() const { return type == RTF_WEIGHTS_INT8 ? 4 : type == RTF_WEIGHTS_FLOAT32 ? 1 : 2; }
    int64_t panels() const { return ceil_div(outputs, kPanelCols); }
    int64_t panel_lines() const { return ceil_div(inputs, inputs_per_word()); }
    int64_t first_word(int64_t panel) const {
      return kPanelCols * (1 + (type == RTF_WEIGHTS_INT8 ? panels() : 0) + panel * panel_lines());
    }
    int64_t words() const { return first_word(panels()); }
  };

  // Fails unless the `count` words are a packed matrix.
  PackedMatrix(const int32_t* words, int64_t count);

  // Fails unless the matrix has that shape. `name` is for the message.
  void check_shape(const char* name, int64_t inputs, int64_t outputs) const;

  int64_t inputs() const { return header_.inputs; }
  int64_t outputs() const { return header_.outputs; }
  const Header& header() const { return header_; }
  const char* panel(int64_t index) const { return reinterpret_cast<const char*>(words_ + header_.first_word(index)); }
  const float* scales() const { return reinterpret_cast<const float*>(words_ + kPanelCols); }

  // About how long one thread takes for a product with that many rows, for `threads_for`.
  double cycles(int64_t rows) const;

 private:
  const int32_t* words_;
  Header header_;
};

// Rows that are `stride` floats apart. With an `index`, only those that it lists.
template <typename T>
struct StridedRows {
  T* data = nullptr;
  int64_t stride = 0;
  const int64_t* index = nullptr;

  T* operator[](int64_t row) const { return data + (index ? index[row] : row) * stride; }
  StridedRows from(int64_t row) const {
    return index ? StridedRows{data, stride, index + row} : StridedRows{data ? data + row * stride : data, stride};
  }
};

// In place, on whole vectors: `values` must have room for `count` rounded up to those.
void activate(RtfActivation activation, float* values, int64_t count);

// y = residual + scale * activation(x w + bias). With a gate, the two halves of x w + bias are multiplied.
struct Epilogue {
  const float* bias = nullptr;  // [w.outputs()]
  RtfActivation activation = RTF_IDENTITY;
  RtfGating gating = RTF_NO_GATE;
  float scale = 1;
  StridedRows<const float> residual{};  // It may be y.

  // The columns of y.
  int64_t width(const PackedMatrix& w) const { return gating == RTF_NO_GATE ? w.outputs() : w.outputs() / 2; }
};

// The rows of x in the form that products with `w` read. That is x itself, which must then outlive this, or a
// quantised copy, which the constructor makes on the calling thread. Any number of threads may share it.
class MatrixInput {
 public:
  MatrixInput(StridedRows<const float> x, int64_t rows, const PackedMatrix& w);

  int64_t rows() const { return rows_; }
  const char* row(int64_t index) const { return reinterpret_cast<const char*>(values_[index]); }
  float scale(int64_t index) const { return copy_[index]; }  // for int8

 private:
  int64_t rows_;
  StridedRows<const float> values_;
  std::unique_ptr<float[]> copy_;
};

struct Columns {
  int64_t begin, end;

  // One of `parts` about equal shares of `width` columns, cut where products are fastest. It may be empty.
  static Columns share(int64_t width, int64_t part, int64_t parts) {
    const int64_t unit = kLanes == 16 || width >= 256 * parts ? 64 : 16, units = ceil_div(width, unit);
    return {std::min(units * part / parts * unit, width), std::min(units * (part + 1) / parts * unit, width)};
  }
};

// Writes those `columns` of y, on the calling thread. They may be any, and are fastest in multiples of 64.
void multiply(const MatrixInput& x, const PackedMatrix& w, const Epilogue& epilogue, StridedRows<float> y,
              Columns columns);

// Writes all of y, on as many threads as pay.
void multiply(StridedRows<const float> x, int64_t rows, const PackedMatrix& w, const Epilogue& epilogue,
              StridedRows<float> y);

}  // namespace rtf::RTF_ISA
