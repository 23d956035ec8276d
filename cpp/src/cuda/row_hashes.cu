#include "cuda/launch.cuh"

namespace wholestore::gpu {
namespace {

// Each step of a row waits for its last, so a row has one thread. It uses up each line that it
// brings into the cache, in the widest words that the rows' alignment allows.
template <class Word>
__global__ void hash_rows_kernel(const RowHashes job) {
#pragma unroll 1
  for (int64_t row = first_item(); row < job.count; row += item_stride()) {
    const std::byte* bytes = job.rows + row * job.row_bytes;
    uint64_t state = job.seed;
    int64_t at = 0;
    for (; at + 8 <= job.row_bytes; at += 8) {
      uint64_t word = 0;
      for (size_t i = 0; i < 8 / sizeof(Word); ++i) {
        word |= uint64_t{reinterpret_cast<const Word*>(bytes + at)[i]} << (8 * sizeof(Word) * i);
      }
      state = mix(state ^ word);
    }
    job.hashes[row] = at < job.row_bytes ? absorb(state, bytes + at, job.row_bytes - at) : state;
  }
}

}  // namespace

void CudaBackend::hash_rows(const RowHashes& job, const Execution& execution) {
  const ContextScope scope(context_);
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(job.rows) | job.row_bytes;
  const auto kernel = alignment % 8 == 0   ? hash_rows_kernel<uint64_t>
                      : alignment % 4 == 0 ? hash_rows_kernel<uint32_t>
                                           : hash_rows_kernel<uint8_t>;
  launch_items(kernel, job.count, execution, job);
}

}  // namespace wholestore::gpu
