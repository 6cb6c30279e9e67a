// CTC prefix beam search (Hannun et al., 2014). A hypothesis is a label sequence, and its score sums over its
// alignments. Beyond the beam, a sequence needs one frame's log probabilities, and a back pointer per frame and slot.
//
// It prunes as TensorFlow's decoder does, so that error rates compare. Hypotheses are extended best first, by labels in
// their order. One that was pushed out of the beam before its parent got to its label is not extended in this frame.
#include <numeric>
#include <vector>

#include "kernels/cpu/softmax.h"
#include "kernels/cpu/targets.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

constexpr int32_t kNoLabel = -1;

double log_add(double a, double b) {
  const double peak = std::max(a, b);
  return std::min(a, b) == -kInfinity ? peak : peak + std::log1p(std::exp(-std::abs(a - b)));
}

// Hypotheses are told apart by a hash of their labels.
uint64_t extended_hash(uint64_t hash, int32_t label) {
  const uint64_t mixed = (hash + label + 1) * 0x5851f42d4c957f2d;
  return mixed ^ (mixed >> 29);
}

// How a hypothesis came about: from which slot of the previous frame, and by which new label, if any.
struct BackPointer {
  int32_t slot, label;
};

struct Hypothesis {
  double total, ending_in_blank, ending_in_label;  // log probabilities
  uint64_t hash, parent_hash;                      // The parent lacks the last label.
  int32_t last;
  BackPointer origin;
  int64_t rank;  // among a frame's candidates; the lower one wins a tie
};

// What happens to a hypothesis of the beam within a frame.
struct Fate {
  int64_t pushed_out_by = INT64_MAX;  // the rank of the candidate that took its place
  bool is_pruned = false;
};

bool is_better(const Hypothesis& a, const Hypothesis& b) {
  return a.total != b.total ? a.total > b.total : a.rank < b.rank;
}

class BeamSearch {
 public:
  BeamSearch(int64_t classes, int32_t blank, size_t width) : blank_(blank), width_(width), log_probs_(classes) {
    beam_.push_back({0, 0, -kInfinity, 1, 0, kNoLabel, {}, 0});
  }

  void advance(const float* logits) {
    read_frame(logits);
    keep_hypotheses();
    extend_hypotheses();
    std::sort(candidates_.begin(), candidates_.end(), is_better);
    beam_.swap(candidates_);
    frame_starts_.push_back(back_pointers_.size());
    for (const Hypothesis& hypothesis : beam_) back_pointers_.push_back(hypothesis.origin);
  }

  // Writes the best hypothesis, and returns its length.
  int32_t write_best(int32_t* labels) const {
    int32_t length = 0, slot = 0;
    for (auto start = frame_starts_.rbegin(); start != frame_starts_.rend() && !beam_.empty(); ++start) {
      const BackPointer origin = back_pointers_[*start + slot];
      if (origin.label != kNoLabel) labels[length++] = origin.label;
      slot = origin.slot;
    }
    std::reverse(labels, labels + length);
    return length;
  }

 private:
  // NaN counts as probability 0, so that scores can be sorted.
  void read_frame(const float* logits) {
    float norm[2];
    write_log_norm(logits, log_probs_.size(), norm);
    for (size_t v = 0; v < log_probs_.size(); ++v) {
      const float log_prob = logits[v] - norm[0] - norm[1];
      log_probs_[v] = log_prob < kInfinity ? log_prob : -kInfinity;
    }
  }

  double score_with(const Hypothesis& hypothesis, int32_t label) const {
    return (label == hypothesis.last ? hypothesis.ending_in_blank : hypothesis.total) + log_probs_[label];
  }

  // The candidates that are in the beam already. Each gets the paths from its parent too, if that is in the beam.
  void keep_hypotheses() {
    slots_by_hash_.clear();
    for (size_t slot = 0; slot < beam_.size(); ++slot) slots_by_hash_.emplace_back(beam_[slot].hash, slot);
    std::sort(slots_by_hash_.begin(), slots_by_hash_.end());
    candidates_.clear();
    fates_.assign(beam_.size(), {});
    for (size_t slot = 0; slot < beam_.size(); ++slot) {
      Hypothesis next = beam_[slot];
      if (next.last != kNoLabel) next.ending_in_label += log_probs_[next.last];
      if (const Hypothesis* parent = find(next.parent_hash)) {
        next.ending_in_label = log_add(next.ending_in_label, score_with(*parent, next.last));
      }
      next.ending_in_blank = next.total + log_probs_[blank_];
      next.total = log_add(next.ending_in_blank, next.ending_in_label);
      next.origin = {int32_t(slot), kNoLabel};
      next.rank = slot;
      if (next.total > -kInfinity) {
        candidates_.push_back(next);
      } else {
        fates_[slot].pushed_out_by = -1;
      }
    }
    std::make_heap(candidates_.begin(), candidates_.end(), is_better);
  }

  // The new candidates. `candidates_` is a heap with the worst in front.
  void extend_hypotheses() {
    labels_.resize(log_probs_.size());
    std::iota(labels_.begin(), labels_.end(), 0);
    for (size_t slot = 0; slot < beam_.size() && !labels_.empty(); ++slot) {
      const Hypothesis& hypothesis = beam_[slot];
      if ((fates_[slot].is_pruned = is_pruned(slot))) continue;
      const double needed = threshold() - hypothesis.total;
      const auto is_hopeless = [&](int32_t label) { return label == blank_ || log_probs_[label] <= needed; };
      labels_.erase(std::remove_if(labels_.begin(), labels_.end(), is_hopeless), labels_.end());
      for (const int32_t label : labels_) {
        const double score = score_with(hypothesis, label);
        const uint64_t hash = extended_hash(hypothesis.hash, label);
        if (score <= threshold() || find(hash)) continue;
        add({score, -kInfinity, score, hash, hypothesis.hash, label, {int32_t(slot), label}, rank_of(slot, label)});
      }
    }
  }

  bool is_pruned(size_t slot) const {
    const Hypothesis* parent = find(beam_[slot].parent_hash);
    if (!parent) return false;
    const size_t parent_slot = parent - beam_.data();
    return parent_slot < slot && !fates_[parent_slot].is_pruned &&
           fates_[slot].pushed_out_by < rank_of(parent_slot, beam_[slot].last);
  }

  void add(const Hypothesis& candidate) {
    if (candidates_.size() == width_) {
      std::pop_heap(candidates_.begin(), candidates_.end(), is_better);
      const BackPointer worst = candidates_.back().origin;
      if (worst.label == kNoLabel) fates_[worst.slot].pushed_out_by = candidate.rank;
      candidates_.pop_back();
    }
    candidates_.push_back(candidate);
    std::push_heap(candidates_.begin(), candidates_.end(), is_better);
  }

  int64_t rank_of(size_t slot, int32_t label) const { return beam_.size() + slot * log_probs_.size() + label; }

  // The score that a new candidate has to beat.
  double threshold() const { return candidates_.size() < width_ ? -kInfinity : candidates_.front().total; }

  const Hypothesis* find(uint64_t hash) const {
    const auto found = std::lower_bound(slots_by_hash_.begin(), slots_by_hash_.end(), std::pair(hash, size_t(0)));
    return found != slots_by_hash_.end() && found->first == hash ? &beam_[found->second] : nullptr;
  }

  const int32_t blank_;
  const size_t width_;
  std::vector<float> log_probs_;  // [classes] of the current frame
  std::vector<int32_t> labels_;   // those that can still get into the beam
  std::vector<Fate> fates_;       // [slots]
  std::vector<Hypothesis> beam_, candidates_;
  std::vector<std::pair<uint64_t, size_t>> slots_by_hash_;
  std::vector<BackPointer> back_pointers_;  // the beam after each frame, from its entry of `frame_starts_` on
  std::vector<size_t> frame_starts_;
};

}  // namespace

void ctc_beam_search(const RtfCtcBeamSearch& p) {
  const int32_t blank = checked_blank(p.blank_index, p.classes);
  check_lengths("logit_lengths", p.logit_lengths, p.batch, p.frames);
  if (p.beam_width < 1) fail("beam_width must be 1 or more");
  parallel_for(p.batch, threads_for(double(p.frames) * p.batch * (p.classes + 200.0 * p.beam_width)), [&](int64_t b) {
    BeamSearch search(p.classes, blank, p.beam_width);
    for (int64_t t = 0; t < p.logit_lengths[b]; ++t) search.advance(p.logits + (t * p.batch + b) * p.classes);
    int32_t* labels = p.labels + b * p.frames;
    std::fill_n(labels, p.frames, 0);
    p.lengths[b] = search.write_best(labels);
  });
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(ctc_beam_search, RtfCtcBeamSearch)
