// CTC prefix beam search (Hannun et al., 2014) for n-best lists, with a word model.
//
// A hypothesis is a text and its last label. Its acoustic score sums over all paths that give them, so spellings and
// pronunciations of the same words merge. The beam is the best candidates of each frame. Bounds on what a label can
// gain tell most of the others without making them.
#include <cmath>
#include <functional>
#include <set>

#include "kernels/decoding/word_model.h"
#include "kernels/runtime/errors.h"
#include "kernels/runtime/threads.h"

namespace rtf::decoding {

constexpr double kNever = -INFINITY;
constexpr float kNoScore = -1e30f;
constexpr int32_t kNoLabel = -1, kNoStep = -1;

double log_add(double a, double b) {
  const double high = std::max(a, b);
  const float difference = std::min(a, b) - high;
  return difference > -17 ? high + std::log(1 + std::exp(difference)) : high;  // Beyond that, a float adds nothing.
}

// A label of some hypothesis. The steps of all hypotheses form a tree.
struct Step {
  int32_t previous, label, word;  // as in Continuation
  bool begins_word;
};
constexpr Step kStart{kNoStep, kNoLabel, kNoWord, false};

struct Hypothesis {
  Text text;
  uint64_t key, parent_key;  // The parent is the hypothesis that `step` continues.
  double total, ending_in_blank, ending_in_label;
  float entry_score;  // that `step` has added
  Step step;
  int32_t step_index;  // in the tree; kNoStep until the hypothesis has survived a frame

  double score() const { return total + text.score + text.outlook; }
};

struct Ranked {
  double score;
  int32_t index;
  bool operator<(const Ranked& other) const { return score != other.score ? score > other.score : index < other.index; }
};

struct Result {
  double total, best_total, text_score;
  Step step;  // of the likeliest of the merged hypotheses, like `word`
  int32_t word;
};

// One row of the outputs. `words` and `label_words` are null unless the search has pronunciations.
struct Row {
  int32_t *labels, *length, *words, *word_count, *label_words;
};

class PrefixSearch {
 public:
  explicit PrefixSearch(const RtfCtcRules& rules)
      : p_(rules),
        blank_((rules.blank_index + rules.classes) % rules.classes),
        width_(rules.beam),
        model_(*rules.word_model),
        scorer_(model_) {
    candidates_.push_back({Text{}, key_of(Text{}, kNoLabel), 0, 0, 0, kNever, 0, kStart, 0});
    steps_.push_back(kStart);
  }

  // A frame's candidates are pruned only when another follows. At the end, the best ones may lie within a word.
  void advance(const float* log_probs) {
    has_nan_ = has_nan_ || !std::all_of(log_probs, log_probs + p_.classes, [](float x) { return x < INFINITY; });
    if (has_nan_) return;
    prune();
    keep_hypotheses(log_probs);
    extend_hypotheses(log_probs);
  }

  // The `count` best hypotheses if the sequence ends here. `row_at(rank)` says where each goes.
  template <typename RowAt>
  void write_best(size_t count, float* scores, RowAt row_at) {
    std::fill_n(scores, count, has_nan_ ? NAN : kNoScore);
    if (has_nan_) return;
    const bool is_cut_short = !finish();
    for (size_t rank = 0; rank < std::min(count, ranked_.size()); ++rank) {
      if (ranked_[rank].score < ranked_[0].score - p_.beam_threshold) break;
      const Result& result = results_[ranked_[rank].index];
      scores[rank] = ranked_[rank].score;
      trace_back(result.step, result.word, is_cut_short, row_at(rank));
    }
  }

  // What all candidates begin with, and so all later hypotheses.
  void write_settled(const Row& row) const {
    std::set<int32_t> heads;  // A step comes after the one that it continues.
    for (const Hypothesis& each : candidates_) {
      if (each.score() > kNever) heads.insert(each.step_index == kNoStep ? each.step.previous : each.step_index);
    }
    while (heads.size() > 1) heads.insert(steps_[heads.extract(std::prev(heads.end())).value()].previous);
    if (!heads.empty()) trace_back(steps_[*heads.begin()], kNoWord, false, row);
  }

 private:
  static uint64_t key_of(const Text& text, int32_t label) { return mixed(mixed(text.hash, text.node), label); }

  // The paths of `from` that `label` can follow as a new label.
  double before(const Hypothesis& from, int32_t label) const {
    return label == from.step.label && p_.label_loop ? from.ending_in_blank : from.total;
  }

  // Candidate i is hypothesis i after a blank or a repeat, with the paths from its parent if that is in the beam.
  void keep_hypotheses(const float* log_probs) {
    candidates_ = beam_;
    best_ = kNever;
    for (Hypothesis& next : candidates_) {
      if (const int32_t label = next.step.label; label != kNoLabel) {
        const int32_t parent = index_.find(next.parent_key);
        const bool has_parent = parent != HashIndex::kAbsent;
        const double inherited = has_parent ? before(beam_[parent], label) + next.entry_score : kNever;
        next.ending_in_label = log_add(p_.label_loop ? next.ending_in_label : kNever, inherited) + log_probs[label];
        // The parent may have found likelier labels for its text meanwhile.
        if (inherited > next.total && next.step.previous != beam_[parent].step_index) {
          next.step.previous = beam_[parent].step_index, next.step_index = kNoStep;
        }
      }
      next.ending_in_blank = next.total + log_probs[blank_];
      next.total = log_add(next.ending_in_blank, next.ending_in_label);
      best_ = std::max(best_, next.score());
    }
    cutoff_ = best_ - p_.beam_threshold;
    raise_cutoff();
  }

  // No candidate below the W-th best so far can get into the beam.
  void raise_cutoff() {
    num_at_cutoff_ = candidates_.size();
    scores_.clear();
    for (const Hypothesis& each : candidates_) {
      if (each.score() >= cutoff_) scores_.push_back(each.score());
    }
    if (scores_.size() < width_) return;
    const auto least = scores_.begin() + width_ - 1;
    std::nth_element(scores_.begin(), least, scores_.end(), std::greater<>());
    cutoff_ = *least;
  }

  // The likeliest labels come first, so that the cutoff rises early.
  void extend_hypotheses(const float* log_probs) {
    double greatest = kNever;
    bounds_.resize(beam_.size());
    bounds_within_word_.resize(beam_.size());
    for (size_t slot = 0; slot < beam_.size(); ++slot) {
      bounds_within_word_[slot] = beam_[slot].total + scorer_.bound_within_word(beam_[slot].text);
      greatest = std::max(greatest, bounds_[slot] = beam_[slot].total + scorer_.bound(beam_[slot].text));
    }
    labels_.clear();
    for (int32_t label = 0; label < p_.classes; ++label) {
      const double bound = greatest + log_probs[label];
      if (bound >= cutoff_ && bound > kNever && label != blank_) labels_.emplace_back(log_probs[label], -label);
    }
    std::make_heap(labels_.begin(), labels_.end());
    for (auto end = labels_.end(); end != labels_.begin() && greatest + labels_[0].first >= cutoff_; --end) {
      const float log_prob = labels_[0].first;
      const int32_t label = -labels_[0].second;
      std::pop_heap(labels_.begin(), end);
      const bool may_end_word = model_.kind != RTF_NO_WORDS && model_.may_end_word[label];
      const std::vector<double>& bounds = may_end_word ? bounds_ : bounds_within_word_;
      for (size_t slot = 0; slot < beam_.size(); ++slot) {
        if (bounds[slot] + log_prob < cutoff_) continue;
        const Hypothesis& from = beam_[slot];
        const double total = before(from, label) + log_prob;
        scorer_.extend(from.text, label, [&](const Continuation& next) { add(from, label, next, total); });
      }
      if (candidates_.size() > num_at_cutoff_ + width_ / 2) raise_cutoff();
    }
  }

  void add(const Hypothesis& from, int32_t label, const Continuation& next, double total) {
    total += next.entry_score;
    const double score = total + next.text.score + next.text.outlook;
    if (score < cutoff_ || score == kNever) return;
    const uint64_t key = key_of(next.text, label);
    const Step step{from.step_index, label, next.word, next.begins_word};
    const size_t position = index_.insert(key, candidates_.size());
    if (position == candidates_.size()) {
      candidates_.push_back({next.text, key, from.key, total, kNever, total, next.entry_score, step, kNoStep});
    } else {
      const bool is_inherited = position < beam_.size() && beam_[position].parent_key == from.key;
      if (is_inherited) return;
      Hypothesis& known = candidates_[position];
      if (total > known.total) {
        known.step = step, known.step_index = kNoStep;
        known.parent_key = from.key, known.entry_score = next.entry_score;
      }
      known.ending_in_label = log_add(known.ending_in_label, total);
      known.total = log_add(known.total, total);
    }
    best_ = std::max(best_, score);
    cutoff_ = std::max(cutoff_, best_ - p_.beam_threshold);
  }

  void prune() {
    ranked_.clear();
    for (size_t index = 0; index < candidates_.size(); ++index) {
      const double score = candidates_[index].score();
      if (score > kNever && score >= cutoff_) ranked_.push_back({score, int32_t(index)});
    }
    if (ranked_.size() > width_) {
      std::nth_element(ranked_.begin(), ranked_.begin() + width_, ranked_.end());
      ranked_.resize(width_);
    }
    beam_.clear();
    index_.clear();
    for (const Ranked& each : ranked_) {
      Hypothesis& kept = beam_.emplace_back(candidates_[each.index]);
      if (kept.step_index == kNoStep) kept.step_index = steps_.size(), steps_.push_back(kept.step);
      index_.insert(kept.key, beam_.size() - 1);
    }
  }

  // Fills `results_`, and `ranked_` with their order. Returns false if no hypothesis is at the end of a word.
  bool finish() {
    index_.clear();
    results_.clear();
    const auto add_result = [&](const Hypothesis& from, const Continuation& last) {
      if (from.total == kNever) return;
      const double total = from.total + last.entry_score;
      const Result result{total, total, last.text.score, from.step, last.word};
      const size_t position = index_.insert(mixed(last.text.hash, 0), results_.size());
      if (position == results_.size()) return results_.push_back(result);
      const double sum = log_add(results_[position].total, total);
      if (total > results_[position].best_total) results_[position] = result;
      results_[position].total = sum;
    };
    for (const Hypothesis& each : candidates_) {
      scorer_.finish(each.text, [&](const Continuation& last) { add_result(each, last); });
    }
    const bool is_complete = !results_.empty();
    if (!is_complete && !candidates_.empty()) {
      const auto is_worse = [](const Hypothesis& a, const Hypothesis& b) { return a.score() < b.score(); };
      const Hypothesis& best = *std::max_element(candidates_.begin(), candidates_.end(), is_worse);
      add_result(best, scorer_.cut_short(best.text));
    }
    ranked_.clear();
    for (const Result& each : results_) ranked_.push_back({each.total + each.text_score, int32_t(ranked_.size())});
    std::sort(ranked_.begin(), ranked_.end());
    return is_complete;
  }

  // Goes from the end to the start, so all is reversed afterwards, and words are counted from the end until then.
  void trace_back(const Step& last, int32_t last_word, bool skips_word, const Row& row) const {
    int32_t length = 0, count = 0, current = -1;
    const auto add_word = [&](int32_t word) {
      if (word >= 0) row.words[current = count++] = word;
    };
    add_word(last_word);
    for (const Step* step = &last; step->label != kNoLabel; step = &steps_[step->previous]) {
      if (!skips_word && row.words) row.label_words[length] = current;
      if (!skips_word) row.labels[length++] = step->label;
      if (step->begins_word) skips_word = false, current = -1;
      add_word(step->word);
    }
    *row.length = length;
    *row.word_count = count;
    std::reverse(row.labels, row.labels + length);
    if (!row.words) return;
    std::reverse(row.words, row.words + count);
    std::reverse(row.label_words, row.label_words + length);
    for (int32_t* word = row.label_words; word < row.label_words + length; ++word) {
      if (*word >= 0) *word = count - 1 - *word;
    }
  }

  const RtfCtcRules p_;
  const int32_t blank_;
  const size_t width_;
  const WordModel& model_;
  WordScorer scorer_;
  std::vector<Hypothesis> beam_, candidates_;
  HashIndex index_;  // of the candidates, by their keys
  std::vector<Step> steps_;
  std::vector<Result> results_;
  double best_ = 0, cutoff_ = 0;
  bool has_nan_ = false;
  size_t num_at_cutoff_ = 0;  // how many candidates there were when the cutoff was last raised
  // Within a frame:
  std::vector<double> scores_, bounds_, bounds_within_word_;
  std::vector<std::pair<float, int32_t>> labels_;  // a heap; the label is negated, so that a lower one wins a tie
  std::vector<Ranked> ranked_;
};

void check_rules(const RtfCtcRules& rules) {
  if (rules.blank_index < -rules.classes || rules.blank_index >= rules.classes) {
    fail("blank_index is ", rules.blank_index, " but the number of classes is ", rules.classes);
  }
  if (rules.beam < 1 || !(rules.beam_threshold > 0)) fail("beam_size and beam_threshold must be above 0");
  const WordModel& model = *rules.word_model;
  if (model.kind != RTF_NO_WORDS && int64_t(model.may_end_word.size()) != rules.classes) {
    fail("there are ", model.may_end_word.size(), " spellings for ", rules.classes, " classes");
  }
}

void search_sequence(const RtfCtcPrefixSearch& p, int64_t b) {
  const int64_t beam = p.rules.beam;
  const auto clear = [&](int32_t* values, int64_t size) { std::fill_n(values + b * beam * size, beam * size, 0); };
  clear(p.labels, p.frames), clear(p.lengths, 1);
  clear(p.words, p.max_words), clear(p.word_counts, 1), clear(p.label_words, p.max_words);
  PrefixSearch search(p.rules);
  for (int64_t t = 0; t < p.logit_lengths[b]; ++t) search.advance(p.log_probs + (t * p.batch + b) * p.rules.classes);
  search.write_best(beam, p.scores + b * beam, [&](int64_t rank) {
    const int64_t row = b * beam + rank;
    const auto of_words = [&](int32_t* values) { return p.max_words ? values + row * p.max_words : nullptr; };
    return Row{p.labels + row * p.frames, p.lengths + row, of_words(p.words), p.word_counts + row,
               of_words(p.label_words)};
  });
}

void ctc_prefix_search(const RtfCtcPrefixSearch& p) {
  check_rules(p.rules);
  check_lengths("logit_lengths", p.logit_lengths, p.batch, p.frames);
  const bool has_words = p.rules.word_model->kind == RTF_PRONUNCIATIONS;
  if (p.max_words != (has_words ? p.frames : 0)) fail("max_words does not fit the frames");
  const int threads = threads_for(double(p.frames) * p.batch * (p.rules.classes + 300.0 * p.rules.beam));
  parallel_for(p.batch, threads, [&](int64_t b) { search_sequence(p, b); });
}

}  // namespace rtf::decoding

RtfStatus rtf_ctc_prefix_search(const RtfCtcPrefixSearch* args) {
  return rtf::guarded([&] { rtf::decoding::ctc_prefix_search(*args); });
}

struct RtfCtcStream {
  rtf::decoding::PrefixSearch search;
  int64_t classes;
};

RtfStatus rtf_start_ctc_stream(const RtfCtcRules* rules, RtfCtcStream** stream) {
  return rtf::guarded([&] {
    rtf::decoding::check_rules(*rules);
    *stream = new RtfCtcStream{rtf::decoding::PrefixSearch(*rules), rules->classes};
  });
}

void rtf_delete_ctc_stream(RtfCtcStream* stream) { delete stream; }

RtfStatus rtf_feed_ctc_stream(RtfCtcStream* stream, const float* log_probs, int64_t frames) {
  return rtf::guarded([&] {
    for (int64_t t = 0; t < frames; ++t) stream->search.advance(log_probs + t * stream->classes);
  });
}

RtfStatus rtf_read_ctc_stream(RtfCtcStream* stream, bool only_settled, RtfCtcHypothesis* found) {
  found->length = found->word_count = 0;
  const rtf::decoding::Row row{found->labels, &found->length, found->words, &found->word_count, found->label_words};
  return rtf::guarded([&] {
    if (only_settled) return stream->search.write_settled(row);
    stream->search.write_best(1, &found->score, [&](int64_t) { return row; });
  });
}
