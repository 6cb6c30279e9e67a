// What a search knows about words: which labels may follow a text, and what the text scores.
#pragma once

#include <unordered_map>

#include "kernels/decoding/hash_index.h"
#include "kernels/decoding/ngram_model.h"
#include "kernels/decoding/phrases.h"
#include "kernels/decoding/trie.h"

namespace rtf::decoding {

constexpr int32_t kNoWord = -2, kSilence = -1, kSpace = ' ';

// The part that all sequences share.
struct WordModel {
  explicit WordModel(const RtfWordTables& tables);

  struct Entry {
    int32_t word;
    float score;
  };
  struct Word {
    int32_t lm_id;
    float lm_share;
  };
  // Unigram look-ahead: the best score of a word that goes on from a node, and the greatest such value from there on.
  struct Outlook {
    float here, peak;
  };

  Span spelling(int32_t label) const {
    return {spellings.data() + spelling_starts[label], spellings.data() + spelling_starts[label + 1]};
  }
  // The look-ahead of a word that has come as far as `node`.
  float outlook(int32_t phrase_state, int32_t node) const {
    return outlooks[node].here + (phrase_state == Trie::kRoot ? 0 : phrase_outlook(phrase_state, node));
  }
  // That of a word that is in no entry.
  float unknown_outlook(int32_t characters) const { return unknown_score - character_cost * characters; }

  const RtfWordKind kind;
  const int32_t separator, lm_end_id;
  const float lm_scale, word_score;
  const std::shared_ptr<const NgramModel> lm;  // may be null
  const Trie trie;                             // of the entries
  const Phrases phrases;
  const std::vector<int32_t> spelling_starts, spellings;
  std::vector<Entry> entries;
  std::vector<Word> words;
  std::vector<Outlook> outlooks;     // by node
  std::vector<bool> may_end_word;    // by label
  float unknown_score = 0;           // of a word that is in no entry, without a context and its characters
  float character_cost = 0;          // of each character of such a word
  float greatest_crossing_gain = 0;  // that a label can add to the score of the complete words, look-ahead included
  float greatest_phrase_outlook = 0;

 private:
  void look_ahead(const RtfWordTables& tables);
  void look_ahead_in_phrases(const RtfWordTables& tables);
  float phrase_outlook(int32_t phrase_state, int32_t node) const;
  void find_word_ends();

  std::unordered_map<uint64_t, float> phrase_outlooks_;  // by the phrase's state and the node
};

// The text of a hypothesis, as far as later scores depend on it.
struct Text {
  uint64_t hash = 0;           // of the labels, the bytes or, with pronunciations, the complete words
  double score = 0;            // of the complete words
  float outlook = 0;           // of the word that has begun
  int32_t node = Trie::kRoot;  // of that word; kNone if no entry begins so
  int32_t characters = 0;      // of that word
  int32_t lm_state = 0, phrase_state = Trie::kRoot;
};

// One way in which a label, or the end of the frames, continues a text.
struct Continuation {
  Text text;
  float entry_score = 0;     // of the pronunciation that has ended
  int32_t word = kNoWord;    // whose pronunciation has ended before the label
  bool begins_word = false;  // with the label
};

// The part that belongs to one sequence: the n-gram states that its hypotheses have reached.
class WordScorer {
 public:
  explicit WordScorer(const WordModel& model);

  // Calls `visit` with each Continuation by `label`. Homophones give several, and a lexicon often none.
  template <typename Visit>
  void extend(const Text& text, int32_t label, Visit visit) {
    if (model_.kind == RTF_NO_WORDS) return visit(Continuation{{mixed(text.hash, label)}});
    if (model_.kind == RTF_PRONUNCIATIONS) return pronounce(text, label, visit);
    if (Continuation next{text}; spell(next, label)) visit(next);
  }

  // Likewise for the end of the sentence.
  template <typename Visit>
  void finish(const Text& text, Visit visit) {
    const auto close = [&](Continuation next) { end_sentence(next.text), visit(next); };
    if (text.node == Trie::kRoot) return close({text});
    if (model_.kind == RTF_PRONUNCIATIONS) return end_pronunciations(text, close);
    if (Continuation next{text}; end_spelled_word(next.text)) close(next);
  }

  // The end of the sentence, without the word that has begun.
  Continuation cut_short(const Text& text) {
    Continuation next{text};
    end_sentence(next.text);
    return next;
  }

  // Bounds on `score + outlook` after a label that cannot end a word, and after any label.
  double bound_within_word(const Text& text) const {
    if (text.node == Trie::kNone) return text.score + text.outlook;
    const float in_phrase = text.phrase_state == Trie::kRoot ? 0 : model_.greatest_phrase_outlook;
    return text.score + model_.outlooks[text.node].peak + in_phrase;
  }
  double bound(const Text& text) const {
    const bool can_end = model_.kind != RTF_PRONUNCIATIONS || model_.trie[text.node].num_rows;
    const double within = bound_within_word(text);
    return can_end ? std::max(within, text.score + model_.greatest_crossing_gain) : within;
  }

 private:
  bool spell(Continuation& next, int32_t label) {
    Text& text = next.text;
    for (const int32_t byte : model_.spelling(label)) {
      if (byte == kSpace) {
        if (text.node != Trie::kRoot && !end_spelled_word(text)) return false;
        continue;
      }
      next.begins_word |= text.node == Trie::kRoot;
      if (text.node != Trie::kNone) text.node = model_.trie.child(text.node, byte);
      if (text.node == Trie::kNone && (model_.kind == RTF_LISTED_WORDS || byte < 0)) return false;
      text.hash = mixed(text.hash, byte);
      text.characters += (byte & 0xc0) != 0x80;
      text.outlook = text.node == Trie::kNone ? model_.unknown_outlook(text.characters)
                                              : model_.outlook(text.phrase_state, text.node);
    }
    return true;
  }

  template <typename Visit>
  void pronounce(const Text& text, int32_t label, Visit visit) {
    const auto enter = [&](Continuation next, int32_t node) {
      next.begins_word = next.text.node == Trie::kRoot;
      next.text.node = node;
      next.text.outlook = model_.outlook(next.text.phrase_state, node);
      visit(next);
    };
    if (const int32_t child = model_.trie.child(text.node, label); child != Trie::kNone) enter({text}, child);
    if (label == model_.separator) {
      text.node == Trie::kRoot ? visit(Continuation{text}) : end_pronunciations(text, visit);
    } else if (model_.separator < 0 && model_.trie[text.node].num_rows) {
      const int32_t first = model_.trie.child(Trie::kRoot, label);
      if (first != Trie::kNone) end_pronunciations(text, [&](const Continuation& next) { enter(next, first); });
    }
  }

  template <typename Visit>
  void end_pronunciations(const Text& text, Visit visit) {
    for (const int32_t row : model_.trie.rows(text.node)) {
      const WordModel::Entry entry = model_.entries[row];
      Continuation next{text, entry.score, entry.word};
      if (entry.word != kSilence) add_word(next.text, entry.word), next.text.hash = mixed(text.hash, entry.word);
      next.text.node = Trie::kRoot;
      next.text.outlook = 0;
      visit(next);
    }
  }

  bool end_spelled_word(Text& text);
  void add_word(Text& text, int32_t word);
  void end_sentence(Text& text);
  float advance_lm(int32_t& state, int32_t lm_id);

  const WordModel& model_;
  // State i + 1 is the one after query i, whose scaled score is `lm_scores_[i]`.
  HashIndex lm_queries_;
  std::vector<float> lm_scores_;
  std::vector<char> lm_states_;
};

}  // namespace rtf::decoding

struct RtfWordModel : rtf::decoding::WordModel {
  using WordModel::WordModel;
};
