// The op that runs many layers of a decoder's step. Its first input is a program: a list of numbers, which
// native_ops/_fused_step.py writes. Decoding checks every size, so that no program reads or writes out of bounds.
//
//   program     = scratch width, number of results, width of each, instruction...
//   instruction = operation, width of x, width of y, rows y, and what the operation needs (see `next_instruction`)
//   rows        = place, index, first column, stride
//
// The second input is `is_active` [B, K]. The outputs are the results [B, K, width], and then each cache's keys and
// values. A tensor is named by its index among the inputs, or by -1 if there is none.
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "kernels/runtime/errors.h"
#include "kernels/runtime/memory.h"
#include "kernels/search_api.h"
#include "tf/op.h"

namespace rtf::tf {
namespace {

using Shape = std::vector<int64_t>;
constexpr int64_t kAny = -1;

// Where rows lie. The index counts floats per row in the scratch memory, results, or inputs.
enum Place { kNowhere, kScratch, kResult, kOneRowForAll };

struct Array {
  DataType type;
  Shape shape;
  void* data;

  int64_t size() const {
    int64_t product = 1;
    for (const int64_t each : shape) product *= each;
    return product;
  }
};

std::string show(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  return "[" + text + "]";
}

// The tensors of one call. No handle is kept: an output can take over an input only if nothing else refers to that.
class Tensors {
 public:
  explicit Tensors(Context* context) : context_(context) {
    for (int index = 0, count = api()->NumInputs(context); index < count; ++index) {
      Tensor* handle = nullptr;
      api()->GetInput(context, index, &handle, status_.get());
      inputs_.push_back(released(handle));
    }
  }

  const Array& input(const char* name, int64_t index, DataType type) const {
    if (index < 0 || index >= int64_t(inputs_.size())) fail("there is no input ", index, " for ", name);
    if (inputs_[index].type != type) fail(name, " has the wrong type");
    return inputs_[index];
  }

  const Array& input(const char* name, int64_t index, DataType type, const Shape& shape) const {
    const Array& found = input(name, index, type);
    const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
    if (!std::equal(shape.begin(), shape.end(), found.shape.begin(), found.shape.end(), fits)) {
      fail(name, " has shape ", show(found.shape), ", but must be ", show(shape));
    }
    return found;
  }

  // The next output. It takes over the memory of the input `donor` if it can.
  float* add_output(const Shape& shape, int donor = -1) {
    double size = 1;
    for (const int64_t each : shape) size *= std::max<int64_t>(each, 1);
    if (size > 1e12) fail("an output has shape ", show(shape), ", which is too large");
    if (outputs_ == api()->NumOutputs(context_)) fail("the program has more outputs than the op");
    Tensor* handle = api()->ForwardInputOrAllocateOutput(context_, &donor, donor >= 0, outputs_++, shape.data(),
                                                         shape.size(), nullptr, status_.get());
    return static_cast<float*>(released(handle).data);
  }

  void check_outputs_complete() const {
    if (outputs_ < api()->NumOutputs(context_)) fail("the program has fewer outputs than the op");
  }

 private:
  Array released(Tensor* handle) const {
    if (api()->GetCode(status_.get()) != kOk) throw std::runtime_error(api()->Message(status_.get()));
    Array array{api()->TensorType(handle), Shape(api()->NumDims(handle)), api()->TensorData(handle)};
    for (size_t axis = 0; axis < array.shape.size(); ++axis) array.shape[axis] = api()->Dim(handle, axis);
    api()->DeleteTensor(handle);
    return array;
  }

  Context* context_;
  const std::unique_ptr<Status, void (*)(Status*)> status_{api()->NewStatus(), api()->DeleteStatus};
  std::vector<Array> inputs_;
  int outputs_ = 0;
};

class Decoder {
 public:
  Decoder(Tensors& tensors, int64_t batch, int64_t beam)
      : tensors_(tensors),
        program_(tensors.input("program", 0, kInt32, {kAny})),
        batch_(batch),
        beam_(beam),
        scratch_width_(next_size()),
        scratch_(batch * beam * scratch_width_) {
    for (int64_t count = next_size(); count > 0; --count) {
      const int64_t width = next_size();
      results_.push_back({tensors.add_output({batch, beam, width}), width});
    }
  }

  bool is_at_end() const { return position_ == program_.shape[0]; }

  RtfStepInstruction next_instruction() {
    RtfStepInstruction step{};
    step.operation = next();
    step.inputs = next_size();
    step.outputs = next_size();
    step.y = next_rows(step.outputs, kScratch, kResult);
    const bool changes_width = step.operation == RTF_STEP_PRODUCT || step.operation == RTF_STEP_ATTEND;
    if (!changes_width && step.inputs != step.outputs) fail("operation ", step.operation, " cannot change the width");
    if (step.operation == RTF_STEP_SCATTER) return step;
    if (step.operation == RTF_STEP_GATHER) {
      step.x = {floats("an input", next(), batch_ * beam_ * step.inputs), step.inputs};
      return step;
    }
    step.x = next_rows(step.inputs);
    switch (step.operation) {
      case RTF_STEP_NORM:
        step.other = next_rows(step.outputs, kOneRowForAll);
        step.bias = next_floats_or_null("bias", step.outputs);
        step.epsilon = next_float();
        step.rms = next();
        break;
      case RTF_STEP_PRODUCT:
        read_product(step);
        break;
      case RTF_STEP_ACTIVATE:
        step.activation = next_up_to(RTF_RELU_SQUARE);
        break;
      case RTF_STEP_ADD:
      case RTF_STEP_MULTIPLY:
        step.other = next_rows(step.outputs);
        break;
      case RTF_STEP_ATTEND:
        read_attention(step);
        break;
      default:
        fail("there is no operation ", step.operation);
    }
    return step;
  }

 private:
  int32_t next() {
    if (is_at_end()) fail("the program ends too early");
    return static_cast<const int32_t*>(program_.data)[position_++];
  }

  int32_t next_up_to(int32_t limit) {
    const int32_t number = next();
    if (number < 0 || number > limit) fail("the program holds ", number, " where 0 to ", limit, " fit");
    return number;
  }

  int64_t next_size() { return next_up_to(1 << 28); }

  float next_float() {
    const int32_t bits = next();
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  float* floats(const char* name, int64_t index, int64_t size) const {
    const Array& array = tensors_.input(name, index, kFloat);
    if (array.size() != size) fail(name, " has shape ", show(array.shape), ", but must have ", size, " values");
    return static_cast<float*>(array.data);
  }

  const float* next_floats_or_null(const char* name, int64_t size) {
    const int32_t index = next();
    return index < 0 ? nullptr : floats(name, index, size);
  }

  // Rows of `width` floats, in one of the places from `first` to `last`.
  RtfRows next_rows(int64_t width, Place first = kScratch, Place last = kOneRowForAll) {
    const int64_t place = next_up_to(last), index = next_size(), column = next_size(), stride = next_size();
    if (place < first) fail("rows are missing");
    if (place == kNowhere) return {};
    if (column + width > stride) fail("rows of ", stride, " floats have no ", width, " from column ", column);
    if (place == kOneRowForAll) return {floats("a vector", index, stride) + column, 0};
    if (place == kScratch) {
      if (index + stride > scratch_width_) fail("rows lie outside the scratch memory");
      return {scratch_.data() + batch_ * beam_ * index + column, stride};
    }
    if (index >= int64_t(results_.size()) || results_[index].stride != stride) fail("rows do not fit result ", index);
    return {results_[index].data + column, stride};
  }

  void read_product(RtfStepInstruction& step) {
    const Array& matrix = tensors_.input("matrix", next(), kInt32, {kAny});
    step.matrix = static_cast<const int32_t*>(matrix.data);
    step.words = matrix.shape[0];
    step.activation = next_up_to(RTF_RELU_SQUARE);
    step.gating = next_up_to(RTF_ACTIVATE_SECOND_HALF);
    step.bias = next_floats_or_null("bias", step.gating == RTF_NO_GATE ? step.outputs : 2 * step.outputs);
    step.other = next_rows(step.outputs, kNowhere);
  }

  void read_attention(RtfStepInstruction& step) {
    RtfStepAttention& p = step.attention;
    for (int64_t* size : {&p.heads, &p.group, &p.key_size, &p.value_size}) *size = next_up_to(1 << 20);
    p.scale = next_float();
    p.frequencies = next_floats_or_null("frequencies", p.key_size / 2);
    if (p.frequencies && p.key_size % 2) fail("rotary positions need an even key size, not ", p.key_size);
    if (next()) read_shared_frames(p);
    if (next()) read_cache(p);
    if (const int32_t index = next(); index >= 0) {
      const Shape shape{batch_, beam_, p.heads, p.group, p.shared_frames + p.steps};
      p.bias = static_cast<const float*>(tensors_.input("bias", index, kFloat, shape).data);
    }
    const int64_t inputs = p.heads * (p.group * p.key_size + (p.has_cache ? p.key_size + p.value_size : 0));
    if (step.inputs != inputs) fail("the input of attention has ", step.inputs, " features, but must have ", inputs);
    if (step.outputs != p.heads * p.group * p.value_size) fail("attention cannot give ", step.outputs, " features");
  }

  void read_shared_frames(RtfStepAttention& p) {
    const Array& keys = tensors_.input("shared keys", next(), kFloat, {batch_, p.heads, kAny, p.key_size});
    p.shared_frames = keys.shape[2];
    p.shared_keys = static_cast<const float*>(keys.data);
    const Shape shape{batch_, p.heads, p.shared_frames, p.value_size};
    p.shared_values = static_cast<const float*>(tensors_.input("shared values", next(), kFloat, shape).data);
    p.shared_lengths = static_cast<const int32_t*>(tensors_.input("shared lengths", next(), kInt32, {batch_}).data);
  }

  void read_cache(RtfStepAttention& p) {
    const int32_t keys = next(), values = next();
    const Array& old_keys = tensors_.input("keys", keys, kFloat, {batch_, kAny, beam_, p.heads, p.key_size});
    const Array& slots = tensors_.input("slots", next(), kInt32, {batch_, beam_, kAny});
    p.has_cache = true;
    p.steps = slots.shape[2];
    p.capacity = old_keys.shape[1];
    p.new_capacity = *static_cast<const int32_t*>(tensors_.input("capacity", next(), kInt32, {}).data);
    if (p.new_capacity < 0) fail("capacity is ", p.new_capacity, ", but must not be negative");
    const Shape shape{batch_, p.capacity, beam_, p.heads, p.value_size};
    p.keys = static_cast<const float*>(old_keys.data);
    p.values = static_cast<const float*>(tensors_.input("values", values, kFloat, shape).data);
    p.slots = static_cast<const int32_t*>(slots.data);
    p.new_keys = tensors_.add_output({batch_, p.new_capacity, beam_, p.heads, p.key_size}, keys);
    p.new_values = tensors_.add_output({batch_, p.new_capacity, beam_, p.heads, p.value_size}, values);
  }

  Tensors& tensors_;
  const Array& program_;
  int64_t position_ = 0;
  const int64_t batch_, beam_, scratch_width_;
  const Scratch scratch_;
  std::vector<RtfRows> results_;
};

RtfStatus run_fused_step(Context* context) {
  Tensors tensors(context);
  const Array& is_active = tensors.input("is_active", 1, kInt32, {kAny, kAny});
  const int64_t batch = is_active.shape[0], beam = is_active.shape[1];
  Decoder decoder(tensors, batch, beam);
  std::vector<RtfStepInstruction> instructions;
  while (!decoder.is_at_end()) instructions.push_back(decoder.next_instruction());
  tensors.check_outputs_complete();
  const RtfFusedStep args{
      .batch = batch,
      .beam = beam,
      .count = int64_t(instructions.size()),
      .is_active = static_cast<const int32_t*>(is_active.data),
      .instructions = instructions.data(),
  };
  return rtf_fused_step(&args);
}

const Op kFusedStep{
    .name = "ReturnnFusedStep",
    .title = "fused_step",
    .inputs = {},
    .outputs = {},
    .flags = {},
    .run = nullptr,
    .run_variadic = run_fused_step,
};
const Registration<kFusedStep> fused_step;

}  // namespace
}  // namespace rtf::tf
