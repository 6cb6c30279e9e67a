// Levenshtein distance by the bit-parallel algorithm of Myers (1999). The table has a row for each label of a and a
// column for each label of b. Neighbouring cells differ by -1, 0 or 1, so two words hold a band of 64 rows of a column.
// Each vector lane works on another pair of sequences.
#include <numeric>
#include <vector>

#include "kernels/cpu/simd.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

constexpr int kWordLanes = kLanes / 2;
constexpr int kVectors = 2;  // Each column waits for the one before, so one vector alone would leave the CPU half idle.
constexpr int kPairs = kVectors * kWordLanes;
constexpr int kBandRows = 64;
constexpr uint32_t kMaxDirectLabel = (1 << 17) - 1;

typedef uint64_t Words __attribute__((vector_size(8 * kWordLanes)));

// A bit for each row where the difference to the neighbouring cell is +1, and one where it is -1.
struct Deltas {
  Words plus, minus;
};

struct Sequence {
  const int32_t* labels = nullptr;
  int64_t length = 0;
};

// The bitwise or of a sequence's labels, in the lanes of a vector.
RTF_INLINE FloatBits label_bits(Sequence sequence) {
  FloatBits bits{}, labels;
  if (sequence.length < kLanes) {
    uint32_t all = 0;
    for (int64_t i = 0; i < sequence.length; ++i) all |= sequence.labels[i];
    return bits | all;
  }
  for (int64_t i = 0; i < sequence.length; i += kLanes) {
    std::memcpy(&labels, sequence.labels + std::min(i, sequence.length - kLanes), sizeof labels);
    bits |= labels;
  }
  return bits;
}

// Moves the deltas `down` a column to the next one, which has these `matches`, and `edge` from its top to its bottom.
RTF_INLINE void advance(Deltas& down, Words matches, Deltas& edge) {
  const Words free_down = matches | down.minus, seed = matches | edge.minus;
  const Words free_across = (((seed & down.plus) + down.plus) ^ down.plus) | seed;
  const Deltas across{down.minus | ~(free_across | down.plus), down.plus & free_across};
  const Deltas above{(across.plus + across.plus) | edge.plus, (across.minus + across.minus) | edge.minus};
  edge = {across.plus >> (kBandRows - 1), across.minus >> (kBandRows - 1)};
  down = {above.minus | ~(free_down | above.plus), above.plus & free_down};
}

// The distances of kPairs pairs at a time. It keeps its buffers from one call to the next.
class Comparer {
 public:
  void compare(const RtfEditDistance& p, int64_t first) {
    count_ = std::min<int64_t>(kPairs, p.batch - first);
    int32_t* const distances = p.distance + first;
    int64_t rows = 0, cols = 0;
    for (int lane = 0; lane < count_; ++lane) {
      const int64_t pair = first + lane;
      a_[lane] = {p.a + pair * p.max_a, p.a_lengths[pair]};
      b_[lane] = {p.b + pair * p.max_b, p.b_lengths[pair]};
      rows = std::max(rows, a_[lane].length);
      cols = std::max(cols, b_[lane].length);
      distances[lane] = b_[lane].length;  // The top cell of the last column.
    }
    fit_labels();
    std::iota(by_length_, by_length_ + count_, 0);
    std::sort(by_length_, by_length_ + count_, [&](int i, int j) { return b_[i].length < b_[j].length; });
    matches_.resize(cols * kPairs);
    const bool is_one_band = rows <= kBandRows;
    if (!is_one_band) edges_.assign(cols * kVectors, kTopEdge);
    for (int64_t row = 0; row < rows; row += kBandRows) {
      for (int lane = 0; lane < count_; ++lane) find_matches(lane, row);
      is_one_band ? cross_band<false>(row, distances) : cross_band<true>(row, distances);
    }
  }

 private:
  static constexpr Deltas kTopEdge{Words{} + 1, Words{}};

  int64_t band_height(int lane, int64_t row) const { return std::clamp<int64_t>(a_[lane].length - row, 0, kBandRows); }

  // Makes sure that the labels of all pairs can index `rows_of_label_`.
  void fit_labels() {
    FloatBits bits{};
    for (int lane = 0; lane < count_; ++lane) bits |= label_bits(a_[lane]) | label_bits(b_[lane]);
    size_t bound = 0;
    for (int i = 0; i < kLanes; ++i) bound |= bits[i];
    if (bound > kMaxDirectLabel) {
      bound = 0;
      for (int lane = 0; lane < count_; ++lane) {
        renumber(a_[lane], b_[lane], renumbered_[lane]);
        bound = std::max(bound, renumbered_[lane].size());
      }
    }
    if (rows_of_label_.size() <= bound) rows_of_label_.resize(bound + 1);
  }

  // Points a and b to `ranks`, which gets the rank of each of their labels.
  static void renumber(Sequence& a, Sequence& b, std::vector<int32_t>& ranks) {
    ranks.assign(a.labels, a.labels + a.length);
    ranks.insert(ranks.end(), b.labels, b.labels + b.length);
    std::vector<int32_t> sorted = ranks;
    std::sort(sorted.begin(), sorted.end());
    for (int32_t& label : ranks) label = std::lower_bound(sorted.begin(), sorted.end(), label) - sorted.begin();
    a.labels = ranks.data();
    b.labels = ranks.data() + a.length;
  }

  // For each column, the rows of the band that have the same label.
  void find_matches(int lane, int64_t row) {
    const int64_t height = band_height(lane, row), cols = b_[lane].length;
    if (height == 0) return;
    const int32_t *a = a_[lane].labels + row, *b = b_[lane].labels;
    uint64_t *rows_of_label = rows_of_label_.data(), *matches = matches_.data();
    uint64_t bit = 1;
#pragma GCC unroll 8
    for (int64_t i = 0; i < height; ++i, bit += bit) rows_of_label[a[i]] |= bit;
#pragma GCC unroll 8
    for (int64_t col = 0; col < cols; ++col) matches[col * kPairs + lane] = rows_of_label[b[col]];
    if (int64_t(rows_of_label_.size()) <= kWordLanes * height) {  // Few labels are cleared faster all at once.
      std::fill(rows_of_label_.begin(), rows_of_label_.end(), 0);
    } else {
#pragma GCC unroll 8
      for (int64_t i = 0; i < height; ++i) rows_of_label[a[i]] = 0;
    }
  }

  // Adds the band's deltas down each pair's last column to its distance, and moves `edges_` to the bottom of the band.
  template <bool kHasEdges>
  void cross_band(int64_t row, int32_t* distances) {
    Deltas down[kVectors];
    for (Deltas& deltas : down) deltas = {~Words{}, Words{}};
    const uint64_t* const matches = matches_.data();
    Deltas* const edges = edges_.data();
    int64_t col = 0;
    for (int rank = 0; rank < count_; ++rank) {
      const int lane = by_length_[rank];
      for (const int64_t end = b_[lane].length; col < end; ++col) {
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          Words column;
          std::memcpy(&column, matches + col * kPairs + v * kWordLanes, sizeof column);
          Deltas edge = kHasEdges ? edges[col * kVectors + v] : kTopEdge;
          advance(down[v], column, edge);
          if (kHasEdges) edges[col * kVectors + v] = edge;
        }
      }
      const Words plus = lane < kWordLanes ? down[0].plus : down[1].plus;
      const Words minus = lane < kWordLanes ? down[0].minus : down[1].minus;
      const int64_t height = band_height(lane, row);
      const uint64_t real = height == kBandRows ? ~uint64_t(0) : (uint64_t(1) << height) - 1;
      distances[lane] +=
          __builtin_popcountll(plus[lane % kWordLanes] & real) - __builtin_popcountll(minus[lane % kWordLanes] & real);
    }
  }

  int count_ = 0;
  Sequence a_[kPairs], b_[kPairs];
  int by_length_[kPairs];  // The lanes, in the order in which their b ends.
  std::vector<int32_t> renumbered_[kPairs];
  std::vector<uint64_t> rows_of_label_;  // [label], all 0 between uses
  std::vector<uint64_t> matches_;        // [column, kPairs]
  std::vector<Deltas> edges_;            // [column, kVectors] the deltas along the row above the band, in bit 0
};

}  // namespace

void edit_distance(const RtfEditDistance& p) {
  check_lengths("a_lengths", p.a_lengths, p.batch, p.max_a);
  check_lengths("b_lengths", p.b_lengths, p.batch, p.max_b);
  const int threads = threads_for(4.0 * p.batch * ceil_div(p.max_a, kBandRows) * (p.max_b + kBandRows));
  const int64_t share = kPairs * (p.batch / (8 * threads * kPairs) + 1);
  parallel_for(ceil_div(p.batch, share), threads, [&](int64_t index) {
    Comparer comparer;
    const int64_t end = std::min(p.batch, (index + 1) * share);
    for (int64_t first = index * share; first < end; first += kPairs) comparer.compare(p, first);
  });
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(edit_distance, RtfEditDistance)
