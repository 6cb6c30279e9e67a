// A prefix tree of sequences of numbers.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "kernels/decoding_api.h"

namespace rtf::decoding {

// The numbers from `first` up to `last`, for a range-based loop.
struct Span {
  const int32_t *first, *last;
  const int32_t* begin() const { return first; }
  const int32_t* end() const { return last; }
  int64_t size() const { return last - first; }
};

inline Span row_of(const RtfRagged& rows, int64_t index) {
  return {rows.values + rows.starts[index], rows.values + rows.starts[index + 1]};
}

// Nodes are numbered breadth first, so a node's children lie side by side, and come after all shallower nodes.
class Trie {
 public:
  static constexpr int32_t kRoot = 0, kNone = -1;

  struct Node {
    uint64_t symbol_bits = 0;  // of its children's symbols, modulo 64. Most look-ups fail, and this tells them at once.
    int32_t first_child = 0, num_children = 0;
    int32_t first_row = 0, num_rows = 0;  // in `rows_`
  };

  explicit Trie(const RtfRagged& sequences) : rows_(sequences.count) {
    std::iota(rows_.begin(), rows_.end(), 0);
    std::stable_sort(rows_.begin(), rows_.end(), [&](int32_t a, int32_t b) {
      const Span x = row_of(sequences, a), y = row_of(sequences, b);
      return std::lexicographical_compare(x.first, x.last, y.first, y.last);
    });
    struct Subtree {
      int32_t begin, end, depth;
    };
    std::vector<Subtree> subtrees{{0, int32_t(rows_.size()), 0}};
    symbols_.push_back(0);
    for (size_t index = 0; index < subtrees.size(); ++index) {
      const Subtree subtree = subtrees[index];
      const auto symbol_at = [&](int32_t at) { return row_of(sequences, rows_[at]).first[subtree.depth]; };
      Node node{0, int32_t(subtrees.size()), 0, subtree.begin, 0};
      int32_t at = subtree.begin;
      for (; at < subtree.end && row_of(sequences, rows_[at]).size() == subtree.depth; ++at) ++node.num_rows;
      while (at < subtree.end) {
        const int32_t begin = at, symbol = symbol_at(at);
        while (at < subtree.end && symbol_at(at) == symbol) ++at;
        subtrees.push_back({begin, at, subtree.depth + 1});
        symbols_.push_back(symbol);
        node.symbol_bits |= bit_of(symbol);
        ++node.num_children;
      }
      nodes_.push_back(node);
    }
  }

  int32_t size() const { return nodes_.size(); }
  const Node& operator[](int32_t node) const { return nodes_[node]; }
  int32_t symbol(int32_t node) const { return symbols_[node]; }

  int32_t child(int32_t parent, int32_t symbol) const {
    const Node& node = nodes_[parent];
    if (!(node.symbol_bits & bit_of(symbol))) return kNone;
    const int32_t *first = symbols_.data() + node.first_child, *last = first + node.num_children;
    const int32_t* found = std::lower_bound(first, last, symbol);
    return found != last && *found == symbol ? found - symbols_.data() : kNone;
  }

  // The numbers of the sequences that end at `node`.
  Span rows(int32_t node) const {
    const int32_t* first = rows_.data() + nodes_[node].first_row;
    return {first, first + nodes_[node].num_rows};
  }

 private:
  static uint64_t bit_of(int32_t symbol) { return uint64_t(1) << (symbol & 63); }

  std::vector<int32_t> rows_, symbols_;
  std::vector<Node> nodes_;
};

}  // namespace rtf::decoding
