#include <dlfcn.h>

#include "common/backend.hpp"

namespace wholestore {

Gpu& open_gpu(const std::string& library, int ordinal) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle ? dlsym(handle, "wholestore_open_gpu") : nullptr;
  if (entry == nullptr) {
    throw Error(Error::Kind::backend, std::string("could not load the CUDA backend: ") + dlerror());
  }
  return *reinterpret_cast<decltype(&wholestore_open_gpu)>(entry)(ordinal);
}

}  // namespace wholestore
