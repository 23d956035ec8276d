#include "cpu/backend.hpp"

#include <cstdlib>
#include <string_view>

namespace wholestore {

cpu::InstructionSet cpu::best_instruction_set() {
  const char* portable = std::getenv("WHOLESTORE_PORTABLE");
  if (portable != nullptr && std::string_view(portable) == "1") return InstructionSet::portable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2")) {
    // Skylake to Cooper Lake lower their clock after any 512-bit instruction, which slows the rest
    // of the program. VBMI2 is not used, but tells Ice Lake, Zen 4 and their successors from them.
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vbmi2");
    return wide ? InstructionSet::avx512 : InstructionSet::avx2;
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
