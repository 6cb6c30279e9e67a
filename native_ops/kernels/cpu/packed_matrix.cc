// Packing a matrix, with its rounding to bfloat16 or int8, and unpacking it.
#include "kernels/cpu/packed_matrix.h"

#include "kernels/cpu/word_vectors.h"
#include "kernels/runtime/memory.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

using Header = PackedMatrix::Header;
constexpr int kCols = PackedMatrix::kPanelCols;

// Whether `lost_bits` finds none in any vector of the values.
template <typename LostBits>
bool is_lossless(const float* values, int64_t count, LostBits lost_bits) {
  constexpr int64_t kBlock = 4096;  // Trained weights fail in the first one.
  for (int64_t first = 0; first < count; first += kBlock) {
    FloatBits seen{};
    for (int64_t i = first; i < std::min(first + kBlock, count); i += kLanes) {
      seen |= lost_bits(load(values + i, count - i));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (seen[lane]) return false;
    }
  }
  return true;
}

bool fits_bfloat16(const float* values, int64_t count) {
  return is_lossless(values, count, [](Floats x) { return FloatBits(x) & 0xffff; });
}

bool fits_float16(const float* values, int64_t count) {
  return is_lossless(values, count, [](Floats x) { return FloatBits(x) ^ FloatBits(from_float16(exact_float16(x))); });
}

Header header_for(const RtfPackMatrix& p) {
  const auto header = [&](int32_t type, bool is_exact) {
    return Header{Header::kFormat, type, int32_t(p.inputs), int32_t(p.outputs), is_exact};
  };
  const int64_t count = p.inputs * p.outputs;
  if (p.type == RTF_WEIGHTS_BFLOAT16) return header(p.type, fits_bfloat16(p.w, count));
  if (p.type != RTF_WEIGHTS_AUTO) return header(p.type, p.type == RTF_WEIGHTS_FLOAT32);
  if (fits_bfloat16(p.w, count)) return header(RTF_WEIGHTS_BFLOAT16, true);
  return header(kWidensFloat16 && fits_float16(p.w, count) ? RTF_WEIGHTS_FLOAT16 : RTF_WEIGHTS_FLOAT32, true);
}

// Copies the panel that begins at column `first` to `out` [depth, kCols], with zeros beyond the matrix.
void copy_panel(const RtfPackMatrix& p, int64_t first, int64_t depth, float* out) {
  const int64_t cols = std::min<int64_t>(kCols, p.outputs - first);
  std::fill(out + (cols < kCols ? 0 : p.inputs * kCols), out + depth * kCols, 0.f);
  for (int64_t k = 0; k < p.inputs; ++k, out += kCols) {
    if (p.transposed) {
      for (int64_t j = 0; j < cols; ++j) out[j] = p.w[(first + j) * p.inputs + k];
    } else {
      const float* row = p.w + k * p.outputs + first;
      __builtin_prefetch(row + 16 * p.outputs);
      for (int j = 0; j < kCols; j += kLanes) store(out + j, load(row + j, cols - j));
    }
  }
}

void round_panel(const float* values, int64_t lines, int32_t* panel) {
  for (int64_t line = 0; line < lines; ++line) {
    for (int j = 0; j < kCols; j += kLanes) {
      const float* pair = values + 2 * line * kCols + j;
      store_words(panel + line * kCols + j, to_bfloat16(load(pair)) >> 16 | to_bfloat16(load(pair + kCols)));
    }
  }
}

void narrow_panel(const float* values, int64_t lines, int32_t* panel) {
  for (int64_t i = 0; i < 2 * lines * kCols; i += kLanes) {
    const Halves halves = __builtin_convertvector(exact_float16(load(values + i)), Halves);
    std::memcpy(panel + i / 2, &halves, sizeof halves);
  }
}

// Each column's greatest magnitude becomes 127. A column with a value that is not finite gets NaN as its scale.
void quantize_panel(const float* values, int64_t lines, int32_t* panel, float* scales) {
  for (int j = 0; j < kCols; j += kLanes) {
    Floats peak{}, zero_if_finite{};
    for (int64_t k = 0; k < 4 * lines; ++k) {
      const Floats value = load(values + k * kCols + j);
      peak = max(magnitude(value), peak);
      zero_if_finite += value * 0.f;
    }
    const Floats scale = peak / 127.f + zero_if_finite;
    store(scales + j, scale);
    for (int64_t line = 0; line < lines; ++line) {
      FloatBits word{};
      for (int byte = 0; byte < 4; ++byte) {
        const Floats steps = load(values + (4 * line + byte) * kCols + j) / scale;
        word |= (to_integer(scale > 0 ? steps : Floats{}) & 0xff) << 8 * byte;
      }
      store_words(panel + line * kCols + j, word);
    }
  }
}

float weight_at(const PackedMatrix& w, int64_t k, int64_t col) {
  if (w.header().type == RTF_WEIGHTS_FLOAT16) {
    return load_float16(w.panel(col / kCols) + 2 * (k * kCols + col % kCols / kLanes * kLanes))[col % kLanes];
  }
  const int per_word = w.header().inputs_per_word();
  uint32_t word;
  std::memcpy(&word, w.panel(col / kCols) + 4 * (k / per_word * kCols + col % kCols), 4);
  if (per_word == 4) return int8_t(word >> 8 * (k % 4)) * w.scales()[col];
  if (per_word == 2) word = word >> 16 * (k % 2) << 16;
  float value;
  std::memcpy(&value, &word, 4);
  return value;
}

}  // namespace

PackedMatrix::PackedMatrix(const int32_t* words, int64_t count) : words_(words), header_{} {
  if (count >= kPanelCols) std::memcpy(&header_, words, sizeof header_);
  const bool is_known = header_.format == Header::kFormat && header_.type >= RTF_WEIGHTS_FLOAT32 &&
                        header_.type <= RTF_WEIGHTS_FLOAT16 && header_.inputs >= 0 && header_.outputs >= 0;
  if (!is_known || header_.words() != count) fail("these ", count, " words are no packed matrix");
}

void PackedMatrix::check_shape(const char* name, int64_t wanted_inputs, int64_t wanted_outputs) const {
  if (inputs() != wanted_inputs || outputs() != wanted_outputs) {
    fail(name, " has shape [", inputs(), ", ", outputs(), "], but must be [", wanted_inputs, ", ", wanted_outputs, "]");
  }
}

double PackedMatrix::cycles(int64_t rows) const {
  constexpr double kBytesPerCycle = 4;  // from memory
  const double per_cycle = (header_.type == RTF_WEIGHTS_INT8 ? 4 : 2) * kLanes;
  return 4 * header_.words() / kBytesPerCycle + double(rows) * inputs() * outputs() / per_cycle;
}

void pack_matrix(const RtfPackMatrix& p) {
  if (p.type < RTF_WEIGHTS_AUTO || p.type > RTF_WEIGHTS_INT8) fail("there is no type of weights ", p.type);
  if (std::max(p.inputs, p.outputs) > INT32_MAX) fail("the matrix is too large");
  const Header header = header_for(p);
  const int32_t type = header.type;
  int32_t* words = p.allocate(p.owner, header.words());
  prefer_huge_pages(reinterpret_cast<float*>(words), header.words());
  std::fill_n(words, kCols, 0);
  std::memcpy(words, &header, sizeof header);
  const int64_t lines = header.panel_lines(), depth = lines * header.inputs_per_word();
  const int threads = threads_for(p.inputs * p.outputs);
  parallel_for(threads, threads, [&](int64_t part) {
    const Scratch values(type == RTF_WEIGHTS_FLOAT32 ? 0 : depth * kCols);
    for (int64_t index = header.panels() * part / threads; index < header.panels() * (part + 1) / threads; ++index) {
      int32_t* panel = words + header.first_word(index);
      copy_panel(p, index * kCols, depth,
                 type == RTF_WEIGHTS_FLOAT32 ? reinterpret_cast<float*>(panel) : values.data());
      if (type == RTF_WEIGHTS_BFLOAT16) round_panel(values.data(), lines, panel);
      if (type == RTF_WEIGHTS_FLOAT16) narrow_panel(values.data(), lines, panel);
      if (type == RTF_WEIGHTS_INT8) {
        quantize_panel(values.data(), lines, panel, reinterpret_cast<float*>(words) + (1 + index) * kCols);
      }
    }
  });
}

void unpack_matrix(const RtfUnpackMatrix& p) {
  const PackedMatrix w(p.matrix, p.words);
  w.check_shape("matrix", p.inputs, p.outputs);
  parallel_for(w.header().panels(), threads_for(4.0 * p.inputs * p.outputs), [&](int64_t panel) {
    for (int64_t k = 0; k < p.inputs; ++k) {
      for (int64_t col = panel * kCols; col < std::min((panel + 1) * kCols, p.outputs); ++col) {
        p.w[k * p.outputs + col] = weight_at(w, k, col);
      }
    }
  });
}

void matrix_rows(const RtfMatrixRows& p) {
  for (int64_t n = 0; n < p.count; ++n) {
    if (p.labels[n] < 0 || p.labels[n] >= p.outputs) {
      fail("indices[", n, "] = ", p.labels[n], " is not in [0, ", p.outputs, ")");
    }
  }
  const int threads = threads_for((p.w ? 1.0 : 8.0) * p.count * p.inputs);
  if (p.w) {
    parallel_for(p.count, threads,
                 [&](int64_t n) { std::copy_n(p.w + p.labels[n] * p.inputs, p.inputs, p.y + n * p.inputs); });
    return;
  }
  const PackedMatrix w(p.matrix, p.words);
  w.check_shape("matrix", p.inputs, p.outputs);
  parallel_for(p.count, threads, [&](int64_t n) {
    for (int64_t k = 0; k < p.inputs; ++k) p.y[n * p.inputs + k] = weight_at(w, k, p.labels[n]);
  });
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(pack_matrix, RtfPackMatrix)
RTF_EXPORT(unpack_matrix, RtfUnpackMatrix)
RTF_EXPORT(matrix_rows, RtfMatrixRows)
