#include "cuda/launch.cuh"

namespace wholestore::gpu {
namespace {

struct AtomicWords {
  __device__ uint32_t claim(uint32_t* word, uint32_t value) const {
    return atomicCAS(word, 0u, value);
  }
  __device__ void add(uint32_t* word, uint32_t amount) const { atomicAdd(word, amount); }
  __device__ void lower(uint32_t* word, uint32_t value) const { atomicMin(word, value); }
};

__global__ void find_keys_kernel(KeyIndex index, IdView keys, int64_t* slots) {
#pragma unroll 1
  for (int64_t i = first_item(); i < keys.count; i += item_stride()) {
    slots[i] = index.find(keys[i], index.home(keys[i]));
  }
}

__global__ void locate_keys_kernel(KeyDirectory directory, IdView keys, int64_t* slots) {
#pragma unroll 1
  for (int64_t i = first_item(); i < keys.count; i += item_stride()) {
    slots[i] = directory.find(keys[i], directory.place(keys[i]));
  }
}

__global__ void insert_keys_kernel(KeyIndex index, IdView keys, const int64_t* slots) {
#pragma unroll 1
  for (int64_t i = first_item(); i < keys.count; i += item_stride()) {
    index.insert(keys[i], index.home(keys[i]), slots != nullptr ? slots[i] : i, AtomicWords{});
  }
}

__global__ void erase_keys_kernel(KeyIndex index, IdView keys) {
#pragma unroll 1
  for (int64_t i = first_item(); i < keys.count; i += item_stride()) {
    index.erase(keys[i], index.home(keys[i]), AtomicWords{});
  }
}

// Leaves each key's cell in place of its id, since a cell is final only after the kernel.
__global__ void meet_keys_kernel(KeyNumbering numbering, uint32_t* cells) {
#pragma unroll 1
  for (int64_t i = first_item(); i < numbering.keys.count; i += item_stride()) {
    numbering.ids[i] = numbering.meet(cells, i, numbering.home(numbering.keys[i]), AtomicWords{});
  }
}

__global__ void number_keys_kernel(KeyNumbering numbering, const uint32_t* cells) {
#pragma unroll 1
  for (int64_t i = first_item(); i < numbering.keys.count; i += item_stride()) {
    numbering.write_id(i, cells[numbering.ids[i]]);
  }
}

}  // namespace

void CudaBackend::find_keys(const KeyIndex& index, IdView keys, int64_t* slots,
                            const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(find_keys_kernel, keys.count, execution, index, keys, slots);
}

void CudaBackend::locate_keys(const KeyDirectory& directory, IdView keys, int64_t* slots,
                              const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(locate_keys_kernel, keys.count, execution, directory, keys, slots);
}

void CudaBackend::insert_keys(const KeyIndex& index, IdView keys, const int64_t* slots,
                              const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(insert_keys_kernel, keys.count, execution, index, keys, slots);
}

void CudaBackend::erase_keys(const KeyIndex& index, IdView keys, const Execution& execution) {
  const ContextScope scope(context_);
  launch_items(erase_keys_kernel, keys.count, execution, index, keys);
}

size_t CudaBackend::number_keys(const KeyNumbering& numbering, const Execution& execution) {
  const ContextScope scope(context_);
  Workspace workspace(execution);
  uint32_t* cells = workspace.take<uint32_t>(numbering.cell_count());
  if (!workspace.fits()) return workspace.needed();
  fill_bytes(cells, 0, numbering.cell_count() * sizeof(uint32_t), execution);
  launch_items(meet_keys_kernel, numbering.keys.count, execution, numbering, cells);
  launch_items(number_keys_kernel, numbering.keys.count, execution, numbering, cells);
  return kDone;
}

}  // namespace wholestore::gpu
