// The product with a packed matrix. A tile of sums stays in registers over the whole depth, so each sum is one chain
// in the order of the inputs, whatever the tile. A chunk of panels stays in the L2 cache while all rows pass it, and
// the next chunk is fetched meanwhile.
//
// With int8 weights, each row of x becomes 16-bit integers with a scale of its own. That costs AVX2 no more than 8 bits
// would, and outliers among the activations do no harm. The integer sums are exact.
#include <cmath>
#include <vector>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/word_vectors.h"
#include "kernels/runtime/memory.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

constexpr int kPanelCols = PackedMatrix::kPanelCols, kLineBytes = PackedMatrix::kLineBytes;
constexpr int kPanelVectors = kPanelCols / kLanes;
#if RTF_LANES == 16
constexpr int kTileRows = 6, kTileSums = 24;
#elif RTF_LANES == 8
constexpr int kTileRows = 6, kTileSums = 12;
#elif defined(__aarch64__)
constexpr int kTileRows = 5, kTileSums = 20;
#else
constexpr int kTileRows = 2, kTileSums = 8;
#endif
constexpr int64_t kChunkBytes = 64 << 10;
constexpr int kChunkCols = 256;                           // at most
constexpr int kSumsStride = kChunkCols + 3 * kPanelCols;  // A chunk may begin and end inside a panel.
constexpr int64_t kBlockBytes = 1 << 20;                  // of x, in one task
constexpr int kStreamAhead = 8 * kLineBytes;

// How many panels a tile takes: few rows have too few sums to hide the latency of a multiply-add.
constexpr int tile_panels(int rows) {
  const int fitting = kTileSums / (rows * kPanelVectors);
  return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
}

// Each kind of arithmetic says how a line of a panel meets the next `kParts` words of a row.
// `weights` gives the vector of the line that begins at column `col`.

struct Float32 {
  using Sum = Floats;
  static constexpr int kParts = 1;
  static RTF_INLINE FloatBits weights(const char* line, int col, int) { return load_words(line + 4 * col); }
  static RTF_INLINE void add(Sum& sum, FloatBits x, FloatBits w) { sum += Floats(x) * Floats(w); }
};

// The same sums as Float32 on the same values.
struct BFloat16 : Float32 {
  static constexpr int kParts = 2;
  static RTF_INLINE FloatBits weights(const char* line, int col, int part) {
    const FloatBits words = load_words(line + 4 * col);
    return part ? words & 0xffff0000 : words << 16;
  }
};

// Likewise.
struct Float16 : Float32 {
  static constexpr int kParts = 2;
  static RTF_INLINE FloatBits weights(const char* line, int col, int part) {
    return FloatBits(load_float16(line + 2 * (part * kPanelCols + col)));
  }
};

// A row holds the inputs 0, 2, 1, 3 of each four.
template <void (*kAdd)(FloatBits&, FloatBits, FloatBits)>
struct Int8 {
  using Sum = FloatBits;
  static constexpr int kParts = 2;
  static RTF_INLINE FloatBits weights(const char* line, int col, int part) {
    const FloatBits words = load_words(line + 4 * col);
    return part ? widen_bytes<true>(words) : widen_bytes<false>(words);
  }
  static RTF_INLINE void add(Sum& sum, FloatBits x, FloatBits w) { kAdd(sum, x, w); }
};

// For words that need no unpacking.
template <typename SumType, void (*kAdd)(SumType&, FloatBits, FloatBits)>
struct WordDot {
  using Sum = SumType;
  static constexpr int kParts = 1;
  static RTF_INLINE FloatBits weights(const char* line, int col, int) { return load_words(line + 4 * col); }
  static RTF_INLINE void add(Sum& sum, FloatBits x, FloatBits w) { kAdd(sum, x, w); }
};

// Whether a row holds all high bytes and then all low bytes, and so takes two passes over a panel.
template <typename Kind>
constexpr bool kHasBytePlanes = false;
#ifdef RTF_INT8_DOT
using Int8Dot = WordDot<FloatBits, add_int8_quads>;
template <>
constexpr bool kHasBytePlanes<Int8Dot> = true;
#endif

// Rounding x to bfloat16 loses as much as rounding the weights did. So weights that lost nothing keep x in float32.
bool rounds_inputs([[maybe_unused]] const PackedMatrix& w) {
#ifdef RTF_BFLOAT16_DOT
  static const bool can = has_bfloat16_dot();
  return can && w.header().type == RTF_WEIGHTS_BFLOAT16 && !w.header().is_exact;
#else
  return false;
#endif
}

bool splits_bytes() {
#ifdef RTF_INT8_DOT
  static const bool can = has_int8_dot();
  return can;
#else
  return false;
#endif
}

struct Tile {
  const char* x[kTileRows];
  const char* panels;
  int64_t lines;          // of each panel
  float* sums;            // [rows, kSumsStride]; integers for int8
  const char* prefetch;   // This tile's share of the next chunk,
  int64_t prefetch_step;  // and how many bytes of it go with each line of a panel.
};

// Nearly all time is spent here. With `kStreams`, the panels come from memory and serve this tile alone.
template <typename Kind, int kRows, int kPanels, bool kStreams>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  constexpr int kVectors = kPanels * kPanelVectors;
  typename Kind::Sum sums[kRows][kVectors] = {};
  const int64_t lines = tile.lines, panel_bytes = lines * kLineBytes, step = tile.prefetch_step;
  for (int plane = 0; plane <= kHasBytePlanes<Kind>; ++plane) {
    const char *line = tile.panels, *prefetch = tile.prefetch;
    const int64_t end = (plane + 1) * lines * 4 * Kind::kParts;
    int64_t at = plane * lines * 4;
    do {  // If the loop might not run, the compiler would keep the sums on the stack.
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel) {
        if constexpr (kStreams) {
          __builtin_prefetch(line + panel * panel_bytes + kStreamAhead);
        } else {
          __builtin_prefetch(prefetch, 0, 2);
          prefetch += step;
        }
      }
#pragma GCC unroll 2
      for (int part = 0; part < Kind::kParts; ++part) {
        FloatBits w[kVectors];
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          w[v] = Kind::weights(line + v / kPanelVectors * panel_bytes, v % kPanelVectors * kLanes, part);
        }
#pragma GCC unroll 6
        for (int row = 0; row < kRows; ++row) {
          const FloatBits x = splat_word(tile.x[row] + at + 4 * part);
#pragma GCC unroll 16
          for (int v = 0; v < kVectors; ++v) Kind::add(sums[row][v], x, w[v]);
        }
      }
      line += kLineBytes;
    } while ((at += 4 * Kind::kParts) < end);
    if constexpr (kHasBytePlanes<Kind>) {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] <<= plane ? 0 : 8;
    }
  }
  float* const out = tile.sums;
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    store_words(out + i / kVectors * kSumsStride + i % kVectors * kLanes, FloatBits(sums[i / kVectors][i % kVectors]));
  }
}

// The sums of `rows` rows with `count` panels.
template <typename Kind, bool kStreams, int kRows = kTileRows>
void multiply_panels(Tile tile, int rows, int64_t count) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_panels<Kind, kStreams, kRows - 1>(tile, rows, count);
  }
  constexpr int kPanels = tile_panels(kRows);
  while (count > 0) {
    const int taken = count >= kPanels ? kPanels : 1;
    taken == 1 ? multiply_tile<Kind, kRows, 1, kStreams>(tile) : multiply_tile<Kind, kRows, kPanels, kStreams>(tile);
    tile.panels += taken * tile.lines * kLineBytes;
    tile.prefetch += taken * tile.lines * tile.prefetch_step;
    tile.sums += taken * kPanelCols;
    count -= taken;
  }
}

// Makes two lines of each line: float32 of 16-bit floats, or int16 of int8.
template <typename Kind>
void widen_panels(const char* panels, int64_t lines, float* wide) {
  for (int64_t line = 0; line < lines; ++line) {
    for (int j = 0; j < kPanelCols; j += kLanes) {
      const FloatBits first = Kind::weights(panels + line * kLineBytes, j, 0);
      const FloatBits second = Kind::weights(panels + line * kLineBytes, j, 1);
      store_words(wide + 2 * line * kPanelCols + j, first);
      store_words(wide + (2 * line + 1) * kPanelCols + j, second);
    }
  }
}

using PanelProduct = void (*)(Tile, int rows, int64_t count);

struct Arithmetic {
  PanelProduct streaming, cached;
  // If there is one, `cached` takes what this has made of the panels: many rows then share the unpacking.
  void (*widen)(const char* panels, int64_t lines, float* wide) = nullptr;
};

template <typename Kind>
constexpr Arithmetic kArithmetic{multiply_panels<Kind, true>, multiply_panels<Kind, false>};

template <typename Narrow, typename Wide>
constexpr Arithmetic kWidening{multiply_panels<Narrow, true>, multiply_panels<Wide, false>, widen_panels<Narrow>};

template <void (*kAdd)(FloatBits&, FloatBits, FloatBits)>
constexpr Arithmetic kInt16Arithmetic = kWidening<Int8<kAdd>, WordDot<FloatBits, kAdd>>;

Arithmetic arithmetic_for(const PackedMatrix& w) {
  if (w.header().type == RTF_WEIGHTS_FLOAT32) return kArithmetic<Float32>;
#ifdef RTF_BFLOAT16_DOT
  if (rounds_inputs(w)) return kArithmetic<WordDot<Floats, add_bfloat16_pairs>>;
#endif
  if (w.header().type == RTF_WEIGHTS_BFLOAT16) return kWidening<BFloat16, Float32>;
  if (w.header().type == RTF_WEIGHTS_FLOAT16) return kWidening<Float16, Float32>;
#ifdef RTF_VNNI
  if (static const bool can = has_vnni(); can) return kInt16Arithmetic<add_int16_pairs_vnni>;
#endif
#ifdef RTF_INT8_DOT
  if (splits_bytes()) return kArithmetic<Int8Dot>;
#endif
  return kInt16Arithmetic<add_int16_pairs>;
}

// This thread's buffer of at least `count` floats.
float* workspace(int64_t count) {
  static thread_local Scratch memory(0);
  static thread_local int64_t capacity = 0;
  if (count > capacity) {
    memory = Scratch(count);
    capacity = count;
  }
  return memory.data();
}

// Writes `x` [count] to `out` as 16-bit integers, with zeros up to `padded`, and returns the value of one step.
// That is NaN if x is not finite.
float quantize_row(const float* x, int64_t count, int64_t padded, void* out) {
  Floats peak{}, total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats size = magnitude(load(x + i, count - i));
    peak = max(size, peak);
    total += size;
  }
  constexpr float kMostSteps = 127 * 256 + 127;  // Both bytes fit an int8.
  const float sum = sum_of_lanes(total);
  if (!std::isfinite(sum)) {
    std::memset(out, 0, 2 * padded);
    return NAN;
  }
  // No sum with weights of up to 127 may pass 2^31. Rounding adds up to half a step to each input.
  const float budget = std::max(1.68e7f - 0.5f * count, 8.4e6f);
  const float scale = std::max({greatest_lane(peak) / kMostSteps, sum / budget, std::numeric_limits<float>::min()});
  const float inverse = 1 / scale;
  typedef int16_t HalfShorts __attribute__((vector_size(2 * kLanes)));
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  char* const bytes = static_cast<char*>(out);
  const bool splits = splits_bytes();
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints steps = Ints(to_integer(load(x + i, count - i) * inverse));
    if (splits) {  // Only with 4 lanes, so no store passes `padded`.
      const Bytes high = __builtin_convertvector((steps + 128) >> 8, Bytes),
                  low = __builtin_convertvector(steps, Bytes);
      std::memcpy(bytes + i, &high, sizeof high);
      std::memcpy(bytes + padded + i, &low, sizeof low);
    } else {
      Ints ordered;
      for (int lane = 0; lane < kLanes; ++lane) ordered[lane] = steps[(lane & ~3) | (lane & 1) << 1 | (lane & 2) >> 1];
      const HalfShorts narrow = __builtin_convertvector(ordered, HalfShorts);
      std::memcpy(bytes + 2 * i, &narrow, sizeof narrow);
    }
  }
  return scale;
}

void round_row(const float* x, int64_t count, void* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Halves narrow = __builtin_convertvector(to_bfloat16(load(x + i, count - i)) >> 16, Halves);
    std::memcpy(static_cast<char*>(out) + 2 * i, &narrow, sizeof narrow);
  }
}

// x times the normal distribution at x, by formula 7.1.26 of Abramowitz and Stegun.
RTF_INLINE Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + (0.3275911f * 0.70710678f) * magnitude(x));
  const Floats series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Floats tail = 0.5f * series * exp(-0.5f * x * x);
  return x * (x < 0 ? tail : 1.f - tail);
}

// Calls `apply` with the activation as a function of a vector.
template <typename Apply>
void with_activation(RtfActivation activation, Apply apply) {
  switch (activation) {
    case RTF_IDENTITY:
      return apply([](Floats x) { return x; });
    case RTF_RELU:
      return apply([](Floats x) { return max(Floats{}, x); });
    case RTF_GELU:
      return apply([](Floats x) { return gelu(x); });
    case RTF_GELU_TANH:
      return apply([](Floats x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); });
    case RTF_SILU:
      return apply([](Floats x) { return x * sigmoid(x); });
    case RTF_SIGMOID:
      return apply([](Floats x) { return sigmoid(x); });
    case RTF_TANH:
      return apply([](Floats x) { return tanh(x); });
    case RTF_RELU_SQUARE:
      return apply([](Floats x) { return max(Floats{}, x) * x; });
  }
  fail("there is no activation ", int(activation));
}

// The columns of a matrix that one chunk of y needs, or with a gate one half of them.
struct Span {
  int64_t begin, count;

  int64_t first_panel() const { return begin / kPanelCols; }
  int64_t panels() const { return ceil_div(begin + count, kPanelCols) - first_panel(); }
};

// Turns the sums of a tile into x w + bias, for one span.
struct Affine {
  const float *sums, *scales, *bias;  // Only int8 has scales.

  // `step` is the scale of the row of x.
  RTF_INLINE Floats at(int row, int64_t col, int64_t lanes, float step) const {
    const FloatBits sum = load_words(sums + row * kSumsStride + col);
    const Floats offset = bias ? load(bias + col, lanes) : Floats{};
    if (!scales) return Floats(sum) + offset;
    return __builtin_convertvector(Ints(sum), Floats) * (load(scales + col, lanes) * step) + offset;
  }
};

// One call of `multiply` on one thread.
class Product {
 public:
  Product(const MatrixInput& x, const PackedMatrix& w, const Epilogue& epilogue, StridedRows<float> y)
      : x_(x), w_(w), epilogue_(epilogue), y_(y), arithmetic_(arithmetic_for(w)) {}

  void run(Columns columns) {
    const int64_t width = chunk_width();
    for (int64_t begin = columns.begin, end; begin < columns.end; begin = end) {
      end = std::min(begin / kPanelCols * kPanelCols + width, columns.end);
      run_chunk(begin, end - begin);
    }
  }

 private:
  int64_t chunk_width() const {
    if (streams_) return kChunkCols;
    const int64_t unit = tile_panels(ceil_div(x_.rows(), tiles_));
    const int64_t fitting = kChunkBytes / std::max<int64_t>(halves_ * unit * lines_ * kLineBytes, 1) * unit;
    return std::clamp<int64_t>(fitting, unit, kChunkCols / kPanelCols) * kPanelCols;
  }

  void run_chunk(int64_t begin, int64_t count) {
    const Span spans[2] = {{begin, count}, {begin + w_.outputs() / 2, count}};
    const int64_t packed_lines = w_.header().panel_lines(), wide_size = (spans[0].panels() + 1) * lines_ * kPanelCols;
    const char* panels[2];
    for (int half = 0; half < halves_; ++half) {
      panels[half] = w_.panel(spans[half].first_panel());
      if (!widens_) continue;
      float* wide = workspace(halves_ * wide_size) + half * wide_size;
      arithmetic_.widen(panels[half], spans[half].panels() * packed_lines, wide);
      panels[half] = reinterpret_cast<const char*>(wide);
    }
    const int64_t prefetch_step = ceil_div(widens_ ? kLineBytes / 2 : kLineBytes, tiles_);
    for (int64_t index = 0, first = 0; index < tiles_; ++index) {
      const int rows = x_.rows() / tiles_ + (index < x_.rows() % tiles_);
      Tile tile{};
      for (int row = 0; row < rows; ++row) {
        tile.x[row] = x_.row(first + row);
        for (int64_t j = 0; j < count; j += kPanelCols) __builtin_prefetch(y_[first + row] + begin + j, 1);
      }
      tile.lines = lines_;
      tile.prefetch_step = prefetch_step;
      for (int half = 0; half < halves_; ++half) {
        const int64_t taken = spans[half].panels();
        tile.panels = panels[half];
        tile.sums = sums_[half][0];
        tile.prefetch = w_.panel(spans[half].first_panel() + taken) + index * taken * lines_ * prefetch_step;
        if (lines_ == 0) std::memset(sums_[half], 0, sizeof sums_[half]);
        if (lines_ > 0) (streams_ ? arithmetic_.streaming : arithmetic_.cached)(tile, rows, taken);
      }
      with_activation(epilogue_.activation, [&](auto activate) { finish_tile(first, rows, spans, activate); });
      first += rows;
    }
  }

  Affine affine(int half, Span span) const {
    const bool is_integer = w_.header().type == RTF_WEIGHTS_INT8;
    return {&sums_[half][0][span.begin % kPanelCols], is_integer ? w_.scales() + span.begin : nullptr,
            epilogue_.bias ? epilogue_.bias + span.begin : nullptr};
  }

  // Writes the rows of y from `first` on. All it reads is copied first, since any store might change a member.
  template <typename Activate>
  void finish_tile(int64_t first, int rows, const Span (&spans)[2], Activate activate) const {
    const int64_t begin = spans[0].begin, count = spans[0].count;
    const bool is_gated = halves_ == 2, activates_second = epilogue_.gating == RTF_ACTIVATE_SECOND_HALF;
    const Affine value = affine(activates_second, spans[activates_second]);
    const Affine factor = affine(!activates_second, spans[!activates_second]);
    const float scale = epilogue_.scale;
    for (int row = 0; row < rows; ++row) {
      const float step = value.scales ? x_.scale(first + row) : 1;
      const float* const residual = epilogue_.residual.data ? epilogue_.residual[first + row] + begin : nullptr;
      float* const y = y_[first + row] + begin;
      const auto finish = [=](int64_t j, int64_t lanes) __attribute__((always_inline)) {
        Floats result = activate(value.at(row, j, lanes, step));
        if (is_gated) result *= factor.at(row, j, lanes, step);
        store(y + j, scale * result + (residual ? load(residual + j, lanes) : Floats{}), lanes);
      };
      int64_t j = 0;
      for (; j + kLanes <= count; j += kLanes) finish(j, kLanes);
      if (j < count) finish(j, count - j);
    }
  }

  const MatrixInput& x_;
  const PackedMatrix& w_;
  const Epilogue& epilogue_;
  const StridedRows<float> y_;
  const Arithmetic arithmetic_;
  const int halves_ = epilogue_.gating == RTF_NO_GATE ? 1 : 2;
  const int64_t tiles_ = ceil_div(x_.rows(), kTileRows);
  const bool streams_ = tiles_ == 1, widens_ = arithmetic_.widen && !streams_;
  const int64_t lines_ = w_.header().panel_lines() * (widens_ ? 2 : 1);
  alignas(64) float sums_[2][kTileRows][kSumsStride];
};

}  // namespace

void activate(RtfActivation activation, float* values, int64_t count) {
  with_activation(activation, [&](auto function) {
    for (int64_t j = 0; j < count; j += kLanes) store(values + j, function(load(values + j)));
  });
}

MatrixInput::MatrixInput(StridedRows<const float> x, int64_t rows, const PackedMatrix& w) : rows_(rows), values_(x) {
  const int64_t count = w.inputs(), padded = w.header().panel_lines() * w.header().inputs_per_word();
  const bool quantizes = w.header().type == RTF_WEIGHTS_INT8, rounds = rounds_inputs(w);
  if (!quantizes && !rounds && padded == count) return;
  // An odd number of cache lines keeps the rows of a tile in different sets of the cache.
  const int64_t stride = (ceil_div(quantizes || rounds ? ceil_div(padded, 2) : padded, 16) | 1) * 16;
  copy_.reset(new float[rows + rows * stride]);  // the scales, and then the rows
  values_ = {copy_.get() + rows, stride};
  for (int64_t row = 0; row < rows; ++row) {
    float* out = copy_.get() + rows + row * stride;
    if (quantizes) {
      copy_[row] = quantize_row(x[row], count, padded, out);
    } else if (rounds) {
      round_row(x[row], count, out);
    } else {
      std::fill(std::copy_n(x[row], count, out), out + padded, 0.f);
    }
  }
}

void multiply(const MatrixInput& x, const PackedMatrix& w, const Epilogue& epilogue, StridedRows<float> y,
              Columns columns) {
  if (x.rows() > 0) Product(x, w, epilogue, y).run(columns);
}

void multiply(StridedRows<const float> x, int64_t rows, const PackedMatrix& w, const Epilogue& epilogue,
              StridedRows<float> y) {
  const int threads = threads_for(w.cycles(rows));
  const int64_t width = epilogue.width(w), tiles = ceil_div(rows, kTileRows);
  // Each block of rows reads all weights, so blocks are few: just enough for each to stay in the cache.
  int64_t blocks = std::min(ceil_div(rows * w.inputs() * 4, kBlockBytes), ceil_div(rows, 96));
  if (blocks > 1 || width < 32 * threads) blocks = round_up(blocks, threads);
  blocks = std::clamp<int64_t>(blocks, 1, std::max<int64_t>(tiles, 1));
  const int64_t parts = ceil_div(threads, blocks);
  parallel_for(blocks * parts, threads, [&](int64_t task) {
    const int64_t block = task / parts, first = tiles * block / blocks * kTileRows;
    const int64_t end = std::min(tiles * (block + 1) / blocks * kTileRows, rows);
    Epilogue own = epilogue;
    own.residual = epilogue.residual.from(first);
    multiply(MatrixInput(x.from(first), end - first, w), w, own, y.from(first),
             Columns::share(width, task % parts, parts));
  });
}

void matrix_product(const RtfMatrixProduct& p) {
  if (p.gating < RTF_NO_GATE || p.gating > RTF_ACTIVATE_SECOND_HALF) fail("there is no gating ", p.gating);
  if (p.activation < RTF_IDENTITY || p.activation > RTF_RELU_SQUARE) fail("there is no activation ", p.activation);
  const PackedMatrix w(p.matrix, p.words);
  w.check_shape("matrix", p.inputs, p.gating == RTF_NO_GATE ? p.outputs : 2 * p.outputs);
  std::vector<int64_t> real;
  for (int64_t row = 0; p.is_real && row < p.rows; ++row) {
    if (p.is_real[row]) real.push_back(row);
  }
  const int64_t* index = p.is_real ? real.data() : nullptr;
  const Epilogue epilogue{p.bias, RtfActivation(p.activation), RtfGating(p.gating), 1, {p.residual, p.outputs, index}};
  prefer_huge_pages(p.y, p.rows * p.outputs);
  multiply({p.x, p.inputs, index}, p.is_real ? real.size() : p.rows, w, epilogue, {p.y, p.outputs, index});
  // Zeros in the padding could become NaN in a user's x / |x|, which no multiplication by a mask removes.
  for (int64_t row = 0; p.is_real && row < p.rows; ++row) {
    if (real.empty()) {
      std::fill_n(p.y + row * p.outputs, p.outputs, 0.f);
    } else if (!p.is_real[row]) {
      std::copy_n(p.y + real[0] * p.outputs, p.outputs, p.y + row * p.outputs);
    }
  }
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(matrix_product, RtfMatrixProduct)
