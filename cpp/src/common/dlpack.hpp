#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

namespace wholestore {

// Bytes in the layout of DLPack's DLManagedTensor, which keep their owner alive until the importer
// frees its storage. The deleter needs no Python, so any thread may call it at any time.
struct ExportedBytes {
  enum DeviceType : int32_t { kCpu = 1, kCuda = 2 };

  void* data;
  DeviceType device_type;
  int32_t device_id;
  int32_t ndim = 1;
  uint8_t type_code = 1;  // unsigned
  uint8_t type_bits = 8;
  uint16_t type_lanes = 1;
  int64_t* shape = &size;
  int64_t* strides = &stride;
  uint64_t byte_offset = 0;
  void* manager_context = nullptr;
  void (*deleter)(ExportedBytes*) = [](ExportedBytes* self) { delete self; };

  int64_t size;
  int64_t stride = 1;
  std::shared_ptr<void> owner;

  // `gpu` is a device ordinal, or negative for host memory.
  ExportedBytes(std::shared_ptr<void> keep, void* address, int64_t bytes, int gpu)
      : data(address),
        device_type(gpu < 0 ? kCpu : kCuda),
        device_id(gpu < 0 ? 0 : gpu),
        size(bytes),
        owner(std::move(keep)) {}
  ExportedBytes(const ExportedBytes&) = delete;
};

}  // namespace wholestore
