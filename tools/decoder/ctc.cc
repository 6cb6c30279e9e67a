// Prefix beam search over the frames of a CTC model (Hannun et al., 2014).
#include <algorithm>
#include <cmath>
#include <numeric>

#include "scorers.h"

namespace decoder {
namespace {

constexpr double kImpossible = -INFINITY;

double log_add(double a, double b) {
  return std::max(a, b) == kImpossible ? kImpossible : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// The log probabilities of all alignments of a prefix, by how they end.
struct Endings {
  double blank = kImpossible, label = kImpossible;
  double total() const { return log_add(blank, label); }
};

using Beam = std::map<Labels, Endings>;

// A frame may hold probabilities, their logarithms, or logits.
std::vector<double> log_probs_of(const float* frame, int64_t size) {
  std::vector<double> scores(frame, frame + size);
  const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
  if (*std::min_element(scores.begin(), scores.end()) >= 0 && std::abs(sum - 1) < 1e-3) {
    for (double& score : scores) score = std::log(score);
  }
  const double total = std::accumulate(scores.begin(), scores.end(), kImpossible, log_add);
  for (double& score : scores) score -= total;
  return scores;
}

// The `count` best labels other than the blank.
Labels best_labels(const std::vector<double>& scores, int blank, size_t count) {
  Labels labels(scores.size());
  std::iota(labels.begin(), labels.end(), 0);
  labels.erase(labels.begin() + blank);
  const auto end = labels.begin() + std::min(count, labels.size());
  std::partial_sort(labels.begin(), end, labels.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  return {labels.begin(), end};
}

Beam extended(const Beam& beam, const std::vector<double>& scores, int blank, size_t beam_size) {
  // One label more than fits, as repeating a prefix's last label may be worth less than its score says.
  const Labels best = best_labels(scores, blank, beam_size + 1);
  const auto added = [&](const Labels& prefix, const Endings& endings, int label) {
    return scores[label] + (!prefix.empty() && prefix.back() == label ? endings.blank : endings.total());
  };
  Beam next;
  for (const auto& [prefix, endings] : beam) {
    Endings& same = next[prefix];
    same.blank = endings.total() + scores[blank];
    if (!prefix.empty()) {
      same.label = endings.label + scores[prefix.back()];
      const auto parent = beam.find({prefix.begin(), prefix.end() - 1});
      if (parent != beam.end()) same.label = log_add(same.label, added(parent->first, parent->second, prefix.back()));
    }
    for (const int label : best) {
      Labels longer = prefix;
      longer.push_back(label);
      if (!beam.count(longer)) next[longer].label = added(prefix, endings, label);
    }
  }
  return next;
}

std::vector<Result> best_of(const Beam& beam, size_t beam_size) {
  std::vector<Result> results;
  for (const auto& [prefix, endings] : beam) {
    if (endings.total() > kImpossible) results.push_back({endings.total(), prefix});
  }
  std::stable_sort(results.begin(), results.end(), [](const Result& a, const Result& b) { return a.score > b.score; });
  results.resize(std::min(results.size(), beam_size));
  return results;
}

}  // namespace

std::vector<Result> search_ctc(const Array& output, std::optional<int> blank, int beam_size) {
  const int64_t size = output.shape[2];
  if (blank.value_or(0) >= size) throw Error("--blank must be below the number of classes, " + std::to_string(size));
  Beam beam{{{}, {0, kImpossible}}};
  for (int64_t t = 0; t < output.shape[1]; ++t) {
    const std::vector<double> scores = log_probs_of(output.as<float>() + t * size, size);
    const Beam candidates = extended(beam, scores, blank.value_or(size - 1), beam_size);
    beam.clear();
    for (const Result& result : best_of(candidates, beam_size)) beam[result.labels] = candidates.at(result.labels);
  }
  return best_of(beam, beam_size);
}

}  // namespace decoder
