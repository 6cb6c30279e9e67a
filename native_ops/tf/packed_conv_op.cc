// The convolution over time with a packed filter.
#include "kernels/packed_conv_api.h"
#include "tf/training_ops.h"

namespace rtf::tf {
namespace {

RtfStatus run_packed_conv(const Call& call) {
  const RtfPackedConv args{
      .batch = call.size('B'),
      .channels = call.size('C'),
      .out_channels = call.size('O'),
      .groups = call.int_attribute("groups"),
      .time = {call.size('T'), call.size('U'), call.int_attribute("taps"), call.int_attribute("stride"), 1,
               call.int_attribute("before")},
      .lengths = is_given(call, "lengths", 'L', call.size('B')) ? call.ints("lengths") : nullptr,
      .rows = rows_of(call, call.size('B') * call.size('U')),
      .x = call.floats("x"),
      .words = call.size('P'),
      .matrix = call.ints("matrix"),
      .bias = bias_of(call, call.size('O')),
      .y = call.floats("y"),
  };
  return rtf_packed_conv(&args);
}

const Op kPackedConv{
    .name = "ReturnnPackedConv",
    .title = "packed_conv",
    .inputs = {{"x", kFloat, "B T C"},
               {"matrix", kInt32, "P"},
               kBiasInput,
               {"lengths", kInt32, "L"},
               {"out_frames", kInt32, "=U"},
               kRealInput},
    .outputs = {{"y", kFloat, "B U O"}},
    .flags = {},
    .run = run_packed_conv,
    .int_attributes = {{"taps"}, {"stride"}, {"before"}, {"groups"}, {"outputs", 'O'}},
};
const Registration<kPackedConv> packed_conv;

}  // namespace
}  // namespace rtf::tf
