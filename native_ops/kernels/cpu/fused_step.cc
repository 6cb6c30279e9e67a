// The layers of a decoder's step, one after the other in one call. Each spreads its own work over the threads.
#include <cmath>
#include <vector>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/step_attention.h"
#include "kernels/runtime/threads.h"

namespace rtf::RTF_ISA {
namespace {

using Instruction = RtfStepInstruction;

float* row_of(RtfRows rows, int64_t index) { return rows.data + index * rows.stride; }

// Calls visit(row) for each row. `cycles` are those for one vector.
template <typename Visit>
void for_each_row(const Instruction& step, int64_t rows, double cycles, Visit visit) {
  const int threads = threads_for(cycles * rows * step.outputs / kLanes);
  parallel_for(threads, threads, [&](int64_t part) {
    for (int64_t row = rows * part / threads; row < rows * (part + 1) / threads; ++row) visit(row);
  });
}

// From the last row on, so that none is overwritten before it has moved.
void scatter(const Instruction& step, const std::vector<int64_t>& active, int64_t rows) {
  for (int64_t row = rows - 1, from = active.size() - 1; row > from; --row) {
    if (from >= 0 && active[from] == row) {
      std::copy_n(row_of(step.y, from--), step.outputs, row_of(step.y, row));
    } else {
      std::fill_n(row_of(step.y, row), step.outputs, 0.f);
    }
  }
}

void normalize(const Instruction& step, int64_t row) {
  const int64_t size = step.outputs;
  const float *x = row_of(step.x, row), *scale = step.other.data, *bias = step.bias;
  float* y = row_of(step.y, row);
  Floats sum{}, squares{};
  for (int64_t i = 0; i < size && !step.rms; i += kLanes) sum += load(x + i, size - i);
  const float mean = sum_of_lanes(sum) / size;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats centred = load(x + i, size - i, mean) - mean;
    squares += centred * centred;
  }
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / size + step.epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats scaled = (load(x + i, size - i) - mean) * factor * load(scale + i, size - i);
    store(y + i, bias ? scaled + load(bias + i, size - i) : scaled, size - i);
  }
}

void multiply_rows(const Instruction& step, int64_t rows) {
  const PackedMatrix w(step.matrix, step.words);
  w.check_shape("matrix", step.inputs, step.gating == RTF_NO_GATE ? step.outputs : 2 * step.outputs);
  const Epilogue epilogue{.bias = step.bias,
                          .activation = RtfActivation(step.activation),
                          .gating = RtfGating(step.gating),
                          .residual = {step.other.data, step.other.stride}};
  multiply({step.x.data, step.x.stride}, rows, w, epilogue, {step.y.data, step.y.stride});
}

void activate_row(const Instruction& step, int64_t row) {
  constexpr int64_t kChunk = 256;
  float chunk[kChunk] = {};  // `activate` works on whole vectors.
  for (int64_t first = 0; first < step.outputs; first += kChunk) {
    const int64_t count = std::min(kChunk, step.outputs - first);
    std::copy_n(row_of(step.x, row) + first, count, chunk);
    activate(RtfActivation(step.activation), chunk, count);
    std::copy_n(chunk, count, row_of(step.y, row) + first);
  }
}

template <typename Combine>
void combine_rows(const Instruction& step, int64_t rows, Combine combine) {
  for_each_row(step, rows, 4, [&](int64_t row) {
    const float* x = row_of(step.x, row);
    std::transform(x, x + step.outputs, row_of(step.other, row), row_of(step.y, row), combine);
  });
}

void run(const Instruction& step, const RtfFusedStep& p, const std::vector<int64_t>& active) {
  const int64_t rows = active.size();
  switch (step.operation) {
    case RTF_STEP_GATHER:
      return for_each_row(step, rows, 2, [&](int64_t row) {
        std::copy_n(row_of(step.x, active[row]), step.outputs, row_of(step.y, row));
      });
    case RTF_STEP_SCATTER:
      return scatter(step, active, p.batch * p.beam);
    case RTF_STEP_NORM:
      return for_each_row(step, rows, 16, [&](int64_t row) { normalize(step, row); });
    case RTF_STEP_PRODUCT:
      return multiply_rows(step, rows);
    case RTF_STEP_ACTIVATE:
      return for_each_row(step, rows, 16, [&](int64_t row) { activate_row(step, row); });
    case RTF_STEP_ADD:
      return combine_rows(step, rows, std::plus<float>());
    case RTF_STEP_MULTIPLY:
      return combine_rows(step, rows, std::multiplies<float>());
    case RTF_STEP_ATTEND:
      return step_attention(step.attention, p.batch, p.beam, active, step.x, step.y);
  }
  fail("there is no operation ", step.operation);
}

}  // namespace

void fused_step(const RtfFusedStep& p) {
  std::vector<int64_t> active;
  for (int64_t row = 0; row < p.batch * p.beam; ++row) {
    if (p.is_active[row]) active.push_back(row);
  }
  for (int64_t index = 0; index < p.count; ++index) run(p.instructions[index], p, active);
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(fused_step, RtfFusedStep)
