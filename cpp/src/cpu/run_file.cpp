#include "cpu/run_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "common/random.hpp"
#include "common/views.hpp"
#include "cpu/checksums.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kPage = 4096;

std::string cause_of(const char* action, int code) {
  if (code == 0) return "it is cut short";
  if (code == EBADMSG) return "it is damaged: a checksum does not match";
  return std::string("could not ") + action + " it: " + std::generic_category().message(code);
}

uint32_t checksum_of_ids(std::span<const int64_t> ids) {
  return crc32c(std::as_bytes(ids).data(), ids.size_bytes(), best_instruction_set());
}

}  // namespace

FileFailure::FileFailure(const std::string& path, const char* action, int code)
    : std::runtime_error(path + ": " + cause_of(action, code)) {}

uint32_t record_checksum(const std::byte* record, int64_t record_bytes, int64_t id) {
  static const InstructionSet instructions = best_instruction_set();
  return crc32c(record, record_bytes - kChecksumBytes, instructions) ^
         static_cast<uint32_t>(mix(id));
}

bool records_are_intact(const std::byte* records, int64_t record_bytes,
                        std::span<const int64_t> ids) {
  for (const int64_t id : ids) {
    const uint32_t checksum = record_checksum(records, record_bytes, id);
    records += record_bytes;
    if (memcmp(records - kChecksumBytes, &checksum, kChecksumBytes) != 0) return false;
  }
  return true;
}

OpenRun::OpenRun(const std::string& path, int flags)
    : descriptor(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor < 0) throw FileFailure(path, "open", errno);
}

OpenRun::~OpenRun() { close(descriptor); }

std::vector<int64_t> read_run_ids(const std::string& path, int64_t records, int64_t record_bytes) {
  const OpenRun file(path, O_RDONLY);
  std::vector<int64_t> ids(records + 1);  // the last holds the checksum
  auto* const into = reinterpret_cast<std::byte*>(ids.data());
  for (int64_t done = 0, size = 8 * records + kChecksumBytes; done < size;) {
    const ssize_t bytes =
        pread(file.descriptor, into + done, size - done, records * record_bytes + done);
    if (bytes < 0 && errno == EINTR) continue;
    if (bytes <= 0) throw FileFailure(path, "read", bytes < 0 ? errno : 0);
    done += bytes;
  }
  const int64_t checksum = ids.back();
  ids.pop_back();
  if (checksum != checksum_of_ids(ids)) throw FileFailure(path, "read", EBADMSG);
  return ids;
}

RunWriter::RunWriter(std::string path, bool direct, int64_t record_bytes, int64_t buffer_bytes)
    : path_(std::move(path)),
      record_bytes_(record_bytes),
      buffer_bytes_(round_up(std::max(buffer_bytes, record_bytes) + kPage, kPage)),
      buffer_(zeroed_pages(buffer_bytes_)),
      file_(path_, O_WRONLY | O_CREAT | O_EXCL | (direct ? O_DIRECT : 0)) {}

std::byte* RunWriter::make_room() {
  if (filled_ + record_bytes_ > buffer_bytes_) flush();
  if (ids_.size() == ids_.capacity()) ids_.reserve(2 * ids_.size() + 1);
  return buffer_.get() + filled_;
}

void RunWriter::add(int64_t id) noexcept {
  const uint32_t checksum = record_checksum(buffer_.get() + filled_, record_bytes_, id);
  filled_ += record_bytes_;
  memcpy(buffer_.get() + filled_ - kChecksumBytes, &checksum, kChecksumBytes);
  ids_.push_back(id);
}

void RunWriter::seal() {
  const int64_t id_bytes = 8 * std::ssize(ids_), size = filled_ + id_bytes + kChecksumBytes;
  const uint32_t checksum = checksum_of_ids(ids_);
  const Pages end = zeroed_pages(round_up(size, kPage));
  memcpy(end.get(), buffer_.get(), filled_);
  std::ranges::copy(std::as_bytes(std::span(ids_)), end.get() + filled_);
  memcpy(end.get() + filled_ + id_bytes, &checksum, kChecksumBytes);
  write(end.get(), size);
  if (ftruncate(file_.descriptor, buffer_start_ + size) != 0) {
    throw FileFailure(path_, "write", errno);
  }
}

const std::byte* RunWriter::buffered(int64_t record) const {
  const int64_t offset = record * record_bytes_ - buffer_start_;
  return offset < 0 ? nullptr : buffer_.get() + offset;
}

RunWriter::Pages RunWriter::zeroed_pages(int64_t bytes) {
  Pages pages(static_cast<std::byte*>(aligned_alloc(kPage, bytes)), free);
  if (pages == nullptr) throw std::bad_alloc();
  memset(pages.get(), 0, bytes);
  return pages;
}

// Whole pages, as O_DIRECT asks, from where the buffer begins.
void RunWriter::write(const std::byte* pages, int64_t bytes) {
  for (int64_t done = 0, size = round_up(bytes, kPage); done < size;) {
    const ssize_t count = pwrite(file_.descriptor, pages + done, size - done, buffer_start_ + done);
    if (count < 0 && errno == EINTR) continue;
    if (count < kPage) throw FileFailure(path_, "write", count < 0 ? errno : ENOSPC);
    done += count / kPage * kPage;
    bytes_written_ += count;
  }
}

// The last page stays in the buffer until it is full, and is then written again.
void RunWriter::flush() {
  write(buffer_.get(), filled_);
  const int64_t whole = filled_ / kPage * kPage;
  memmove(buffer_.get(), buffer_.get() + whole, filled_ - whole);
  buffer_start_ += whole;
  filled_ -= whole;
}

}  // namespace wholestore::cpu
