// Boosted phrases, found in a growing sequence of words by an Aho-Corasick automaton.
#pragma once

#include "kernels/decoding/trie.h"

namespace rtf::decoding {

// A phrase that has begun earns its share of the boost on credit, so that it survives pruning until it is complete.
class Phrases {
 public:
  Phrases(const RtfRagged& phrases, const float* boosts) : trie_(phrases), states_(trie_.size()) {
    for (int64_t phrase = 0; phrase < phrases.count; ++phrase) {
      const Span words = row_of(phrases, phrase);
      int32_t node = Trie::kRoot;
      for (int64_t matched = 0; matched < words.size(); ++matched) {
        states_[node].credit = std::max(states_[node].credit, boosts[phrase] * matched / words.size());
        node = trie_.child(node, words.first[matched]);
      }
      states_[node].reward += boosts[phrase];
    }
    for (int32_t parent = 0; parent < trie_.size(); ++parent) {
      for (int32_t index = 0; index < trie_[parent].num_children; ++index) {
        const int32_t node = trie_[parent].first_child + index;
        State& state = states_[node];
        state.suffix = parent == Trie::kRoot ? Trie::kRoot : next(states_[parent].suffix, trie_.symbol(node));
        state.reward += states_[state.suffix].reward;
        state.credit = std::max(state.credit, states_[state.suffix].credit);
        greatest_gain_ = std::max(greatest_gain_, state.reward + state.credit);
      }
    }
  }

  int32_t next(int32_t state, int32_t word) const {
    for (;; state = states_[state].suffix) {
      if (const int32_t child = trie_.child(state, word); child != Trie::kNone) return child;
      if (state == Trie::kRoot) return state;
    }
  }

  float gain(int32_t from, int32_t to) const { return states_[to].reward + states_[to].credit - states_[from].credit; }
  float credit(int32_t state) const { return states_[state].credit; }
  float greatest_gain() const { return greatest_gain_; }

 private:
  struct State {
    int32_t suffix = Trie::kRoot;  // the longest proper one that begins a phrase
    float reward = 0;              // for all phrases that end here
    float credit = 0;
  };

  Trie trie_;
  std::vector<State> states_;
  float greatest_gain_ = 0;
};

}  // namespace rtf::decoding
