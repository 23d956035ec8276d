#include "cpu/backend.hpp"

#include <cstdlib>
#include <string_view>

namespace wholestore {

cpu::InstructionSet cpu::best_instruction_set() {
  const char* portable = std::getenv("WHOLESTORE_PORTABLE");
  if (portable != nullptr && std::string_view(portable) == "1") return InstructionSet::portable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c") &&
      __builtin_cpu_supports("bmi2")) {
    return InstructionSet::avx2;
  }
#elif defined(__aarch64__)
  return InstructionSet::neon;
#endif
  return InstructionSet::portable;
}

Backend& cpu_backend() {
  static auto* backend = new cpu::CpuBackend(cpu::best_instruction_set());
  return *backend;
}

}  // namespace wholestore
