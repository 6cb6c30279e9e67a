// Devices of type "GPU" that compute on the CPU, and write down what a card would have been asked to do.
//
// TensorFlow places, optimizes and partitions a graph for them as for a card, and makes the real GPU kernels, which say
// where their inputs and outputs live. Only when a kernel is to run does the CPU kernel of the same op step in.
#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>

#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/public/session_options.h"
#include "tensorflow/core/public/version.h"

namespace tensorflow {
namespace {

// One line for each kernel and each copy: its kind, its op or type, its name, and its size in bytes.
class Journal {
 public:
  void Add(const char* kind, const std::string& what, absl::string_view name, size_t bytes) {
    std::lock_guard<std::mutex> lock(mutex_);
    open_ += kind + ('\t' + what) + '\t' + std::string(name) + '\t' + std::to_string(bytes) + '\n';
  }

  const char* Take() {
    std::lock_guard<std::mutex> lock(mutex_);
    taken_.swap(open_);
    open_.clear();
    return taken_.c_str();
  }

 private:
  std::mutex mutex_;
  std::string open_, taken_;
};

Journal& journal = *new Journal;

absl::Status Move(const char* kind, absl::string_view name, const Tensor& from, Tensor* to) {
  if (!DataTypeCanUseMemcpy(from.dtype())) return absl::InternalError("a card cannot hold " + from.DebugString());
  journal.Add(kind, DataTypeString(from.dtype()), name, from.TotalBytes());
  if (from.TotalBytes()) std::copy_n(static_cast<char*>(from.data()), from.TotalBytes(), static_cast<char*>(to->data()));
  return absl::OkStatus();
}

class Bus : public DeviceContext {
 public:
  void CopyCPUTensorToDevice(const Tensor* from, Device*, Tensor* to, StatusCallback done, bool) const override {
    done(Move("upload", "", *from, to));
  }
  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view edge, Device*, Tensor* to,
                             StatusCallback done) override {
    done(Move("read-back", edge, *from, to));
  }
  void CopyTensorInSameDevice(const Tensor* from, Device*, Tensor* to, StatusCallback done) const override {
    done(Move("copy", "", *from, to));
  }
};

// Whether the GPU kernel only passes tensors on or calls functions. Such a kernel needs no card, and must run itself.
bool IsPlumbing(const std::string& op) {
  static const std::string names =
      " Const HostConst VarHandleOp Identity IdentityN NoOp FakeParam RemoteCall Enter Exit Merge Switch NextIteration"
      " LoopCond ControlTrigger If StatelessIf Case StatelessCase While StatelessWhile PartitionedCall"
      " StatefulPartitionedCall _Arg _Retval _DeviceArg _DeviceRetval _Send _Recv _HostSend _HostRecv _SwitchN"
      " _EagerConst _VarHandlesOp IteratorGetNext IteratorGetNextAsOptional ";
  return names.find(' ' + op + ' ') != std::string::npos;
}

class MockGpu : public LocalDevice {
 public:
  MockGpu(const SessionOptions& options, const std::string& name)
      : LocalDevice(options, BuildDeviceAttributes(name, DEVICE_GPU, Bytes(int64_t{8} << 30), {}, "a mock")) {
    info_.default_context = new Bus;
    set_tensorflow_accelerator_device_info(&info_);
  }

  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    OpKernel* runner = RunnerOf(kernel, context);
    if (!runner) return;
    runner->Compute(context);
    // A CPU kernel checks indices, and a GPU kernel does not. So nothing may rely on such an error.
    if (!context->status().ok() && runner != kernel && kernel->type_string() != "Assert") {
      journal.Add("failure", kernel->type_string(), kernel->name(), 0);
    }
  }

  void ComputeAsync(AsyncOpKernel* kernel, OpKernelContext* context, AsyncOpKernel::DoneCallback done) override {
    OpKernel* runner = RunnerOf(kernel, context);
    if (runner && runner->AsAsync()) return runner->AsAsync()->ComputeAsync(context, done);
    if (runner) runner->Compute(context);
    done();
  }

  absl::Status MakeTensorFromProto(const TensorProto& proto, AllocatorAttributes, Tensor* tensor) override {
    return tensor->FromProto(proto) ? absl::OkStatus() : absl::InvalidArgumentError("cannot parse a tensor");
  }

  absl::Status TryGetDeviceContext(DeviceContext** context) override {
    (*context = info_.default_context)->Ref();
    return absl::OkStatus();
  }

  void CopyTensorInSameDevice(const Tensor* from, Tensor* to, const DeviceContext*, StatusCallback done) override {
    done(Move("copy", "", *from, to));
  }

  Allocator* GetAllocator(AllocatorAttributes) override { return cpu_allocator(); }
  absl::Status Sync() override { return absl::OkStatus(); }

 private:
  // The kernel that does the work of `kernel`, or null if there is none.
  OpKernel* RunnerOf(OpKernel* kernel, OpKernelContext* context) {
    if (IsPlumbing(kernel->type_string())) return kernel;
    journal.Add("kernel", kernel->type_string(), kernel->name(), 0);
    std::lock_guard<std::mutex> lock(mutex_);
    OpKernel*& stand_in = stand_ins_[kernel->def().SerializeAsString()];
    if (!stand_in) {
      absl::Status status;
      stand_in = CreateOpKernel(DEVICE_CPU, this, cpu_allocator(), kernel->def(), TF_GRAPH_DEF_VERSION, &status).release();
      if (!status.ok()) context->SetStatus(absl::UnimplementedError("the mock cannot run " + kernel->type_string()));
    }
    return stand_in;
  }

  AcceleratorDeviceInfo info_;
  std::mutex mutex_;
  std::unordered_map<std::string, OpKernel*> stand_ins_;
};

class MockGpus : public DeviceFactory {
 public:
  explicit MockGpus(int count) : count_(count) {}

  absl::Status ListPhysicalDevices(std::vector<std::string>* names) override {
    for (int index = 0; index < count_; ++index) names->push_back("/physical_device:GPU:" + std::to_string(index));
    return absl::OkStatus();
  }

  absl::Status CreateDevices(const SessionOptions& options, const std::string& task,
                             std::vector<std::unique_ptr<Device>>* devices) override {
    int count = count_;
    for (const auto& limit : options.config.device_count()) {
      if (limit.first == "GPU") count = std::min(count, limit.second);
    }
    for (int index = 0; index < count; ++index) {
      devices->emplace_back(new MockGpu(options, task + "/device:GPU:" + std::to_string(index)));
    }
    return absl::OkStatus();
  }

 private:
  int count_;
};

}  // namespace

// It outranks CUDA's factory. As a pluggable device it has no CUDA copy between cards: those go through the host.
extern "C" void install_mock_gpus(int count) {
  DeviceFactory::Register(DEVICE_GPU, std::make_unique<MockGpus>(count), 1000, /*is_pluggable_device=*/true);
}

extern "C" const char* take_journal() { return journal.Take(); }

}  // namespace tensorflow
