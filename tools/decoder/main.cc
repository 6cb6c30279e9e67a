// A stand-in for RASR: it runs compiled graphs with RASR's calls, in a process that has no Python.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <functional>

#include "text.h"

namespace decoder {
namespace {

constexpr char kUsage[] = R"(usage: decoder COMMAND --graph FILE.meta --checkpoint PREFIX --input FILE [flags]

acoustic  Prints the output for each frame, and an empty line after each segment.
lm        Prints for each sentence the output at each word after the first, which is the begin label.
search    Prints lines of a score and labels, best first, and an empty line after each segment.
ctc       Prints the same from a prefix beam search over the output of a CTC model.

The input has a frame in each line and an empty line between segments or, for labels, a sequence in each line.

all commands:
  --libraries A:B     op libraries, as compile_native_op.py lists them
  --input-key KEY     of extern_data (data; for lm: delayed)
  --threads N         (1)
  --time N            run N more times, and print only the shortest wall and processor times in seconds
acoustic, ctc, lm:
  --output TENSOR     (output/output_batch_major)
lm, search:
  --max-batch-size N  histories or hypotheses in one call (64)
lm:
  --state-lengths TENSOR  the placeholder for the lengths of a Transformer's histories
  --max-words N       of one history in one call (3)
ctc:
  --blank N           (the last class)
ctc, search:
  --beam-size N       (12)
search:
  --max-steps N       (the model's)
  --start-label N     feed this before the first step
  --write-position    write the variable i after each step, as RASR does for transducers
  --scale X, --length-exponent X, --by-longest, --include-eos  as in the graph's JSON file (1, 0, off, off)
)";

// Computes the results and, if its argument says so, prints them.
using Job = std::function<void(bool printing)>;
// Reads the input, once the graph is there to say what it takes.
using Command = std::function<Job(Graph& graph, const std::string& path)>;

Input input_of(Flags& flags, const char* default_key) {
  const std::string key = flags.text("--input-key", default_key), name = "extern_data/placeholders/" + key + "/" + key;
  return {name, name + "_dim0_size"};
}

std::vector<Array> read_segments(const Graph& graph, const Input& input, const std::string& path) {
  if (graph.input_type(input.tensor) != kInt32) return read_features(path);
  std::vector<Array> segments;
  for (const Labels& labels : read_labels(path)) segments.push_back(Array::ints(labels, {1, int64_t(labels.size())}));
  return segments;
}

void print_line(const float* values, int64_t count) {
  for (int64_t index = 0; index < count; ++index) std::printf(index ? " %.9g" : "%.9g", values[index]);
  std::puts("");
}

Array frame_scores(Graph& graph, const Input& input, const Array& segment, const std::string& name) {
  Array output = std::move(run_on_segment(graph, input, segment, {name}, {})[0]);
  if (output.type != kFloat || output.shape.size() != 3 || output.shape[0] != 1) {
    throw Error("'" + name + "' is not floats of the shape [1, frames, classes]");
  }
  return output;
}

Command acoustic_command(Flags& flags) {
  const Input input = input_of(flags, "data");
  const std::string name = flags.text("--output", "output/output_batch_major");
  return [=](Graph& graph, const std::string& path) -> Job {
    return [=, &graph, segments = read_segments(graph, input, path)](bool printing) {
      for (const Array& segment : segments) {
        const Array output = frame_scores(graph, input, segment, name);
        const Shape& shape = output.shape;
        for (int64_t t = 0; printing && t < shape[1]; ++t) print_line(output.as<float>() + t * shape[2], shape[2]);
        if (printing) std::puts("");
      }
    };
  };
}

Command lm_command(Flags& flags) {
  const LanguageModelOptions options{
      .words = input_of(flags, "delayed"),
      .output = flags.text("--output", "output/output_batch_major"),
      .state_lengths = flags.text("--state-lengths", ""),
      .max_batch_size = flags.count("--max-batch-size", 1).value_or(64),
      .max_words = flags.count("--max-words", 1).value_or(3),
  };
  return [=](Graph& graph, const std::string& path) -> Job {
    return [=, &graph, sentences = read_labels(path)](bool printing) {
      for (const std::vector<float>& scores : score_sentences(graph, options, sentences)) {
        if (printing) print_line(scores.data(), scores.size());
      }
    };
  };
}

void print_n_best(const std::vector<Result>& n_best) {
  for (const Result& result : n_best) {
    std::printf("%.9g", result.score);
    for (const int32_t label : result.labels) std::printf(" %d", label);
    std::puts("");
  }
  std::puts("");
}

Command ctc_command(Flags& flags) {
  const Input input = input_of(flags, "data");
  const std::string name = flags.text("--output", "output/output_batch_major");
  const std::optional<int> blank = flags.count("--blank", 0);
  const int beam_size = flags.count("--beam-size", 1).value_or(12);
  return [=](Graph& graph, const std::string& path) -> Job {
    return [=, &graph, segments = read_segments(graph, input, path)](bool printing) {
      for (const Array& segment : segments) {
        const std::vector<Result> n_best = search_ctc(frame_scores(graph, input, segment, name), blank, beam_size);
        if (printing) print_n_best(n_best);
      }
    };
  };
}

Command search_command(Flags& flags) {
  const SearchOptions options{
      .features = input_of(flags, "data"),
      .beam_size = flags.count("--beam-size", 1).value_or(12),
      .max_batch_size = flags.count("--max-batch-size", 1).value_or(64),
      .max_steps = flags.count("--max-steps", 0),
      .start_label = flags.count("--start-label", 0),
      .write_position = flags.is_set("--write-position"),
      .scale = flags.number("--scale", 1),
      .length_exponent = flags.number("--length-exponent", 0),
      .by_longest = flags.is_set("--by-longest"),
      .include_eos = flags.is_set("--include-eos"),
  };
  return [=](Graph& graph, const std::string& path) -> Job {
    return [=, &graph, segments = read_segments(graph, options.features, path)](bool printing) {
      for (const Array& segment : segments) {
        const std::vector<Result> n_best = search(graph, options, segment);
        if (printing) print_n_best(n_best);
      }
    };
  };
}

Names split_at_colons(const std::string& text) {
  Names parts;
  for (size_t begin = 0, end; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(':', begin), text.size());
    if (end > begin) parts.push_back(text.substr(begin, end - begin));
  }
  return parts;
}

void print_shortest_times(const Job& job, int runs) {
  double wall = 1e300, processor = 1e300;
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    const std::clock_t ticks = std::clock();
    job(false);
    wall = std::min(wall, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    processor = std::min(processor, double(std::clock() - ticks) / CLOCKS_PER_SEC);
  }
  std::printf("%.6g %.6g\n", wall, processor);
}

void run(const std::string& name, Flags flags) {
  const std::map<std::string, Command (*)(Flags&)> commands{
      {"acoustic", acoustic_command}, {"ctc", ctc_command}, {"lm", lm_command}, {"search", search_command}};
  if (!commands.count(name)) throw Error("there is no command '" + name + "'; see --help");
  const Command command = commands.at(name)(flags);
  const std::string meta_graph = flags.text("--graph"), checkpoint = flags.text("--checkpoint");
  const std::string input = flags.text("--input");
  const Names libraries = split_at_colons(flags.text("--libraries", ""));
  const int threads = flags.count("--threads", 1).value_or(1);
  const std::optional<int> timed_runs = flags.count("--time", 1);
  flags.finish();

  // Our ops cannot see the session's options.
  setenv("TF_NUM_INTRAOP_THREADS", std::to_string(threads).c_str(), 1);
  Graph graph(meta_graph, checkpoint, libraries, threads);
  const Job job = command(graph, input);
  job(!timed_runs);
  if (timed_runs) print_shortest_times(job, *timed_runs);
  if (std::fflush(stdout) || std::ferror(stdout)) throw Error("cannot write the results");
}

}  // namespace
}  // namespace decoder

int main(int count, char** words) {
  if (count < 2 || std::string(words[count - 1]) == "--help") {
    std::fputs(decoder::kUsage, count < 2 ? stderr : stdout);
    return count < 2 ? 2 : 0;
  }
  try {
    decoder::run(words[1], decoder::Flags({words + 2, words + count}));
  } catch (const decoder::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
  return 0;
}
