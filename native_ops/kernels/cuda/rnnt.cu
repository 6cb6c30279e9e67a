// The transducer loss, its gradient and the best path. A state is the number u of labels so far. A step is one arc: so
// node (t, u) is left in step t + u, or in step t if the topology is monotonic.
#include "kernels/cuda/lattice.h"
#include "kernels/cuda/softmax.h"

namespace rtf::cuda {
namespace {

enum Kind { kBlank, kRepeat, kLabel };

// The ABI's order of the kinds.
struct Occupancy {
  float blank, label, repeat;
};

// Node (t, u) of sequence b.
struct Node {
  int64_t index, b;
  int t, u;
};

struct Inputs : RtfRnntInputs {
  int blank;

  Inputs(Queue& queue, const RtfRnntInputs& in) : RtfRnntInputs(in), blank(checked_blank(queue, blank_index, classes)) {
    queue.require(monotonic || !label_repeats, "label_repeats needs monotonic");
  }

  int64_t nodes() const { return batch * frames * (max_labels + 1); }

  __device__ int length(int64_t b) const { return clamped(logit_lengths[b], frames); }
  __device__ int labels(int64_t b) const { return clamped(target_lengths[b], max_labels); }

  __device__ Node node(int64_t index) const {
    const int64_t frame = index / (max_labels + 1);
    return {index, frame / frames, int(frame % frames), int(index % (max_labels + 1))};
  }

  __device__ bool is_on_a_path(const Node& node) const {
    const int frames_left = length(node.b) - node.t, labels_left = labels(node.b) - node.u;
    return frames_left > 0 && labels_left >= 0 && (!monotonic || (node.u <= node.t && labels_left <= frames_left));
  }

  // The class of the arc that leaves state u, or -1 if there is none.
  __device__ int class_of(int kind, int64_t b, int u) const {
    if (kind == kBlank) return blank;
    if (kind == kLabel ? u >= labels(b) : !label_repeats || u == 0) return -1;
    return clamped(targets[b * max_labels + u - (kind == kRepeat)], classes - 1);
  }
};

// Each kernel uses the pointers that are not null.
struct Job {
  Inputs in;
  Tables tables;
  float* weights;  // [B, T, L + 1, 3] log probabilities of the arcs that leave each node
  float *loss = nullptr, *log_norm = nullptr, *occupancy = nullptr, *log_prob = nullptr;
  int32_t* path = nullptr;

  Job(Queue& queue, const RtfRnntInputs& inputs, int directions)
      : in(queue, inputs),
        tables(queue, in.batch, in.frames + (in.monotonic ? 0 : in.max_labels), in.max_labels + 1, directions,
               in.frames),
        weights(queue.take<float>(in.nodes() * kArcKinds)) {}
};

struct Lattice {
  static constexpr int kFinals = 1;
  const Job& job;
  int64_t b;
  int steps, states;

  __device__ Lattice(const Job& job, int64_t b)
      : job(job),
        b(b),
        steps(job.in.length(b) + (job.in.monotonic ? 0 : job.in.labels(b))),
        states(job.in.labels(b) + 1) {}

  static __device__ constexpr int jump(int kind) { return kind == kLabel; }

  __device__ Arcs arcs(int kind, int to) const {
    const int u = to - jump(kind), begin = job.in.monotonic ? 0 : u;
    const int64_t stride = (job.in.max_labels + 1) * kArcKinds;
    return {job.weights + b * job.in.frames * stride + u * kArcKinds + kind, stride, begin, begin + job.in.length(b)};
  }

  __device__ void finish(double total) const {
    if (job.loss) job.loss[b] = total == -kInfinity ? 0 : 0 - total;
    if (job.log_prob) job.log_prob[b] = total;
  }

  __device__ void emit(int step, int kind, int to) const {
    job.path[b * (job.in.frames + job.in.max_labels) + step] = job.in.class_of(kind, b, to - jump(kind));
  }
};

// A warp for each node: its normaliser and the weights of its arcs.
template <typename T>
__global__ void score_nodes(const Job job) {
  const Inputs& in = job.in;
  const Node node = in.node(global_warp());
  if (node.b >= in.batch) return;
  const T* logits = as<T>(in.logits) + node.index * in.classes;
  const bool real = in.is_on_a_path(node);
  const LogNorm norm = real && !in.logits_normalized ? log_norm(logits, in.classes) : LogNorm{};
  const int v = real && lane() < kArcKinds ? in.class_of(lane(), node.b, node.u) : -1;
  const float weight = v < 0 ? -kInfinity : norm.log_prob(logits[v]);
  // One bad arc spoils all of the node's, or it could go unnoticed in a dead end.
  const bool spoilt = warp_sum(weight != weight) > 0;
  if (lane() < kArcKinds) job.weights[node.index * kArcKinds + lane()] = spoilt ? NAN : weight;
  if (lane() == 0 && job.log_norm) as<LogNorm>(job.log_norm)[node.index] = norm;
}

// A thread for each node.
__global__ void write_occupancy(const Job job) {
  const Inputs& in = job.in;
  const Node node = in.node(global_thread());
  if (node.b >= in.batch) return;
  const auto share = [&](int kind) {
    if (!in.is_on_a_path(node) || job.tables.totals[node.b] == -kInfinity) return 0.f;
    if (in.class_of(kind, node.b, node.u) < 0) return 0.f;
    const int step = in.monotonic ? node.t : node.t + node.u;
    const float weight = job.weights[node.index * kArcKinds + kind];
    return job.tables.posterior(node.b, step, node.u, weight, step + 1, node.u + Lattice::jump(kind));
  };
  as<Occupancy>(job.occupancy)[node.index] = {share(kBlank), share(kLabel), share(kRepeat)};
}

// A thread for each entry of the paths.
__global__ void fill_with_blanks(const Job job) {
  if (global_thread() < job.in.batch * (job.in.frames + job.in.max_labels)) job.path[global_thread()] = job.in.blank;
}

struct GradientJob {
  Inputs in;
  const float *log_norm, *occupancy, *d_loss;
  float* d_logits;
};

// A warp for each node.
template <typename T>
__global__ void write_gradient(const GradientJob job) {
  const Inputs& in = job.in;
  const Node node = in.node(global_warp());
  if (node.b >= in.batch) return;
  T* d_logits = as<T>(job.d_logits) + node.index * in.classes;
  const Occupancy shares = as<Occupancy>(job.occupancy)[node.index];
  const float all = shares.blank + shares.label + shares.repeat, scale = job.d_loss[node.b];
  if (all == 0) return clear_row(in.classes, d_logits);
  const LogNorm norm = as<LogNorm>(job.log_norm)[node.index];
  const int label = in.class_of(kLabel, node.b, node.u), repeat = in.class_of(kRepeat, node.b, node.u);
  map_row(as<T>(in.logits) + node.index * in.classes, in.classes, d_logits, [&](int v, float logit) {
    float value = in.logits_normalized ? 0 : all * norm.prob(logit);
    if (v == in.blank) value -= shares.blank;
    if (v == label) value -= shares.label;
    if (v == repeat) value -= shares.repeat;
    return scale * value;
  });
}

void score(Queue& queue, const Job& job) {
  queue.with_float_type([&](auto type) { queue.run(score_nodes<decltype(type)>, warp_each(job.in.nodes()), job); });
}

}  // namespace
}  // namespace rtf::cuda

using namespace rtf::cuda;

const char* rtf_cuda_rnnt_loss(const RtfRnntLoss* args, RtfCudaCall* call) {
  Queue queue(call);
  Job job(queue, args->in, 2);
  job.loss = args->loss;
  job.log_norm = args->log_norm;
  job.occupancy = args->occupancy;
  score(queue, job);
  queue.run(sum_paths<Lattice, Job>, job.tables.grid(2), job);
  queue.run(write_occupancy, thread_each(job.in.nodes()), job);
  return queue.finish();
}

const char* rtf_cuda_rnnt_loss_grad(const RtfRnntLossGrad* args, RtfCudaCall* call) {
  Queue queue(call);
  const GradientJob job{{queue, args->in}, args->log_norm, args->occupancy, args->d_loss, args->d_logits};
  queue.with_float_type([&](auto type) { queue.run(write_gradient<decltype(type)>, warp_each(job.in.nodes()), job); });
  return queue.finish();
}

const char* rtf_cuda_rnnt_best_path(const RtfRnntBestPath* args, RtfCudaCall* call) {
  Queue queue(call);
  Job job(queue, args->in, 1);
  job.path = args->path;
  job.log_prob = args->log_prob;
  score(queue, job);
  queue.run(fill_with_blanks, thread_each(job.in.batch * (job.in.frames + job.in.max_labels)), job);
  queue.run(find_best_path<Lattice, Job>, job.tables.grid(1), job);
  return queue.finish();
}
