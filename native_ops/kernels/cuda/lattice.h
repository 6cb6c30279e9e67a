// The recursions of CTC and the transducer. Both have a row of states, and with each step a path takes one of three
// kinds of arc, each of which jumps ahead by a fixed number of states. It starts in state 0.
//
// A Job has `tables`, and makes a Lattice for sequence b from Lattice(job, b). That has:
//   steps, states            its size
//   kFinals                  how many of the last states a path may end in
//   jump(kind)               0, 1 or 2; among equal paths, the lowest kind wins
//   arcs(kind, to)           the weights of that kind of arc into state `to`
//   finish(total)            gets the score of all paths, or of the best
//   emit(step, kind, to)     gets the arcs of the best path
#pragma once

#include "kernels/cuda/common.h"

namespace rtf::cuda {

constexpr int kArcKinds = 3;
constexpr int kMaxStrip = 512;  // states that a block takes through time together

// The log weights of one arc over time. It exists in steps begin..end - 1.
struct Arcs {
  const float* first;
  int64_t stride;
  int begin, end;

  __device__ float at(int step) const {
    return step >= begin && step < end ? first[(step - begin) * stride] : -kInfinity;
  }
};

// Log scores of the paths that lead to a state (forward) and on from it (backward), between the steps.
//
// If a path can stay in its state for at most `max_stays` steps, and otherwise moves on by one, a row holds only the
// band of states that its step can reach.
struct Tables {
  int64_t batch, rows, states, max_stays, width;
  double* scores;  // [directions, B, rows, width]
  double* totals;  // [B]

  Tables(Queue& queue, int64_t batch, int64_t steps, int64_t states, int directions, int64_t max_stays = INT32_MAX)
      : batch(batch),
        rows(steps + 1),
        states(states),
        max_stays(max_stays),
        width(states <= max_stays ? states : max_stays + 1),
        scores(queue.take<double>(directions * batch * rows * width)),
        totals(queue.take<double>(batch)) {}

  // A block for each sequence and direction.
  Grid grid(int directions) const {
    const int threads = threads_for(states, kMaxStrip);
    return {directions * batch, threads, int(2 * threads * sizeof(double))};
  }

  __device__ double* row(bool backward, int64_t b, int step) const {
    return scores + ((backward * batch + b) * rows + step) * width;
  }

  // A state's place in the row of a step. It is not in 0..width - 1 if the state is outside the band.
  __device__ int64_t place(int step, int state) const {
    return width < states && step > max_stays ? state - (step - max_stays) : state;
  }

  __device__ double read(bool backward, int64_t b, int step, int state) const {
    const int64_t at = place(step, state);
    return at >= 0 && at < width ? row(backward, b, step)[at] : double(-kInfinity);
  }

  __device__ void write(bool backward, int64_t b, int step, int state, double score) const {
    if (const int64_t at = place(step, state); at >= 0 && at < width) row(backward, b, step)[at] = score;
  }

  // The probability, given the targets, of passing `from` before a step and `to` after it, with `weight` in between.
  __device__ float posterior(int64_t b, int from_row, int from, double weight, int to_row, int to) const {
    const float log_prob = read(false, b, from_row, from) + weight + read(true, b, to_row, to) - totals[b];
    return fast_exp(log_prob > 0 ? 0 : log_prob);
  }
};

// A block fills sequence b's table for one direction. A thread has one state, and gets its neighbours' scores through
// shared memory. With more states than threads, strip follows strip: no path returns to an earlier one.
template <typename Merge, typename Lattice>
__device__ void sweep(const Lattice& lattice, const Tables& tables, int64_t b, bool backward) {
  constexpr int kAhead = 8;  // steps whose weights are loaded together
  const int thread = thread_index(), steps = lattice.steps, sign = backward ? -1 : 1;
  for (int strip = 0; strip < lattice.states; strip += block_size()) {
    const int place = strip + thread, state = backward ? lattice.states - 1 - place : place;
    const bool mine = place < lattice.states;
    Arcs arcs[kArcKinds] = {};
#pragma unroll
    for (int kind = 0; kind < kArcKinds; ++kind) {
      const int jump = Lattice::jump(kind);
      if (mine && place >= jump) arcs[kind] = lattice.arcs(kind, backward ? state + jump : state);
    }
    double score = place < (backward ? Lattice::kFinals : 1) ? 0 : -kInfinity;
    for (int first = 0; first <= steps; first += kAhead) {
      float weights[kAhead][kArcKinds];
#pragma unroll
      for (int i = 0; i < kAhead * kArcKinds; ++i) {
        const int done = first + i / kArcKinds;
        weights[i / kArcKinds][i % kArcKinds] = arcs[i % kArcKinds].at(backward ? steps - 1 - done : done);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int done = first + i, step = backward ? steps - done : done;
        double* recent = static_cast<double*>(shared_memory()) + done % 2 * block_size();
        if (mine) tables.write(backward, b, step, state, score);
        recent[thread] = score;
        sync_block();
        if (done == steps) break;
        const auto via = [&](int kind) {
          const int jump = Lattice::jump(kind);
          if (jump == 0) return score + weights[i][kind];
          if (thread >= jump) return recent[thread - jump] + weights[i][kind];
          if (!mine || !strip) return double(-kInfinity);
          return tables.read(backward, b, step, state - sign * jump) + weights[i][kind];
        };
        score = Merge{}(via(0), via(1), via(2));
      }
    }
  }
}

// The scores of the last two states, where a path may end in both.
template <typename Lattice>
__device__ double final_score(const Lattice& lattice, const Tables& tables, int64_t b, int from_end) {
  const int state = lattice.states - 1 - from_end;
  return from_end < Lattice::kFinals && state >= 0 ? tables.read(false, b, lattice.steps, state) : -kInfinity;
}

// The first B blocks run forward, and B more, if there are, backward.
template <typename Lattice, typename Job>
__global__ void __launch_bounds__(kMaxStrip) sum_paths(const Job job) {
  const int64_t b = block_index() % job.tables.batch;
  const bool backward = block_index() >= job.tables.batch;
  const Lattice lattice(job, b);
  sweep<AllPaths>(lattice, job.tables, b, backward);
  if (backward || thread_index()) return;
  job.tables.totals[b] = AllPaths{}(final_score(lattice, job.tables, b, 0), final_score(lattice, job.tables, b, 1));
  lattice.finish(job.tables.totals[b]);
}

// Emits nothing unless the best score is finite.
template <typename Lattice, typename Job>
__global__ void __launch_bounds__(kMaxStrip) find_best_path(const Job job) {
  const int64_t b = block_index();
  const Lattice lattice(job, b);
  sweep<BestPath>(lattice, job.tables, b, false);
  if (thread_index()) return;
  const double last = final_score(lattice, job.tables, b, 0), before_last = final_score(lattice, job.tables, b, 1);
  const double total = BestPath{}(last, before_last);
  lattice.finish(total);
  if (!is_finite(total)) return;
  for (int step = lattice.steps - 1, state = lattice.states - 1 - (before_last > last); step >= 0; --step) {
    int best_kind = 0;
    double best = -kInfinity;
    for (int kind = 0; kind < kArcKinds; ++kind) {
      const int from = state - Lattice::jump(kind);
      if (from < 0) continue;
      const double score = job.tables.read(false, b, step, from) + lattice.arcs(kind, state).at(step);
      if (score > best) best = score, best_kind = kind;
    }
    lattice.emit(step, best_kind, state);
    state -= Lattice::jump(best_kind);
  }
}

}  // namespace rtf::cuda
