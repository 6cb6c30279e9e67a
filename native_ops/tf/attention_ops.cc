// Attention over whole sequences, and its gradient. An optional input is left out by giving it no rows.
#include "kernels/attention_api.h"
#include "kernels/runtime/errors.h"
#include "tf/op.h"

namespace rtf::tf {
namespace {

// Whether the input `name`, whose first axis is `letter`, is given.
bool has(const Call& call, const char* name, char letter, int64_t rows) {
  if (call.size(letter) && call.size(letter) != rows) fail(name, " has ", call.size(letter), " rows, not ", rows);
  return call.size(letter);
}

RtfAttentionInputs inputs_of(const Call& call, bool is_chunked) {
  const auto ints = [&](const char* name, char letter, int64_t rows) {
    return has(call, name, letter, rows) ? call.ints(name) : nullptr;
  };
  const auto floats = [&](const char* name, char letter, int64_t rows) {
    return has(call, name, letter, rows) ? call.floats(name) : nullptr;
  };
  const int64_t batch = call.size('B'), heads = call.size('H');
  return {
      .batch = batch,
      .queries = call.size('T'),
      .keys = call.size('S'),
      .heads = heads,
      .kv_heads = call.size('G'),
      .key_size = call.size('D'),
      .value_size = call.size('V'),
      .tables = call.size('A'),
      .distances = call.size('R'),
      .table_heads = call.size('E'),
      .scale = *call.floats("scale"),
      .drop_rate = *call.floats("drop_rate"),
      .zero_distance = *call.ints("zero_distance"),
      .chunk_size = is_chunked ? call.int_attribute("chunk_size") : 0,
      .left_context = is_chunked ? call.int_attribute("left_context") : -1,
      .causal = call.flag("causal"),
      .shared_drops = call.flag("shared_drops"),
      .query = call.floats("query"),
      .key = call.floats("keys"),
      .value = call.floats("values"),
      .query_lengths = ints("query_lengths", 'L', batch),
      .key_lengths = ints("key_lengths", 'K', batch),
      .past = ints("past", 'P', batch),
      .distance_keys = call.size('A') * call.size('R') * call.size('E') > 0 ? call.floats("distance_keys") : nullptr,
      .content_bias = floats("content_bias", 'U', heads),
      .distance_bias = floats("distance_bias", 'W', heads),
      .frequencies = floats("frequencies", 'F', call.size('D') / 2),
      .seed = ints("seed", 'N', 2),
  };
}

std::vector<Argument> arguments(std::vector<Argument> more = {}) {
  more.insert(more.begin(), {{"query", kFloat, "B T H D"},
                             {"keys", kFloat, "B S G D"},
                             {"values", kFloat, "B S G V"},
                             {"distance_keys", kFloat, "A R E D"},
                             {"content_bias", kFloat, "U D"},
                             {"distance_bias", kFloat, "W D"},
                             {"frequencies", kFloat, "F"},
                             {"query_lengths", kInt32, "L"},
                             {"key_lengths", kInt32, "K"},
                             {"past", kInt32, "P"},
                             {"zero_distance", kInt32, ""},
                             {"seed", kInt32, "N"},
                             {"scale", kFloat, ""},
                             {"drop_rate", kFloat, ""}});
  return more;
}

template <bool kIsChunked>
RtfStatus run_attention(const Call& call) {
  const RtfAttention args{.in = inputs_of(call, kIsChunked), .y = call.floats("y")};
  return rtf_attention(&args);
}

const Op kAttention{
    .name = "ReturnnAttention",
    .title = "attention",
    .inputs = arguments(),
    .outputs = {{"y", kFloat, "B T H V"}},
    .flags = {"causal", "shared_drops"},
    .run = run_attention<false>,
};
const Registration<kAttention> attention;

template <bool kIsChunked>
RtfStatus run_attention_grad(const Call& call) {
  const RtfAttentionGrad args{
      .in = inputs_of(call, kIsChunked),
      .d_y = call.floats("d_y"),
      .d_query = call.floats("d_query"),
      .d_key = call.floats("d_keys"),
      .d_value = call.floats("d_values"),
      .d_distance_keys = call.floats("d_distance_keys"),
      .d_content_bias = call.floats("d_content_bias"),
      .d_distance_bias = call.floats("d_distance_bias"),
  };
  return rtf_attention_grad(&args);
}

const Op kAttentionGrad{
    .name = "ReturnnAttentionGrad",
    .title = "attention gradient",
    .inputs = arguments({{"d_y", kFloat, "B T H V"}}),
    .outputs = {{"d_query", kFloat, "B T H D"},
                {"d_keys", kFloat, "B S G D"},
                {"d_values", kFloat, "B S G V"},
                {"d_distance_keys", kFloat, "A R E D"},
                {"d_content_bias", kFloat, "U D"},
                {"d_distance_bias", kFloat, "W D"}},
    .flags = {"causal", "shared_drops"},
    .run = run_attention_grad<false>,
};
const Registration<kAttentionGrad> attention_grad;

// Exported graphs hold the ops above without these attributes, so chunks have ops of their own.
Op with_chunks(Op op, const char* name, decltype(Op::run) run) {
  op.name = name, op.run = run;
  op.int_attributes = {{"chunk_size"}, {"left_context"}};
  return op;
}

const Op kChunkedAttention = with_chunks(kAttention, "ReturnnChunkedAttention", run_attention<true>);
const Registration<kChunkedAttention> chunked_attention;

const Op kChunkedAttentionGrad = with_chunks(kAttentionGrad, "ReturnnChunkedAttentionGrad", run_attention_grad<true>);
const Registration<kChunkedAttentionGrad> chunked_attention_grad;

}  // namespace
}  // namespace rtf::tf
