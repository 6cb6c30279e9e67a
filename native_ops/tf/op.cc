#include "tf/op.h"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>

#ifndef __APPLE__
#include <dlfcn.h>
#include <link.h>
#endif

#include "kernels/runtime/errors.h"

namespace rtf::tf {
namespace {

using OwnedStatus = std::unique_ptr<Status, void (*)(Status*)>;
using OwnedTensor = std::unique_ptr<Tensor, void (*)(Tensor*)>;

OwnedStatus new_status() { return {api()->NewStatus(), api()->DeleteStatus}; }
bool failed(const OwnedStatus& status) { return api()->GetCode(status.get()) != kOk; }

struct Term {
  int64_t factor = 1;
  char letter = 0;
};
using Axis = std::vector<Term>;

// Without a leading "*".
std::vector<Axis> parse(std::string_view layout) {
  if (layout.substr(0, 1) == "=") return {};
  if (layout.substr(0, 1) == "*") layout.remove_prefix(std::min<size_t>(2, layout.size()));
  std::vector<Axis> axes(!layout.empty(), Axis(1));
  for (const char c : layout) {
    if (c == ' ') axes.emplace_back(1);
    if (c == '+') axes.back().emplace_back();
    if (std::isdigit(c)) axes.back().back().factor = c - '0';
    if (std::isupper(c)) axes.back().back().letter = c;
  }
  return axes;
}

std::string show(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// An empty tensor can have axes of any length. TensorFlow aborts on a shape whose product overflows.
void check_not_huge(const char* name, const std::vector<int64_t>& shape) {
  double product = 1;
  for (const int64_t size : shape) product *= std::max<int64_t>(size, 1);
  if (product > 1e12) fail(name, " has shape ", show(shape), ", which is too large");
}

void compute(void* state, Context* context) {
  const Node& node = *static_cast<Node*>(state);
  RtfStatus ran = RTF_OK;
  const RtfStatus prepared =
      guarded([&] { ran = node.op.run ? node.op.run(Call(node, context)) : node.op.run_variadic(context); });
  if (prepared == RTF_OK && ran == RTF_OK) return;
  const bool invalid = prepared == RTF_INVALID_ARGUMENT || ran == RTF_INVALID_ARGUMENT;
  const std::string message = std::string(node.op.title) + ": " + rtf_last_error();
  const OwnedStatus status = new_status();
  api()->SetStatus(status.get(), invalid ? kInvalidArgument : kResourceExhausted, message.c_str());
  api()->OpKernelContext_Failure(context, status.get());
}

bool is_list(const Argument& argument) { return argument.layout[0] == '#'; }

// The attribute that holds the length of a list.
std::string count_name(const Argument& list) { return std::string("num_") + list.name; }

std::string declaration(const Argument& argument) {
  const char* type = argument.type == kAnyFloat   ? "T"
                     : argument.type == kFloat    ? "float"
                     : argument.type == kInt64    ? "int64"
                     : argument.type == kVariable ? "resource"
                                                  : "int32";
  return std::string(argument.name) + ": " + (is_list(argument) ? count_name(argument) + " * " : "") + type;
}

// TensorFlow calls this before a variable is changed whose old value some other op still reads.
void copy_variable(Context*, Tensor* from, Tensor* to) {
  std::memcpy(api()->TensorData(to), api()->TensorData(from), api()->TensorByteSize(from));
  api()->DeleteTensor(from);
  api()->DeleteTensor(to);
}

bool takes_any_float(const Op& op) {
  return std::any_of(op.inputs.begin(), op.inputs.end(), [](const Argument& input) { return input.type == kAnyFloat; });
}

KernelBuilder* new_kernel(const Op& op, const char* device, void* (*create)(Construction*)) {
  return api()->NewKernelBuilder(op.name, device, create, compute, [](void* node) { delete static_cast<Node*>(node); });
}

std::vector<Factories>& registered_ops() {
  static std::vector<Factories> all;
  return all;
}

}  // namespace

Call::Call(const Node& node, Context* context) : node_(node), context_(context) {
  const Op& op = node.op;
  const OwnedStatus status = new_status();
  sizes_.fill(-1);
  for (size_t index = 0; index < op.int_attributes.size(); ++index) {
    const auto [name, letter] = op.int_attributes[index];
    if (letter && node.ints[index] < 0) fail(name, " is ", node.ints[index], ", but must not be negative");
    if (letter) sizes_[letter - 'A'] = node.ints[index];
  }
  const auto position = [&](size_t input) { return std::accumulate(&node.counts[0], &node.counts[0] + input, 0); };
  // Each handle is dropped at once: TensorFlow lets an output take over an input only if nothing else refers to it.
  for (size_t index = 0; index < op.inputs.size(); ++index) {
    if (is_list(op.inputs[index])) {
      read_list(op.inputs[index], position(index), node.counts[index]);
      continue;
    }
    Tensor* handle = nullptr;
    api()->GetInput(context, position(index), &handle, status.get());
    if (failed(status)) fail(api()->Message(status.get()));
    const OwnedTensor tensor(handle, api()->DeleteTensor);
    std::vector<int64_t> shape(api()->NumDims(handle));
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = api()->Dim(handle, axis);
    check_shape(op.inputs[index], shape);
    if (op.inputs[index].type == kAnyFloat) float_type_ = api()->TensorType(handle);
    data_.emplace_back(op.inputs[index].name, api()->TensorData(handle));
    if (const Argument& input = op.inputs[index]; input.layout[0] == '=') {
      if (*ints(input.name) < 0) fail(input.name, " is ", *ints(input.name), ", but must not be negative");
      sizes_[input.layout[1] - 'A'] = *ints(input.name);
    }
  }
  for (size_t index = 0; index < op.outputs.size(); ++index) {
    const Argument& output = op.outputs[index];
    if (output.layout[0] == '?') continue;
    const std::vector<int64_t> shape = shape_of(output);
    std::vector<int> donors;
    for (size_t input = 0; output.overwrites && input < op.inputs.size(); ++input) {
      if (op.inputs[input].name == std::string_view(output.overwrites)) donors.push_back(position(input));
    }
    const OwnedTensor tensor(api()->ForwardInputOrAllocateOutput(context, donors.data(), donors.size(), index,
                                                                 shape.data(), shape.size(), nullptr, status.get()),
                             api()->DeleteTensor);
    if (failed(status)) throw std::runtime_error(api()->Message(status.get()));
    data_.emplace_back(output.name, api()->TensorData(tensor.get()));
  }
}

void Call::read_list(const Argument& input, int first, int count) {
  int64_t& size = sizes_[input.layout[1] - 'A'];
  if (size >= 0 && size != count) fail(input.name, " has ", count, " tensors, but must have ", size);
  size = count;
  std::vector<Buffer>& buffers = lists_.emplace_back(input.name, std::vector<Buffer>()).second;
  const OwnedStatus status = new_status();
  for (int index = first; index < first + count; ++index) {
    Tensor* handle = nullptr;
    if (input.type != kVariable) {
      api()->GetInput(context_, index, &handle, status.get());
    } else if (api()->GetInputTensorFromVariable) {
      api()->GetInputTensorFromVariable(context_, index, true, false, false, copy_variable, &handle, status.get());
    }
    if (!handle) fail("cannot read ", input.name, "[", index - first, "]. ", api()->Message(status.get()));
    const OwnedTensor tensor(handle, api()->DeleteTensor);
    if (api()->TensorType(handle) != kFloat) fail(input.name, "[", index - first, "] is not float32");
    buffers.push_back({static_cast<float*>(api()->TensorData(handle)), int64_t(api()->TensorByteSize(handle) / 4)});
  }
}

const std::vector<Buffer>& Call::list(std::string_view name) const {
  for (const auto& [known, buffers] : lists_) {
    if (known == name) return buffers;
  }
  fail("the op has no list ", name);
}

int64_t Call::int_attribute(std::string_view name) const {
  const auto& all = node_.op.int_attributes;
  const auto is_named = [name](const IntAttribute& each) { return each.name == name; };
  return node_.ints.at(std::find_if(all.begin(), all.end(), is_named) - all.begin());
}

float Call::float_attribute(std::string_view name) const {
  const auto& names = node_.op.float_attributes;
  return node_.floats.at(std::find(names.begin(), names.end(), name) - names.begin());
}

int64_t Call::rows() const {
  return std::accumulate(leading_->begin(), leading_->end(), int64_t(1), std::multiplies<>());
}

bool Call::flag(std::string_view name) const {
  const auto& names = node_.op.flags;
  return node_.flags.at(std::find(names.begin(), names.end(), name) - names.begin());
}

RtfStatus Call::run_on_gpu(const void* args) const {
  const CudaKernel& kernel = *node_.cuda;
  RtfCudaCall call{};
  call.stream = kernel.stream_of(context_);
  call.float_type = float_type_ == kHalf ? RTF_FLOAT16 : float_type_ == kBFloat16 ? RTF_BFLOAT16 : RTF_FLOAT32;
  call.allow_tf32 = kernel.allows_tf32();
  if (const char* error = kernel.run(args, &call)) fail("CUDA: ", error);
  // TensorFlow may hand the workspace out again at once, but only to work that comes later on the same stream.
  const OwnedStatus status = new_status();
  const int64_t bytes = call.workspace_bytes;
  AllocatorAttributes on_device;
  const OwnedTensor workspace(api()->AllocateTemp(context_, kUint8, &bytes, 1, &on_device, status.get()),
                              api()->DeleteTensor);
  if (failed(status)) throw std::runtime_error(api()->Message(status.get()));
  call.workspace = api()->TensorData(workspace.get());
  if (const char* error = kernel.run(args, &call)) fail("CUDA: ", error);
  return RTF_OK;
}

void* Call::data(std::string_view name) const {
  for (const auto& [known, pointer] : data_) {
    if (known == name) return pointer;
  }
  fail("the op has no tensor ", name);
}

void Call::check_shape(const Argument& input, const std::vector<int64_t>& shape) {
  check_not_huge(input.name, shape);
  const std::vector<Axis> axes = parse(input.layout);
  const bool is_open = input.layout[0] == '*';
  if (is_open ? shape.size() < axes.size() : shape.size() != axes.size()) {
    fail(input.name, " has shape ", show(shape), ", but must be [", input.layout, "]");
  }
  const auto named = shape.end() - axes.size();
  if (is_open && !leading_) leading_.emplace(shape.begin(), named);
  for (size_t index = 0; index < axes.size(); ++index) {
    const auto [factor, letter] = axes[index].front();
    const int64_t offset = axes[index].size() > 1 ? axes[index].back().factor : 0;
    if (letter && size(letter) < 0) sizes_[letter - 'A'] = std::max<int64_t>(named[index] - offset, 0) / factor;
  }
  if (shape != shape_of(input)) {
    fail(input.name, " has shape ", show(shape), ", but must be [", input.layout, "] = ", show(shape_of(input)));
  }
}

std::vector<int64_t> Call::shape_of(const Argument& argument) const {
  std::vector<int64_t> shape = argument.layout[0] == '*' ? *leading_ : std::vector<int64_t>();
  for (const Axis& axis : parse(argument.layout)) {
    shape.push_back(0);
    for (const auto [factor, letter] : axis) shape.back() += letter ? factor * size(letter) : factor;
  }
  check_not_huge(argument.name, shape);
  return shape;
}

void* create_node(const Op& op, const CudaKernel* cuda, Construction* construction) {
  Node* node = new Node{op, cuda, std::vector<unsigned char>(op.flags.size())};
  const OwnedStatus status = new_status();
  const auto read = [&](auto getter, const char* name, auto& value) {
    getter(construction, name, &value, status.get());
    if (failed(status)) api()->OpKernelConstruction_Failure(construction, status.get());
  };
  for (size_t index = 0; index < op.flags.size(); ++index) {
    read(api()->OpKernelConstruction_GetAttrBool, op.flags[index], node->flags[index]);
  }
  for (const IntAttribute& each : op.int_attributes) {
    read(api()->OpKernelConstruction_GetAttrInt64, each.name, node->ints.emplace_back());
  }
  for (const char* name : op.float_attributes) {
    read(api()->OpKernelConstruction_GetAttrFloat, name, node->floats.emplace_back());
  }
  for (const Argument& input : op.inputs) {
    int64_t& count = node->counts.emplace_back(1);
    if (is_list(input)) read(api()->OpKernelConstruction_GetAttrInt64, count_name(input).c_str(), count);
  }
  return node;
}

extern "C" __attribute__((visibility("default"))) bool rtf_has_registered(const char* name) {
  const auto is_named = [name](const Factories& each) { return each.op.name == std::string_view(name); };
  return std::any_of(registered_ops().begin(), registered_ops().end(), is_named);
}

using HasRegistered = bool (*)(const char* name);

// That function of each loaded library that is built from this file, as users' own ops are too.
static std::vector<HasRegistered> find_libraries() {
  std::vector<HasRegistered> found;
#ifndef __APPLE__
  std::vector<std::string> paths;
  const auto add_path = [](dl_phdr_info* info, size_t, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(info->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add_path, &paths);
  for (const std::string& path : paths) {
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!library) continue;
    void* function = dlsym(library, "rtf_has_registered");
    if (function) found.push_back(reinterpret_cast<HasRegistered>(function));
    dlclose(library);
  }
#endif
  return found;
}

// Job managers hand RASR this library under several names, and TensorFlow refuses to run a kernel that it has twice.
static bool another_copy_has_registered(const char* name) {
  static const std::vector<HasRegistered> libraries = find_libraries();
  return std::any_of(libraries.begin(), libraries.end(), [name](HasRegistered ask) { return ask(name); });
}

void register_op(const Factories& factories) {
  if (!api() || another_copy_has_registered(factories.op.name)) return;
  registered_ops().push_back(factories);
  const Op& op = factories.op;
  OpBuilder* builder = api()->NewOpDefinitionBuilder(op.name);
  for (const Argument& input : op.inputs) api()->OpDefinitionBuilderAddInput(builder, declaration(input).c_str());
  for (const Argument& output : op.outputs) api()->OpDefinitionBuilderAddOutput(builder, declaration(output).c_str());
  const auto add_attribute = [&](const std::string& name, const char* type) {
    api()->OpDefinitionBuilderAddAttr(builder, (name + ": " + type).c_str());
  };
  for (const char* flag : op.flags) add_attribute(flag, "bool");
  for (const IntAttribute& each : op.int_attributes) add_attribute(each.name, "int");
  for (const char* name : op.float_attributes) add_attribute(name, "float");
  for (const Argument& input : op.inputs) {
    if (is_list(input)) add_attribute(count_name(input), "int >= 0");
  }
  if (op.run_variadic) {
    api()->OpDefinitionBuilderAddInput(builder, "inputs: types");
    api()->OpDefinitionBuilderAddOutput(builder, "outputs: num_outputs * float");
    add_attribute("types", "list(type)");
    add_attribute("num_outputs", "int >= 1");
  }
  if (takes_any_float(op)) api()->OpDefinitionBuilderAddAttr(builder, "T: {float, half, bfloat16} = DT_FLOAT");
  // The C API cannot compute with sizes, so the Python wrappers set the static shapes.
  api()->OpDefinitionBuilderSetShapeInferenceFunction(builder, api()->ShapeInferenceContextSetUnknownShape);
  const OwnedStatus status = new_status();
  api()->RegisterOpDefinition(builder, status.get());
  if (!failed(status) && !op.gpu_only) {
    KernelBuilder* kernel = new_kernel(op, "CPU", factories.for_cpu);
    if (takes_any_float(op)) api()->KernelBuilder_TypeConstraint(kernel, "T", kFloat, status.get());
    api()->RegisterKernelBuilder(op.name, kernel, status.get());
  }
  if (failed(status)) std::fprintf(stderr, "cannot register the op %s: %s\n", op.name, api()->Message(status.get()));
}

bool rtf_register_cuda_kernel(const char* name, const char* device, const CudaKernel* cuda) {
  for (const Factories& factories : registered_ops()) {
    if (factories.op.name != std::string_view(name)) continue;
    factories.cuda = *cuda;
    KernelBuilder* kernel = new_kernel(factories.op, device, factories.for_gpu);
    for (const Argument& input : factories.op.inputs) {
      if (!*input.layout) api()->KernelBuilder_HostMemory(kernel, input.name);  // A scalar is passed by value.
    }
    api()->KernelBuilder_Priority(kernel, 1);  // above the CPU kernel, where both can serve
    const OwnedStatus status = new_status();
    api()->RegisterKernelBuilder(name, kernel, status.get());
    return !failed(status);
  }
  return false;
}

}  // namespace rtf::tf
