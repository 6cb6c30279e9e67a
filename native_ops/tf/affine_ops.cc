// A linear layer, and its gradients for the input and for the parameters.
#include "tf/training_ops.h"

namespace rtf::tf {
namespace {

RtfAffine inputs_of(const Call& call) {
  const bool transposed = call.flag("transposed");
  const int64_t inputs = call.size('I'), outputs = call.size('O');
  if (call.size(transposed ? 'Q' : 'P') != inputs || call.size(transposed ? 'P' : 'Q') != outputs) {
    fail("w has shape [", call.size('P'), ", ", call.size('Q'), "], which does not map ", inputs, " to ", outputs);
  }
  return {
      .rows = rows_of(call, call.rows()),
      .inputs = inputs,
      .outputs = outputs,
      .transposed = transposed,
      .x = call.floats("x"),
      .w = call.floats("w"),
      .bias = bias_of(call, outputs),
  };
}

RtfStatus run_affine(const Call& call) {
  RtfAffine args = inputs_of(call);
  args.y = call.floats("y");
  return rtf_affine(&args);
}

RtfStatus run_input_grad(const Call& call) {
  RtfAffine args = inputs_of(call);
  args.d_y = call.floats("d_y");
  args.d_x = call.floats("d_x");
  return rtf_affine_input_grad(&args);
}

RtfStatus run_weight_grad(const Call& call) {
  RtfAffine args = inputs_of(call);
  args.d_y = call.floats("d_y");
  args.d_w = call.floats("d_w");
  args.d_bias = call.floats("d_bias");
  return rtf_affine_weight_grad(&args);
}

const Op kAffine{
    .name = "ReturnnAffine",
    .title = "affine",
    .inputs = {{"x", kFloat, "* I"}, {"w", kFloat, "P Q"}, kBiasInput, kRealInput},
    .outputs = {{"y", kFloat, "* O"}},
    .flags = {"transposed"},
    .run = run_affine,
    .int_attributes = {{"outputs", 'O'}},
};
const Registration<kAffine> affine;

const Op kInputGrad =
    derived_op(kAffine, "ReturnnAffineInputGrad", {{"d_y", kFloat, "* O"}}, {{"d_x", kFloat, "* I"}}, run_input_grad);
const Registration<kInputGrad> input_grad;

const Op kWeightGrad = derived_op(kAffine, "ReturnnAffineWeightGrad", {{"d_y", kFloat, "* O"}},
                                  {{"d_w", kFloat, "P Q"}, {"d_bias", kFloat, "N"}}, run_weight_grad);
const Registration<kWeightGrad> weight_grad;

}  // namespace
}  // namespace rtf::tf
