#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd.hpp"

namespace wholestore::cpu {

// What one checksum covers. A disk reads a page about as fast as a part of one.
inline constexpr int64_t kCheckedBlock = 4096;

// CRC-32C, which unlike zlib's has an instruction on x86-64.
uint32_t crc32c(const std::byte* data, int64_t bytes, InstructionSet instructions);

// One for each kCheckedBlock bytes, and one for what remains.
void checksum_blocks(const std::byte* data, int64_t bytes, uint32_t* checksums);

}  // namespace wholestore::cpu
