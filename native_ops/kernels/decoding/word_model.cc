#include "kernels/decoding/word_model.h"

#include <cmath>
#include <cstring>

#include "kernels/runtime/errors.h"

namespace rtf::decoding {
namespace {

// An unknown word is spelt as if each character were one of about 33. Otherwise one long one would be cheaper than
// the several known words that were said.
constexpr float kCharacterLogProb = -3.5;

void check_rows(const char* name, const RtfRagged& rows, int32_t least_size) {
  bool fits = rows.count >= 0 && rows.starts[0] == 0 && rows.starts[rows.count] == rows.num_values;
  for (int64_t row = 0; fits && row < rows.count; ++row) fits = rows.starts[row + 1] - least_size >= rows.starts[row];
  if (!fits) fail("the starts of the ", name, " do not fit their values");
}

void check_range(const char* name, const int32_t* values, int64_t count, int64_t least, int64_t end) {
  const auto is_outside = [&](int32_t value) { return value < least || value >= end; };
  if (std::any_of(values, values + count, is_outside)) fail(name, " must be in ", least, "..", end - 1);
}

void check_tables(const RtfWordTables& tables) {
  if (tables.kind < RTF_NO_WORDS || tables.kind > RTF_PRONUNCIATIONS) fail("unknown kind of words");
  if (!(tables.lm_scale >= 0)) fail("lm_scale must not be negative");
  check_rows("spellings", tables.spellings, 0);
  check_rows("entries", tables.entries, 1);
  check_rows("phrases", tables.phrases, 1);
  const int32_t least_word = tables.kind == RTF_PRONUNCIATIONS ? kSilence : 0;
  check_range("entry_words", tables.entry_words, tables.entries.count, least_word, tables.words);
  check_range("phrases", tables.phrases.values, tables.phrases.num_values, 0, tables.words);
}

}  // namespace

WordModel::WordModel(const RtfWordTables& tables)
    : kind(tables.kind),
      separator(tables.separator),
      lm_end_id(tables.lm_end_id),
      lm_scale(*tables.lm_path ? tables.lm_scale : 0),
      word_score(tables.word_score),
      lm(*tables.lm_path ? NgramModel::open(tables.lm_path) : nullptr),
      trie(tables.entries),
      phrases(tables.phrases, tables.boosts),
      spelling_starts(tables.spellings.starts, tables.spellings.starts + tables.spellings.count + 1),
      spellings(tables.spellings.values, tables.spellings.values + tables.spellings.num_values) {
  if (lm) check_range("lm_ids", tables.lm_ids, tables.words, 0, lm->num_words());
  if (lm) check_range("lm_end_id", &lm_end_id, 1, 0, lm->num_words());
  for (int64_t e = 0; e < tables.entries.count; ++e) entries.push_back({tables.entry_words[e], tables.entry_scores[e]});
  for (int64_t w = 0; w < tables.words; ++w) words.push_back({tables.lm_ids[w], tables.lm_shares[w]});
  look_ahead(tables);
  look_ahead_in_phrases(tables);
  find_word_ends();
}

// The first word of a phrase earns its share of the boost bit by bit, as its entry is followed.
void WordModel::look_ahead(const RtfWordTables& tables) {
  std::vector<char> state(lm ? lm->state_size() : 0);
  const auto unigram = [&](const Word& word) {
    return word_score + (lm ? lm_scale * (lm->score(lm->no_context(), word.lm_id, state.data()) + word.lm_share) : 0);
  };
  unknown_score = unigram({NgramModel::kUnknownWord, 0});
  character_cost = lm ? -lm_scale * kCharacterLogProb : 0;

  std::vector<float> credits(words.size());
  for (int64_t phrase = 0; phrase < tables.phrases.count; ++phrase) {
    const Span row = row_of(tables.phrases, phrase);
    credits[*row.first] = std::max(credits[*row.first], tables.boosts[phrase] / row.size());
  }
  outlooks.assign(trie.size(), {-INFINITY, -INFINITY});
  outlooks[Trie::kRoot] = {0, kind == RTF_ANY_WORDS ? unknown_score : 0};
  for (size_t index = 0; index < entries.size(); ++index) {
    const int32_t word = entries[index].word;
    const Span symbols = row_of(tables.entries, index);
    const float credit = word == kSilence ? 0 : credits[word] / symbols.size();
    float outlook = word == kSilence ? 0 : unigram(words[word]);
    int32_t node = Trie::kRoot, characters = 0;
    for (const int32_t symbol : symbols) {
      node = trie.child(node, symbol);
      outlook += credit;
      characters += (symbol & 0xc0) != 0x80;
      const float as_unknown = kind == RTF_ANY_WORDS ? unknown_outlook(characters) : -INFINITY;
      outlooks[node].here = std::max({outlooks[node].here, outlook, as_unknown});
    }
  }
  for (int32_t node = trie.size() - 1; node >= 0; --node) {
    float& peak = outlooks[node].peak;
    peak = std::max(peak, outlooks[node].here);
    const Outlook* children = outlooks.data() + trie[node].first_child;
    for (int32_t n = 0; n < trie[node].num_children; ++n) peak = std::max(peak, children[n].peak);
  }
}

// So does each later word, but only after the words before it.
void WordModel::look_ahead_in_phrases(const RtfWordTables& tables) {
  std::unordered_map<int32_t, std::vector<int32_t>> entries_of;
  for (int64_t n = 0; n < tables.phrases.num_values; ++n) entries_of[tables.phrases.values[n]];
  for (size_t index = 0; index < entries.size(); ++index) {
    const auto found = entries_of.find(entries[index].word);
    if (found != entries_of.end()) found->second.push_back(index);
  }
  for (int64_t phrase = 0; phrase < tables.phrases.count; ++phrase) {
    const Span row = row_of(tables.phrases, phrase);
    const float share = tables.boosts[phrase] / row.size();
    int32_t state = Trie::kRoot;
    for (const int32_t* word = row.first + 1; word < row.last && share > 0; ++word) {
      state = phrases.next(state, word[-1]);
      greatest_phrase_outlook = std::max(greatest_phrase_outlook, share);
      for (const int32_t index : entries_of[*word]) {
        const Span symbols = row_of(tables.entries, index);
        int32_t node = Trie::kRoot;
        for (int64_t n = 0; n < symbols.size(); ++n) {
          node = trie.child(node, symbols.first[n]);
          float& credit = phrase_outlooks_[uint64_t(state) << 32 | node];
          credit = std::max(credit, share * (n + 1) / symbols.size());
        }
      }
    }
  }
}

float WordModel::phrase_outlook(int32_t phrase_state, int32_t node) const {
  const auto found = phrase_outlooks_.find(uint64_t(phrase_state) << 32 | node);
  return found == phrase_outlooks_.end() ? 0 : found->second;
}

void WordModel::find_word_ends() {
  int64_t most_ends = 1;
  for (int32_t label = 0; label + 1 < int32_t(spelling_starts.size()); ++label) {
    const int64_t ends = std::count(spelling(label).first, spelling(label).last, kSpace);
    may_end_word.push_back(kind == RTF_PRONUNCIATIONS ? separator < 0 || label == separator : ends > 0);
    most_ends = std::max(most_ends, ends);
  }
  float best_entry = 0;
  for (const Entry& entry : entries) best_entry = std::max(best_entry, entry.score);
  const float per_word = std::max(0.f, word_score + phrases.greatest_gain()) + best_entry;
  greatest_crossing_gain = most_ends * per_word + outlooks[Trie::kRoot].peak + greatest_phrase_outlook;
}

WordScorer::WordScorer(const WordModel& model) : model_(model) {
  if (!model.lm) return;
  const char* start = static_cast<const char*>(model.lm->sentence_start());
  lm_states_.assign(start, start + model.lm->state_size());
}

bool WordScorer::end_spelled_word(Text& text) {
  if (text.node != Trie::kNone && model_.trie[text.node].num_rows) {
    add_word(text, model_.entries[*model_.trie.rows(text.node).first].word);
  } else if (model_.kind == RTF_ANY_WORDS) {
    text.score += advance_lm(text.lm_state, NgramModel::kUnknownWord) + model_.word_score;
    text.score -= model_.character_cost * text.characters + model_.phrases.credit(text.phrase_state);
    text.phrase_state = Trie::kRoot;
  } else {
    return false;
  }
  text.hash = mixed(text.hash, kSpace);
  text.node = Trie::kRoot;
  text.outlook = 0;
  text.characters = 0;
  return true;
}

void WordScorer::add_word(Text& text, int32_t word) {
  const WordModel::Word& known = model_.words[word];
  const int32_t phrase_state = model_.phrases.next(text.phrase_state, word);
  text.score += advance_lm(text.lm_state, known.lm_id) + model_.lm_scale * known.lm_share + model_.word_score;
  text.score += model_.phrases.gain(text.phrase_state, phrase_state);
  text.phrase_state = phrase_state;
}

void WordScorer::end_sentence(Text& text) {
  text.score += advance_lm(text.lm_state, model_.lm_end_id) - model_.phrases.credit(text.phrase_state);
}

float WordScorer::advance_lm(int32_t& state, int32_t lm_id) {
  if (!model_.lm) return 0;
  const int32_t query = lm_queries_.insert(mixed(uint64_t(state) << 32, lm_id), lm_scores_.size());
  if (query == int32_t(lm_scores_.size())) {
    const size_t size = model_.lm->state_size();
    lm_states_.resize(lm_states_.size() + size);
    const float score = model_.lm->score(&lm_states_[state * size], lm_id, &lm_states_[(query + 1) * size]);
    lm_scores_.push_back(model_.lm_scale * score);
  }
  state = query + 1;
  return lm_scores_[query];
}

}  // namespace rtf::decoding

RtfStatus rtf_make_word_model(const RtfWordTables* tables, RtfWordModel** model) {
  return rtf::guarded([&] {
    rtf::decoding::check_tables(*tables);
    *model = new RtfWordModel(*tables);
  });
}

void rtf_delete_word_model(RtfWordModel* model) { delete model; }
