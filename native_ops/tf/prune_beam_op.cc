// Choosing the hypotheses of the next step of a beam search.
#include "kernels/search_api.h"
#include "tf/op.h"

namespace rtf::tf {
namespace {

RtfStatus run_prune_beam(const Call& call) {
  const RtfPruneBeam args{
      .batch = call.size('B'),
      .beam = call.size('K'),
      .classes = call.size('V'),
      .end_label = *call.ints("end_label"),
      .logits_normalized = call.flag("logits_normalized"),
      .logits = call.floats("logits"),
      .scores = call.floats("scores"),
      .ended = call.ints("ended"),
      .weights = call.floats("weights"),
      .new_scores = call.floats("new_scores"),
      .sources = call.ints("sources"),
      .labels = call.ints("labels"),
  };
  return rtf_prune_beam(&args);
}

const Op kPruneBeam{
    .name = "ReturnnPruneBeam",
    .title = "prune_beam",
    .inputs = {{"logits", kFloat, "B K V"},
               {"scores", kFloat, "B K"},
               {"ended", kInt32, "B K"},
               {"weights", kFloat, "B K"},
               {"end_label", kInt32, ""}},
    .outputs = {{"new_scores", kFloat, "B K"}, {"sources", kInt32, "B K"}, {"labels", kInt32, "B K"}},
    .flags = {"logits_normalized"},
    .run = run_prune_beam,
};
const Registration<kPruneBeam> prune_beam;

}  // namespace
}  // namespace rtf::tf
