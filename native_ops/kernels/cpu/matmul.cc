// The blocking follows Goto and van de Geijn (2008): a tile of c stays in registers, a panel of b near the core, a
// block of a in the L2 cache, and a task's panels in the L3 cache.
#include "kernels/cpu/matmul.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

#include "kernels/runtime/caches.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

#if RTF_LANES == 16
constexpr int kTileRows = 12;  // 24 sums in 32 registers
#elif defined(__aarch64__)
constexpr int kTileRows = 8;  // Of the 32 registers, each row takes one more for its element of a.
#else
constexpr int kTileRows = 6;  // 12 sums in 16 registers
#endif
constexpr int kPanelCols = 2 * kLanes;

// The depth of a block decides the order of the sums, so it follows the instruction set alone and not the caches.
// AVX2's small tiles need the greater depth to make up for the time that they take to begin and to end.
constexpr int kBlockDepth = kLanes == 8 ? 512 : 256;
constexpr int kBlockStride = kBlockDepth + 16;  // Not a power of two, which would put all rows in the same cache sets.
constexpr int kCacheLine = 64;
constexpr int kMaxBlockRows = 96;
constexpr int kMaxTaskSize = 1024;

// Whether a tile has a register to spare for a pointer to each row of a, and so can read rows that are not packed.
constexpr bool kHasRowPointers = kTileRows <= 8;

// A block of a takes up to half of the L2 cache. Panels and tiles of c pass through the rest.
int64_t block_rows() {
  const int64_t tiles = caches().l2 / 2 / (kTileRows * kBlockStride * sizeof(float));
  return std::clamp<int64_t>(tiles * kTileRows, kTileRows, kMaxBlockRows);
}

// The panels of all threads together take up to half of the L3 cache.
int64_t task_cols(int threads) {
  const int64_t cols = caches().l3 / 2 / threads / (kBlockDepth * sizeof(float));
  return std::clamp<int64_t>(cols / kPanelCols * kPanelCols, kMaxTaskSize / 2, kMaxTaskSize);
}

// Cuts `depth` into equal blocks, because a shallow last one would be slow.
int64_t block_depth(int64_t depth) {
  return depth <= kBlockDepth ? kBlockDepth : round_up(ceil_div(depth, ceil_div(depth, kBlockDepth)), 16);
}

// Writes four elements of each of `lines`, from `at` on, as the columns of `out` [4, stride].
#ifdef __AVX__
constexpr int kLinesAtOnce = 8;

RTF_INLINE void transpose_lines(const float* const* lines, int64_t at, float* out, int64_t stride) {
  __m256 in[4];
  for (int j = 0; j < 4; ++j) {
    in[j] =
        _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(lines[j] + at)), _mm_loadu_ps(lines[j + 4] + at), 1);
  }
  const __m256 low01 = _mm256_unpacklo_ps(in[0], in[1]), high01 = _mm256_unpackhi_ps(in[0], in[1]);
  const __m256 low23 = _mm256_unpacklo_ps(in[2], in[3]), high23 = _mm256_unpackhi_ps(in[2], in[3]);
  _mm256_storeu_ps(out, _mm256_shuffle_ps(low01, low23, 0x44));
  _mm256_storeu_ps(out + stride, _mm256_shuffle_ps(low01, low23, 0xee));
  _mm256_storeu_ps(out + 2 * stride, _mm256_shuffle_ps(high01, high23, 0x44));
  _mm256_storeu_ps(out + 3 * stride, _mm256_shuffle_ps(high01, high23, 0xee));
}
#else
constexpr int kLinesAtOnce = 4;

RTF_INLINE void transpose_lines(const float* const* lines, int64_t at, float* out, int64_t stride) {
  Floats in[4];
  for (int j = 0; j < 4; ++j) in[j] = load(lines[j] + at);
  for (int i = 0; i < 4; ++i) store(out + i * stride, Floats{in[0][i], in[1][i], in[2][i], in[3][i]});
}
#endif

// Copies `m`, whose lines are columns, to `out` [m.rows, stride].
void copy_transposed(Factor m, float* out, int64_t stride) {
  const int64_t rows = m.rows / 4 * 4, cols = m.cols / kLinesAtOnce * kLinesAtOnce;
  for (int64_t col = 0; col < cols; col += kLinesAtOnce) {
    const float *lines[kLinesAtOnce], *later[kLinesAtOnce];
    for (int j = 0; j < kLinesAtOnce; ++j) {
      lines[j] = m.line(col + j);
      later[j] = m.line(std::min<int64_t>(col + j + kLinesAtOnce, m.cols - 1));
    }
    for (int64_t row = 0; row < rows; row += 4) {
      if (row % 16 == 0) {
        for (const float* line : later) __builtin_prefetch(line + row);
      }
      transpose_lines(lines, row, out + row * stride + col, stride);
    }
  }
  for (int64_t col = 0; col < m.cols; ++col) {
    for (int64_t row = col < cols ? rows : 0; row < m.rows; ++row) out[row * stride + col] = m.line(col)[row];
  }
}

// Copies `a` [<= kMaxBlockRows, <= kBlockDepth] to this thread's block, whose rows are kBlockStride apart.
Factor pack_block(Factor a) {
  static thread_local const Scratch memory(kMaxBlockRows * kBlockStride);
  static thread_local const Rows<const float> block(memory.data(), kMaxBlockRows, kBlockStride);
  float* const out = memory.data();
  if (a.transposed) {
    copy_transposed(a, out, kBlockStride);
  } else {
    for (int64_t row = 0; row < a.rows; ++row) std::copy_n(a.line(row), a.cols, out + row * kBlockStride);
  }
  return block.view().block(0, 0, a.rows, a.cols);
}

void pack_transposed_panels(Factor b, float* panels) {
  for (int64_t col = 0; col < b.cols; col += kPanelCols) {
    if (col + kPanelCols > b.cols) std::fill_n(panels + col * b.rows, b.rows * kPanelCols, 0.f);
    copy_transposed(b.block(0, col, b.rows, kPanelCols), panels + col * b.rows, kPanelCols);
  }
}

// Copies `b` [<= kBlockDepth, any] to `panels` [panel, b.rows, kPanelCols], filling the last panel with zeros.
void pack_panels(Factor b, float* panels) {
  if (b.transposed) return pack_transposed_panels(b, panels);
  constexpr int kRowsAtOnce = 8;  // few enough for the hardware to prefetch each
  for (int64_t first = 0; first < b.rows; first += kRowsAtOnce) {
    for (int64_t col = 0; col < b.cols; col += kPanelCols) {
      for (int64_t k = first; k < std::min(first + kRowsAtOnce, b.rows); ++k) {
        float* out = panels + col * b.rows + k * kPanelCols;
        for (int j = 0; j < kPanelCols; j += kLanes) store(out + j, load(b.line(k) + col + j, b.cols - col - j));
      }
    }
  }
}

// c = a b + bias, or c += a b.
struct Tile {
  Factor a;        // [rows, depth]: packed or, with kHasRowPointers, any that is not transposed
  const float* b;  // [panels, depth, kPanelCols]
  Product c;
  Write write;
  const float* bias;      // [c.cols] or null
  const char* prefetch;   // This tile's share of the next panel,
  int64_t prefetch_step;  // and how many bytes of it go with each k.

  // What the sums of a row are added to, or null.
  const float* addend(int64_t row) const { return write == Write::kAdd ? c.line(row) : bias; }
};

// Writes a tile that sticks out of c from `sums` [rows, kPanelCols].
__attribute__((noinline)) void write_edge(const Tile& tile, const float* sums) {
  for (int64_t row = 0; row < tile.c.rows; ++row, sums += kPanelCols) {
    float* c = tile.c.line(row);
    const float* addend = tile.addend(row);
    for (int64_t col = 0; col < tile.c.cols; ++col) c[col] = addend ? addend[col] + sums[col] : sums[col];
  }
}

// sum += a b. Left to itself, GCC reorders the unrolled steps until the sums no longer fit into the registers.
RTF_INLINE void multiply_add(Floats& sum, float a, Floats b) {
#ifdef __FMA__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(splat(a)), "v"(b));
#else
  sum += a * b;
#endif
}

// Nearly all time is spent here. No sum may be alive during a call, or the compiler keeps it on the stack throughout.
template <int kRows, int kPanels>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  constexpr int kVectors = 2 * kPanels, kCols = kVectors * kLanes;
  const float* a[kRows];
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    a[row] = kHasRowPointers ? tile.a.line(row) : tile.a.line(0) + row * kBlockStride;
    for (int col = 0; col < kCols; col += 16) __builtin_prefetch(tile.c.line(row) + col);
    __builtin_prefetch(tile.c.line(row) + kCols - 1);
  }
  Floats sums[kRows][kVectors] = {};
  const int64_t depth = tile.a.cols, step = tile.prefetch_step;
  const float* b = tile.b;
  const auto add_products = [&](int64_t k) __attribute__((always_inline)) {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        multiply_add(sums[row][v], a[row][k], load(b + v / 2 * depth * kPanelCols + v % 2 * kLanes));
      }
    }
    b += kPanelCols;
  };
  const char* prefetch = tile.prefetch;
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4, prefetch += 4 * step) {
    if (kPanels == 1) {
      __builtin_prefetch(prefetch, 0, 2);
      if (4 * step > kCacheLine) {
        for (int i = 1; i < 4; ++i) __builtin_prefetch(prefetch + i * step, 0, 2);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) add_products(k + i);
  }
#pragma GCC unroll 1
  for (; k < depth; ++k) add_products(k);
  float edge[kRows][kCols];
  const bool whole = tile.c.cols == kCols;
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) {
    float* c = whole ? tile.c.line(row) : edge[row];
    const float* addend = whole ? tile.addend(row) : nullptr;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      store(c + v * kLanes, addend ? sums[row][v] + load(addend + v * kLanes) : sums[row][v]);
    }
  }
  if (!whole) write_edge(tile, edge[0]);
}

template <int kRows = kTileRows>
void multiply_narrow_tile(const Tile& tile) {
  if (tile.c.rows == kRows) return multiply_tile<kRows, 1>(tile);
  if constexpr (kRows > 1) multiply_narrow_tile<kRows - 1>(tile);
}

// c = a panels + bias, or c += a panels, for an `a` that tiles can read.
void multiply_block(Factor a, const float* panels, Product c, Write write, const float* bias) {
  const int64_t depth = a.cols;
  const auto bias_at = [&](int64_t col) { return bias ? bias + col : nullptr; };
  int64_t col = 0;
  // One or two rows have too few sums to hide the latency of a multiply-add, so they take several panels at once.
  if (c.rows <= 2) {
    for (const int64_t width = 4 / c.rows * kPanelCols; col + width <= c.cols; col += width) {
      const Tile tile{a, panels + col * depth, c.block(0, col, c.rows, width), write, bias_at(col), nullptr, 0};
      c.rows == 1 ? multiply_tile<1, 4>(tile) : multiply_tile<2, 2>(tile);
    }
  }
  const int64_t tiles = ceil_div(c.rows, kTileRows), short_height = c.rows / tiles, tall_tiles = c.rows % tiles;
  const int64_t prefetch_step = ceil_div(kPanelCols * sizeof(float), tiles);
  for (; col < c.cols; col += kPanelCols) {
    const float* panel = panels + col * depth;
    const char* next_panel = reinterpret_cast<const char*>(panel + kPanelCols * depth);
    for (int64_t index = 0, row = 0; index < tiles; ++index) {
      const int64_t height = short_height + (index < tall_tiles);
      multiply_narrow_tile({a.block(row, 0, height, depth), panel, c.block(row, col, height, kPanelCols), write,
                            bias_at(col), next_panel + index * depth * prefetch_step, prefetch_step});
      row += height;
    }
  }
}

// The same for any `a` [any, <= kBlockDepth].
void multiply_panels(Factor a, const float* panels, Product c, Write write, const float* bias = nullptr) {
  // Packing pays only where many panels read so many rows that these would crowd each other out of the L2 cache.
  const bool in_place = kHasRowPointers && !a.transposed && (c.cols <= 16 * kPanelCols || a.rows <= block_rows() / 2);
  const int64_t height = round_up(ceil_div(a.rows, std::max<int64_t>(ceil_div(a.rows, block_rows()), 1)), kTileRows);
  for (int64_t row = 0; row < a.rows; row += height) {
    const Factor block = a.block(row, 0, height, a.cols);
    multiply_block(in_place ? block : pack_block(block), panels, c.block(row, 0, height, c.cols), write, bias);
  }
}

void matmul_task(Factor a, Factor b, Product c, const float* bias) {
  static thread_local const Scratch panels(kBlockDepth * kMaxTaskSize);
  const int64_t depth = block_depth(a.cols);
  for (int64_t k = 0; k == 0 || k < a.cols; k += depth) {  // With no depth at all, c must still be written.
    pack_panels(b.block(k, 0, depth, b.cols), panels.data());
    multiply_panels(a.block(0, k, a.rows, depth), panels.data(), c, k == 0 ? Write::kSet : Write::kAdd, bias);
  }
}

}  // namespace

PackedFactor::PackedFactor(Factor b)
    : depth_(b.rows),
      padded_cols_(round_up(b.cols, kPanelCols)),
      memory_(depth_ * padded_cols_),
      data_(memory_.data()) {
  pack(b, memory_.data());
}

PackedFactor::PackedFactor(const float* data, int64_t depth, int64_t cols)
    : depth_(depth), padded_cols_(round_up(cols, kPanelCols)), memory_(0), data_(data) {}

void PackedFactor::pack(Factor b, float* data) {
  constexpr int64_t kWidth = 256;
  const int64_t depth = block_depth(b.rows), across = ceil_div(b.cols, kWidth);
  parallel_for(ceil_div(b.rows, depth) * across, threads_for(b.rows * b.cols), [&](int64_t index) {
    const int64_t k = index / across * depth, col = index % across * kWidth;
    const Factor part = b.block(k, col, depth, kWidth);
    pack_panels(part, data + k * round_up(b.cols, kPanelCols) + col * part.rows);
  });
}

Product PackedFactor::share(Product c, int part, int parts) {
  const int64_t width = round_up(ceil_div(c.cols, parts), 4 * kPanelCols);
  return c.block(0, std::min(part * width, c.cols), c.rows, width);
}

void PackedFactor::multiply(Factor a, Product c, Write write, int part, int parts) const {
  const Product own = share(c, part, parts);
  const int64_t depth = block_depth(depth_);
  for (int64_t k = 0; k < depth_ && own.cols > 0; k += depth) {
    const Factor slice = a.block(0, k, a.rows, depth);
    const float* panels = data_ + k * padded_cols_ + (own.offset - c.offset) * slice.cols;
    multiply_panels(slice, panels, own, k == 0 ? write : Write::kAdd);
  }
}

void matmul(Factor a, Factor b, Product c, const float* bias) {
  if (c.rows == 0 || c.cols == 0) return;
  // Each task packs its own factors, so large, square tasks waste least. All threads should get equally many.
  const int threads = threads_for(matmul_cycles(c.rows, a.cols, c.cols));
  int64_t down = ceil_div(c.rows, kMaxTaskSize), across = ceil_div(c.cols, task_cols(threads));
  while (down * across < 16 * threads && down * across % threads != 0) {
    ++(c.rows / down > c.cols / across ? down : across);
  }
  const int64_t height = ceil_div(c.rows, down), width = round_up(ceil_div(c.cols, across), kPanelCols);
  across = ceil_div(c.cols, width);
  parallel_for(ceil_div(c.rows, height) * across, threads, [&](int64_t index) {
    const int64_t row = index / across * height, col = index % across * width;
    matmul_task(a.block(row, 0, height, a.cols), b.block(0, col, b.rows, width), c.block(row, col, height, width),
                bias ? bias + col : nullptr);
  });
}

}  // namespace rtf::RTF_ISA
