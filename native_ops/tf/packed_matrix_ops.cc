// The ops of packed matrices.
#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/matrix_api.h"
#include "kernels/runtime/errors.h"
#include "tf/op.h"

namespace rtf::tf {
namespace {

using OwnedTensor = std::unique_ptr<Tensor, void (*)(Tensor*)>;

// Calls `function` with a status, and throws if that reports an error.
template <typename Function>
void checked(Function function) {
  const std::unique_ptr<Status, void (*)(Status*)> status(api()->NewStatus(), api()->DeleteStatus);
  function(status.get());
  if (api()->GetCode(status.get()) != kOk) throw std::runtime_error(api()->Message(status.get()));
}

OwnedTensor new_words(Context* context, int64_t count) {
  OwnedTensor words(nullptr, api()->DeleteTensor);
  AllocatorAttributes attributes;
  checked([&](Status* status) { words.reset(api()->AllocateTemp(context, kInt32, &count, 1, &attributes, status)); });
  return words;
}

// A matrix with its packed form. TensorFlow changes a buffer in place only if nothing else refers to it. So while
// `source` is held, new values of a variable come in another buffer, and the same address means the same values.
struct Packing {
  RtfPackMatrix args;
  OwnedTensor source{nullptr, api()->DeleteTensor}, words{nullptr, api()->DeleteTensor};
  Context* context = nullptr;  // while packing

  bool has_form_of(const RtfPackMatrix& other) const {
    return args.inputs == other.inputs && args.outputs == other.outputs && args.transposed == other.transposed &&
           args.type == other.type;
  }
};

// The packings that some op keeps, so that all graphs of a model share them.
class KeptPackings {
 public:
  // One of `args`: `last`, if that has the same values, or one of the same buffer.
  std::shared_ptr<Packing> find(const RtfPackMatrix& args, const std::shared_ptr<Packing>& last) {
    if (last && last->has_form_of(args)) {
      // Weights that are computed from parameters come in a new buffer each time. Comparing is faster than packing.
      if (last->args.w == args.w || !std::memcmp(last->args.w, args.w, 4 * args.inputs * args.outputs)) return last;
    }
    const std::lock_guard lock(mutex_);
    for (const auto& each : all_) {
      if (auto packing = each.lock(); packing && packing->args.w == args.w && packing->has_form_of(args))
        return packing;
    }
    return nullptr;
  }

  void add(const std::shared_ptr<Packing>& packing) {
    const std::lock_guard lock(mutex_);
    all_.erase(std::remove_if(all_.begin(), all_.end(), [](const auto& each) { return each.expired(); }), all_.end());
    all_.push_back(packing);
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Packing>> all_;
};

int32_t* allocate_words(void* owner, int64_t count) {
  Packing& packing = *static_cast<Packing*>(owner);
  packing.words = new_words(packing.context, count);
  return static_cast<int32_t*>(api()->TensorData(packing.words.get()));
}

OwnedTensor first_input(const Call& call) {
  Tensor* handle = nullptr;
  checked([&](Status* status) { api()->GetInput(call.context(), 0, &handle, status); });
  return {handle, api()->DeleteTensor};
}

void set_output(const Call& call, const OwnedTensor& words) {
  checked([&](Status* status) { api()->SetOutput(call.context(), 0, words.get(), status); });
}

// A filter [O, channels, taps] as [O, taps, channels].
std::vector<float> with_channels_last(const RtfPackMatrix& filter, int64_t taps) {
  std::vector<float> reordered(filter.outputs * filter.inputs);
  const int64_t channels = filter.inputs / taps;
  for (int64_t row = 0; row < filter.outputs * filter.inputs; row += filter.inputs) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        reordered[row + tap * channels + channel] = filter.w[row + channel * taps + tap];
      }
    }
  }
  return reordered;
}

// A `w` of one axis is packed already: a variable may hold that in place of its matrix, to save memory.
// A transposed one of three axes is a filter [O, channels, taps]. Its inputs go tap by tap.
RtfStatus run_pack_matrix(const Call& call) {
  OwnedTensor source = first_input(call);
  Tensor* const handle = source.get();
  if (api()->NumDims(handle) == 1) {
    const OwnedTensor words = new_words(call.context(), 0);
    const int64_t count = call.rows();
    checked([&](Status* status) { api()->TensorBitcastFrom(handle, kInt32, words.get(), &count, 1, status); });
    set_output(call, words);
    return RTF_OK;
  }
  const bool transposed = call.flag("transposed"), keeps = call.flag("keep") && call.rows() > 0;
  const bool is_filter = transposed && api()->NumDims(handle) == 3;
  if (api()->NumDims(handle) != 2 && !is_filter) fail("w has ", api()->NumDims(handle), " axes, but must have 2");
  const int64_t taps = is_filter ? api()->Dim(handle, 2) : 1;
  RtfPackMatrix args{
      .inputs = api()->Dim(handle, transposed) * taps,
      .outputs = api()->Dim(handle, !transposed),
      .w = call.floats("w"),
      .transposed = transposed,
      .type = int32_t(call.int_attribute("type")),
      .allocate = allocate_words,
      .owner = nullptr,
  };
  static KeptPackings& kept = *new KeptPackings;  // Never destroyed: ops may outlive it.
  const Node& node = call.node();
  const std::lock_guard lock(node.mutex);
  std::shared_ptr<Packing> packing = keeps ? kept.find(args, std::static_pointer_cast<Packing>(node.state)) : nullptr;
  node.state = packing;  // An outdated one goes before the new one is made.
  if (!packing) {
    packing = std::make_shared<Packing>();
    args.owner = packing.get();
    packing->args = args;
    packing->source = std::move(source);
    packing->context = call.context();
    const std::vector<float> reordered = taps > 1 ? with_channels_last(args, taps) : std::vector<float>();
    if (taps > 1) args.w = reordered.data();
    if (const RtfStatus status = rtf_pack_matrix(&args); status != RTF_OK) return status;
    if (keeps) {
      kept.add(packing);
      node.state = packing;
    }
  }
  set_output(call, packing->words);
  return RTF_OK;
}

const Op kPackMatrix{
    .name = "ReturnnPackMatrix",
    .title = "PackedMatrix",
    .inputs = {{"w", kFloat, "*"}},
    .outputs = {{"matrix", kInt32, "?"}},
    .flags = {"transposed", "keep"},
    .run = run_pack_matrix,
    .int_attributes = {{"type"}},
};
const Registration<kPackMatrix> pack_matrix;

RtfStatus run_unpack_matrix(const Call& call) {
  const RtfUnpackMatrix args{
      .words = call.size('P'),
      .inputs = call.size('I'),
      .outputs = call.size('O'),
      .matrix = call.ints("matrix"),
      .w = call.floats("w"),
  };
  return rtf_unpack_matrix(&args);
}

const Op kUnpackMatrix{
    .name = "ReturnnUnpackMatrix",
    .title = "PackedMatrix",
    .inputs = {{"matrix", kInt32, "P"}},
    .outputs = {{"w", kFloat, "I O"}},
    .flags = {},
    .run = run_unpack_matrix,
    .int_attributes = {{"inputs", 'I'}, {"outputs", 'O'}},
};
const Registration<kUnpackMatrix> unpack_matrix;

// Here too, a `w` of one axis is packed.
RtfStatus run_matrix_rows(const Call& call) {
  const bool is_packed = api()->NumDims(first_input(call).get()) == 1;
  const int64_t inputs = call.size('I'), outputs = call.int_attribute("outputs");
  if (!is_packed && call.rows() != inputs * outputs) fail("w must have the shape [", outputs, ", ", inputs, "]");
  const RtfMatrixRows args{
      .words = call.rows(),
      .count = call.size('N'),
      .inputs = inputs,
      .outputs = outputs,
      .w = is_packed ? nullptr : call.floats("w"),
      .matrix = reinterpret_cast<const int32_t*>(call.floats("w")),
      .labels = call.ints("labels"),
      .y = call.floats("y"),
  };
  return rtf_matrix_rows(&args);
}

const Op kMatrixRows{
    .name = "ReturnnMatrixRows",
    .title = "matrix_rows",
    .inputs = {{"w", kFloat, "*"}, {"labels", kInt32, "N"}},
    .outputs = {{"y", kFloat, "N I"}},
    .flags = {},
    .run = run_matrix_rows,
    .int_attributes = {{"inputs", 'I'}, {"outputs"}},
};
const Registration<kMatrixRows> matrix_rows;

// An input that may be left out is a list of at most one tensor.
const float* optional(const Call& call, const char* name, int64_t size) {
  const std::vector<Buffer>& list = call.list(name);
  if (list.empty()) return nullptr;
  if (list.size() > 1 || list[0].size != size) fail(name, " must be one tensor of ", size, " values");
  return list[0].data;
}

RtfStatus run_matrix_product(const Call& call) {
  const int32_t gating = call.int_attribute("gating");
  const int64_t rows = call.rows(), outputs = call.size('O');
  if (call.size('N') != 0 && call.size('N') != rows) fail("is_real must have ", rows, " values, or none");
  const RtfMatrixProduct args{
      .words = call.size('P'),
      .rows = rows,
      .inputs = call.size('I'),
      .outputs = outputs,
      .x = call.floats("x"),
      .matrix = call.ints("matrix"),
      .bias = optional(call, "bias", gating == RTF_NO_GATE ? outputs : 2 * outputs),
      .residual = optional(call, "residual", rows * outputs),
      .is_real = call.size('N') ? call.ints("is_real") : nullptr,
      .activation = int32_t(call.int_attribute("activation")),
      .gating = gating,
      .y = call.floats("y"),
  };
  return rtf_matrix_product(&args);
}

const Op kMatrixProduct{
    .name = "ReturnnMatrixProduct",
    .title = "PackedMatrix",
    .inputs = {{"x", kFloat, "* I"},
               {"matrix", kInt32, "P"},
               {"bias", kFloat, "#B"},
               {"residual", kFloat, "#R"},
               {"is_real", kInt32, "N"}},
    .outputs = {{"y", kFloat, "* O"}},
    .flags = {},
    .run = run_matrix_product,
    .int_attributes = {{"outputs", 'O'}, {"activation"}, {"gating"}},
};
const Registration<kMatrixProduct> matrix_product;

RtfStatus run_packed_lstm(const Call& call) {
  const RtfLstm lstm{
      .frames = call.size('T'),
      .batch = call.size('B'),
      .units = call.size('H'),
      .reverse = call.flag("reverse"),
      .x = call.floats("x"),
      .w = nullptr,
      .bias = call.floats("bias"),
      .lengths = call.ints("lengths"),
      .h0 = call.floats("h0"),
      .c0 = call.floats("c0"),
      .y = call.floats("y"),
      .h = call.floats("h"),
      .c = call.floats("c"),
      .gates = call.floats("gates"),
      .cells = call.floats("cells"),
  };
  const RtfPackedLstm args{.lstm = lstm, .words = call.size('P'), .matrix = call.ints("matrix")};
  return rtf_packed_lstm(&args);
}

const Op kPackedLstm{
    .name = "ReturnnPackedLstm",
    .title = "packed_lstm",
    .inputs = {{"x", kFloat, "T B 4H"},
               {"matrix", kInt32, "P"},
               {"bias", kFloat, "4H"},
               {"lengths", kInt32, "B"},
               {"h0", kFloat, "B H"},
               {"c0", kFloat, "B H"}},
    .outputs = {{"y", kFloat, "T B H"},
                {"h", kFloat, "B H"},
                {"c", kFloat, "B H"},
                {"gates", kFloat, "T B 4H", "x"},
                {"cells", kFloat, "T B H"}},
    .flags = {"reverse"},
    .run = run_packed_lstm,
};
const Registration<kPackedLstm> packed_lstm;

}  // namespace
}  // namespace rtf::tf
