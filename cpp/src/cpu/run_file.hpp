#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

// A run is a file of records of one size, each of which ends with its checksum. Once it is sealed,
// the records' ids follow, and then the CRC-32C of those. It is never changed after that.

namespace wholestore::cpu {

inline constexpr int64_t kChecksumBytes = 4;

// Its message begins with the file's path.
struct FileFailure : std::runtime_error {
  // `code` is errno, EBADMSG for a wrong checksum, or 0 if the file ended early.
  FileFailure(const std::string& path, const char* action, int code);
};

// It depends on the id, so that another row's record does not pass.
uint32_t record_checksum(const std::byte* record, int64_t record_bytes, int64_t id);
bool records_are_intact(const std::byte* records, int64_t record_bytes,
                        std::span<const int64_t> ids);

class OpenRun {
 public:
  OpenRun(const std::string& path, int flags);
  OpenRun(const OpenRun&) = delete;
  ~OpenRun();

  const int descriptor;
};

std::vector<int64_t> read_run_ids(const std::string& path, int64_t records, int64_t record_bytes);

// A run that is not sealed yet. A call that fails changes nothing, and may be repeated.
class RunWriter {
 public:
  RunWriter(std::string path, bool direct, int64_t record_bytes, int64_t buffer_bytes);

  // Where the next record is to be put together, without its checksum. It may write earlier ones.
  std::byte* make_room();
  void add(int64_t id) noexcept;  // that record
  void seal();

  // Null if the record is in the file.
  const std::byte* buffered(int64_t record) const;
  int64_t bytes_written() const { return bytes_written_; }

 private:
  using Pages = std::unique_ptr<std::byte, void (*)(void*)>;

  static Pages zeroed_pages(int64_t bytes);
  void write(const std::byte* pages, int64_t bytes);
  void flush();

  std::string path_;
  int64_t record_bytes_, buffer_bytes_;
  Pages buffer_;
  OpenRun file_;
  int64_t buffer_start_ = 0, filled_ = 0, bytes_written_ = 0;
  std::vector<int64_t> ids_;
};

}  // namespace wholestore::cpu
