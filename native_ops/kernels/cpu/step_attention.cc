// The KV cache is never reordered: each hypothesis knows where its past is. A task is one head of one sequence, whose
// hypotheses read the same shared frames and mostly the same past.
#include "kernels/cpu/step_attention.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/cpu/attention_softmax.h"
#include "kernels/runtime/memory.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

// Lane i of the result is the sum of the lanes 2i and 2i + 1 of `a` and `b` in a row.
template <uint32_t... kLane>
RTF_INLINE Floats add_neighbours(Floats a, Floats b, std::integer_sequence<uint32_t, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, 2 * kLane...) + __builtin_shufflevector(a, b, 2 * kLane + 1 ...);
#else
  return __builtin_shuffle(a, b, FloatBits{2 * kLane...}) + __builtin_shuffle(a, b, FloatBits{2 * kLane + 1 ...});
#endif
}

// The products of `query` with kCount keys, each in kLanes / kCount lanes that are still to be added up.
// With kLanes keys, that takes a fraction of the instructions of a sum over the lanes for each.
template <int kCount>
RTF_INLINE Floats products(const float* query, const float* const* keys, int64_t size) {
  constexpr auto kEachLane = std::make_integer_sequence<uint32_t, kLanes>();
  if constexpr (kCount > 4) {
    const Floats first = products<kCount / 2>(query, keys, size);
    return add_neighbours(first, products<kCount / 2>(query, keys + kCount / 2, size), kEachLane);
  } else {
    Floats sums[4] = {};
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes) {
      for (int t = 0; t < 4; ++t) sums[t] += load(query + i) * load(keys[t] + i);
    }
    if (i < size) {
      for (int t = 0; t < 4; ++t) sums[t] += load(query + i, size - i) * load(keys[t] + i, size - i);
    }
    return add_neighbours(add_neighbours(sums[0], sums[1], kEachLane), add_neighbours(sums[2], sums[3], kEachLane),
                          kEachLane);
  }
}

// energies[t] = scale * query . keys[t]. Both arrays are used in whole vectors, so beyond `count`.
void write_energies(const float* query, const float* const* keys, int64_t count, int64_t size, float scale,
                    float* energies) {
  for (int64_t t = 0; t < count; t += kLanes) store(energies + t, scale * products<kLanes>(query, keys + t, size));
}

// Adds the sum over t of weights[t] * values[t] to y, for kVectors vectors of features from `first` on.
template <int kVectors>
RTF_INLINE void add_weighted_part(const float* weights, const float* const* values, int64_t frames, int64_t first,
                                  float* y, int64_t lanes = kLanes) {
  Floats sums[kVectors];
  for (int v = 0; v < kVectors; ++v) sums[v] = load(y + first + v * kLanes, lanes);
  for (int64_t t = 0; t < frames; ++t) {
    for (int v = 0; v < kVectors; ++v) sums[v] += weights[t] * load(values[t] + first + v * kLanes, lanes);
  }
  for (int v = 0; v < kVectors; ++v) store(y + first + v * kLanes, sums[v], lanes);
}

void add_weighted_sum(const float* weights, const float* const* values, int64_t frames, int64_t size, float* y) {
  int64_t i = 0;
  for (; i + 8 * kLanes <= size; i += 8 * kLanes) add_weighted_part<8>(weights, values, frames, i, y);
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) add_weighted_part<4>(weights, values, frames, i, y);
  for (; i < size; i += kLanes) add_weighted_part<1>(weights, values, frames, i, y, size - i);
}

void prefetch(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

// One head of one sequence, with the queries of all its hypotheses.
class Head {
 public:
  Head(const RtfStepAttention& p, int64_t beam, int64_t sequence, int64_t head, int64_t hypotheses)
      : p_(p),
        beam_(beam),
        sequence_(sequence),
        head_(head),
        shared_(p.shared_lengths ? p.shared_lengths[sequence] : 0),
        frames_(shared_ + p.steps),
        stride_(round_up(frames_, kLanes) + kLanes),
        keys_(round_up(p.steps, kLanes)),
        values_(p.steps),
        memory_(hypotheses * p.group * (stride_ + round_up(p.key_size, kLanes))) {
    queries_.reserve(hypotheses * p.group);
    for (int64_t pair = 0; p.frequencies && pair < p.key_size / 2; ++pair) {
      const float angle = (frames_ - 1) * p.frequencies[pair];
      turns_.insert(turns_.end(), {std::cos(angle), std::sin(angle)});
    }
  }

  // Takes a hypothesis's queries, whose results go to `y`. With a cache, this step's key and value follow them in
  // `projected`, and are written to the hypothesis's slot.
  void add(int64_t hypothesis, const float* projected, float* y) {
    for (int64_t member = 0; member < p_.group; ++member) {
      float* weights = memory_.data() + queries_.size() * (stride_ + round_up(p_.key_size, kLanes));
      const int64_t row = sequence_ * beam_ + hypothesis;
      queries_.push_back({row, member, weights + stride_, weights, y + member * p_.value_size});
      write_rotated(projected + member * p_.key_size, queries_.back().vector);
    }
    if (!p_.has_cache) return;
    const float* key = projected + p_.group * p_.key_size;
    const int64_t at = entry(p_.steps - 1, hypothesis);
    write_rotated(key, p_.new_keys + at * p_.key_size);
    std::copy_n(key + p_.key_size, p_.value_size, p_.new_values + at * p_.value_size);
  }

  void attend() {
    visit_shared(p_.shared_keys, p_.key_size, [&](const Query& query, auto keys, int64_t first, int64_t count) {
      write_energies(query.vector, keys, count, p_.key_size, p_.scale, query.weights + first);
    });
    for (const Query& query : queries_) {
      if (query.member == 0) find_past(p_.slots + query.row * p_.steps);
      write_energies(query.vector, keys_.data(), p_.steps, p_.key_size, p_.scale, query.weights + shared_);
      normalize(query);
      std::fill_n(query.y, p_.value_size, 0.f);
      add_weighted_sum(query.weights + shared_, values_.data(), p_.steps, p_.value_size, query.y);
    }
    visit_shared(p_.shared_values, p_.value_size, [&](const Query& query, auto values, int64_t first, int64_t count) {
      add_weighted_sum(query.weights + first, values, count, p_.value_size, query.y);
    });
  }

 private:
  struct Query {
    int64_t row, member;
    float *vector, *weights, *y;
  };

  int64_t entry(int64_t step, int64_t slot) const {
    return ((sequence_ * p_.new_capacity + step) * beam_ + slot) * p_.heads + head_;
  }

  void write_rotated(const float* x, float* y) const {
    if (turns_.empty()) std::copy_n(x, p_.key_size, y);
    for (size_t i = 0; i < turns_.size(); i += 2) {
      y[i] = x[i] * turns_[i] - x[i + 1] * turns_[i + 1];
      y[i + 1] = x[i + 1] * turns_[i] + x[i] * turns_[i + 1];
    }
  }

  // Calls visit(query, vectors, first, count) for each query and each block of the shared keys or values. A block
  // comes from memory once, and each query fetches its share of a later one.
  template <typename Visit>
  void visit_shared(const float* all, int64_t size, Visit visit) const {
    constexpr int64_t kBlock = 16, kAhead = 3 * kBlock;
    const int64_t share = round_up(ceil_div(kBlock * size, queries_.size()), 16);
    for (int64_t first = 0; first < shared_; first += kBlock) {
      const float* block = all + ((sequence_ * p_.heads + head_) * p_.shared_frames + first) * size;
      const int64_t count = std::min(kBlock, shared_ - first);
      const float* vectors[kBlock];
      for (int64_t t = 0; t < kBlock; ++t) vectors[t] = block + std::min(t, count - 1) * size;
      for (size_t index = 0; index < queries_.size(); ++index) {
        if (first + kAhead < shared_) prefetch(block + kAhead * size + index * share, share);
        visit(queries_[index], vectors, first, count);
      }
    }
  }

  void find_past(const int32_t* slots) {
    for (int64_t step = 0; step < p_.steps; ++step) {
      const int64_t at = entry(step, slots[step]);
      if (keys_[step] == p_.new_keys + at * p_.key_size) continue;  // The last hypothesis has read it too.
      prefetch(keys_[step] = p_.new_keys + at * p_.key_size, p_.key_size);
      prefetch(values_[step] = p_.new_values + at * p_.value_size, p_.value_size);
    }
    if (p_.steps) std::fill(keys_.begin() + p_.steps, keys_.end(), keys_[0]);
  }

  // Turns the query's energies into its weights.
  void normalize(const Query& query) const {
    float* weights = query.weights;
    if (p_.bias) {
      const int64_t index = (query.row * p_.heads + head_) * p_.group + query.member;
      for (int64_t t = 0; t < frames_; ++t) weights[t] += p_.bias[index * (p_.shared_frames + p_.steps) + t];
    }
    softmax_in_place(weights, frames_);
  }

  const RtfStepAttention& p_;
  const int64_t beam_, sequence_, head_, shared_, frames_, stride_;
  std::vector<const float*> keys_, values_;  // of each step of one hypothesis
  Scratch memory_;                           // for each query its weights and its vector
  std::vector<Query> queries_;
  std::vector<float> turns_;  // the cosine and the sine for each pair of features, if positions are rotary
};

// Fills a cache that could not take over the old one's memory. `size` is that of one step of one sequence.
void copy_cache(const RtfStepAttention& p, int64_t batch, int64_t size, const float* old, float* cache) {
  if (cache == old) return;
  const int64_t kept = std::min(p.capacity, p.new_capacity) * size, whole = p.new_capacity * size;
  prefer_huge_pages(cache, batch * whole);
  parallel_for(batch, threads_for(double(batch) * whole), [&](int64_t b) {
    std::copy_n(old + b * p.capacity * size, kept, cache + b * whole);
    std::fill_n(cache + b * whole + kept, whole - kept, 0.f);
  });
}

void prepare_cache(const RtfStepAttention& p, int64_t batch, int64_t beam) {
  const int64_t limit = std::min(p.capacity + 1, p.new_capacity);
  if (p.steps < 1 || p.steps > limit) fail("slots has ", p.steps, " steps, but must have 1 to ", limit);
  check_lengths("slots", p.slots, batch * beam * p.steps, beam - 1);
  copy_cache(p, batch, beam * p.heads * p.key_size, p.keys, p.new_keys);
  copy_cache(p, batch, beam * p.heads * p.value_size, p.values, p.new_values);
}

}  // namespace

void step_attention(const RtfStepAttention& p, int64_t batch, int64_t beam, const std::vector<int64_t>& rows, RtfRows x,
                    RtfRows y) {
  if (p.shared_lengths) check_lengths("shared_lengths", p.shared_lengths, batch, p.shared_frames);
  if (p.has_cache) prepare_cache(p, batch, beam);
  const int64_t inputs = p.group * p.key_size + (p.has_cache ? p.key_size + p.value_size : 0);
  const int64_t outputs = p.group * p.value_size;
  const double queries = double(rows.size()) * p.heads * p.group;
  const double cycles = queries * (p.shared_frames + p.steps + 8) * (p.key_size + p.value_size) / 2;
  parallel_for(batch * p.heads, threads_for(cycles), [&](int64_t task) {
    const int64_t b = task / p.heads, h = task % p.heads;
    const int64_t first = std::lower_bound(rows.begin(), rows.end(), b * beam) - rows.begin();
    const int64_t end = std::lower_bound(rows.begin(), rows.end(), (b + 1) * beam) - rows.begin();
    if (first == end || !p.group) return;
    Head head(p, beam, b, h, end - first);
    for (int64_t i = first; i < end; ++i) {
      head.add(rows[i] % beam, x.data + i * x.stride + h * inputs, y.data + i * y.stride + h * outputs);
    }
    head.attend();
  });
}

void cached_attention(const RtfCachedAttention& p) {
  const RtfStepAttention attention{
      .heads = p.heads,
      .group = 1,
      .key_size = p.key_size,
      .value_size = p.value_size,
      .scale = 1 / std::sqrt(float(p.key_size)),
      .has_cache = true,
      .steps = p.steps,
      .capacity = p.capacity,
      .new_capacity = p.capacity,
      .keys = p.keys,
      .values = p.values,
      .slots = p.slots,
      .new_keys = p.new_keys,
      .new_values = p.new_values,
  };
  std::vector<int64_t> rows(p.batch * p.beam);
  std::iota(rows.begin(), rows.end(), 0);
  const RtfRows x{const_cast<float*>(p.projected), p.heads * (2 * p.key_size + p.value_size)};
  step_attention(attention, p.batch, p.beam, rows, x, {p.y, p.heads * p.value_size});
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(cached_attention, RtfCachedAttention)
