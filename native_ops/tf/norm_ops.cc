// Normalisation of each real frame, batch normalisation, and their gradients.
#include "tf/training_ops.h"

namespace rtf::tf {
namespace {

RtfFrameNorm frame_norm_inputs(const Call& call) {
  return {
      .rows = rows_of(call, call.rows()),
      .features = call.size('F'),
      .epsilon = call.float_attribute("epsilon"),
      .rms = call.flag("rms"),
      .x = call.floats("x"),
      .scale = call.floats("scale"),
      .bias = bias_of(call, call.size('F')),
  };
}

RtfStatus run_frame_norm(const Call& call) {
  RtfFrameNorm args = frame_norm_inputs(call);
  args.y = call.floats("y");
  return rtf_frame_norm(&args);
}

RtfStatus run_frame_norm_grad(const Call& call) {
  RtfFrameNorm args = frame_norm_inputs(call);
  args.d_y = call.floats("d_y");
  args.d_x = call.floats("d_x");
  args.d_scale = call.floats("d_scale");
  args.d_bias = args.bias ? call.floats("d_bias") : nullptr;
  return rtf_frame_norm_grad(&args);
}

const Op kFrameNorm{
    .name = "ReturnnFrameNorm",
    .title = "frame_norm",
    .inputs = {{"x", kFloat, "* F"}, {"scale", kFloat, "F"}, kBiasInput, kRealInput},
    .outputs = {{"y", kFloat, "* F"}},
    .flags = {"rms"},
    .run = run_frame_norm,
    .float_attributes = {"epsilon"},
};
const Registration<kFrameNorm> frame_norm;

const Op kFrameNormGrad =
    derived_op(kFrameNorm, "ReturnnFrameNormGrad", {{"d_y", kFloat, "* F"}},
               {{"d_x", kFloat, "* F", "d_y"}, {"d_scale", kFloat, "F"}, {"d_bias", kFloat, "N"}}, run_frame_norm_grad);
const Registration<kFrameNormGrad> frame_norm_grad;

RtfBatchNorm batch_norm_inputs(const Call& call) {
  return {
      .rows = rows_of(call, call.rows()),
      .counted = rows_of(call, call.rows(), "counted", 'C'),
      .features = call.size('F'),
      .epsilon = call.float_attribute("epsilon"),
      .x = call.floats("x"),
      .scale = call.floats("scale"),
      .bias = call.floats("bias"),
      .y = nullptr,
      .mean = call.floats("mean"),
      .variance = call.floats("variance"),
  };
}

RtfStatus run_batch_norm(const Call& call) {
  RtfBatchNorm args = batch_norm_inputs(call);
  args.y = call.floats("y");
  return rtf_batch_norm(&args);
}

RtfStatus run_batch_norm_grad(const Call& call) {
  RtfBatchNorm args = batch_norm_inputs(call);
  args.d_y = call.floats("d_y");
  args.d_x = call.floats("d_x");
  args.d_scale = call.floats("d_scale");
  args.d_bias = call.floats("d_bias");
  return rtf_batch_norm_grad(&args);
}

const Op kBatchNorm{
    .name = "ReturnnBatchNorm",
    .title = "batch_norm",
    .inputs =
        {{"x", kFloat, "* F"}, {"scale", kFloat, "F"}, {"bias", kFloat, "F"}, {"counted", kInt32, "C"}, kRealInput},
    .outputs = {{"y", kFloat, "* F"}, {"mean", kFloat, "F"}, {"variance", kFloat, "F"}},
    .flags = {},
    .run = run_batch_norm,
    .float_attributes = {"epsilon"},
};
const Registration<kBatchNorm> batch_norm;

const Op kBatchNormGrad = derived_op(
    kBatchNorm, "ReturnnBatchNormGrad", {{"mean", kFloat, "F"}, {"variance", kFloat, "F"}, {"d_y", kFloat, "* F"}},
    {{"d_x", kFloat, "* F", "d_y"}, {"d_scale", kFloat, "F"}, {"d_bias", kFloat, "F"}}, run_batch_norm_grad);
const Registration<kBatchNormGrad> batch_norm_grad;

}  // namespace
}  // namespace rtf::tf
