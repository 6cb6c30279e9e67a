// Attention over whole sequences, and its gradient. Both work on a few queries at a time, so memory is linear in the
// length, and the gradient computes the weights again (Rabe and Staats, 2021; Dao et al., 2022).
// The order of each sum depends on the sequence's own lengths alone: it gets the same bits in any batch.
#include <cmath>
#include <optional>
#include <vector>

#include "kernels/attention_api.h"
#include "kernels/cpu/attention_softmax.h"
#include "kernels/cpu/small_matmul.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

using Inputs = RtfAttentionInputs;
using small::Columns, small::kPanel, small::kTileRows, small::Matrix, small::multiply;

constexpr int64_t kBlock = 24;  // queries at a time; a multiple of kTileRows
constexpr int64_t kRowsAhead = 12;

// The rows of one head lie too far apart for the CPU to see them coming.
void prefetch(const float* row, int64_t size) {
  for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(row + i, 0, 2);
}

void add_to(float* sum, const float* x, int64_t count, float factor = 1) {
  for (int64_t i = 0; i < count; ++i) sum[i] += factor * x[i];
}

// The sines and cosines of rotary positions.
class Rotation {
 public:
  Rotation(const Inputs& p, int64_t positions) : size_(p.frequencies ? p.key_size : 0), table_(positions * size_) {
    for (int64_t position = 0; position < positions; ++position) {
      for (int64_t i = 0; i < size_; i += 2) {
        const float angle = position * p.frequencies[i / 2];
        table_[position * size_ + i] = std::cos(angle), table_[position * size_ + i + 1] = std::sin(angle);
      }
    }
  }

  // A `direction` of -1 turns back, which is also the gradient.
  void turn(float* x, int64_t position, float direction = 1) const {
    const float* waves = table_.data() + position * size_;
    for (int64_t i = 0; i < size_; i += 2) {
      const float even = x[i], odd = x[i + 1], cos = waves[i], sin = direction * waves[i + 1];
      x[i] = even * cos - odd * sin, x[i + 1] = odd * cos + even * sin;
    }
  }

 private:
  int64_t size_;
  std::vector<float> table_;
};

// Each query and each key has an odd random code. A weight is kept if their product modulo 2^32 is high enough.
// fallbacks/sequence_attention.py draws the same.
class Dropout {
 public:
  explicit Dropout(const Inputs& p) : p_(p), key_codes_(p.drop_rate > 0 ? round_up(p.keys, kLanes) : 0) {
    for (size_t key = 0; key < key_codes_.size(); ++key) key_codes_[key] = mixed(uint32_t(p.seed[1]) + key) | 1;
  }

  // Zeroes the dropped ones among a query's first `count` weights, and scales up the others.
  void apply(float* weights, int64_t count, int64_t b, int64_t head, int64_t query) const {
    if (key_codes_.empty()) return;
    const uint32_t code = p_.shared_drops ? 1 : mixed(mixed(uint32_t(p_.seed[0]) + b * p_.heads + head) + query) | 1;
    const uint32_t threshold = p_.drop_rate * 0x1p32;
    const float factor = 1 / (1 - p_.drop_rate);
    for (int64_t j = 0; j < count; j += kLanes) {
      FloatBits codes;
      std::memcpy(&codes, &key_codes_[j], sizeof codes);
      store(weights + j, codes * code >= threshold ? load(weights + j) * factor : Floats{});
    }
  }

 private:
  // The finaliser of MurmurHash3.
  static uint32_t mixed(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  const Inputs& p_;
  std::vector<uint32_t> key_codes_;
};

// Vectors, one for each frame or distance, as both factors that they serve as.
struct Vectors {
  Columns columns;  // for products with the vectors
  Matrix rows;      // for weighted sums of them; only the gradient needs these

  Vectors(int64_t count, int64_t size, bool with_rows) : columns(size, count), rows(with_rows ? count : 0, size) {}
};

// What all sequences and heads of a call share.
struct Shared {
  const Inputs& p;
  const bool for_gradient;
  const Rotation rotation;
  const Dropout dropout;
  std::vector<std::optional<Vectors>> tables;

  Shared(const Inputs& p, bool for_gradient)
      : p(p),
        for_gradient(for_gradient),
        rotation(p, p.past ? p.keys + p.queries : std::max(p.keys, p.queries)),
        dropout(p) {
    tables.resize(p.distance_keys ? p.tables * p.table_heads : 0);
    parallel_for(tables.size(), threads_for(2. * tables.size() * p.distances * p.key_size), [&](int64_t index) {
      Vectors& table = tables[index].emplace(p.distances, p.key_size, for_gradient);
      for (int64_t distance = 0; distance < p.distances; ++distance) {
        const float* vector = p.distance_keys + table_offset(index, distance);
        table.columns.set(distance, vector);
        if (for_gradient) std::copy_n(vector, p.key_size, table.rows.row(distance));
      }
    });
  }

  int64_t table_index(int64_t b, int64_t head) const { return b % p.tables * p.table_heads + head % p.table_heads; }
  int64_t table_offset(int64_t index, int64_t distance) const {
    return ((index / p.table_heads * p.distances + distance) * p.table_heads + index % p.table_heads) * p.key_size;
  }
};

// The attention weights of one sequence, for the heads that share the keys `kv_head`, one block of queries at a time.
class Weights {
 public:
  Weights(const Shared& shared, int64_t b, int64_t kv_head)
      : shared_(shared),
        p_(shared.p),
        b_(b),
        kv_head_(kv_head),
        num_queries_(p_.query_lengths ? p_.query_lengths[b] : p_.queries),
        num_keys_(p_.key_lengths ? p_.key_lengths[b] : p_.keys),
        past_(p_.past ? p_.past[b] : 0),
        keys_(num_keys_, p_.key_size, shared.for_gradient),
        for_content_(kBlock, p_.key_size),
        for_distance_(kBlock, p_.key_size),
        weights_(kBlock, num_keys_ + kTileRows),
        by_distance_(p_.distance_keys ? kBlock : 0, num_keys_ + kBlock + kPanel + kTileRows) {
    for (int64_t j = 0; j < num_keys_; ++j) {
      prefetch(p_.key + key_row(j + kRowsAhead) * p_.key_size, p_.key_size);
      float* key = shared.for_gradient ? keys_.rows.row(j) : for_content_.row(0);
      std::copy_n(p_.key + key_row(j) * p_.key_size, p_.key_size, key);
      shared.rotation.turn(key, j);
      keys_.columns.set(j, key);
    }
  }

 protected:
  int64_t first_head() const { return kv_head_ * (p_.heads / p_.kv_heads); }
  int64_t end_head() const { return first_head() + p_.heads / p_.kv_heads; }
  int64_t query_row(int64_t i, int64_t head) const { return (b_ * p_.queries + i) * p_.heads + head; }
  int64_t key_row(int64_t j) const { return (b_ * p_.keys + j) * p_.kv_heads + kv_head_; }
  int64_t chunk_start(int64_t i) const { return (past_ + i) / p_.chunk_size * p_.chunk_size; }
  // The end of the keys that query `i` sees.
  int64_t visible(int64_t i) const {
    if (p_.causal) return std::min(num_keys_, past_ + i + 1);
    return p_.chunk_size > 0 ? std::min(num_keys_, chunk_start(i) + p_.chunk_size) : num_keys_;
  }
  // How many of those lie before its left context. A query far behind the last key keeps that one.
  int64_t forgotten(int64_t i) const {
    if (p_.chunk_size <= 0 || p_.left_context < 0) return 0;
    return std::clamp<int64_t>(chunk_start(i) - p_.left_context, 0, num_keys_ - 1);
  }
  int64_t distance(int64_t i, int64_t j) const {
    return std::clamp<int64_t>(j - i + p_.zero_distance, 0, p_.distances - 1);
  }
  const Vectors& table(int64_t head) const { return *shared_.tables[shared_.table_index(b_, head)]; }

  // Queries without a key count as padding.
  int64_t active_queries() const { return num_keys_ ? num_queries_ : 0; }

  // Fills `weights_` for the queries from `first` on. Behind a query's visible keys it has zeros.
  void compute(int64_t head, int64_t first) {
    rows_ = std::min(kBlock, num_queries_ - first), cols_ = visible(first + rows_ - 1);
    for (int64_t row = 0; row < rows_; ++row) load_query(head, first + row, row);
    multiply(for_content_.left(), keys_.columns.right(), rows_, p_.key_size, cols_, weights_);
    if (p_.distance_keys) {
      band_start_ = distance(first + rows_ - 1, 0) / kPanel * kPanel;
      band_size_ = distance(first, cols_ - 1) + 1 - band_start_;
      multiply(for_distance_.left(), table(head).columns.right(band_start_), rows_, p_.key_size, band_size_,
               by_distance_);
    }
    for (int64_t row = 0; row < rows_; ++row) {
      float* energies = weights_.row(row);
      const int64_t count = visible(first + row);
      if (p_.distance_keys) add_distances(first + row, by_distance_.row(row), energies);
      std::fill_n(energies, forgotten(first + row), -kInfinity);
      softmax_in_place(energies, count);
      std::fill(energies + count, energies + weights_end(), 0.f);
    }
  }

  // As a transposed factor, the weights are read in whole tiles.
  int64_t weights_end() const { return std::max(round_up(cols_, kTileRows), round_up(cols_, kLanes)); }

  // The keys of query `i` whose distances are not clipped.
  std::pair<int64_t, int64_t> unclipped(int64_t i) const {
    const int64_t begin = i - p_.zero_distance;
    return {std::clamp<int64_t>(begin, 0, visible(i)), std::clamp<int64_t>(begin + p_.distances, 0, visible(i))};
  }

  const Shared& shared_;
  const Inputs& p_;
  const int64_t b_, kv_head_, num_queries_, num_keys_, past_;
  Vectors keys_;
  // The present block: its scaled queries with each bias, and its products with the keys and with a band of the table.
  Matrix for_content_, for_distance_, weights_, by_distance_;
  int64_t rows_ = 0, cols_ = 0, band_start_ = 0, band_size_ = 0;

 private:
  void load_query(int64_t head, int64_t i, int64_t row) {
    const int64_t size = p_.key_size;
    const float scale = p_.scale, *query = p_.query + query_row(i, head) * size;
    float *content = for_content_.row(row), *distance = for_distance_.row(row);
    prefetch(p_.query + query_row(i + kBlock, head) * size, size);
    for (int64_t d = 0; d < size; ++d) content[d] = scale * query[d];
    shared_.rotation.turn(content, past_ + i);
    if (p_.distance_keys) std::copy_n(content, size, distance);
    if (p_.content_bias) add_to(content, p_.content_bias + head * size, size, scale);
    if (p_.distance_bias) add_to(distance, p_.distance_bias + head * size, size, scale);
  }

  void add_distances(int64_t i, const float* band, float* energies) const {
    const auto [begin, end] = unclipped(i);
    for (int64_t j = 0; j < begin; ++j) energies[j] += band[0];
    if (begin < end) add_to(energies + begin, band + distance(i, begin) - band_start_, end - begin);
    for (int64_t j = end, count = visible(i); j < count; ++j) energies[j] += band[band_size_ - 1];
  }
};

class Forward : Weights {
 public:
  using Weights::Weights;

  // Writes every `parts`-th block of queries.
  void run(float* y, int64_t part, int64_t parts) {
    const int64_t size = p_.value_size;
    const Matrix values(num_keys_, size), results(kBlock, size);
    for (int64_t j = 0; j < num_keys_; ++j) {
      prefetch(p_.value + key_row(j + kRowsAhead) * size, size);
      std::copy_n(p_.value + key_row(j) * size, size, values.row(j));
    }
    for (int64_t head = first_head(); head < end_head(); ++head) {
      for (int64_t first = part * kBlock; first < active_queries(); first += parts * kBlock) {
        compute(head, first);
        for (int64_t row = 0; row < rows_; ++row)
          shared_.dropout.apply(weights_.row(row), cols_, b_, head, first + row);
        multiply(weights_.left(), values.right(), rows_, cols_, size, results);
        for (int64_t row = 0; row < rows_; ++row) {
          std::copy_n(results.row(row), size, y + query_row(first + row, head) * size);
        }
      }
      for (int64_t i = active_queries(); part == 0 && i < p_.queries; ++i) {
        std::fill_n(y + query_row(i, head) * size, size, 0.f);
      }
    }
  }
};

// What one head of one sequence adds to the gradients of the inputs that sequences share.
struct Share {
  int64_t first_distance, distances;
  Matrix table, biases;  // The rows of `biases` are for the content and for the distance.

  Share(int64_t first_distance, int64_t distances, int64_t size)
      : first_distance(first_distance), distances(distances), table(distances + kTileRows, size), biases(2, size) {}
};

class Backward : Weights {
 public:
  Backward(const Shared& shared, const RtfAttentionGrad& out, int64_t b, int64_t kv_head)
      : Weights(shared, b, kv_head),
        out_(out),
        values_(p_.value_size, num_keys_),
        d_keys_(num_keys_, p_.key_size),
        d_values_(num_keys_, p_.value_size),
        d_results_(kBlock, p_.value_size),
        d_energies_(kBlock, num_keys_ + kTileRows),
        d_for_content_(kBlock, p_.key_size),
        d_for_distance_(kBlock, p_.key_size) {
    for (int64_t j = 0; j < num_keys_; ++j) values_.set(j, p_.value + key_row(j) * p_.value_size);
  }

  // `shares` has a place for each head of the sequence.
  void run(std::optional<Share>* shares) {
    for (int64_t head = first_head(); head < end_head(); ++head) {
      const bool has_distances = p_.distance_keys && active_queries();
      const int64_t begin = has_distances ? distance(num_queries_ - 1, 0) / kPanel * kPanel : 0;
      const int64_t end = has_distances ? distance(0, num_keys_ - 1) + 1 : 0;
      Share& share = shares[head].emplace(begin, end - begin, p_.key_size);
      for (int64_t first = 0; first < active_queries(); first += kBlock) run_block(head, first, share);
      for (int64_t i = active_queries(); i < p_.queries; ++i) {
        std::fill_n(out_.d_query + query_row(i, head) * p_.key_size, p_.key_size, 0.f);
      }
    }
    write_keys_and_values();
  }

 private:
  void run_block(int64_t head, int64_t first, Share& share) {
    const int64_t key_size = p_.key_size, value_size = p_.value_size;
    compute(head, first);
    for (int64_t row = 0; row < rows_; ++row) {
      std::copy_n(out_.d_y + query_row(first + row, head) * value_size, value_size, d_results_.row(row));
    }
    multiply(d_results_.left(), values_.right(), rows_, value_size, cols_, d_energies_);
    for (int64_t row = 0; row < rows_; ++row) through_softmax(head, first + row, row);
    multiply(weights_.transposed(), d_results_.right(), cols_, rows_, value_size, d_values_, true);
    multiply(d_energies_.transposed(), for_content_.right(), cols_, rows_, key_size, d_keys_, true);
    multiply(d_energies_.left(), keys_.rows.right(), rows_, cols_, key_size, d_for_content_);
    if (p_.distance_keys) {
      for (int64_t row = 0; row < rows_; ++row) sum_by_distance(first + row, row);
      multiply(by_distance_.transposed(), for_distance_.right(), band_size_, rows_, key_size, share.table, true,
               band_start_ - share.first_distance);
      multiply(by_distance_.left(), table(head).rows.right(band_start_), rows_, band_size_, key_size, d_for_distance_);
    }
    for (int64_t row = 0; row < rows_; ++row) {
      const float *content = d_for_content_.row(row), *distance = d_for_distance_.row(row), scale = p_.scale;
      float* d_query = out_.d_query + query_row(first + row, head) * key_size;
      for (int64_t d = 0; d < key_size; ++d) d_query[d] = scale * (content[d] + distance[d]);
      shared_.rotation.turn(d_query, past_ + first + row, -1);
      if (p_.content_bias) add_to(share.biases.row(0), content, key_size, scale);
      if (p_.distance_bias) add_to(share.biases.row(1), distance, key_size, scale);
    }
  }

  // Turns the gradient of a query's weights into that of its energies, and applies the dropout to the weights.
  void through_softmax(int64_t head, int64_t i, int64_t row) {
    float *weights = weights_.row(row), *gradient = d_energies_.row(row);
    const int64_t count = visible(i);
    std::fill(gradient + count, gradient + weights_end(), 0.f);
    shared_.dropout.apply(gradient, count, b_, head, i);
    Floats products{};
    for (int64_t j = 0; j < count; j += kLanes) products += load(weights + j) * load(gradient + j);
    const float mean = sum_of_lanes(products);
    for (int64_t j = 0; j < count; j += kLanes) store(gradient + j, load(weights + j) * (load(gradient + j) - mean));
    shared_.dropout.apply(weights, count, b_, head, i);
  }

  // The reverse of `add_distances`.
  void sum_by_distance(int64_t i, int64_t row) {
    const float* gradient = d_energies_.row(row);
    float* band = by_distance_.row(row);
    const auto [begin, end] = unclipped(i);
    std::fill_n(band, round_up(band_size_, kTileRows), 0.f);
    if (begin < end) std::copy_n(gradient + begin, end - begin, band + distance(i, begin) - band_start_);
    band[0] += sum(gradient, begin);
    band[band_size_ - 1] += sum(gradient + end, visible(i) - end);
  }

  static float sum(const float* values, int64_t count) {
    Floats total{};
    for (int64_t i = 0; i < count; i += kLanes) total += load(values + i, count - i);
    return sum_of_lanes(total);
  }

  void write_keys_and_values() const {
    for (int64_t j = 0; j < p_.keys; ++j) {
      float *d_key = out_.d_key + key_row(j) * p_.key_size, *d_value = out_.d_value + key_row(j) * p_.value_size;
      if (j < num_keys_) {
        std::copy_n(d_keys_.row(j), p_.key_size, d_key), std::copy_n(d_values_.row(j), p_.value_size, d_value);
        shared_.rotation.turn(d_key, j, -1);
      } else {
        std::fill_n(d_key, p_.key_size, 0.f), std::fill_n(d_value, p_.value_size, 0.f);
      }
    }
  }

  const RtfAttentionGrad& out_;
  Columns values_;
  Matrix d_keys_, d_values_, d_results_, d_energies_, d_for_content_, d_for_distance_;
};

// In the order of the sequences, whichever threads computed the shares.
void add_up(const Shared& shared, const std::vector<std::optional<Share>>& shares, const RtfAttentionGrad& out) {
  const Inputs& p = shared.p;
  const int64_t size = p.key_size;
  if (p.distance_keys) std::fill_n(out.d_distance_keys, p.tables * p.distances * p.table_heads * size, 0.f);
  if (p.content_bias) std::fill_n(out.d_content_bias, p.heads * size, 0.f);
  if (p.distance_bias) std::fill_n(out.d_distance_bias, p.heads * size, 0.f);
  for (size_t index = 0; index < shares.size(); ++index) {
    const Share& share = *shares[index];
    const int64_t b = index / p.heads, head = index % p.heads;
    if (p.content_bias) add_to(out.d_content_bias + head * size, share.biases.row(0), size);
    if (p.distance_bias) add_to(out.d_distance_bias + head * size, share.biases.row(1), size);
    for (int64_t row = 0; row < share.distances; ++row) {
      const int64_t offset = shared.table_offset(shared.table_index(b, head), share.first_distance + row);
      add_to(out.d_distance_keys + offset, share.table.row(row), size);
    }
  }
}

void check(const Inputs& p) {
  if (p.kv_heads ? p.heads % p.kv_heads : p.heads) {
    fail("query has ", p.heads, " heads, which is no multiple of the ", p.kv_heads, " heads of keys");
  }
  if (p.query_lengths) check_lengths("query_lengths", p.query_lengths, p.batch, p.queries);
  if (p.key_lengths) check_lengths("key_lengths", p.key_lengths, p.batch, p.keys);
  if (p.past) check_lengths("past", p.past, p.batch, p.keys);
  if (!(p.drop_rate >= 0 && p.drop_rate < 1))
    fail("drop_rate is ", p.drop_rate, ", but must be at least 0 and below 1");
  if (p.drop_rate > 0 && !p.seed) fail("dropout needs a seed");
  if (p.frequencies && p.key_size % 2) fail("rotary positions need an even size of keys, not ", p.key_size);
  if (p.distance_keys &&
      (!(p.tables == 1 || p.tables == p.batch) || !(p.table_heads == 1 || p.table_heads == p.heads))) {
    fail("distance_keys is for ", p.tables, " sequences and ", p.table_heads, " heads, but must be for 1 or all");
  }
}

double cycles(const Inputs& p) {
  const double size = p.key_size * (p.distance_keys ? 2 : 1) + p.value_size;
  return double(p.batch) * p.heads * (p.queries + kBlock) * p.keys * (size / (2 * kLanes) + 2);
}

}  // namespace

void attention(const RtfAttention& args) {
  const Inputs& p = args.in;
  check(p);
  const int64_t groups = p.batch * p.kv_heads;
  if (!groups) return;
  const Shared shared(p, false);
  const int threads = threads_for(cycles(p));
  // With few sequences and heads, the threads share the queries of each.
  const int64_t parts = threads == 1 ? 1 : std::min(ceil_div(2 * threads, groups), p.queries / kBlock + 1);
  parallel_for(groups * parts, threads, [&](int64_t task) {
    const int64_t group = task / parts;
    Forward(shared, group / p.kv_heads, group % p.kv_heads).run(args.y, task % parts, parts);
  });
}

void attention_grad(const RtfAttentionGrad& args) {
  const Inputs& p = args.in;
  check(p);
  const Shared shared(p, true);
  std::vector<std::optional<Share>> shares(p.batch * p.heads);
  parallel_for(p.batch * p.kv_heads, threads_for(2.5 * cycles(p)), [&](int64_t group) {
    const int64_t b = group / p.kv_heads;
    Backward(shared, args, b, group % p.kv_heads).run(shares.data() + b * p.heads);
  });
  add_up(shared, shares, args);
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(attention, RtfAttention)
RTF_EXPORT(attention_grad, RtfAttentionGrad)
