// The transducer loss (Graves, 2012), its monotonic form (Sak et al., 2017), and their best paths.
//
// The recursions count arcs, not frames. After n arcs, a path at position u is in frame n - u, or in frame n if it is
// monotonic. Seen so, both forms are one lattice, and all positions of a step can be computed side by side.
// The tables hold only the band of positions that a step can reach, so they are never much larger than T x L.
#include <vector>

#include "kernels/cpu/probability.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/targets.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

enum Arc { kBlank, kLabel, kRepeat, kArcs };
constexpr int32_t kNoArc = -1;

// The nodes and arcs of one sequence.
struct Grid {
  const RtfRnntInputs& in;
  const int64_t b, frames = in.logit_lengths[b], labels = in.target_lengths[b];
  const int64_t steps = in.monotonic ? frames : frames + labels;
  const int32_t blank = checked_blank(in.blank_index, in.classes);

  int64_t node(int64_t t, int64_t u) const { return (b * in.frames + t) * (in.max_labels + 1) + u; }
  int64_t step(int64_t t, int64_t u) const { return in.monotonic ? t : t + u; }

  // After n steps, a path is at one of the `band` positions from first(n) on.
  int64_t band() const { return std::min(frames, labels) + 1; }
  int64_t first(int64_t n) const { return std::max<int64_t>(n - frames, 0); }

  // The positions begin..end - 1 of frame t lie on some path.
  int64_t begin(int64_t t) const { return in.monotonic ? std::max<int64_t>(labels - (frames - t), 0) : 0; }
  int64_t end(int64_t t) const { return t >= frames ? 0 : 1 + (in.monotonic ? std::min(t, labels) : labels); }

  template <typename Visit>
  void for_each_node(Visit visit) const {
    for (int64_t t = 0; t < frames; ++t) {
      for (int64_t u = begin(t); u < end(t); ++u) visit(t, u);
    }
  }

  int32_t class_of(int arc, int64_t u) const {
    if (arc == kBlank) return blank;
    if (arc == kLabel) return u < labels ? in.targets[b * in.max_labels + u] : kNoArc;
    return in.label_repeats && u > 0 ? in.targets[b * in.max_labels + u - 1] : kNoArc;
  }
};

void check(const RtfRnntInputs& in) {
  if (in.label_repeats && !in.monotonic) fail("label_repeats needs monotonic");
  check_inputs(in);
}

int64_t count_nodes(const RtfRnntInputs& in) { return in.batch * in.frames * (in.max_labels + 1); }
int threads_for_lattices(const RtfRnntInputs& in) { return threads_for(30.0 * count_nodes(in)); }

// Calls visit(grid, t) for each frame, padding included. The logits are by far the most data, so these are the tasks.
template <typename Visit>
void for_each_frame(const RtfRnntInputs& in, Visit visit) {
  constexpr int64_t kFloatsPerTask = 1 << 19;  // a huge page, so that threads seldom wait for each other's faults
  const int64_t rows = in.batch * in.frames, span = ceil_div(kFloatsPerTask, (in.max_labels + 1) * (in.classes + 64));
  parallel_for(ceil_div(rows, span), threads_for(double(count_nodes(in)) * in.classes), [&](int64_t task) {
    for (int64_t row = task * span; row < std::min(rows, (task + 1) * span); ++row) {
      visit(Grid{in, row / in.frames}, row % in.frames);
    }
  });
}

// The one pass over the logits. Fills `log_norm` [B, T, L + 1, 2] and `log_probs` [B, T, L + 1, 3].
void score_arcs(const RtfRnntInputs& in, float* log_norm, float* log_probs) {
  for_each_frame(in, [&](const Grid& grid, int64_t t) {
    std::fill_n(log_norm + 2 * grid.node(t, 0), 2 * (in.max_labels + 1), 0.f);
    std::fill_n(log_probs + kArcs * grid.node(t, 0), kArcs * (in.max_labels + 1), 0.f);
    for (int64_t u = grid.begin(t); u < grid.end(t); ++u) {
      const int64_t node = grid.node(t, u);
      const float* logits = in.logits + node * in.classes;
      float* norm = log_norm + 2 * node;
      if (!in.logits_normalized) write_log_norm(logits, in.classes, norm);
      for (int arc = 0; arc < kArcs; ++arc) {
        const int32_t label = grid.class_of(arc, u);
        log_probs[kArcs * node + arc] = label == kNoArc ? -kInfinity : logits[label] - norm[0] - norm[1];
      }
    }
  });
}

// One sequence's arcs by step: at first their log probabilities, -infinity where there is none.
class Lattice {
 public:
  const int64_t width;
  bool is_finite = true;  // whether nothing is NaN or +infinity

  Lattice(const Grid& grid, const float* log_probs)
      : width(round_up(grid.band(), kLanes)), grid_(grid), values_(grid.steps * kArcs * width + 2, -kInfinity) {
    grid.for_each_node([&](int64_t t, int64_t u) {
      for (int arc = 0; arc < kArcs; ++arc) {
        const float log_prob = at(t, u, arc) = log_probs[kArcs * grid.node(t, u) + arc];
        is_finite &= log_prob < kInfinity;
      }
    });
  }

  // By the place in the step's band that the arcs leave. The places -1 and `width` can be read, but mean nothing.
  float* row(int64_t step, int arc) { return values_.data() + 1 + (step * kArcs + arc) * width; }

  float& at(int64_t t, int64_t u, int arc) { return row(grid_.step(t, u), arc)[u - grid_.first(grid_.step(t, u))]; }

  Probability read(int64_t step, int arc, int64_t place) { return Probability::from_log(load(row(step, arc) + place)); }

 private:
  const Grid& grid_;
  std::vector<float> values_;
};

// Row n of `alpha` gets the probability of each place in the band after n arcs. Returns p(targets).
Probability forward(const Grid& grid, Lattice& lattice, const Table& alpha) {
  alpha.zeroed_row(0).exponents[0] = 0;
  for (int64_t n = 0; n < grid.steps; ++n) {
    const Probabilities before = alpha.row(n), now = alpha.zeroed_row(n + 1);
    const int64_t shift = grid.first(n + 1) - grid.first(n);
    for (int64_t to = 0; to < lattice.width; to += kLanes) {
      const int64_t from = to + shift;
      const Probability here = before.read(from), moved = before.read(from - 1) * lattice.read(n, kLabel, from - 1);
      const Probability blank = here * lattice.read(n, kBlank, from), repeat = here * lattice.read(n, kRepeat, from);
      now.write(to, sum(blank, moved, repeat).normalized());
    }
  }
  const int64_t last = grid.labels - grid.first(grid.steps);
  return last < grid.band() ? alpha.row(grid.steps).read(last).spread(0) : Probability::zero();
}

// Turns each arc's log probability into its occupancy.
void backward(const Grid& grid, Lattice& lattice, const Table& alpha, const Probability& total) {
  const Table table(1, round_up(grid.labels, kLanes) + lattice.width);
  const Probabilities beta = table.zeroed_row(0);  // by position
  beta.exponents[grid.labels] = 0;
  const Probability inverse_total = total.inverse();
  for (int64_t n = grid.steps - 1; n >= 0; --n) {
    for (int64_t place = 0; place < lattice.width; place += kLanes) {
      const int64_t u = grid.first(n) + place;
      const Probability arriving = alpha.row(n).read(place) * inverse_total;
      Probability leaving[kArcs];
      for (int arc = 0; arc < kArcs; ++arc) {
        leaving[arc] = lattice.read(n, arc, place) * beta.read(u + (arc == kLabel));
        store(lattice.row(n, arc) + place, (arriving * leaving[arc]).value());
      }
      beta.write(u, sum(leaving[kBlank], leaving[kLabel], leaving[kRepeat]).normalized());
    }
  }
}

// Returns the loss. `arcs` [B, T, L + 1, 3] comes with log probabilities and leaves with occupancies.
float sequence_loss(const Grid& grid, float* arcs) {
  Lattice lattice(grid, arcs);
  const Table alpha(grid.steps + 1, lattice.width);
  const Probability total = forward(grid, lattice, alpha);
  const double log_prob = lattice.is_finite ? total.log(0) : NAN;
  if (std::isfinite(log_prob)) backward(grid, lattice, alpha, total);
  grid.for_each_node([&](int64_t t, int64_t u) {
    float* occupancy = arcs + kArcs * grid.node(t, u);
    for (int arc = 0; arc < kArcs; ++arc) {
      occupancy[arc] = std::isfinite(log_prob) ? lattice.at(t, u, arc) : 0;
    }
    if (std::isnan(log_prob)) occupancy[kBlank] = NAN;
  });
  return log_prob == -kInfinity ? 0 : 0 - log_prob;
}

void write_node_gradient(const RtfRnntLossGrad& p, const Grid& grid, int64_t t, int64_t u) {
  const int64_t node = grid.node(t, u), classes = p.in.classes;
  const float *occupancy = p.occupancy + kArcs * node, scale = p.d_loss[grid.b];
  const bool is_read = u >= grid.begin(t) && u < grid.end(t);
  const float visits = is_read ? occupancy[kBlank] + occupancy[kLabel] + occupancy[kRepeat] : 0;
  float* d_logits = p.d_logits + node * classes;
  if (visits == 0 || p.in.logits_normalized) {
    std::fill_n(d_logits, classes, 0.f);
  } else {
    write_softmax(p.in.logits + node * classes, classes, p.log_norm + 2 * node, scale * visits, d_logits);
  }
  for (int arc = 0; arc < kArcs && visits != 0; ++arc) {
    if (const int32_t label = grid.class_of(arc, u); label != kNoArc) d_logits[label] -= scale * occupancy[arc];
  }
}

// Returns the path's log probability. Scores are doubles because they grow with the length.
float write_best_path(const Grid& grid, const float* log_probs, int32_t* path) {
  Lattice lattice(grid, log_probs);
  if (!lattice.is_finite) return NAN;
  const int64_t band = grid.band(), last = grid.labels - grid.first(grid.steps);
  std::vector<double> before(band + 2, -kInfinity), now = before;  // with a margin on both sides
  std::vector<uint8_t> arrivals(grid.steps * band);
  before[1] = 0;
  for (int64_t n = 0; n < grid.steps; ++n, before.swap(now)) {
    const float *blank = lattice.row(n, kBlank), *label = lattice.row(n, kLabel), *repeat = lattice.row(n, kRepeat);
    for (int64_t to = 0, from = grid.first(n + 1) - grid.first(n); to < band; ++to, ++from) {
      const double stayed = before[from + 1] + std::max(blank[from], repeat[from]);
      const double moved = before[from] + label[from - 1];
      now[to + 1] = std::max(stayed, moved);
      arrivals[n * band + to] = moved > stayed ? kLabel : repeat[from] > blank[from] ? kRepeat : kBlank;
    }
  }
  if (last >= band || before[last + 1] == -kInfinity) return -kInfinity;
  for (int64_t n = grid.steps - 1, u = grid.labels; n >= 0; --n) {
    const int arc = arrivals[n * band + u - grid.first(n + 1)];
    u -= arc == kLabel;
    path[n] = grid.class_of(arc, u);
  }
  return before[last + 1];
}

}  // namespace

void rnnt_loss(const RtfRnntLoss& p) {
  check(p.in);
  score_arcs(p.in, p.log_norm, p.occupancy);
  parallel_for(p.in.batch, threads_for_lattices(p.in),
               [&](int64_t b) { p.loss[b] = sequence_loss({p.in, b}, p.occupancy); });
}

void rnnt_loss_grad(const RtfRnntLossGrad& p) {
  check(p.in);
  prefer_huge_pages(p.d_logits, count_nodes(p.in) * p.in.classes);
  for_each_frame(p.in, [&](const Grid& grid, int64_t t) {
    for (int64_t u = 0; u <= p.in.max_labels; ++u) write_node_gradient(p, grid, t, u);
  });
}

void rnnt_best_path(const RtfRnntBestPath& p) {
  const RtfRnntInputs& in = p.in;
  check(in);
  const Scratch log_norm(2 * count_nodes(in)), log_probs(kArcs * count_nodes(in));
  score_arcs(in, log_norm.data(), log_probs.data());
  const int64_t width = in.frames + in.max_labels;
  std::fill_n(p.path, in.batch * width, checked_blank(in.blank_index, in.classes));
  parallel_for(in.batch, threads_for_lattices(in),
               [&](int64_t b) { p.log_prob[b] = write_best_path({in, b}, log_probs.data(), p.path + b * width); });
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(rnnt_loss, RtfRnntLoss)
RTF_EXPORT(rnnt_loss_grad, RtfRnntLossGrad)
RTF_EXPORT(rnnt_best_path, RtfRnntBestPath)
