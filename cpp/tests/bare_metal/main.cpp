// Checks the loops for wide rows on an emulated processor, and prints one line for ci/avx512.sh.

#include "../wide_rows_check.hpp"

// All that is needed of the C library.
extern "C" {
char* getenv(const char*) noexcept { return nullptr; }
size_t strlen(const char*) noexcept { __builtin_trap(); }  // of what getenv finds

void* memset(void* to, int value, size_t bytes) noexcept {
  void* next = to;
  asm volatile("rep stosb" : "+D"(next), "+c"(bytes) : "a"(value) : "memory");
  return to;
}

void* memcpy(void* to, const void* from, size_t bytes) noexcept {
  void* next = to;
  asm volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(bytes) : : "memory");
  return to;
}

int memcmp(const void* left, const void* right, size_t bytes) noexcept {
  int differences = 0;
  for (size_t i = 0; i < bytes; ++i) {
    differences |= static_cast<const char*>(left)[i] ^ static_cast<const char*>(right)[i];
  }
  return differences;
}
}

namespace {

void print(const char* text) {
  for (; *text != 0; ++text) asm volatile("outb %0, $0xe9" : : "a"(*text));  // Bochs's console
}

}  // namespace

int main() {
  using namespace wholestore;
  __builtin_cpu_init();
  const cpu::InstructionSet set = cpu::best_instruction_set();
  print(set == cpu::InstructionSet::avx512 ? "\navx512"
        : cpu::has_avx2(set)               ? "\navx2"
                                           : "\nother");
  print(test::first_miscopied_width(set) == 0 ? " copies rightly\n" : " miscopies\n");
}
