#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <string>

// Each driver function that we call, with the version of its signature.
#define WHOLESTORE_DRIVER_FUNCTIONS(X)     \
  X(cuInit, 2000)                          \
  X(cuGetErrorString, 6000)                \
  X(cuDeviceGet, 2000)                     \
  X(cuDeviceGetCount, 2000)                \
  X(cuDeviceGetUuid, 11040)                \
  X(cuDeviceGetAttribute, 2000)            \
  X(cuDeviceCanAccessPeer, 4000)           \
  X(cuDevicePrimaryCtxRetain, 7000)        \
  X(cuCtxPushCurrent, 4000)                \
  X(cuCtxPopCurrent, 4000)                 \
  X(cuCtxSynchronize, 2000)                \
  X(cuMemGetInfo, 3020)                    \
  X(cuMemHostAlloc, 2020)                  \
  X(cuMemHostRegister, 6050)               \
  X(cuMemHostUnregister, 4000)             \
  X(cuMemHostGetDevicePointer, 3020)       \
  X(cuMemGetAllocationGranularity, 10020)  \
  X(cuMemCreate, 10020)                    \
  X(cuMemRelease, 10020)                   \
  X(cuMemExportToShareableHandle, 10020)   \
  X(cuMemImportFromShareableHandle, 10020) \
  X(cuMemAddressReserve, 10020)            \
  X(cuMemAddressFree, 10020)               \
  X(cuMemMap, 10020)                       \
  X(cuMemUnmap, 10020)                     \
  X(cuMemSetAccess, 10020)

// Not `cuda`, which would hide CCCL's namespace of that name.
namespace wholestore::gpu {

// Looked up at run time, so that the library loads on a machine with no driver. The members end in
// an underscore because cuda.h defines many of the plain names as macros.
struct Driver {
#define WHOLESTORE_DECLARE(name, version) PFN_##name##_v##version name##_ = nullptr;
  WHOLESTORE_DRIVER_FUNCTIONS(WHOLESTORE_DECLARE)
#undef WHOLESTORE_DECLARE
};

const Driver& driver();

// Throw if the call failed. `action` completes "could not ...".
void check(CUresult result, const std::string& action);
void check(cudaError_t result, const char* action);

// Makes a context current, for the runtime's calls too, and leaves the thread as it found it.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) noexcept
      : pushed_(driver().cuCtxPushCurrent_(context) == CUDA_SUCCESS) {}
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped;
    if (pushed_) driver().cuCtxPopCurrent_(&popped);
  }

 private:
  bool pushed_;  // if not, the calls in the scope fail and tell why
};

}  // namespace wholestore::gpu
