// A hash table from 64-bit keys to positions in some array, which is emptied in constant time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace rtf::decoding {

inline uint64_t mixed(uint64_t hash, int32_t value) {
  const uint64_t product = (hash + uint32_t(value) + 1) * 0x9e3779b97f4a7c15;
  return product ^ (product >> 32);
}

// Keys must be well mixed already. Open addressing; at most a quarter full.
class HashIndex {
 public:
  static constexpr int32_t kAbsent = -1;

  void clear() { ++generation_, size_ = 0; }

  int32_t find(uint64_t key) const {
    const Slot& slot = slots_[place_of(key)];
    return slot.generation == generation_ ? slot.position : kAbsent;
  }

  // The position that `key` has. If it has none, it gets `position`.
  int32_t insert(uint64_t key, int32_t position) {
    if (4 * size_ >= slots_.size()) grow();
    Slot& slot = slots_[place_of(key)];
    if (slot.generation != generation_) slot = {key, position, generation_}, ++size_;
    return slot.position;
  }

 private:
  struct Slot {
    uint64_t key = 0;
    int32_t position = 0;
    uint32_t generation = 0;
  };

  size_t place_of(uint64_t key) const {
    const size_t mask = slots_.size() - 1;
    size_t place = key & mask;
    while (slots_[place].generation == generation_ && slots_[place].key != key) place = (place + 1) & mask;
    return place;
  }

  void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    for (const Slot& slot : old) {
      if (slot.generation == generation_) slots_[place_of(slot.key)] = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(256);
  size_t size_ = 0;
  uint32_t generation_ = 1;
};

}  // namespace rtf::decoding
