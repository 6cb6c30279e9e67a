// An LSTM over a ragged batch. Each thread takes a group of sequences through all their steps, so threads never meet.
// But each group reads all weights in each step. Where groups would have too few rows to hide the time that this takes,
// several threads share the columns of one group.
#include <numeric>

#include "kernels/cpu/frames.h"
#include "kernels/cpu/lstm_cell.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/runtime/caches.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

using Group = std::vector<int64_t>;  // Sequences, the longest first.

int64_t weight_bytes(int64_t units) { return units * 4 * units * sizeof(float); }

// How many rows keep a core busy while the weights arrive: from the L3 cache or, if they crowd that, from memory.
int64_t rows_to_hide_loads(int64_t units) { return weight_bytes(units) <= caches().l3 / 4 ? 8 : 32; }

// Deals the sequences into groups of about equal work, and calls run(group, threads) for each, side by side.
template <typename Args, typename Run>
void for_each_group(const Args& p, Run run) {
  if (p.batch == 0) return;
  Group all(p.batch);
  std::iota(all.begin(), all.end(), 0);
  std::stable_sort(all.begin(), all.end(), [&](int64_t a, int64_t b) { return p.lengths[a] > p.lengths[b]; });
  const double steps = std::accumulate(p.lengths, p.lengths + p.batch, 0.0);
  const int threads = threads_for(matmul_cycles(steps, p.units, 4 * p.units) + steps * p.units * kCellCycles);
  // The threads that a step is worth. However few its rows, it waits for the weights, which come at about 16 bytes a
  // cycle.
  const int64_t wanted_rows = rows_to_hide_loads(p.units);
  const double product_cycles = matmul_cycles(std::min(p.batch, wanted_rows), p.units, 4 * p.units);
  const int sharers = threads_for(std::max(product_cycles, weight_bytes(p.units) / 16.0));
  int64_t count = std::max(p.batch / wanted_rows, ceil_div(threads, sharers));
  while (count < threads && threads % count != 0) ++count;
  count = std::min<int64_t>({count, threads, p.batch});
  std::vector<Group> groups(count);
  for (int64_t i = 0; i < p.batch; ++i) groups[i / count % 2 ? count - 1 - i % count : i % count].push_back(all[i]);
  parallel_for(count, threads, [&](int64_t index) { run(groups[index], std::min<int>(threads / count, sharers)); });
}

// Into how many shares of its columns the product of a step is cut.
int product_parts(int64_t units, const Group& group, int threads) {
  // One or two rows only wait for the weights. A small share is still in the L2 cache when the next step begins with
  // it.
  if (group.size() <= 2) return round_up(std::max<int64_t>(weight_bytes(units) / (caches().l2 / 2), 1), threads);
  return threads == 1 ? 1 : 2 * threads;
}

// Calls visit(b) for each sequence of the group that is long enough to take `step`, or for one of `parts` shares of
// them.
template <typename Args, typename Visit>
void for_each_running(const Args& p, const Group& group, int64_t step, Visit visit, int part = 0, int parts = 1) {
  for (size_t i = part; i < group.size() && step < p.lengths[group[i]]; i += parts) visit(group[i]);
}

// Into how many shares of the sequences the pointwise work of a step is cut.
int cell_parts(const Group& group, int threads) { return std::clamp<int>(group.size() / 2, 1, threads); }

// Calls visit(j, count) for each vector of `size` floats. For the whole ones, the compiler knows the count.
template <typename Visit>
RTF_INLINE void for_each_vector(int64_t size, Visit visit) {
  int64_t j = 0;
  for (; j + kLanes <= size; j += kLanes) visit(j, kLanes);
  if (j < size) visit(j, size - j);
}

// Where in [T * B] sequence b is at `step`.
template <typename Args>
int64_t frame_at(const Args& p, int64_t b, int64_t step) {
  return (p.reverse ? p.lengths[b] - 1 - step : step) * p.batch + b;
}

// The state [H] of sequence b before `step`, from `states` [T, B, H] or `initial` [B, H].
template <typename Args>
const float* state_before(const Args& p, const float* states, const float* initial, int64_t b, int64_t step) {
  return step == 0 ? initial + b * p.units : states + frame_at(p, b, step - 1) * p.units;
}

// Activates the frame's gates, and writes its c and y. In short loops, the CPU overlaps the long chains of several
// turns.
__attribute__((flatten)) void finish_step(const RtfLstm& p, int64_t b, int64_t step) {
  const int64_t units = p.units, frame = frame_at(p, b, step);
  const float *c0 = state_before(p, p.cells, p.c0, b, step), *bias = p.bias;
  float *row = p.gates + frame * 4 * units, *cells = p.cells + frame * units, *y = p.y + frame * units;
  for_each_vector(units, [&](int64_t j, int64_t count) {
    store(row + j, tanh(load(row + j, count) + load(bias + j, count)), count);
  });
  for_each_vector(3 * units, [&](int64_t j, int64_t count) {
    store(row + units + j, sigmoid(load(row + units + j, count) + load(bias + units + j, count)), count);
  });
  for_each_vector(units, [&](int64_t j, int64_t count) {
    const Gates gates = Gates::read(row, j, units, count);
    const Floats c = gates.next_c(load(c0 + j, count));
    store(cells + j, c, count);
    store(y + j, gates.next_h(c), count);
  });
}

// A `PackedMatrix` in the place of a `PackedFactor`, for the recurrent product that is added to the gates.
struct PackedRecurrence {
  PackedMatrix w;

  void multiply(Factor h, Product gates, Write, int part, int parts) const {
    std::vector<int64_t> offsets(2 * h.rows);
    int64_t *const in = offsets.data(), *const out = in + h.rows;
    for (int64_t row = 0; row < h.rows; ++row)
      in[row] = h.line(row) - h.line(0), out[row] = gates.line(row) - gates.line(0);
    const Epilogue add{.residual = {gates.line(0), 1, out}};
    RTF_ISA::multiply(MatrixInput({h.line(0), 1, in}, h.rows, w), w, add, {gates.line(0), 1, out},
                      Columns::share(gates.cols, part, parts));
  }
};

template <typename Weights>
void run_forward(const RtfLstm& p, const Weights& w, const Group& group, int threads) {
  const int64_t width = 4 * p.units;
  Rows<const float> h(p.units);
  Rows<float> gates(width);
  const auto collect_rows = [&](int64_t step, int) {
    h.clear();
    gates.clear();
    for_each_running(p, group, step, [&](int64_t b) {
      const int64_t at = frame_at(p, b, step) * width;
      if (p.gates != p.x) std::copy_n(p.x + at, width, p.gates + at);
      h.add(state_before(p, p.y, p.h0, b, step));
      gates.add(p.gates + at);
    });
  };
  const int products = product_parts(p.units, group, threads), cells = cell_parts(group, threads);
  const auto multiply = [&](int64_t, int part) { w.multiply(h.view(), gates.view(), Write::kAdd, part, products); };
  const auto finish = [&](int64_t step, int part) {
    for_each_running(p, group, step, [&](int64_t b) { finish_step(p, b, step); }, part, cells);
  };
  run_steps(p.lengths[group[0]], {{1, collect_rows}, {products, multiply}, {cells, finish}}, threads);
  for (const int64_t b : group) {
    std::copy_n(state_before(p, p.y, p.h0, b, p.lengths[b]), p.units, p.h + b * p.units);
    std::copy_n(state_before(p, p.cells, p.c0, b, p.lengths[b]), p.units, p.c + b * p.units);
  }
}

// Writes the frame's d_x and adds it to `d_bias` [4H]. d_h0 and d_c0 carry the state's gradient from step to step.
__attribute__((flatten)) void undo_step(const RtfLstmGrad& p, int64_t b, int64_t step, float* d_bias) {
  const int64_t units = p.units, frame = frame_at(p, b, step);
  const float *gates = p.gates + frame * 4 * units, *c0 = state_before(p, p.cells, p.c0, b, step);
  const float *c = p.cells + frame * units, *d_y = p.d_y + frame * units, *d_h = p.d_h0 + b * units;
  float *d_x = p.d_x + frame * 4 * units, *d_c = p.d_c0 + b * units;
  for_each_vector(units, [&](int64_t j, int64_t count) {
    const auto [d_gates, d_c0] =
        cell_gradient(Gates::read(gates, j, units, count), load(c0 + j, count), load(c + j, count),
                      load(d_y + j, count) + load(d_h + j, count), load(d_c + j, count));
    d_gates.write(d_x, j, units, count);
    (Gates::read(d_bias, j, units, count) + d_gates).write(d_bias, j, units, count);
    store(d_c + j, d_c0, count);
  });
}

// `d_biases` [B, 4H] has a sum for each sequence, so that the total does not depend on the groups.
void run_backward(const RtfLstmGrad& p, const PackedFactor& w_transposed, const Group& group, int threads,
                  float* d_biases) {
  const int64_t width = 4 * p.units;
  for (const int64_t b : group) {
    std::copy_n(p.d_h + b * p.units, p.units, p.d_h0 + b * p.units);
    std::copy_n(p.d_c + b * p.units, p.units, p.d_c0 + b * p.units);
    std::fill_n(d_biases + b * width, width, 0.f);
  }
  const int64_t steps = p.lengths[group[0]];
  Rows<const float> d_gates(width);
  Rows<float> d_h(p.units);
  const int products = product_parts(p.units, group, threads), cells = cell_parts(group, threads);
  const auto undo = [&](int64_t steps_undone, int part) {
    const int64_t step = steps - 1 - steps_undone;
    for_each_running(p, group, step, [&](int64_t b) { undo_step(p, b, step, d_biases + b * width); }, part, cells);
  };
  const auto collect_rows = [&](int64_t steps_undone, int) {
    const int64_t step = steps - 1 - steps_undone;
    d_gates.clear();
    d_h.clear();
    for_each_running(p, group, step, [&](int64_t b) {
      d_gates.add(p.d_x + frame_at(p, b, step) * width);
      d_h.add(p.d_h0 + b * p.units);
    });
  };
  const auto multiply = [&](int64_t, int part) {
    w_transposed.multiply(d_gates.view(), d_h.view(), Write::kSet, part, products);
  };
  run_steps(steps, {{cells, undo}, {1, collect_rows}, {products, multiply}}, threads);
}

void write_weight_gradients(const RtfLstmGrad& p, const Frames& frames, const float* d_biases) {
  const int64_t width = 4 * p.units;
  Rows<const float> h(p.units);
  frames.for_each_real(
      [&](int64_t t, int64_t b) { h.add(state_before(p, p.y, p.h0, b, p.reverse ? p.lengths[b] - 1 - t : t)); });
  prefer_huge_pages(p.d_w, p.units * width);
  matmul(h.view().transpose(), frames.real_rows<const float>(p.d_x, width).view(), Rows(p.d_w, p.units, width).view());
  std::fill_n(p.d_bias, width, 0.f);
  for (int64_t b = 0; b < p.batch; ++b) {
    for (int64_t j = 0; j < width; ++j) p.d_bias[j] += d_biases[b * width + j];
  }
}

}  // namespace

void lstm(const RtfLstm& p) {
  const Frames frames(p.frames, p.batch, p.lengths);
  frames.begin_output(p.y, p.units);
  frames.begin_output(p.cells, p.units);
  if (p.gates != p.x) frames.begin_output(p.gates, 4 * p.units);
  const PackedFactor w(Rows(p.w, p.units, 4 * p.units).view());
  for_each_group(p, [&](const Group& group, int threads) { run_forward(p, w, group, threads); });
}

void packed_lstm(const RtfPackedLstm& packed) {
  const RtfLstm& p = packed.lstm;
  const PackedRecurrence w{{packed.matrix, packed.words}};
  w.w.check_shape("matrix", p.units, 4 * p.units);
  Frames(p.frames, p.batch, p.lengths).begin_output(p.y, p.units);
  for_each_group(p, [&](const Group& group, int threads) { run_forward(p, w, group, threads); });
}

void lstm_grad(const RtfLstmGrad& p) {
  const Frames frames(p.frames, p.batch, p.lengths);
  frames.begin_output(p.d_x, 4 * p.units);
  const Scratch d_biases(p.batch * 4 * p.units);
  const PackedFactor w_transposed(Rows(p.w, p.units, 4 * p.units).view().transpose());
  for_each_group(
      p, [&](const Group& group, int threads) { run_backward(p, w_transposed, group, threads, d_biases.data()); });
  write_weight_gradients(p, frames, d_biases.data());
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(lstm, RtfLstm)
RTF_EXPORT(packed_lstm, RtfPackedLstm)
RTF_EXPORT(lstm_grad, RtfLstmGrad)
