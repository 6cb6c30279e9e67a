#include "kernels/runtime/caches.h"

#include <cstdio>
#include <string>

namespace rtf {
namespace {

// The number at the start of one of Linux's files about a cache, or 0.
// sysconf is no alternative: it knows no caches on ARM, and on AMD it gives the sum of all L3 caches of the socket.
int64_t cache_property(int index, const char* name) {
  const std::string path = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index) + "/" + name;
  long long value = 0;
  if (std::FILE* file = std::fopen(path.c_str(), "r")) {
    if (std::fscanf(file, "%lld", &value) != 1) value = 0;
    std::fclose(file);
  }
  return value;
}

Caches detect() {
  Caches found{512 << 10, 8 << 20};
  for (int index = 0; const int64_t level = cache_property(index, "level"); ++index) {
    const int64_t bytes = cache_property(index, "size") << 10;
    if (bytes > 0 && level == 2) found.l2 = bytes;
    if (bytes > 0 && level == 3) found.l3 = bytes;
  }
  return found;
}

}  // namespace

const Caches& caches() {
  static const Caches found = detect();
  return found;
}

}  // namespace rtf
