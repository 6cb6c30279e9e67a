// The log softmax and the pruning of a beam, without writing a score for each label.
#include <vector>

#include "kernels/cpu/softmax.h"
#include "kernels/runtime/threads.h"
#include "kernels/search_api.h"

namespace rtf::RTF_ISA {
namespace {

// Of one hypothesis: log_prob = (logit - norm[0]) - norm[1], and its greatest logit. NaN in any logit is NaN in norm.
struct Scores {
  float norm[2] = {0, 0}, peak = 0;

  Scores() = default;
  Scores(const float* logits, int64_t classes, bool are_normalized) {
    if (!are_normalized) write_log_norm(logits, classes, norm);
    peak = are_normalized ? greatest(logits, classes) : norm[0];
    if (are_normalized && std::count_if(logits, logits + classes, [](float x) { return x != x; })) norm[1] = NAN;
  }
};

struct Candidate {
  float rank, score;
  int32_t source, label;
};

// The best candidates so far, best first. Of two with the same rank, the earlier one stays ahead.
class Best {
 public:
  explicit Best(int64_t count) : count_(count) { kept_.reserve(count + 1); }

  bool takes(float rank) const { return int64_t(kept_.size()) < count_ || rank > kept_.back().rank; }
  const Candidate& operator[](int64_t index) const { return kept_[index]; }

  void offer(const Candidate& candidate) {
    if (!takes(candidate.rank)) return;
    auto place = kept_.end();
    while (place != kept_.begin() && candidate.rank > place[-1].rank) --place;
    kept_.insert(place, candidate);
    if (int64_t(kept_.size()) > count_) kept_.pop_back();
  }

 private:
  const int64_t count_;
  std::vector<Candidate> kept_;
};

bool goes_on(const RtfPruneBeam& p, int64_t row) { return !p.ended[row] && p.scores[row] > RTF_IMPOSSIBLE; }

void offer_candidates(const RtfPruneBeam& p, int64_t row, const Scores& scores, Best& best) {
  const int32_t source = row % p.beam;
  const auto candidate = [&](float logit, int32_t label) {
    const float score = std::max(p.scores[row] + (logit - scores.norm[0] - scores.norm[1]), RTF_IMPOSSIBLE);
    return Candidate{std::isnan(score) ? kInfinity : score * p.weights[row], score, source, label};
  };
  if (!goes_on(p, row) || std::isnan(scores.norm[1])) return best.offer(candidate(0, p.end_label));
  if (!best.takes(candidate(scores.peak, 0).rank)) return;
  constexpr int64_t kStride = 8 * kLanes;
  const float* logits = p.logits + row * p.classes;
  for (int64_t first = 0; first < p.classes; first += kStride) {
    const int64_t end = std::min(first + kStride, p.classes);
    if (!best.takes(candidate(greatest(logits + first, end - first), 0).rank)) continue;
    for (int32_t label = first; label < end; ++label) best.offer(candidate(logits[label], label));
  }
}

}  // namespace

void prune_beam(const RtfPruneBeam& p) {
  if (p.end_label < 0 || p.end_label >= p.classes) {
    fail("end_label is ", p.end_label, ", but the number of classes is ", p.classes);
  }
  const int64_t rows = p.batch * p.beam;
  std::vector<Scores> scores(rows);
  parallel_for(rows, threads_for(rows * p.classes * 24.0 / kLanes), [&](int64_t row) {
    if (goes_on(p, row)) scores[row] = Scores(p.logits + row * p.classes, p.classes, p.logits_normalized);
  });
  parallel_for(p.batch, threads_for(rows * p.classes * 4.0 / kLanes), [&](int64_t b) {
    Best best(p.beam);  // Each hypothesis offers at least one candidate, so it fills up.
    for (int64_t row = b * p.beam; row < (b + 1) * p.beam; ++row) offer_candidates(p, row, scores[row], best);
    for (int64_t k = 0; k < p.beam; ++k) {
      p.new_scores[b * p.beam + k] = best[k].score;
      p.sources[b * p.beam + k] = best[k].source;
      p.labels[b * p.beam + k] = best[k].label;
    }
  });
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(prune_beam, RtfPruneBeam)
