#include "cpu/buffer_pool.hpp"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "common/views.hpp"
#include "cpu/fork_local.hpp"
#include "cpu/memory.hpp"

namespace wholestore::cpu {
namespace {

constexpr size_t kMostIdleBuffers = 512;  // a step over many tables takes three for each

std::atomic<size_t> most_idle_bytes = SIZE_MAX;  // outside the pool, so that a fork keeps it

struct Buffer {
  std::byte* data;
  size_t capacity;
};

class BufferPool {
 public:
  BufferPool() { idle_.reserve(kMostIdleBuffers + 1); }

  // The newest buffer that fits, which is the likeliest to be in the cache. A much larger one would
  // stay tied up for as long as the small result lives.
  Buffer take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    for (size_t i = idle_.size(); i-- > 0;) {
      if (idle_[i].capacity >= bytes && idle_[i].capacity <= 2 * bytes + 4096) return remove(i);
    }
    return {};
  }

  void put(Buffer buffer) {
    const size_t most_bytes = most_idle_bytes;
    if (buffer.capacity <= most_bytes) {  // a larger one would only push all others out
      const std::lock_guard lock(mutex_);
      idle_.push_back(buffer);
      idle_bytes_ += buffer.capacity;
      if (idle_.size() <= kMostIdleBuffers && idle_bytes_ <= most_bytes) return;
      buffer = remove(0);
    }
    munmap(buffer.data, buffer.capacity);
    shrink_to(most_bytes);
  }

  void shrink_to(size_t bytes) {
    const std::lock_guard lock(mutex_);
    while (idle_bytes_ > bytes) {
      const Buffer oldest = remove(0);
      munmap(oldest.data, oldest.capacity);
    }
  }

 private:
  Buffer remove(size_t index) {
    const Buffer buffer = idle_[index];
    idle_.erase(idle_.begin() + index);
    idle_bytes_ -= buffer.capacity;
    return buffer;
  }

  std::mutex mutex_;
  std::vector<Buffer> idle_;
  size_t idle_bytes_ = 0;
};

std::shared_ptr<void> lend(Buffer buffer) {
  return {buffer.data, [buffer](void*) { fork_local<BufferPool>().put(buffer); }};
}

}  // namespace

std::shared_ptr<void> reuse_buffer(size_t bytes) {
  const Buffer buffer = fork_local<BufferPool>().take(bytes);
  return buffer.data ? lend(buffer) : nullptr;
}

std::shared_ptr<void> new_buffer(size_t bytes) {
  // Batches vary in size. The spare pages cost nothing until a larger batch touches them.
  const size_t capacity = round_up(bytes + bytes / 4 + 1, sysconf(_SC_PAGESIZE));
  const Buffer buffer{map_aligned(capacity, PROT_READ | PROT_WRITE), capacity};
  madvise(buffer.data, capacity, MADV_HUGEPAGE);
  return lend(buffer);
}

void limit_idle_buffers(size_t bytes) {
  most_idle_bytes = bytes;
  fork_local<BufferPool>().shrink_to(bytes);
}

void trim_buffers() {
  fork_local<BufferPool>().shrink_to(0);
#ifdef __GLIBC__
  malloc_trim(0);  // which keeps freed temporaries of up to 32 MiB each
#endif
}

}  // namespace wholestore::cpu
