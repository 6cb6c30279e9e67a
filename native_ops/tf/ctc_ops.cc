// The CTC ops.
#include "tf/op.h"

namespace rtf::tf {
namespace {

RtfCtcInputs ctc_inputs(const Call& call) {
  return {
      .frames = call.size('T'),
      .batch = call.size('B'),
      .classes = call.size('V'),
      .max_labels = call.size('L'),
      .blank_index = *call.ints("blank_index"),
      .label_loop = call.flag("label_loop"),
      .logits = call.floats("logits"),
      .logit_lengths = call.ints("logit_lengths"),
      .targets = call.ints("targets"),
      .target_lengths = call.ints("target_lengths"),
  };
}

RtfStatus run_ctc_loss(const Call& call) {
  const RtfCtcLoss args{
      .in = ctc_inputs(call),
      .logits_normalized = call.flag("logits_normalized"),
      .loss = call.floats("loss"),
      .log_norm = call.floats("log_norm"),
  };
  return call.run(rtf_ctc_loss, args);
}

const Op kCtcLoss{
    .name = "ReturnnCtcLoss",
    .title = "ctc_loss",
    .inputs = {{"logits", kAnyFloat, "T B V"},
               {"logit_lengths", kInt32, "B"},
               {"targets", kInt32, "B L"},
               {"target_lengths", kInt32, "B"},
               {"blank_index", kInt32, ""}},
    .outputs = {{"loss", kFloat, "B"}, {"log_norm", kFloat, "T B 2"}},
    .flags = {"label_loop", "logits_normalized"},
    .run = run_ctc_loss,
};
const Registration<kCtcLoss> ctc_loss;

RtfStatus run_ctc_loss_grad(const Call& call) {
  const RtfCtcLossGrad args{
      .in = ctc_inputs(call),
      .logits_normalized = call.flag("logits_normalized"),
      .log_norm = call.floats("log_norm"),
      .d_loss = call.floats("d_loss"),
      .d_logits = call.floats("d_logits"),
  };
  return call.run(rtf_ctc_loss_grad, args);
}

const Op kCtcLossGrad{
    .name = "ReturnnCtcLossGrad",
    .title = "ctc_loss gradient",
    .inputs = {{"logits", kAnyFloat, "T B V"},
               {"logit_lengths", kInt32, "B"},
               {"targets", kInt32, "B L"},
               {"target_lengths", kInt32, "B"},
               {"blank_index", kInt32, ""},
               {"log_norm", kFloat, "T B 2"},
               {"d_loss", kFloat, "B"}},
    .outputs = {{"d_logits", kAnyFloat, "T B V"}},
    .flags = {"label_loop", "logits_normalized"},
    .run = run_ctc_loss_grad,
};
const Registration<kCtcLossGrad> ctc_loss_grad;

RtfStatus run_ctc_best_path(const Call& call) {
  const RtfCtcBestPath args{
      .in = ctc_inputs(call),
      .path = call.ints("path"),
  };
  return call.run(rtf_ctc_best_path, args);
}

const Op kCtcBestPath{
    .name = "ReturnnCtcBestPath",
    .title = "ctc_best_path",
    .inputs = {{"logits", kAnyFloat, "T B V"},
               {"logit_lengths", kInt32, "B"},
               {"targets", kInt32, "B L"},
               {"target_lengths", kInt32, "B"},
               {"blank_index", kInt32, ""}},
    .outputs = {{"path", kInt32, "T B"}},
    .flags = {"label_loop"},
    .run = run_ctc_best_path,
};
const Registration<kCtcBestPath> ctc_best_path;

RtfStatus run_ctc_greedy_decode(const Call& call) {
  const RtfCtcGreedyDecode args{
      .frames = call.size('T'),
      .batch = call.size('B'),
      .classes = call.size('V'),
      .blank_index = *call.ints("blank_index"),
      .label_loop = call.flag("label_loop"),
      .logits = call.floats("logits"),
      .logit_lengths = call.ints("logit_lengths"),
      .labels = call.ints("labels"),
      .lengths = call.ints("lengths"),
  };
  return rtf_ctc_greedy_decode(&args);
}

const Op kCtcGreedyDecode{
    .name = "ReturnnCtcGreedyDecode",
    .title = "ctc_greedy_decode",
    .inputs = {{"logits", kFloat, "T B V"}, {"logit_lengths", kInt32, "B"}, {"blank_index", kInt32, ""}},
    .outputs = {{"labels", kInt32, "B T"}, {"lengths", kInt32, "B"}},
    .flags = {"label_loop"},
    .run = run_ctc_greedy_decode,
};
const Registration<kCtcGreedyDecode> ctc_greedy_decode;

RtfStatus run_ctc_beam_search(const Call& call) {
  const RtfCtcBeamSearch args{
      .frames = call.size('T'),
      .batch = call.size('B'),
      .classes = call.size('V'),
      .blank_index = *call.ints("blank_index"),
      .beam_width = *call.ints("beam_width"),
      .logits = call.floats("logits"),
      .logit_lengths = call.ints("logit_lengths"),
      .labels = call.ints("labels"),
      .lengths = call.ints("lengths"),
  };
  return rtf_ctc_beam_search(&args);
}

const Op kCtcBeamSearch{
    .name = "ReturnnCtcBeamSearch",
    .title = "ctc_beam_search",
    .inputs = {{"logits", kFloat, "T B V"},
               {"logit_lengths", kInt32, "B"},
               {"blank_index", kInt32, ""},
               {"beam_width", kInt32, ""}},
    .outputs = {{"labels", kInt32, "B T"}, {"lengths", kInt32, "B"}},
    .run = run_ctc_beam_search,
};
const Registration<kCtcBeamSearch> ctc_beam_search;

}  // namespace
}  // namespace rtf::tf
