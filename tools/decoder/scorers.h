// The ways in which RASR uses a graph. docs/guide/rasr.md has the order of the calls.
#pragma once

#include <optional>

#include "graph.h"

namespace decoder {

using Labels = std::vector<int32_t>;

// An entry of RASR's input map: a placeholder, and the one for its lengths.
struct Input {
  std::string tensor, lengths;
};

// One call with a segment [1, T, ...] as the input.
std::vector<Array> run_on_segment(Graph& graph, const Input& input, const Array& segment, const Names& fetches,
                                  const Names& targets);

struct LanguageModelOptions {
  Input words;
  std::string output;
  std::string state_lengths;  // Empty if the graph takes none.
  int max_batch_size;
  int max_words;  // for one history in one call
};

// For each sentence, which starts with the begin label: the graph's output at each further word.
// The sentences take turns, so that each call has other histories, in other rows and of other lengths.
std::vector<std::vector<float>> score_sentences(Graph& graph, const LanguageModelOptions& options,
                                                const std::vector<Labels>& sentences);

struct SearchOptions {
  Input features;
  int beam_size;
  int max_batch_size;
  std::optional<int> max_steps;    // By default the graph's variable IO/max_steps.
  std::optional<int> start_label;  // Without one, the first scores come straight after the encoder.
  bool write_position;
  double scale;
  // As under "search" in the graph's JSON file.
  double length_exponent;
  bool by_longest, include_eos;
};

struct Result {
  double score;
  Labels labels;
};

// The n-best list of a segment [1, T, ...], from a step-by-step graph.
std::vector<Result> search(Graph& graph, const SearchOptions& options, const Array& segment);

// The n-best list for the output [1, frames, classes] of a CTC model. By default the blank is the last class.
std::vector<Result> search_ctc(const Array& output, std::optional<int> blank, int beam_size);

// One row of each state variable.
using State = std::vector<Array>;

}  // namespace decoder
