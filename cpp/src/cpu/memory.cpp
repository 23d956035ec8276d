#include "cpu/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "common/error.hpp"
#include "cpu/thread_pool.hpp"

namespace wholestore::cpu {
namespace {

constexpr int kMadviseCollapse = 25;    // Linux 6.1; older headers lack the name
constexpr int kSealFutureWrite = 0x10;  // Linux 5.1

// Each call to collapse first waits for the other processors, so one call takes several pages.
constexpr size_t kRun = 4 * kHugePage;

std::string text(size_t bytes) { return std::to_string(bytes) + " bytes"; }

class HostSegments final : public SegmentDriver {
 public:
  size_t granularity() override { return sysconf(_SC_PAGESIZE); }

  Handle create(size_t bytes) override {
    const int file = memfd_create("wholestore", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0) throw_system_error("create a shared-memory segment");
    if (ftruncate(file, bytes) != 0) {
      const int code = errno;
      close(file);
      errno = code;
      throw_system_error("size a segment of " + text(bytes));
    }
    // Shrinking the file would turn every reader's next access into a bus error.
    fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW);
    return file;
  }

  int export_descriptor(Handle handle) override { return duplicate(static_cast<int>(handle)); }

  Handle import_descriptor(int descriptor, size_t bytes) override {
    struct stat status;
    if (fstat(descriptor, &status) != 0) throw_system_error("inspect a peer's segment");
    if (static_cast<size_t>(status.st_size) < bytes) {
      throw Error(Error::Kind::backend, "a peer's segment is shorter than " + text(bytes));
    }
    return duplicate(descriptor);
  }

  void release(Handle handle) noexcept override { close(static_cast<int>(handle)); }

  std::byte* reserve(size_t bytes) override { return map_aligned(bytes, PROT_NONE); }

  void unreserve(std::byte* address, size_t bytes) noexcept override { munmap(address, bytes); }

  void map(std::byte* address, size_t bytes, Handle handle) override {
    const int file = static_cast<int>(handle);
    const int seals = std::max(fcntl(file, F_GET_SEALS), 0);
    const int protection = seals & kSealFutureWrite ? PROT_READ : PROT_READ | PROT_WRITE;
    if (mmap(address, bytes, protection, MAP_SHARED | MAP_FIXED, file, 0) != address) {
      throw_system_error("map a segment of " + text(bytes));
    }
    madvise(address, bytes, MADV_HUGEPAGE);
    madvise(address, bytes, MADV_DONTDUMP);
  }

  // `unreserve` follows and drops the mapping. A hole made here could be taken by another thread.
  void unmap(std::byte*, size_t) noexcept override {}

 private:
  static int duplicate(int descriptor) {
    const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) throw_system_error("duplicate a segment's descriptor");
    return copy;
  }
};

// Collapsing works even where shared memory is denied huge pages, but needs a small page in each.
bool commit_huge_pages(int descriptor, size_t offset, std::byte* address, size_t bytes) {
  if (bytes % kHugePage != 0) return false;
  const char zero = 0;
  for (size_t at = 0; at < bytes; at += kHugePage) {
    if (pwrite(descriptor, &zero, 1, offset + at) != 1) return false;
  }
  return madvise(address, bytes, kMadviseCollapse) == 0;
}

// Returns 0 or an errno.
int commit_run(int descriptor, size_t offset, std::byte* address, size_t bytes) {
  if (bytes > kHugePage && commit_huge_pages(descriptor, offset, address, bytes)) return 0;
  for (size_t at = 0; at < bytes; at += kHugePage) {
    const size_t length = std::min(kHugePage, bytes - at);
    if (commit_huge_pages(descriptor, offset + at, address + at, length)) continue;
    while (fallocate(descriptor, 0, offset + at, length) != 0) {
      if (errno != EINTR) return errno;
    }
  }
  return 0;
}

}  // namespace

SegmentDriver& host_segments() {
  static auto* segments = new HostSegments;
  return *segments;
}

void commit(int descriptor, size_t offset, std::byte* address, size_t bytes, int threads) {
  std::atomic<int> failure = 0;
  run_tasks(threads, ceil_div(bytes, kRun), [&](int64_t run) {
    if (failure != 0) return;
    const size_t start = run * kRun;
    const size_t length = std::min(kRun, bytes - start);
    if (int code = commit_run(descriptor, offset + start, address + start, length)) failure = code;
  });
  if (failure != 0) {
    errno = failure;
    throw_system_error("allocate " + text(bytes) + " of host memory");
  }
}

std::byte* map_aligned(size_t bytes, int protection) {
  const size_t padded = bytes + kHugePage;
  void* mapped = mmap(nullptr, padded, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw_system_error("reserve " + text(bytes) + " of address space");
  auto* start = static_cast<std::byte*>(mapped);
  const size_t lead = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (lead > 0) munmap(start, lead);
  munmap(start + lead + bytes, kHugePage - lead);
  return start + lead;
}

}  // namespace wholestore::cpu
