// The LSTM and its gradient, as cells for recurrence.h. Arrays hold T, and the state is float.
// In a padded frame, a sequence keeps its state and writes zeros.
#include "kernels/cuda/forms_api.h"
#include "kernels/cuda/recurrence.h"

namespace rtf::cuda {
namespace {

enum Gate { kCell, kIn, kForget, kOut, kGates };

__device__ float sigmoid(float x) { return fast_inverse(1 + fast_exp(-x)); }
__device__ float fast_tanh(float x) { return 2 * sigmoid(2 * x) - 1; }

// Step 0 sends h0, and each later step computes a frame.
template <typename T, typename Factors>
struct Forward {
  using Format = Factors;
  static constexpr int kSent = 1, kReceived = kGates;
  RtfLstm args;

  struct Loaded {
    bool real;
    float x[kGates];
  };

  __device__ float weight(int from, int gate, int unit) const {
    return as<T>(args.w)[(int64_t(from) * kGates + gate) * args.units + unit];
  }

  __device__ int frame(int step) const { return args.reverse ? args.frames - step : step - 1; }

  __device__ Loaded load(int step, int64_t b, int unit) const {
    Loaded loaded{step && frame(step) < args.lengths[b]};
    if (!loaded.real) return loaded;
    const T* x = as<T>(args.x) + (frame(step) * args.batch + b) * kGates * args.units;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const int at = gate * args.units + unit;
      loaded.x[gate] = x[at] + as<T>(args.bias)[at];
    }
    return loaded;
  }

  __device__ void advance(int step, int64_t b, int unit, const Loaded& loaded, const float* received, State& state,
                          float* sent) const {
    const int64_t units = args.units, own = b * units + unit, row = frame(step) * args.batch + b;
    if (step == 0) {
      state = {as<T>(args.h0)[own], as<T>(args.c0)[own]};
    } else {
      float gates[kGates];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        const float sum = loaded.x[gate] + received[gate];
        gates[gate] = !loaded.real ? 0 : gate == kCell ? fast_tanh(sum) : sigmoid(sum);
        as<T>(args.gates)[(row * kGates + gate) * units + unit] = gates[gate];
      }
      if (loaded.real) {
        state.c = gates[kForget] * state.c + gates[kIn] * gates[kCell];
        state.h = gates[kOut] * fast_tanh(state.c);
      }
      as<T>(args.y)[row * units + unit] = loaded.real ? state.h : 0;
      args.cells[row * units + unit] = loaded.real ? state.c : 0;
    }
    sent[0] = state.h;
    if (step == args.frames) as<T>(args.h)[own] = state.h, as<T>(args.c)[own] = state.c;
  }
};

// The state is the gradient for h and c. Each step sends that for a frame's gates, and one more step only receives.
template <typename T, typename Factors>
struct Backward {
  using Format = Factors;
  static constexpr int kSent = kGates, kReceived = 1;
  RtfLstmGrad args;

  struct Loaded {
    bool real;
    float gates[kGates], c, c_before, d_y;
  };

  __device__ float weight(int from, int, int unit) const { return as<T>(args.w)[unit * args.units * kGates + from]; }

  __device__ int frame(int step) const { return args.reverse ? step : args.frames - 1 - step; }

  __device__ Loaded load(int step, int64_t b, int unit) const {
    const int length = clamped(args.lengths[b], args.frames), before = frame(step + 1);
    Loaded loaded{step < args.frames && frame(step) < length};
    if (!loaded.real) return loaded;
    const int64_t units = args.units, row = frame(step) * args.batch + b;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate)
      loaded.gates[gate] = as<T>(args.gates)[(row * kGates + gate) * units + unit];
    loaded.c = args.cells[row * units + unit];
    loaded.c_before = before >= 0 && before < length ? args.cells[(before * args.batch + b) * units + unit]
                                                     : float(as<T>(args.c0)[b * units + unit]);
    loaded.d_y = as<T>(args.d_y)[row * units + unit];
    return loaded;
  }

  __device__ void advance(int step, int64_t b, int unit, const Loaded& loaded, const float* received, State& state,
                          float* sent) const {
    const int64_t units = args.units, own = b * units + unit, row = frame(step) * args.batch + b;
    if (step == 0) state = {as<T>(args.d_h)[own], as<T>(args.d_c)[own]};
    state.h += received[0];
    if (step == args.frames) {
      as<T>(args.d_h0)[own] = state.h, as<T>(args.d_c0)[own] = state.c;
      return;
    }
    if (loaded.real) {
      const auto [cell, in, forget, out] = loaded.gates;
      const float squashed = fast_tanh(loaded.c), d_h = state.h + loaded.d_y;
      const float d_c = state.c + d_h * out * (1 - squashed * squashed);
      sent[kCell] = d_c * in * (1 - cell * cell);
      sent[kIn] = d_c * cell * in * (1 - in);
      sent[kForget] = d_c * loaded.c_before * forget * (1 - forget);
      sent[kOut] = d_h * squashed * out * (1 - out);
      state = {0, d_c * forget};
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) as<T>(args.d_x)[(row * kGates + gate) * units + unit] = sent[gate];
  }
};

template <template <typename, typename> class Cell, typename Args>
const char* run(const Args& args, RtfCudaCall* call) {
  Queue queue(call);
  if (call->float_type == RTF_FLOAT32 && call->allow_tf32 && queue.card().generation >= 8) {
    run_recurrence(queue, Cell<float, Tf32>{args}, call->stepwise);
  } else {
    queue.with_float_type(
        [&](auto type) { run_recurrence(queue, Cell<decltype(type), decltype(type)>{args}, call->stepwise); });
  }
  return queue.finish();
}

}  // namespace
}  // namespace rtf::cuda

using namespace rtf::cuda;

const char* rtf_cuda_lstm(const RtfLstm* args, RtfCudaCall* call) { return run<Forward>(*args, call); }
const char* rtf_cuda_lstm_grad(const RtfLstmGrad* args, RtfCudaCall* call) { return run<Backward>(*args, call); }

// TF32 takes as much room as float32.
const char* rtf_cuda_lstm_is_persistent(int32_t units, int32_t float_type, bool* result) {
  RtfCudaCall call{};
  call.float_type = float_type;
  Queue queue(&call);
  queue.with_float_type([&](auto type) {
    using T = decltype(type);
    *result = is_persistent<Forward<T, T>>(units, queue.card()) && is_persistent<Backward<T, T>>(units, queue.card());
  });
  return queue.finish();
}
