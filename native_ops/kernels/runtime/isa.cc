#include "kernels/runtime/isa.h"

#include <atomic>
#include <cstdlib>
#include <string>
#include <vector>

namespace rtf {
namespace {

// The names of the sets that can run here, indexed by Isa. The last is the best.
std::vector<const char*> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {"plain"};
  // A virtual machine may hide any one of these.
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512bw")) {
    return {"plain", "avx2"};
  }
  return {"plain", "avx2", "avx512"};
#elif defined(__aarch64__)
  return {"neon"};
#else
  return {"plain"};
#endif
}

const std::vector<const char*> supported = detect();
std::atomic<int> chosen{-1};

int find(const char* setting, const std::string& name) {
  std::string choices;
  for (size_t index = 0; index < supported.size(); ++index) {
    if (name == supported[index]) return index;
    choices += std::string(index ? ", " : "") + supported[index];
  }
  fail(setting, " is '", name, "', but this machine runs only: ", choices);
}

}  // namespace

Isa current_isa() {
  if (chosen < 0) {
    const char* forced = std::getenv("RETURNN_TF_ISA");
    chosen = forced && *forced ? find("RETURNN_TF_ISA", forced) : supported.size() - 1;
  }
  return Isa(chosen.load());
}

}  // namespace rtf

const char* rtf_isa() {
  const char* name = nullptr;
  rtf::guarded([&] { name = rtf::supported[int(rtf::current_isa())]; });
  return name;
}

RtfStatus rtf_set_isa(const char* name) {
  return rtf::guarded([&] { rtf::chosen = rtf::find("the instruction set", name); });
}
