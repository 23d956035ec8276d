#include "cuda/launch.cuh"

namespace wholestore::gpu {
namespace {

template <class T>
__global__ void fill_normal_kernel(T* values, int64_t count, Divider<uint64_t> width,
                                   NormalRows normal) {
#pragma unroll 1
  for (int64_t i = first_item(); i < count; i += item_stride()) {
    const int64_t row = width.quotient(i);
    values[i] = from_float<T>(normal.value(normal.row_key(row), i - row * width.divisor));
  }
}

}  // namespace

void CudaBackend::fill_normal(const TableView& table, NormalRows normal,
                              const Execution& execution) {
  const ContextScope scope(context_);
  const int64_t count = table.rows * table.width();
  if (count == 0) return;
  with_float_type(table.element, [&](auto number) {
    using T = decltype(number);
    launch_items(fill_normal_kernel<T>, count, execution, reinterpret_cast<T*>(table.base), count,
                 Divider<uint64_t>(table.width()), normal);
  });
}

}  // namespace wholestore::gpu
