// Runs a recurrent cell over time: in each step, a product of what the last step sent with fixed weights, and then the
// cell's pointwise part. The LSTM and its gradient are two such cells.
//
// A block owns one or two tiles of 8 units, for a group of sequences. In the persistent form, it keeps its weights in
// shared memory through all steps, and waits after each for the other blocks of its group. That cannot deadlock,
// because the launch is cooperative. In the step-wise form, the same kernel is launched once per step.
//
// A Cell has:
//   Format                   in which the factors are multiplied: float, Tf32, Half or BFloat16
//   kSent, kReceived         how many numbers a unit sends to the product, and how many it gets from it
//   args                     with frames, batch and units
//   weight(from, to, unit)   from sent number `from` (of kSent * units) to received number `to` of `unit`
//   load(step, b, unit)      what `advance` needs of the step's arrays; it runs while the other blocks finish
//   advance(step, b, unit, loaded, received, state, sent)   for steps 0..frames; in step 0, it receives zeros
#pragma once

#include <atomic>
#include <cstdio>
#include <type_traits>

#include "kernels/cuda/common.h"

namespace rtf::cuda {

constexpr int kTileRows = 16, kTileUnits = 8, kTileCells = kTileRows * kTileUnits;  // the shape of an mma's result
constexpr int kMaxTiles = kThreads / kTileCells, kWarps = kThreads / kWarpSize;
constexpr int kChunkWords = 4;      // A chunk of a row or column is one Words for each of 4 lanes.
constexpr int kCounterStride = 32;  // Each group's counter has a cache line to itself.

struct State {
  float h, c;
};

// How the work is dealt out: block i has column i % columns of group i / columns.
struct Plan {
  int tiles, columns;  // tiles in a column
  int rows, groups;    // sequences in a group
  bool persistent;
};

template <typename Cell>
struct Recurrence {
  Cell cell;
  Plan plan;
  int chunks;                // in a sequence's sent numbers, which are padded with zeros
  Words* weights;            // [columns * tiles, chunks, kReceived, 8 units, kChunkWords]
  Words* sent;               // [2, B, chunks, kChunkWords] for even and odd steps
  State* states;             // [B, H]
  unsigned* arrivals;        // [groups, kCounterStride]
  int first_step, end_step;  // of this launch
};

template <typename Format>
struct Numbers {
  static constexpr int kCount = sizeof(Words) / sizeof(Format);
  Format at[kCount];
};

template <typename Cell>
__global__ void pack_weights(Recurrence<Cell> job) {
  using Packed = Numbers<typename Cell::Format>;
  const int64_t index = global_thread(), units = job.cell.args.units;
  const int64_t tile = global_warp() / Cell::kReceived / job.chunks,
                chunk = global_warp() / Cell::kReceived % job.chunks;
  if (tile >= job.plan.columns * job.plan.tiles) return;
  const int to = global_warp() % Cell::kReceived, unit = tile * kTileUnits + lane() / kChunkWords;
  Packed packed;
  for (int i = 0; i < Packed::kCount; ++i) {
    const int from = (chunk * kChunkWords + lane() % kChunkWords) * Packed::kCount + i;
    packed.at[i] = unit < units && from < Cell::kSent * units ? job.cell.weight(from, to, unit) : 0.f;
  }
  job.weights[index] = bit_cast<Words>(packed);
}

template <typename Format>
__device__ float dot(const Words& a, const Words& b, float sum) {
  const auto x = bit_cast<Numbers<Format>>(a), y = bit_cast<Numbers<Format>>(b);
#pragma unroll
  for (int i = 0; i < Numbers<Format>::kCount; ++i) sum += float(x.at[i]) * float(y.at[i]);
  return sum;
}

// A warp multiplies one chunk of 16 rows with that chunk of N x 8 columns. Lane 4g + t brings Words t of rows g and
// g + 8, and its sums are laid out as for `mma`. The order within a chunk is free as long as both factors agree on it.
template <typename Format, int N>
__device__ void add_product(const Words& upper, const Words& lower, const Words* columns, float (&sums)[N][4]) {
  if constexpr (!std::is_same_v<Format, float>) {
    if (has_mma(Format{})) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const Words column = columns[n * kWarpSize + lane()];
        const uint32_t *a = upper.word, *b = lower.word, *w = column.word;
        mma(Format{}, sums[n], {a[0], b[0], a[1], b[1]}, {w[0], w[1]});
        mma(Format{}, sums[n], {a[2], b[2], a[3], b[3]}, {w[2], w[3]});
      }
      return;
    }
  }
#pragma unroll 1
  for (int turn = 0; turn < kChunkWords; ++turn) {
    const int other = lane() ^ turn;  // Each lane starts with its own Words, which spreads the loads over the banks.
    Words a, b;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.word[i] = shuffle(upper.word[i], other), b.word[i] = shuffle(lower.word[i], other);
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const int n = i / 2, side = i % 2;
      const Words column = columns[n * kWarpSize + (lane() % 4 * 2 + side) * kChunkWords + other % kChunkWords];
      sums[n][side] = dot<Format>(a, column, sums[n][side]);
      sums[n][2 + side] = dot<Format>(b, column, sums[n][2 + side]);
    }
  }
}

// Multiplies up to 16 `rows` with the block's weights. Each warp takes its share of the chunks, and writes its sums to
// `partial` [tiles, kReceived, kWarps, 16 rows, 8 units].
template <typename Cell>
__device__ void multiply(const Recurrence<Cell>& job, const Words* sent, int rows, const Words* weights,
                         float* partial) {
  constexpr int kAhead = std::is_same_v<typename Cell::Format, float> ? 2 : 4;  // chunks whose loads are under way
  const int warp = thread_index() / kWarpSize, row = lane() / kChunkWords, width = job.chunks * kChunkWords;
  float sums[kMaxTiles][Cell::kReceived][4] = {};
  for (int first = warp; first < job.chunks; first += kAhead * kWarps) {
    Words upper[kAhead], lower[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int chunk = first + i * kWarps, at = row * width + chunk * kChunkWords + lane() % kChunkWords;
      upper[i] = chunk < job.chunks && row < rows ? load_fresh(sent + at) : Words{};
      lower[i] = chunk < job.chunks && row + 8 < rows ? load_fresh(sent + at + 8 * width) : Words{};
    }
#pragma unroll
    for (int i = 0; i < kAhead * kMaxTiles; ++i) {
      const int ahead = i / kMaxTiles, tile = i % kMaxTiles, chunk = first + ahead * kWarps;
      if (chunk >= job.chunks || tile >= job.plan.tiles) continue;
      const Words* columns = weights + (tile * job.chunks + chunk) * Cell::kReceived * kWarpSize;
      add_product<typename Cell::Format>(upper[ahead], lower[ahead], columns, sums[tile]);
    }
  }
#pragma unroll
  for (int n = 0; n < kMaxTiles * Cell::kReceived; ++n) {
    const int tile = n / Cell::kReceived;
    if (tile >= job.plan.tiles) break;
    float* out = partial + (n * kWarps + warp) * kTileCells + 2 * lane();
#pragma unroll
    for (int i = 0; i < 4; ++i) out[i / 2 * kTileCells / 2 + i % 2] = sums[tile][n % Cell::kReceived][i];
  }
}

template <typename Cell>
__global__ void __launch_bounds__(kThreads, 1) run_steps(const Recurrence<Cell> job) {
  const Plan& plan = job.plan;
  const int batch = job.cell.args.batch, units = job.cell.args.units, width = job.chunks * kChunkWords;
  const int group = block_index() / plan.columns, column = block_index() % plan.columns;
  const int first_row = group * plan.rows, end_row = clamped(first_row + plan.rows, batch);
  const int tile = thread_index() / kTileCells, place = thread_index() % kTileCells;
  const int unit = (column * plan.tiles + tile) * kTileUnits + place % kTileUnits;
  unsigned* arrivals = job.arrivals + group * kCounterStride;

  float* partial = static_cast<float*>(shared_memory());
  const int weight_count = plan.tiles * job.chunks * Cell::kReceived * kWarpSize;
  const Words* weights = job.weights + int64_t(column) * weight_count;
  if (plan.persistent) {
    Words* held = reinterpret_cast<Words*>(partial + plan.tiles * Cell::kReceived * kWarps * kTileCells);
    for (int i = thread_index(); i < weight_count; i += kThreads) held[i] = weights[i];
    weights = held;  // Step 0 needs none of them, and ends with a barrier.
  }

  for (int step = job.first_step; step < job.end_step; ++step) {
    const Words* last_sent = job.sent + int64_t(1 - step % 2) * batch * width;
    Words* now_sent = job.sent + int64_t(step % 2) * batch * width;
    for (int row = first_row; row < end_row; row += kTileRows) {
      const int64_t b = row + place / kTileUnits;
      const bool mine = tile < plan.tiles && b < end_row && unit < units;
      const auto loaded = mine ? job.cell.load(step, b, unit) : typename Cell::Loaded{};
      State state = mine && step ? job.states[b * units + unit] : State{};
      if (step) {
        if (plan.persistent && row == first_row) {
          if (thread_index() == 0) wait_for(arrivals, unsigned(step) * plan.columns);
          sync_block();
        }
        multiply(job, last_sent + int64_t(row) * width, end_row - row, weights, partial);
        sync_block();
      }
      if (mine) {
        float received[Cell::kReceived] = {}, sent[Cell::kSent] = {};
        if (step) {
#pragma unroll
          for (int i = 0; i < Cell::kReceived * kWarps; ++i) {
            received[i / kWarps] += partial[(tile * Cell::kReceived * kWarps + i) * kTileCells + place];
          }
        }
        job.cell.advance(step, b, unit, loaded, received, state, sent);
        job.states[b * units + unit] = state;
        auto* out = reinterpret_cast<typename Cell::Format*>(now_sent + b * width);
#pragma unroll
        for (int i = 0; i < Cell::kSent; ++i) out[i * units + unit] = sent[i];
      }
      sync_block();
    }
    if (plan.persistent && thread_index() == 0) arrive(arrivals);
  }
}

// The persistent plan with the fewest sequences in a group, because a block reads all that its group sends. If no such
// plan fits on the card, the step-wise one.
inline Plan make_plan(int batch, int units, int64_t shared_bytes_per_tile, const Card& card, bool stepwise) {
  Plan best{1, int(ceil_div(units, kTileUnits)), kTileRows, int(ceil_div(batch, kTileRows)), false};
  for (int tiles = 1; tiles <= kMaxTiles && !stepwise; ++tiles) {
    const int columns = ceil_div(units, tiles * kTileUnits);
    if (columns > card.multiprocessors || tiles * shared_bytes_per_tile > card.shared_bytes) continue;
    const int rows = std::max<int>(ceil_div(batch, card.multiprocessors / columns), kTileRows / 2);
    if (!best.persistent || rows < best.rows) best = {tiles, columns, rows, int(ceil_div(batch, rows)), true};
  }
  return best;
}

// What a tile of a Cell with so many units takes.
template <typename Cell>
struct TileSizes {
  explicit TileSizes(int units)
      : chunks(ceil_div(Cell::kSent * units, Numbers<typename Cell::Format>::kCount * kChunkWords)),
        weights(int64_t(chunks) * Cell::kReceived * kWarpSize),
        bytes(kPartialBytes + weights * sizeof(Words)) {}

  static constexpr int kPartialBytes = Cell::kReceived * kWarps * kTileCells * sizeof(float);
  int chunks;
  int64_t weights, bytes;  // in Words; of shared memory in the persistent form
};

// The number of sequences has no say in this.
template <typename Cell>
bool is_persistent(int units, const Card& card) {
  return make_plan(1, units, TileSizes<Cell>(units).bytes, card, false).persistent;
}

inline void warn_of_stepwise_form(const char* cause) {
  static std::atomic<bool> has_warned;
  if (has_warned.exchange(true)) return;
  std::fprintf(stderr,
               "warning: %s, so the LSTM takes a launch for each frame, which is far slower. Take lstm out of "
               "RETURNN_TF_CUDA.\n",
               cause);
}

template <typename Cell>
void run_recurrence(Queue& queue, const Cell& cell, bool stepwise) {
  const int batch = cell.args.batch, units = cell.args.units, steps = cell.args.frames + 1;
  if (!batch || !units) return;
  const TileSizes<Cell> tile(units);
  const int chunks = tile.chunks;
  const Plan plan = make_plan(batch, units, tile.bytes, queue.card(), stepwise);
  const int64_t blocks = int64_t(plan.columns) * plan.groups, all_weights = plan.columns * plan.tiles * tile.weights;
  Recurrence<Cell> job{cell,
                       plan,
                       chunks,
                       queue.take<Words>(all_weights),
                       queue.take_zeros<Words>(int64_t(2) * batch * chunks * kChunkWords),
                       queue.take<State>(int64_t(batch) * units),
                       queue.take_zeros<unsigned>(plan.groups * kCounterStride),
                       0,
                       steps};
  queue.run(pack_weights<Cell>, thread_each(all_weights), job);
  // A card that is shared may refuse a launch that its properties allow.
  if (plan.persistent &&
      queue.try_to_run(run_steps<Cell>, {blocks, kThreads, int(plan.tiles * tile.bytes), true}, job)) {
    return;
  }
  if (!stepwise) {
    warn_of_stepwise_form(plan.persistent ? "the card has refused a cooperative launch"
                                          : "the weights do not fit the card's shared memory");
  }
  job.plan.persistent = false;
  for (job.first_step = 0; job.first_step < steps; ++job.first_step) {
    job.end_step = job.first_step + 1;
    queue.run(run_steps<Cell>, {blocks, kThreads, plan.tiles * tile.kPartialBytes}, job);
  }
}

}  // namespace rtf::cuda
