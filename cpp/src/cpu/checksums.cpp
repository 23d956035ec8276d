#include "cpu/checksums.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace wholestore::cpu {
namespace {

constexpr uint32_t kPolynomial = 0x82f63b78;

// [n][byte] is what that byte adds to the checksum when n more follow it.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? kPolynomial : 0);
      table[byte] = crc;
    }
  }
  return tables;
}();

uint64_t word_at(const std::byte* data, int64_t index) {
  uint64_t word;
  memcpy(&word, data + 8 * index, 8);
  return word;
}

uint32_t add_words(uint32_t crc, const std::byte* data, int64_t words) {
  for (int64_t i = 0; i < words; ++i) {
    const uint64_t word = word_at(data, i) ^ crc;
    crc = 0;
    for (int byte = 0; byte < 8; ++byte) crc ^= kTables[7 - byte][word >> 8 * byte & 0xff];
  }
  return crc;
}

#ifdef __x86_64__
WHOLESTORE_AVX2 uint32_t add_words_by_instruction(uint64_t crc, const std::byte* data,
                                                  int64_t words) {
  for (int64_t i = 0; i < words; ++i) crc = _mm_crc32_u64(crc, word_at(data, i));
  return static_cast<uint32_t>(crc);
}
#endif

uint32_t checksum_of_words(const std::byte* data, int64_t words,
                           [[maybe_unused]] InstructionSet instructions) {
#ifdef __x86_64__
  if (has_avx2(instructions)) return add_words_by_instruction(~0u, data, words);
#endif
  return add_words(~0u, data, words);
}

}  // namespace

uint32_t crc32c(const std::byte* data, int64_t bytes, InstructionSet instructions) {
  uint32_t crc = checksum_of_words(data, bytes / 8, instructions);
  for (int64_t i = bytes / 8 * 8; i < bytes; ++i) {
    crc = crc >> 8 ^ kTables[0][(crc ^ static_cast<uint32_t>(data[i])) & 0xff];
  }
  return ~crc;
}

void checksum_blocks(const std::byte* data, int64_t bytes, uint32_t* checksums) {
  const InstructionSet instructions = best_instruction_set();
  for (int64_t at = 0; at < bytes; at += kCheckedBlock) {
    *checksums++ = crc32c(data + at, std::min(kCheckedBlock, bytes - at), instructions);
  }
}

}  // namespace wholestore::cpu
