// An optimizer's step for many parameters, and the norm of many gradients.
#include <cstring>

#include "tf/training_ops.h"

namespace rtf::tf {
namespace {

std::vector<RtfArray> arrays_of(const Call& call, const char* name) {
  std::vector<RtfArray> arrays;
  for (const auto [data, size] : call.list(name)) arrays.push_back({data, size});
  return arrays;
}

RtfStatus run_update(const Call& call) {
  const int64_t count = call.size('K'), numbers = sizeof(RtfUpdateRule) / sizeof(float);
  if (call.size('R') != numbers) fail("rule has ", call.size('R'), " numbers, but must have ", numbers);
  if (count == 0) return RTF_OK;
  if (call.size('S') % count) fail(call.size('S'), " slots cannot belong to ", count, " parameters");
  const auto params = arrays_of(call, "params"), gradients = arrays_of(call, "gradients");
  const auto slots = arrays_of(call, "slots");
  RtfUpdate args{count, call.size('S') / count, {}, params.data(), gradients.data(), slots.data()};
  std::memcpy(&args.rule, call.floats("rule"), sizeof args.rule);
  return rtf_update(&args);
}

const Op kUpdate{
    .name = "ReturnnUpdate",
    .title = "update_parameters",
    .inputs = {{"params", kVariable, "#K"},
               {"gradients", kFloat, "#K"},
               {"slots", kVariable, "#S"},
               {"rule", kFloat, "R"}},
    .outputs = {},
    .flags = {},
    .run = run_update,
};
const Registration<kUpdate> update;

RtfStatus run_global_norm(const Call& call) {
  const auto arrays = arrays_of(call, "tensors");
  const RtfGlobalNorm args{call.size('K'), arrays.data(), call.floats("norm")};
  return rtf_global_norm(&args);
}

const Op kGlobalNorm{
    .name = "ReturnnGlobalNorm",
    .title = "global_norm",
    .inputs = {{"tensors", kFloat, "#K"}},
    .outputs = {{"norm", kFloat, ""}},
    .flags = {},
    .run = run_global_norm,
};
const Registration<kGlobalNorm> global_norm;

}  // namespace
}  // namespace rtf::tf
