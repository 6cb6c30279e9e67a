// An optimizer's step for all parameters, which reads and writes each number once, and the norm that clipping needs.
#include <cmath>
#include <numeric>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/cpu/simd.h"
#include "kernels/runtime/threads.h"
#include "kernels/training_api.h"

namespace rtf::RTF_ISA {
namespace {

RTF_INLINE Floats square_root(Floats x) {
#if RTF_LANES == 16
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif RTF_LANES == 8
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
#endif
}

// One thread's task: a part of one array.
struct Piece {
  int64_t array, first, end;
};

constexpr int64_t kPieceSize = 1 << 15;

// Calls visit(number, piece) for all `pieces`.
template <typename Visit>
void for_each_piece(const std::vector<Piece>& pieces, Visit visit) {
  double size = 0;
  for (const Piece& piece : pieces) size += piece.end - piece.first;
  parallel_for(pieces.size(), threads_for(size), [&](int64_t number) { visit(number, pieces[number]); });
}

std::vector<Piece> cut_into_pieces(const RtfArray* arrays, int64_t count) {
  std::vector<Piece> pieces;
  for (int64_t array = 0; array < count; ++array) {
    for (int64_t first = 0; first < arrays[array].size; first += kPieceSize) {
      pieces.push_back({array, first, std::min(first + kPieceSize, arrays[array].size)});
    }
  }
  return pieces;
}

template <int kSlots>
void update_piece(const RtfUpdate& p, Piece piece) {
  const RtfUpdateRule rule = p.rule;
  float* param = p.params[piece.array].data;
  const float* gradient = p.gradients[piece.array].data;
  float* slots[3] = {};
  for (int slot = 0; slot < kSlots; ++slot) slots[slot] = p.slots[piece.array * kSlots + slot].data;
  const auto step = [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    const Floats w = load(param + i, count);
    Floats g = min(splat(rule.clip_value), max(splat(-rule.clip_value), load(gradient + i, count)));
    g *= rule.gradient_scale;
    if (rule.drops_nonfinite != 0) g = g - g == 0.f ? g : Floats{};
    g += rule.l2 * w;
    Floats change = rule.g_rate * g;
    if constexpr (kSlots >= 1) {
      const Floats m = rule.beta1 * load(slots[0] + i, count) + rule.m_gain * g;
      store(slots[0] + i, m, count);
      change += rule.m_rate * m;
    }
    if constexpr (kSlots >= 2) {
      Floats v = rule.beta2 * load(slots[1] + i, count) + rule.v_gain * g * g;
      store(slots[1] + i, v, count);
      if constexpr (kSlots == 3) {
        v = max(load(slots[2] + i, count), v);
        store(slots[2] + i, v, count);
      }
      change /= rule.v_scale * square_root(v) + rule.epsilon;
    }
    store(param + i, w - rule.decay * w - change, count);
  };
  int64_t i = piece.first;
  for (; i + kLanes <= piece.end; i += kLanes) step(i, kLanes);
  if (i < piece.end) step(i, piece.end - i);
}

}  // namespace

void update(const RtfUpdate& p) {
  constexpr void (*variants[])(const RtfUpdate&, Piece) = {update_piece<0>, update_piece<1>, update_piece<2>,
                                                           update_piece<3>};
  if (p.num_slots < 0 || p.num_slots > 3) fail("a parameter has at most 3 slots, not ", p.num_slots);
  for (int64_t k = 0; k < p.count; ++k) {
    const auto differs = [&](const RtfArray& array) { return array.size != p.params[k].size; };
    if (differs(p.gradients[k]) || std::any_of(p.slots + k * p.num_slots, p.slots + (k + 1) * p.num_slots, differs)) {
      fail("the parameter ", k, " has ", p.params[k].size, " values, but its gradient or a slot has not");
    }
  }
  for_each_piece(cut_into_pieces(p.params, p.count), [&](int64_t, Piece piece) { variants[p.num_slots](p, piece); });
}

void global_norm(const RtfGlobalNorm& p) {
  const std::vector<Piece> pieces = cut_into_pieces(p.arrays, p.count);
  std::vector<float> squares(pieces.size());
  for_each_piece(pieces, [&](int64_t number, Piece piece) {
    const float* data = p.arrays[piece.array].data;
    Floats sums[4] = {};
    for (int64_t first = piece.first; first < piece.end; first += 4 * kLanes) {
      for (int v = 0; v < 4; ++v) {
        const Floats x = load(data + std::min(first + v * kLanes, piece.end), piece.end - first - v * kLanes);
        sums[v] += x * x;
      }
    }
    squares[number] = sum_of_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
  });
  *p.norm = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(update, RtfUpdate)
RTF_EXPORT(global_norm, RtfGlobalNorm)
