#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>

namespace wholestore::cpu {

// For an array that is replaced by ever larger ones. malloc would keep the old ones, though no
// later one fits there.
template <class T>
struct PageAllocator {
  using value_type = T;

  PageAllocator() = default;
  template <class Other>
  PageAllocator(const PageAllocator<Other>&) {}

  T* allocate(size_t count) {
    if (is_small(count)) return std::allocator<T>().allocate(count);
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    void* pages = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    return static_cast<T*>(pages);
  }

  void deallocate(T* array, size_t count) {
    if (is_small(count)) return std::allocator<T>().deallocate(array, count);
    munmap(array, count * sizeof(T));
  }

  bool operator==(const PageAllocator&) const = default;

 private:
  static bool is_small(size_t count) { return count * sizeof(T) < 64 << 10; }
};

}  // namespace wholestore::cpu
