// What the ops of training_api.h share. An empty vector stands for an input that is left out.
#pragma once

#include "kernels/runtime/errors.h"
#include "kernels/training_api.h"
#include "tf/op.h"

namespace rtf::tf {

// Whether the vector `name`, whose size has that `letter`, is given. If so, it must have `size` entries.
inline bool is_given(const Call& call, const char* name, char letter, int64_t size) {
  if (call.size(letter) != 0 && call.size(letter) != size) {
    fail(name, " has shape [", call.size(letter), "], but must be [", size, "] or empty");
  }
  return call.size(letter) != 0;
}

inline const Argument kBiasInput{"bias", kFloat, "N"}, kRealInput{"real", kInt32, "R"};

inline const float* bias_of(const Call& call, int64_t size) {
  return is_given(call, "bias", 'N', size) ? call.floats("bias") : nullptr;
}

inline RtfRealRows rows_of(const Call& call, int64_t count, const char* name = "real", char letter = 'R') {
  return {count, is_given(call, name, letter, count) ? call.ints(name) : nullptr};
}

// An op with the inputs and attributes of `op` and then `more_inputs`, such as one for its gradients.
inline Op derived_op(Op op, const char* name, const std::vector<Argument>& more_inputs, std::vector<Argument> outputs,
                     RtfStatus (*run)(const Call&)) {
  op.name = name;
  op.inputs.insert(op.inputs.end(), more_inputs.begin(), more_inputs.end());
  op.outputs = std::move(outputs);
  op.run = run;
  return op;
}

}  // namespace rtf::tf
