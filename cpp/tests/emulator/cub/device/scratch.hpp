#pragma once

#include <cstring>

#include "simt.hpp"

namespace emulator {

// CUB's convention: a call without scratch memory only asks how much is needed.
inline bool only_sizing(void* scratch, size_t& bytes, size_t items) {
  const size_t needed = 300 + items;
  if (scratch == nullptr) {
    bytes = needed;
    return true;
  }
  require(bytes >= needed, "CUB is given the scratch memory that it asked for");
  count_launch();
  memset(scratch, 0xa5, needed);
  return false;
}

}  // namespace emulator
