#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace wholestore::cpu {

// Rows that lie one after another in a file.
struct FileRows {
  int descriptor = -1;
  int64_t block = 512;  // what reads must be aligned to, up to a page
  int64_t offset = 0;
  int64_t first_row = 0, end_row = 0;
  // Of each kCheckedBlock of the file's first `checked_bytes`, which hold the rows. Or null.
  const uint32_t* checksums = nullptr;
  int64_t checked_bytes = 0;
};

struct DiskOutcome {
  int64_t reads = 0;
  int64_t failed_file = -1;
  int error = 0;  // errno, EBADMSG for a wrong checksum, or 0 if that file ended early
};

// Copies the rows of ascending, distinct ids to `out`. The files cover them, and are in row order.
// Neighbours share a read, and many reads are under way: in io_uring if `use_ring` and it works,
// and else on threads.
DiskOutcome read_rows(std::span<const FileRows> files, int64_t row_bytes,
                      std::span<const int64_t> ids, std::byte* out, bool use_ring);

}  // namespace wholestore::cpu
