// Checks the loops that use AVX-512 on an emulated processor, and prints one line for ci/avx512.sh.

#include "../wide_rows_check.hpp"
#include "cpu/products.hpp"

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

// With small whole numbers, whose sums are exact in any order.
template <int kLanes>
bool multiplies_rightly(int width) {
  using namespace wholestore::cpu;
  constexpr int kRows = kRowsAtOnce<kLanes>;
  float numbers[1024], products[kRows][kPanel];
  for (int i = 0; i < 1024; ++i) numbers[i] = i * i % 23 - 11;
  const float *rows[kRows], *panel = numbers + 3;
  for (int row = 0; row < kRows; ++row) rows[row] = numbers + row * width;
  multiply<kLanes>(rows, panel, width, products);
  bool right = true;
  for (int row = 0; row < kRows; ++row) {
    for (int query = 0; query < kPanel; ++query) {
      float column[64];
      int sum = 0;
      for (int at = 0; at < width; ++at) {
        column[at] = panel[at * kPanel + query];
        sum += static_cast<int>(rows[row][at]) * static_cast<int>(column[at]);
      }
      right &= products[row][query] == sum && dot<kLanes>(rows[row], column, width) == sum;
    }
  }
  return right;
}

}  // namespace

int main() {
  using namespace wholestore;
  __builtin_cpu_init();
  const cpu::InstructionSet set = cpu::best_instruction_set();
  print(set == cpu::InstructionSet::avx512 ? "\navx512"
        : cpu::has_avx2(set)               ? "\navx2"
                                           : "\nother");
  print(test::first_miscopied_width(set) == 0 ? " copies rightly" : " miscopies");
  bool right = true;
  cpu::with_widest_instruction_set(set, [&](auto simd) {
    for (int width = 0; width < 60; ++width) {
      right &= multiplies_rightly<decltype(simd)::kVectorBytes / 4>(width);
    }
  });
  print(right ? " and multiplies rightly\n" : " and multiplies wrongly\n");
}
