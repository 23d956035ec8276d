#pragma once

#include <Python.h>

#include <cstdint>

#include "common/views.hpp"

namespace wholestore {

// Reads tensors through DLPack's table of C functions, which costs less than one call of a method.
class TensorFields {
 public:
  static constexpr int kNotReady = -1;

  TensorFields() = default;

  // `gpu` is the ordinal of the device on which tensors must lie, or negative for the host.
  TensorFields(PyObject* type, PyObject* capsule, int gpu) : type_(type), gpu_(gpu) {
    const auto* api = static_cast<const Api*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (api == nullptr) PyErr_Clear();
    if (api != nullptr && api->major == 1) describe_ = api->describe;
  }

  // The dimensions of a plain, contiguous tensor of int32 or int64 on the device, or kNotReady.
  int read_ids(PyObject* object, IdView& ids, const int64_t*& shape) const {
    if (describe_ == nullptr || reinterpret_cast<PyObject*>(Py_TYPE(object)) != type_) {
      return kNotReady;
    }
    Tensor tensor;
    if (describe_(object, &tensor) != 0) return PyErr_Clear(), kNotReady;
    const bool here =
        gpu_ < 0 ? tensor.device == kCpu : tensor.device == kCuda && tensor.gpu == gpu_;
    if (!here || tensor.code != kSigned || (tensor.bits != 32 && tensor.bits != 64)) {
      return kNotReady;
    }
    int64_t count = 1;
    for (int dim = tensor.dims - 1; dim >= 0; count *= tensor.shape[dim--]) {
      if (tensor.shape[dim] > 1 && tensor.strides[dim] != count) return kNotReady;
    }
    ids = {static_cast<const char*>(tensor.data) + tensor.byte_offset, count, tensor.bits == 64};
    shape = tensor.shape;
    return tensor.dims;
  }

 private:
  enum { kSigned = 0, kCpu = 1, kCuda = 2 };

  // In the layouts of DLTensor and DLPackExchangeAPI.
  struct Tensor {
    void* data;
    int32_t device, gpu, dims;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
  };
  struct Api {
    uint32_t major, minor;
    void *previous, *allocate, *export_managed, *import_managed;
    int (*describe)(void*, Tensor*);
  };

  PyObject* type_ = nullptr;
  int (*describe_)(void*, Tensor*) = nullptr;
  int gpu_ = -1;
};

}  // namespace wholestore
