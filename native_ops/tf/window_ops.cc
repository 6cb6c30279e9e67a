// Convolution and max pooling over time and one more axis, and their gradients.
#include "tf/training_ops.h"

namespace rtf::tf {
namespace {

RtfWindows windows_of(const Call& call) {
  const auto slide = [&](const std::string& axis, const char* letters) {
    const auto attribute = [&](const char* name) { return call.int_attribute(axis + name); };
    return RtfSlide{call.size(letters[0]), call.size(letters[1]),  call.size(letters[2]),
                    attribute("_stride"),  attribute("_dilation"), attribute("_before")};
  };
  return {
      .batch = call.size('B'),
      .channels = call.size('C'),
      .out_channels = call.size('C'),
      .time = slide("time", "TUP"),
      .width = slide("width", "FVQ"),
      .lengths = is_given(call, "lengths", 'L', call.size('B')) ? call.ints("lengths") : nullptr,
      .rows = rows_of(call, call.size('B') * call.size('U')),
      .x = call.floats("x"),
  };
}

// Whether each filter reads only one of several channels.
bool is_depthwise(const Call& call) {
  if (call.size('G') != 1 && call.size('G') != call.size('C')) {
    fail("w reads ", call.size('G'), " channels, but must read 1 or all ", call.size('C'));
  }
  return call.size('G') != call.size('C');
}

RtfWindows conv_inputs(const Call& call) {
  RtfWindows args = windows_of(call);
  args.out_channels = call.size('O');
  args.w = call.floats("w");
  args.bias = bias_of(call, call.size('O'));
  return args;
}

RtfStatus run_conv(const Call& call) {
  RtfWindows args = conv_inputs(call);
  args.y = call.floats("y");
  return is_depthwise(call) ? rtf_depthwise(&args) : rtf_conv(&args);
}

RtfStatus run_conv_input_grad(const Call& call) {
  RtfWindows args = conv_inputs(call);
  args.d_y = call.floats("d_y");
  args.d_x = call.floats("d_x");
  return is_depthwise(call) ? rtf_depthwise_input_grad(&args) : rtf_conv_input_grad(&args);
}

RtfStatus run_conv_weight_grad(const Call& call) {
  RtfWindows args = conv_inputs(call);
  args.d_y = call.floats("d_y");
  args.d_w = call.floats("d_w");
  args.d_bias = call.floats("d_bias");
  return is_depthwise(call) ? rtf_depthwise_weight_grad(&args) : rtf_conv_weight_grad(&args);
}

RtfStatus run_max_pool(const Call& call) {
  RtfWindows args = windows_of(call);
  args.y = call.floats("y");
  return rtf_max_pool(&args);
}

RtfStatus run_max_pool_grad(const Call& call) {
  RtfWindows args = windows_of(call);
  args.d_y = call.floats("d_y");
  args.d_x = call.floats("d_x");
  return rtf_max_pool_grad(&args);
}

const Argument kInput{"x", kFloat, "B T F C"}, kInputGradient{"d_x", kFloat, "B T F C"};
const Argument kLengths{"lengths", kInt32, "L"}, kOutFrames{"out_frames", kInt32, "=U"};
const std::vector<IntAttribute> kSlides{{"time_taps", 'P'}, {"time_stride"},     {"time_dilation"},
                                        {"time_before"},    {"width_taps", 'Q'}, {"width_stride"},
                                        {"width_dilation"}, {"width_before"},    {"out_width", 'V'}};

const Op kConv{
    .name = "ReturnnConv",
    .title = "conv",
    .inputs = {kInput, {"w", kFloat, "P Q G O"}, kBiasInput, kLengths, kOutFrames, kRealInput},
    .outputs = {{"y", kFloat, "B U V O"}},
    .flags = {},
    .run = run_conv,
    .int_attributes = kSlides,
};
const Registration<kConv> conv;

const Op kConvInputGrad =
    derived_op(kConv, "ReturnnConvInputGrad", {{"d_y", kFloat, "B U V O"}}, {kInputGradient}, run_conv_input_grad);
const Registration<kConvInputGrad> conv_input_grad;

const Op kConvWeightGrad = derived_op(kConv, "ReturnnConvWeightGrad", {{"d_y", kFloat, "B U V O"}},
                                      {{"d_w", kFloat, "P Q G O"}, {"d_bias", kFloat, "N"}}, run_conv_weight_grad);
const Registration<kConvWeightGrad> conv_weight_grad;

const Op kMaxPool{
    .name = "ReturnnMaxPool",
    .title = "max_pool",
    .inputs = {kInput, kLengths, kOutFrames, kRealInput},
    .outputs = {{"y", kFloat, "B U V C"}},
    .flags = {},
    .run = run_max_pool,
    .int_attributes = kSlides,
};
const Registration<kMaxPool> max_pool;

const Op kMaxPoolGrad =
    derived_op(kMaxPool, "ReturnnMaxPoolGrad", {{"d_y", kFloat, "B U V C"}}, {kInputGradient}, run_max_pool_grad);
const Registration<kMaxPoolGrad> max_pool_grad;

}  // namespace
}  // namespace rtf::tf
