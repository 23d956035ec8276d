#pragma once

#include <doctest/doctest.h>

#include <memory>
#include <random>
#include <vector>

#include "cpu/backend.hpp"

namespace wholestore::test {

inline Gpu& emulated_gpu() {
  static Gpu* gpu = wholestore_open_gpu(0);
  return *gpu;
}

// Each instruction set that this processor has, whether or not the backend would choose it.
inline std::vector<cpu::InstructionSet> instruction_sets() {
  using enum cpu::InstructionSet;
  const cpu::InstructionSet best = cpu::best_instruction_set();
  if (best == portable) return {portable};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return {portable, avx2, avx512};
#endif
  return {portable, best};
}

// Runs `body` as a subcase on each backend.
template <class Body>
void on_each_backend(Body&& body) {
  constexpr const char* kNames[] = {"portable", "avx2", "avx512", "neon"};
  for (const cpu::InstructionSet set : instruction_sets()) {
    cpu::CpuBackend backend(set);
    SUBCASE(kNames[static_cast<int>(set)]) { body(backend); }
  }
  SUBCASE("emulated") { body(emulated_gpu()); }
}

// Runs an operation with exactly the workspace that it asks for, so that ASan sees any overrun.
template <class Operation>
void with_workspace(Operation&& operation) {
  Execution execution{.threads = 3};
  const size_t needed = operation(execution);
  if (needed == kDone) return;
  std::vector<std::byte> workspace(needed, std::byte{0xa5});
  execution.workspace = workspace.data();
  execution.workspace_bytes = needed;
  REQUIRE(operation(execution) == kDone);
}

inline std::vector<int64_t> random_values(int64_t count, int64_t end, uint64_t seed = 0) {
  std::mt19937_64 random(seed);
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = random() % end;
  return values;
}

inline IdView view_of(const std::vector<int64_t>& ids) { return {ids.data(), std::ssize(ids)}; }

template <class T>
std::byte* bytes_of(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

template <class T>
TableView table_of(std::vector<T>& values, int64_t width, Element element) {
  TableView table;
  table.rows = std::ssize(values) / width;
  table.row_bytes = width * sizeof(T);
  table.element = element;
  table.base = bytes_of(values);
  return table;
}

}  // namespace wholestore::test
