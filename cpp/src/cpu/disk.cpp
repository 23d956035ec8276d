#include "cpu/disk.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "common/views.hpp"
#include "cpu/checksums.hpp"
#include "cpu/read_ring.hpp"

namespace wholestore::cpu {
namespace {

constexpr int64_t kPage = 4096;
constexpr int64_t kMostMergedBytes = 128 << 10, kMostBufferBytes = 16 << 20;
constexpr int64_t kRingDepth = 128, kMostThreads = 32;

struct Read {
  const FileRows* file;
  int64_t start, needed_end;  // in the file; whole blocks are asked for
  int64_t first, end;         // among the ids

  int64_t bytes() const { return round_up(needed_end - start, file->block); }

  bool is_intact(const std::byte* buffer, InstructionSet instructions) const {
    if (file->checksums == nullptr) return true;
    for (int64_t at = start; at < needed_end; at += kCheckedBlock) {
      const int64_t size = std::min(kCheckedBlock, needed_end - at);
      const uint32_t found = crc32c(buffer + (at - start), size, instructions);
      if (found != file->checksums[at / kCheckedBlock]) return false;
    }
    return true;
  }
};

// Room for each read that is under way.
class Buffers {
 public:
  Buffers(int64_t most, int64_t bytes)
      : bytes_(round_up(bytes, kPage)),
        count_(std::clamp<int64_t>(kMostBufferBytes / bytes_, 1, most)),
        memory_(static_cast<std::byte*>(aligned_alloc(kPage, count_ * bytes_)), free) {
    if (memory_ == nullptr) throw std::bad_alloc();
  }

  int64_t count() const { return count_; }
  std::byte* operator[](int64_t index) const { return memory_.get() + index * bytes_; }
  void leak() { memory_.release(); }

 private:
  int64_t bytes_, count_;
  std::unique_ptr<std::byte, void (*)(void*)> memory_;
};

class Reader {
 public:
  Reader(std::span<const FileRows> files, int64_t row_bytes, std::span<const int64_t> ids,
         std::byte* out)
      : files_(files), row_bytes_(row_bytes), ids_(ids), out_(out) {
    const FileRows* file = files.data();
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      while (ids[i] >= file->end_row) ++file;
      const int64_t at = offset_of(*file, i);
      int64_t start = at / file->block * file->block, end = at + row_bytes;
      if (file->checksums != nullptr) {
        start = at / kCheckedBlock * kCheckedBlock;
        end = std::min(round_up(end, kCheckedBlock), file->checked_bytes);
      }
      Read* last = reads_.empty() ? nullptr : &reads_.back();
      if (last != nullptr && last->file == file && start <= last->start + last->bytes() &&
          end - last->start <= kMostMergedBytes) {
        last->needed_end = end;
        last->end = i + 1;
      } else {
        reads_.push_back({file, start, end, i, i + 1});
      }
      longest_ = std::max(longest_, reads_.back().bytes());
    }
    outcome_.reads = std::ssize(reads_);
  }

  // False if the reads have to be made in another way.
  bool read_in_ring() {
    Buffers buffers(std::min(outcome_.reads, kRingDepth), longest_);
    std::vector<iovec> targets(buffers.count());
    std::vector<const Read*> held(buffers.count());
    ReadRing ring(buffers.count());
    if (!ring.works()) return false;
    int64_t next = 0, under_way = 0;
    const auto start_next = [&](int64_t slot) {
      if (next == outcome_.reads || failed_) return;
      const Read& read = *(held[slot] = &reads_[next++]);
      targets[slot] = {buffers[slot], static_cast<size_t>(read.bytes())};
      ring.queue(read.file->descriptor, read.start, &targets[slot], slot);
      ++under_way;
    };
    const std::function finished = [&](uint64_t slot, int bytes) {
      complete(*held[slot], buffers[slot], std::max(bytes, 0));
      --under_way;
      start_next(slot);
    };
    for (int64_t slot = 0; slot < buffers.count(); ++slot) start_next(slot);
    while (under_way > 0) {
      if (ring.advance(finished)) continue;
      buffers.leak();
      return false;
    }
    return true;
  }

  void read_on_threads() {
    const Buffers buffers(std::min(ceil_div(outcome_.reads, 4), kMostThreads), longest_);
    std::atomic<int64_t> next = 0;
    const auto work = [&](std::byte* buffer) {
      for (int64_t i = next++; i < outcome_.reads && !failed_; i = next++) {
        complete(reads_[i], buffer, 0);
      }
    };
    // Not the pool's, which arithmetic needs while a loader waits for the disk.
    std::vector<std::jthread> threads;
    try {
      for (int64_t i = 1; i < buffers.count(); ++i) threads.emplace_back(work, buffers[i]);
    } catch (const std::system_error&) {
      // At the process limit, the threads that exist do the work.
    }
    work(buffers[0]);
  }

  DiskOutcome outcome() const { return outcome_; }

 private:
  int64_t offset_of(const FileRows& file, int64_t i) const {
    return file.offset + (ids_[i] - file.first_row) * row_bytes_;
  }

  // Reads what the buffer still lacks after `done` bytes, and copies its rows out.
  void complete(const Read& read, std::byte* buffer, int64_t done) {
    while (read.start + done < read.needed_end) {
      const int64_t from = done / read.file->block * read.file->block;
      const ssize_t bytes =
          pread(read.file->descriptor, buffer + from, read.bytes() - from, read.start + from);
      if (bytes < 0 && errno == EINTR) continue;
      if (from + bytes <= done) return fail(read, bytes < 0 ? errno : 0);
      done = from + bytes;
    }
    if (!read.is_intact(buffer, instructions_)) return fail(read, EBADMSG);
    for (int64_t i = read.first; i < read.end; ++i) {
      memcpy(out_ + i * row_bytes_, buffer + (offset_of(*read.file, i) - read.start), row_bytes_);
    }
  }

  void fail(const Read& read, int error) {
    if (failed_.exchange(true)) return;
    outcome_.failed_file = read.file - files_.data();
    outcome_.error = error;
  }

  std::span<const FileRows> files_;
  int64_t row_bytes_, longest_ = 0;
  std::span<const int64_t> ids_;
  std::byte* out_;
  InstructionSet instructions_ = best_instruction_set();
  std::vector<Read> reads_;
  std::atomic<bool> failed_ = false;
  DiskOutcome outcome_;
};

}  // namespace

DiskOutcome read_rows(std::span<const FileRows> files, int64_t row_bytes,
                      std::span<const int64_t> ids, std::byte* out, bool use_ring) {
  if (ids.empty() || row_bytes == 0) return {};
  Reader reader(files, row_bytes, ids, out);
  const bool worth_a_ring = use_ring && reader.outcome().reads > 1;
  if (!worth_a_ring || !reader.read_in_ring()) reader.read_on_threads();
  return reader.outcome();
}

}  // namespace wholestore::cpu
