// A convolution over time with a filter that was packed once. No window is laid out: in consecutive frames, the
// windows are rows of a matrix that overlap.
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/windows.h"
#include "kernels/packed_conv_api.h"

namespace rtf::RTF_ISA {
namespace {

// Each stretch reads the whole filter, and its own frames should stay in the L2 cache meanwhile.
constexpr int64_t kStretchOutputs = 120;

// Consecutive outputs of the sequence b.
struct Stretch {
  int64_t b;
  Range outputs;
};

// They cover each sequence up to its last real output.
std::vector<Stretch> stretches_of(const RtfPackedConv& p) {
  std::vector<Stretch> stretches;
  for (int64_t b = 0; b < p.batch; ++b) {
    int64_t end = p.time.outputs;
    while (end > 0 && !is_real(p.rows, b * p.time.outputs + end - 1)) --end;
    for (int64_t i = 0, count = ceil_div(end, kStretchOutputs); i < count; ++i) {
      stretches.push_back({b, {end * i / count, end * (i + 1) / count}});
    }
  }
  return stretches;
}

// The frames that a stretch reads, with the channels of one group. They are those of x itself if it has them in one
// piece, and else a copy in `strip`, with zeros outside of the sequence.
const float* frames_of(const RtfPackedConv& p, Stretch stretch, int64_t group, std::vector<float>& strip) {
  const Axis axis(p.time, p.lengths ? p.lengths[stretch.b] : p.time.inputs);
  const int64_t first = axis.start(stretch.outputs.first), end = axis.start(stretch.outputs.end - 1) + axis.taps;
  const int64_t width = p.channels / p.groups;
  const float* x = p.x + stretch.b * p.time.inputs * p.channels + group * width;
  if (p.groups == 1 && first >= 0 && end <= axis.length) return x + first * width;
  strip.assign((end - first) * width, 0.f);
  for (int64_t frame = std::max<int64_t>(first, 0); frame < std::min(end, axis.length); ++frame) {
    std::copy_n(x + frame * p.channels, width, strip.data() + (frame - first) * width);
  }
  return strip.data();
}

void check(const RtfPackedConv& p, const PackedMatrix& w) {
  if (std::min({p.time.taps, p.time.stride, p.groups}) < 1) fail("taps, stride and groups must be positive");
  if (p.channels % p.groups || p.out_channels % p.groups) fail("the channels do not divide into ", p.groups, " groups");
  if (p.lengths) check_lengths("lengths", p.lengths, p.batch, p.time.inputs);
  w.check_shape("matrix", p.time.taps * p.channels / p.groups, p.out_channels);
}

}  // namespace

void packed_conv(const RtfPackedConv& p) {
  const PackedMatrix w(p.matrix, p.words);
  check(p, w);
  const RealRows rows(p.rows, p.out_channels);
  const std::vector<Stretch> stretches = stretches_of(p);
  const int threads = threads_for(w.cycles(rows.count()));
  const int64_t count = stretches.size(), width = p.out_channels / p.groups;
  // With few stretches, the threads share the columns of each.
  const int64_t parts = count * p.groups < 8 * threads ? threads : 1;
  prefer_huge_pages(p.y, p.rows.count * p.out_channels);
  parallel_for(p.groups * count * parts, threads, [&](int64_t task) {
    const int64_t group = task / parts / count;
    const Stretch stretch = stretches[task / parts % count];
    const Columns own = Columns::share(width, task % parts, parts);
    if (own.begin == own.end) return;
    std::vector<float> strip;
    const StridedRows<const float> windows{frames_of(p, stretch, group, strip), p.time.stride * p.channels / p.groups};
    float* y = p.y + (stretch.b * p.time.outputs + stretch.outputs.first) * p.out_channels;
    multiply(MatrixInput(windows, stretch.outputs.end - stretch.outputs.first, w), w, {.bias = p.bias},
             {y, p.out_channels}, {group * width + own.begin, group * width + own.end});
  });
  rows.fill_padding(p.y, p.out_channels);
}

}  // namespace rtf::RTF_ISA

RTF_EXPORT(packed_conv, RtfPackedConv)
