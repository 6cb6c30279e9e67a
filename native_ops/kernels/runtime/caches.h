// The sizes of the CPU's caches, which the blocking of the matrix products and of the LSTM follows.
#pragma once

#include <cstdint>

namespace rtf {

// In bytes.
struct Caches {
  int64_t l2;  // of one core
  int64_t l3;  // shared with other cores, and in a virtual machine with other guests
};

// Read once. Where the system does not tell, these are sizes that most CPUs have at least.
const Caches& caches();

}  // namespace rtf
