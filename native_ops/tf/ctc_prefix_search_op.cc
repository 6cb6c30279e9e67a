// CTC's n-best search. The op turns its tables into a word model at its first run, and keeps that.
#include "kernels/decoding_api.h"
#include "tf/op.h"

namespace rtf::tf {
namespace {

RtfStatus make_word_model(const Call& call, RtfWordModel** model) {
  const std::string path(call.ints("lm_path"), call.ints("lm_path") + call.size('F'));
  const RtfWordTables tables{
      .kind = RtfWordKind(call.int_attribute("kind")),
      .spellings = {call.size('C'), call.size('S'), call.ints("spelling_starts"), call.ints("spellings")},
      .separator = int32_t(call.int_attribute("separator")),
      .entries = {call.size('E'), call.size('Y'), call.ints("entry_starts"), call.ints("entries")},
      .entry_words = call.ints("entry_words"),
      .entry_scores = call.floats("entry_scores"),
      .words = call.size('N'),
      .lm_ids = call.ints("lm_ids"),
      .lm_shares = call.floats("lm_shares"),
      .phrases = {call.size('P'), call.size('Q'), call.ints("phrase_starts"), call.ints("phrases")},
      .boosts = call.floats("boosts"),
      .lm_path = path.c_str(),
      .lm_end_id = int32_t(call.int_attribute("lm_end_id")),
      .lm_scale = call.float_attribute("lm_scale"),
      .word_score = call.float_attribute("word_score"),
  };
  return rtf_make_word_model(&tables, model);
}

RtfStatus run_ctc_prefix_search(const Call& call) {
  const Node& node = call.node();
  if (const std::lock_guard lock(node.mutex); !node.state) {
    RtfWordModel* model = nullptr;
    if (const RtfStatus status = make_word_model(call, &model); status != RTF_OK) return status;
    node.state = std::shared_ptr<RtfWordModel>(model, rtf_delete_word_model);
  }
  const RtfCtcRules rules{
      .classes = call.size('V'),
      .beam = call.size('W'),
      .blank_index = *call.ints("blank_index"),
      .label_loop = call.flag("label_loop"),
      .beam_threshold = call.float_attribute("beam_threshold"),
      .word_model = static_cast<const RtfWordModel*>(node.state.get()),
  };
  const RtfCtcPrefixSearch args{
      .rules = rules,
      .frames = call.size('T'),
      .batch = call.size('B'),
      .max_words = call.size('U'),
      .log_probs = call.floats("log_probs"),
      .logit_lengths = call.ints("logit_lengths"),
      .labels = call.ints("labels"),
      .lengths = call.ints("lengths"),
      .scores = call.floats("scores"),
      .words = call.ints("words"),
      .word_counts = call.ints("word_counts"),
      .label_words = call.ints("label_words"),
  };
  return rtf_ctc_prefix_search(&args);
}

// The inputs after `max_words` must be the same in each run. TensorFlow shares a kernel between eager calls with equal
// attributes, so `fingerprint` has to differ when those inputs do.
const Op kCtcPrefixSearch{
    .name = "ReturnnCtcPrefixSearch",
    .title = "ctc_prefix_search",
    .inputs = {{"log_probs", kFloat, "T B V"},
               {"logit_lengths", kInt32, "B"},
               {"blank_index", kInt32, ""},
               {"max_words", kInt32, "=U"},
               {"spelling_starts", kInt32, "C+1"},
               {"spellings", kInt32, "S"},
               {"entry_starts", kInt32, "E+1"},
               {"entries", kInt32, "Y"},
               {"entry_words", kInt32, "E"},
               {"entry_scores", kFloat, "E"},
               {"lm_ids", kInt32, "N"},
               {"lm_shares", kFloat, "N"},
               {"phrase_starts", kInt32, "P+1"},
               {"phrases", kInt32, "Q"},
               {"boosts", kFloat, "P"},
               {"lm_path", kInt32, "F"}},
    .outputs = {{"labels", kInt32, "B W T"},
                {"lengths", kInt32, "B W"},
                {"scores", kFloat, "B W"},
                {"words", kInt32, "B W U"},
                {"word_counts", kInt32, "B W"},
                {"label_words", kInt32, "B W U"}},
    .flags = {"label_loop"},
    .run = run_ctc_prefix_search,
    .int_attributes = {{"beam_size", 'W'}, {"kind"}, {"separator"}, {"lm_end_id"}, {"fingerprint"}},
    .float_attributes = {"beam_threshold", "lm_scale", "word_score"},
};
const Registration<kCtcPrefixSearch> ctc_prefix_search;

}  // namespace
}  // namespace rtf::tf
