// The thread pool. TensorFlow's C API does not lend its own.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace rtf {

// How many threads are worth waking for work that takes one thread about `cycles`. At least 1.
int threads_for(double cycles);

// Runs task(0), ..., task(count - 1) on at most `threads` threads, and rethrows an exception of theirs.
// The caller takes tasks too and waits only for those that a worker has begun. So calls may overlap or nest,
// as when both directions of a BLSTM run at once, and none can starve or deadlock.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task);

// A phase of a step. Its parts run side by side, once the phase before it has ended.
struct Phase {
  int parts;
  std::function<void(int64_t step, int part)> run;
};

// Runs `count` steps, each of which needs the one before.
// Whichever thread finishes a phase's last part goes straight on, so the chain never waits for a thread to wake up.
// Threads without a part yield their core, and soon sleep.
// A thread prefers the same parts in each step, and takes them in the opposite order of the step before. So it begins
// with the data that is still in its cache.
void run_steps(int64_t count, const std::vector<Phase>& phases, int threads);

}  // namespace rtf
