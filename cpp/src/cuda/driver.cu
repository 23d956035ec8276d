#include "cuda/driver.hpp"

#include "common/error.hpp"

namespace wholestore::gpu {
namespace {

void* entry_point(const char* name, unsigned version) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, &found),
        "open the CUDA driver");
  if (found != cudaDriverEntryPointSuccess) {
    throw Error(Error::Kind::backend, std::string("the CUDA driver lacks ") + name + "; update it");
  }
  return function;
}

[[noreturn]] void fail(bool memory, const std::string& action, const char* reason) {
  throw Error(memory ? Error::Kind::out_of_memory : Error::Kind::backend,
              "could not " + action + ": " + (reason ? reason : "unknown CUDA error"));
}

}  // namespace

const Driver& driver() {
  static const Driver functions = [] {
    Driver found;
#define WHOLESTORE_FIND(name, version) \
  found.name##_ = reinterpret_cast<PFN_##name##_v##version>(entry_point(#name, version));
    WHOLESTORE_DRIVER_FUNCTIONS(WHOLESTORE_FIND)
#undef WHOLESTORE_FIND
    return found;
  }();
  return functions;
}

void check(CUresult result, const std::string& action) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().cuGetErrorString_(result, &reason);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY, action, reason);
}

void check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  fail(result == cudaErrorMemoryAllocation, action, cudaGetErrorString(result));
}

}  // namespace wholestore::gpu
