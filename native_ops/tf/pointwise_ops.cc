// Activation functions with dropout, with a residual connection or with a gate, and their gradients.
#include "tf/training_ops.h"

namespace rtf::tf {
namespace {

RtfPointwise pointwise_inputs(const Call& call) {
  const float rate = call.float_attribute("rate");
  if (!is_given(call, "seed", 'S', 2) && rate != 0) fail("dropout needs a seed");
  return {
      .rows = rows_of(call, call.rows()),
      .features = call.size('F'),
      .activation = call.int_attribute("activation"),
      .rate = rate,
      .scale = call.float_attribute("scale"),
      .shares_mask = call.flag("shares_mask"),
      .seed = call.longs("seed"),
      .x = call.floats("x"),
  };
}

template <bool kHasResidual>
RtfStatus run_pointwise(const Call& call) {
  RtfPointwise args = pointwise_inputs(call);
  args.residual = kHasResidual ? call.floats("residual") : nullptr;
  args.y = call.floats("y");
  return rtf_pointwise(&args);
}

RtfStatus run_pointwise_grad(const Call& call) {
  RtfPointwise args = pointwise_inputs(call);
  args.d_y = call.floats("d_y");
  args.d_x = call.floats("d_x");
  return rtf_pointwise_grad(&args);
}

const Op kPointwise{
    .name = "ReturnnPointwise",
    .title = "pointwise",
    .inputs = {{"x", kFloat, "* F"}, {"seed", kInt64, "S"}, kRealInput},
    .outputs = {{"y", kFloat, "* F", "x"}},
    .flags = {"shares_mask"},
    .run = run_pointwise<false>,
    .int_attributes = {{"activation"}},
    .float_attributes = {"rate", "scale"},
};
const Registration<kPointwise> pointwise;

const Op kResidual =
    derived_op(kPointwise, "ReturnnResidual", {{"residual", kFloat, "* F"}}, kPointwise.outputs, run_pointwise<true>);
const Registration<kResidual> residual;

const Op kPointwiseGrad = derived_op(kPointwise, "ReturnnPointwiseGrad", {{"d_y", kFloat, "* F"}},
                                     {{"d_x", kFloat, "* F", "d_y"}}, run_pointwise_grad);
const Registration<kPointwiseGrad> pointwise_grad;

RtfGate gate_inputs(const Call& call) {
  return {
      .rows = rows_of(call, call.rows()),
      .features = call.size('F'),
      .activation = call.int_attribute("activation"),
      .gate_activation = call.int_attribute("gate_activation"),
      .x = call.floats("x"),
  };
}

RtfStatus run_gate(const Call& call) {
  RtfGate args = gate_inputs(call);
  args.y = call.floats("y");
  return rtf_gate(&args);
}

RtfStatus run_gate_grad(const Call& call) {
  RtfGate args = gate_inputs(call);
  args.d_y = call.floats("d_y");
  args.d_x = call.floats("d_x");
  return rtf_gate_grad(&args);
}

const Op kGate{
    .name = "ReturnnGate",
    .title = "gate",
    .inputs = {{"x", kFloat, "* 2F"}, kRealInput},
    .outputs = {{"y", kFloat, "* F"}},
    .flags = {},
    .run = run_gate,
    .int_attributes = {{"activation"}, {"gate_activation"}},
};
const Registration<kGate> gate;

const Op kGateGrad =
    derived_op(kGate, "ReturnnGateGrad", {{"d_y", kFloat, "* F"}}, {{"d_x", kFloat, "* 2F", "x"}}, run_gate_grad);
const Registration<kGateGrad> gate_grad;

}  // namespace
}  // namespace rtf::tf
