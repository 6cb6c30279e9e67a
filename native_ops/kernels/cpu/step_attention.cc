// The KV cache is never reordered: each hypothesis knows where its past is. A task is one head of one sequence, whose
// hypotheses read the same shared frames and mostly the same past.
#include "kernels/cpu/step_attention.h"

#include <cmath>
#include <numeric>

#include "kernels/cpu/softmax.h"
#include "kernels/runtime/memory.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

// energies[t] = scale * query . keys[t], for kCount keys at once, so that no sum waits for its last term.
template <int kCount>
RTF_INLINE void write_energies(const float* query, const float* const* keys, int64_t size, float scale,
                               float* energies) {
  Floats sums[kCount] = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    for (int t = 0; t < kCount; ++t) sums[t] += load(query + i) * load(keys[t] + i);
  }
  if (i < size) {
    for (int t = 0; t < kCount; ++t) sums[t] += load(query + i, size - i) * load(keys[t] + i, size - i);
  }
  for (int t = 0; t < kCount; ++t) energies[t] = scale * sum_of_lanes(sums[t]);
}

// The sum over t of weights[t] * values[t], for kVectors vectors of features from `first` on.
template <int kVectors>
RTF_INLINE void write_weighted_sum(const float* weights, const float* const* values, int64_t frames, int64_t first,
                                   float* y, int64_t lanes = kLanes) {
  Floats sums[kVectors] = {};
  for (int64_t t = 0; t < frames; ++t) {
    for (int v = 0; v < kVectors; ++v) sums[v] += weights[t] * load(values[t] + first + v * kLanes, lanes);
  }
  for (int v = 0; v < kVectors; ++v) store(y + first + v * kLanes, sums[v], lanes);
}

void prefetch(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

// One head of one sequence.
class Head {
 public:
  Head(const RtfStepAttention& p, int64_t beam, int64_t sequence, int64_t head)
      : p_(p),
        beam_(beam),
        sequence_(sequence),
        head_(head),
        shared_(p.shared_lengths ? p.shared_lengths[sequence] : 0),
        frames_(shared_ + p.steps),
        keys_(frames_),
        values_(frames_),
        weights_(round_up(frames_, kLanes)),
        query_(p.key_size) {
    const int64_t first = (sequence * p.heads + head) * p.shared_frames;
    for (int64_t t = 0; t < shared_; ++t) {
      keys_[t] = p.shared_keys + (first + t) * p.key_size;
      values_[t] = p.shared_values + (first + t) * p.value_size;
    }
    for (int64_t pair = 0; p.frequencies && pair < p.key_size / 2; ++pair) {
      const float angle = (frames_ - 1) * p.frequencies[pair];
      turns_.insert(turns_.end(), {std::cos(angle), std::sin(angle)});
    }
  }

  // Writes this step's key and value, which follow the queries in `projected`, to the hypothesis's slot.
  void append(int64_t hypothesis, const float* projected) const {
    const float* key = projected + p_.group * p_.key_size;
    const int64_t at = entry(p_.steps - 1, hypothesis);
    write_rotated(key, p_.new_keys + at * p_.key_size);
    std::copy_n(key + p_.key_size, p_.value_size, p_.new_values + at * p_.value_size);
  }

  void attend(int64_t hypothesis, const float* queries, float* y) {
    const int64_t row = sequence_ * beam_ + hypothesis;
    find_past(p_.slots + row * p_.steps);
    for (int64_t member = 0; member < p_.group; ++member) {
      const int64_t query = (row * p_.heads + head_) * p_.group + member;
      write_rotated(queries + member * p_.key_size, query_.data());
      write_weights(p_.bias ? p_.bias + query * (p_.shared_frames + p_.steps) : nullptr);
      write_result(y + member * p_.value_size);
    }
  }

 private:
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

  void find_past(const int32_t* slots) {
    for (int64_t step = 0; step < p_.steps; ++step) {
      const int64_t at = entry(step, slots[step]), t = shared_ + step;
      if (keys_[t] == p_.new_keys + at * p_.key_size) continue;  // The last hypothesis has read it too.
      prefetch(keys_[t] = p_.new_keys + at * p_.key_size, p_.key_size);
      prefetch(values_[t] = p_.new_values + at * p_.value_size, p_.value_size);
    }
  }

  void write_weights(const float* bias) {
    float *weights = weights_.data(), norm[2];
    int64_t t = 0;
    for (; t + 4 <= frames_; t += 4) write_energies<4>(query_.data(), &keys_[t], p_.key_size, p_.scale, weights + t);
    for (; t < frames_; ++t) write_energies<1>(query_.data(), &keys_[t], p_.key_size, p_.scale, weights + t);
    for (t = 0; bias && t < frames_; ++t) weights[t] += bias[t];
    std::fill(weights_.begin() + frames_, weights_.end(), -kInfinity);
    write_log_norm(weights, weights_.size(), norm);
    write_softmax(weights, weights_.size(), norm, 1, weights);
  }

  void write_result(float* y) const {
    const int64_t size = p_.value_size;
    const float *weights = weights_.data(), *const *values = values_.data();
    int64_t i = 0;
    for (; i + 8 * kLanes <= size; i += 8 * kLanes) write_weighted_sum<8>(weights, values, frames_, i, y);
    for (; i + 4 * kLanes <= size; i += 4 * kLanes) write_weighted_sum<4>(weights, values, frames_, i, y);
    for (; i < size; i += kLanes) write_weighted_sum<1>(weights, values, frames_, i, y, size - i);
  }

  const RtfStepAttention& p_;
  const int64_t beam_, sequence_, head_, shared_, frames_;
  std::vector<const float*> keys_, values_;  // of each frame
  std::vector<float> weights_, query_;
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
    if (first == end) return;
    Head head(p, beam, b, h);
    for (int64_t i = first; p.has_cache && i < end; ++i)
      head.append(rows[i] % beam, x.data + i * x.stride + h * inputs);
    for (int64_t i = first; i < end; ++i) {
      head.attend(rows[i] % beam, x.data + i * x.stride + h * inputs, y.data + i * y.stride + h * outputs);
    }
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
