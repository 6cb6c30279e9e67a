// Makes a TensorFlow op from a description of its tensors. Shape checks and allocation follow from that description,
// so an op's own glue only hands sizes and pointers to its kernel.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/cuda/api.h"
#include "tf/c_api.h"

namespace rtf::tf {

struct Argument {
  const char* name;
  DataType type;
  // Axes such as "T B 4H" or "T+L L+1": sums of terms, each a factor, a capital letter, or both. The inputs must agree
  // on each letter's size. In an input, only the first term of an axis may have a new letter. A first axis "*" stands
  // for any number of axes, which a kernel sees as one. An input "=K" is a scalar that gives the size K. An input
  // "#K" is a list of K tensors of any shapes. An output "?" is not allocated: the op sets it by itself.
  const char* layout;
  // For an output: an input of the same shape whose memory it takes over if no other op needs that.
  const char* overwrites = nullptr;
};

// An attribute that is a whole number. Unlike a scalar input, it adds no op to the graph.
struct IntAttribute {
  const char* name;
  char size = 0;  // the letter whose size it gives, if any
};

// One tensor of a list.
struct Buffer {
  float* data;
  int64_t size;
};

class Call;

struct Op {
  const char* name;
  const char* title;  // what errors call it: the name of the Python function
  std::vector<Argument> inputs, outputs;
  std::vector<const char*> flags;  // bool attributes
  RtfStatus (*run)(const Call&);
  bool gpu_only = false;
  std::vector<IntAttribute> int_attributes{};
  std::vector<const char*> float_attributes{};
  // In place of all the above, for an op that takes any tensors, and makes its `num_outputs` float outputs itself.
  RtfStatus (*run_variadic)(Context*) = nullptr;
};

// What an op needs to run on a GPU. The parts come from two other libraries; see native_ops/gpu/.
struct CudaKernel {
  const char* (*run)(const void* args, RtfCudaCall* call);
  void* (*stream_of)(Context*);
  bool (*allows_tf32)();
};

// An op with the values of its attributes.
struct Node {
  const Op& op;
  const CudaKernel* cuda;  // null on the CPU
  std::vector<unsigned char> flags;
  std::vector<int64_t> ints{};
  std::vector<float> floats{};
  std::vector<int64_t> counts{};          // of the tensors in each input
  mutable std::shared_ptr<void> state{};  // What the op keeps from run to run,
  mutable std::mutex mutex{};             // and the lock on that.
};

// One run of an op, with its inputs checked and its outputs allocated.
class Call {
 public:
  Call(const Node& node, Context* context);

  const Node& node() const { return node_; }
  Context* context() const { return context_; }
  int64_t size(char letter) const { return sizes_[letter - 'A']; }
  int64_t rows() const;  // the size of "*"
  bool flag(std::string_view name) const;
  int64_t int_attribute(std::string_view name) const;
  float float_attribute(std::string_view name) const;
  float* floats(std::string_view name) const { return static_cast<float*>(data(name)); }
  int32_t* ints(std::string_view name) const { return static_cast<int32_t*>(data(name)); }
  int64_t* longs(std::string_view name) const { return static_cast<int64_t*>(data(name)); }
  const std::vector<Buffer>& list(std::string_view name) const;

  // Runs `cpu_kernel`, or on a GPU its counterpart.
  template <typename Args>
  RtfStatus run(RtfStatus (*cpu_kernel)(const Args*), const Args& args) const {
    return node_.cuda ? run_on_gpu(&args) : cpu_kernel(&args);
  }

 private:
  RtfStatus run_on_gpu(const void* args) const;
  void* data(std::string_view name) const;
  void read_list(const Argument& input, int first, int count);
  void check_shape(const Argument& input, const std::vector<int64_t>& shape);
  std::vector<int64_t> shape_of(const Argument& argument) const;

  const Node& node_;
  Context* context_;
  DataType float_type_ = kFloat;
  std::array<int64_t, 26> sizes_;                         // by letter; -1 until an input has it
  std::optional<std::vector<int64_t>> leading_;           // the axes of "*"
  std::vector<std::pair<std::string_view, void*>> data_;  // by name; the context owns the memory
  std::vector<std::pair<std::string_view, std::vector<Buffer>>> lists_;
};

// An op, and how TensorFlow makes a Node of it for each kind of device.
struct Factories {
  const Op& op;
  CudaKernel& cuda;
  void* (*for_cpu)(Construction*);
  void* (*for_gpu)(Construction*);
};

void register_op(const Factories& factories);
void* create_node(const Op& op, const CudaKernel* cuda, Construction* construction);

// A global of this type registers `op` when the library loads.
template <const Op& op>
struct Registration {
  Registration() {
    static CudaKernel cuda;
    register_op({op, cuda, [](Construction* construction) { return create_node(op, nullptr, construction); },
                 [](Construction* construction) { return create_node(op, &cuda, construction); }});
  }
};

// Gives the op `name` a kernel on `device`, which is "GPU" except in tests. Once for each op; returns whether it
// worked.
extern "C" [[gnu::visibility("default")]] bool rtf_register_cuda_kernel(const char* name, const char* device,
                                                                        const CudaKernel* kernel);

}  // namespace rtf::tf
