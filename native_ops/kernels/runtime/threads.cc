#include "kernels/runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "kernels/search_api.h"

namespace rtf {
namespace {

constexpr double kCyclesPerThread = 1e5;  // Waking a thread takes about as long.

// Waking a core that has gone idle can take longer than a step of a search takes for a product.
constexpr std::chrono::microseconds kPatience{300};
// Most waits between the products of a step are shorter. On a busy machine, yielding loses the core for milliseconds.
constexpr std::chrono::microseconds kSpin{30};

std::atomic<int> thread_setting{0}, thread_sharers{0};

int default_threads() {
  for (const char* variable : {"TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"}) {
    const char* setting = std::getenv(variable);
    if (setting && std::atoi(setting) > 0) return std::atoi(setting);
  }
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

int max_threads() {
  static const int fallback = default_threads();
  const int setting = thread_setting;
  const int all = setting > 0 ? setting : fallback, sharers = std::max<int>(thread_sharers, 1);
  return (all + sharers - 1) / sharers;
}

// Vanishing gradients become denormal, which x86 handles very slowly. TensorFlow's own threads flush them too.
struct FlushDenormals {
#ifdef __x86_64__
  const unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#endif
};

// Waits awake for a moment, but gives the core to any thread that has work. The caller goes to sleep if that fails.
template <typename Condition>
void linger_until(Condition holds) {
  const auto start = std::chrono::steady_clock::now();
  while (!holds()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited >= kPatience) return;
    if (waited >= kSpin) std::this_thread::yield();
  }
}

struct Job {
  const int64_t count;
  const std::function<void(int64_t)>& task;
  int vacancies;  // How many more workers may join. This and `workers` change only under the pool's mutex.
  std::atomic<int> workers{0};
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
  std::condition_variable workers_left{};

  void take_tasks() {
    [[maybe_unused]] const FlushDenormals flush;
    try {
      for (int64_t index; !failed && (index = next++) < count;) task(index);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  void run(Job& job) {
    const int wanted = job.vacancies;
    std::unique_lock lock(mutex_);
    grow(wanted);
    open_jobs_.push_back(&job);
    ++jobs_opened_;
    lock.unlock();
    for (int i = 0; i < wanted; ++i) job_opened_.notify_one();
    job.take_tasks();
    lock.lock();
    open_jobs_.remove(&job);
    lock.unlock();
    linger_until([&] { return job.workers == 0; });
    lock.lock();
    job.workers_left.wait(lock, [&] { return job.workers == 0; });
  }

 private:
  void grow(int size) {
    try {
      for (; size_ < size; ++size_) std::thread([this] { work(); }).detach();
    } catch (const std::system_error&) {
      // The system grants no more threads, so the callers do more of the work.
    }
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      if (open_jobs_.empty()) {
        const int64_t seen = jobs_opened_;
        lock.unlock();
        linger_until([&] { return jobs_opened_ != seen; });
        lock.lock();
      }
      job_opened_.wait(lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      if (--job.vacancies == 0) open_jobs_.pop_front();
      ++job.workers;
      lock.unlock();
      job.take_tasks();
      lock.lock();
      if (--job.workers == 0) job.workers_left.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::list<Job*> open_jobs_;
  std::atomic<int64_t> jobs_opened_{0};
  int size_ = 0;
};

// The phases of all steps are numbered through, as stages. Only a thread that goes to sleep takes a lock: waking one
// that has met a locked mutex can take longer than a step.
class Chain {
 public:
  Chain(int64_t steps, const std::vector<Phase>& phases, int threads)
      : phases_(phases), stages_(steps * phases.size()), threads_(threads), claims_(most_parts(phases)) {}

  // Thread 0 stays to the end. The others only help.
  void take_parts(int thread) {
    const Member member;
    try {
      if (thread == 0) begin_stage(0);
      for (int64_t stage = -1; (stage = await_stage_after(stage)) < stages_;) {
        // With more threads than cores, one would lose its core in the middle of a part and hold up the others.
        if (thread > 0 && Member::count > max_threads()) return;
        run_free_parts(stage, thread);
      }
    } catch (...) {
      publish(stages_);  // The failed part never counts as done, so no stage can follow.
      throw;
    }
  }

 private:
  // Counts the threads in all chains.
  struct Member {
    static inline std::atomic<int> count{0};
    Member() { ++count; }
    ~Member() { --count; }
  };

  // The last stage in which a thread took this part.
  struct alignas(64) Claim {
    std::atomic<int64_t> stage{-1};

    bool take(int64_t wanted) {
      int64_t last = stage;
      return last < wanted && stage.compare_exchange_strong(last, wanted);
    }
  };

  static int most_parts(const std::vector<Phase>& phases) {
    int most = 0;
    for (const Phase& phase : phases) most = std::max(most, phase.parts);
    return most;
  }

  const Phase& phase_of(int64_t stage) const { return phases_[stage % phases_.size()]; }
  int64_t step_of(int64_t stage) const { return stage / phases_.size(); }

  // First the thread's own parts. Then those that others have not begun, from the end that they reach last.
  void run_free_parts(int64_t stage, int thread) {
    const Phase& phase = phase_of(stage);
    const int64_t step = step_of(stage);
    for (const bool own : {true, false}) {
      const bool ascending = own == (step % 2 == 0);
      for (int i = 0; i < phase.parts; ++i) {
        const int part = ascending ? i : phase.parts - 1 - i;
        if ((part % threads_ == thread) != own || !claims_[part].take(stage)) continue;
        phase.run(step, part);
        if (++parts_done_ == phase.parts) return begin_stage(stage + 1);
      }
    }
  }

  // The other threads need not hear of a phase that has only one part.
  void begin_stage(int64_t stage) {
    for (; stage < stages_ && phase_of(stage).parts == 1; ++stage) phase_of(stage).run(step_of(stage), 0);
    parts_done_ = 0;
    publish(stage);
  }

  void publish(int64_t stage) {
    stage_ = stage;
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    stage_begun_.notify_all();
  }

  int64_t await_stage_after(int64_t stage) {
    const auto has_begun = [&] { return stage_ > stage; };
    if (!has_begun()) linger_until(has_begun);
    if (!has_begun()) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      stage_begun_.wait(lock, has_begun);
      --sleepers_;
    }
    return stage_;
  }

  const std::vector<Phase>& phases_;
  const int64_t stages_;
  const int threads_;
  std::vector<Claim> claims_;
  std::atomic<int64_t> stage_{-1};
  std::atomic<int> parts_done_{0}, sleepers_{0};
  std::mutex mutex_;
  std::condition_variable stage_begun_;
};

}  // namespace

int threads_for(double cycles) { return std::clamp<double>(cycles / kCyclesPerThread, 1, max_threads()); }

void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  static Pool& pool = *new Pool;  // Never destroyed: its workers sleep on it until the process ends.
  Job job{count, task, int(std::min<int64_t>(count, threads)) - 1};
  job.vacancies > 0 ? pool.run(job) : job.take_tasks();
  if (job.error) std::rethrow_exception(job.error);
}

void run_steps(int64_t count, const std::vector<Phase>& phases, int threads) {
  Chain chain(count, phases, threads);
  parallel_for(threads, threads, [&](int64_t thread) { chain.take_parts(thread); });
}

}  // namespace rtf

void rtf_set_num_threads(int count) { rtf::thread_setting = count; }

void rtf_add_thread_sharers(int count) { rtf::thread_sharers += count; }
