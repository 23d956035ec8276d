#include "cpu/row_claims.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "common/error.hpp"

namespace wholestore::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kSeats = 256;
constexpr auto kSpin = 50us;  // most claims are over sooner than a sleeper could be woken

// Tries for a short while, with pauses in which others may use the same cache lines.
template <class Try>
bool spin(Try&& succeeds) {
  if (succeeds()) return true;
  const auto end = Clock::now() + kSpin;
  for (auto pause = 100ns; Clock::now() < end; pause = std::min(2 * pause, 800ns)) {
    for (const auto next = Clock::now() + pause; Clock::now() < next;) continue;
    if (succeeds()) return true;
  }
  return false;
}

// The kernel passes it on when its holder dies. What it guards is valid at every moment.
struct alignas(64) RobustMutex {
  pthread_mutex_t mutex;

  int create() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    return pthread_mutex_init(&mutex, &attributes);
  }

  bool try_lock() { return has_locked(pthread_mutex_trylock(&mutex)); }

  // In slices, since a wait goes by the wall clock, which may be set.
  bool lock_by(Clock::time_point deadline) {
    do {
      const auto end = std::chrono::system_clock::now().time_since_epoch() + 50ms;
      const timespec slice = {end / 1s, end % 1s / 1ns};
      if (has_locked(pthread_mutex_timedlock(&mutex, &slice))) return true;
    } while (Clock::now() < deadline);
    return false;
  }

  void unlock() { pthread_mutex_unlock(&mutex); }

  bool has_locked(int code) {
    return code == 0 || (code == EOWNERDEAD && pthread_mutex_consistent(&mutex) == 0);
  }
};

constexpr uint64_t kNoClaim = 0;

uint64_t packed(RowClaims::Range range) {
  return (uint64_t{range.table} + 1) << 32 | uint32_t{range.first} << 16 | range.last;
}

bool overlap(uint64_t a, uint64_t b) {
  const auto begins_by_end = [](uint64_t x, uint64_t y) {
    return uint16_t(x >> 16) <= uint16_t(y);
  };
  return a >> 32 == b >> 32 && begins_by_end(a, b) && begins_by_end(b, a);
}

}  // namespace

// Claims are made one at a time, under the `door`, which a sleeper keeps so as not to starve.
// The holder of a claim holds its seat's mutex, so a claim whose mutex is free is a dead thread's.
struct RowClaims::Shared {
  RobustMutex door;
  int seats_used;
  std::atomic<uint64_t> claims[kSeats];
  RobustMutex seats[kSeats];
};

int64_t RowClaims::size() { return sizeof(Shared); }

RowClaims::RowClaims(int descriptor, bool creates) {
  while (creates && fallocate(descriptor, 0, 0, size()) != 0) {
    if (errno != EINTR) throw_system_error("allocate the locks of writes");
  }
  void* mapped = mmap(nullptr, size(), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (mapped == MAP_FAILED) throw_system_error("map the locks of writes");
  shared_ = static_cast<Shared*>(mapped);
  if (!creates) return;
  int code = shared_->door.create();
  for (RobustMutex& seat : shared_->seats) code = code != 0 ? code : seat.create();
  if (code != 0) {
    munmap(mapped, size());
    errno = code;
    throw_system_error("create the locks of writes");
  }
}

RowClaims::~RowClaims() { munmap(shared_, size()); }

int RowClaims::try_claim(Range range) {
  if (!spin([&] { return shared_->door.try_lock(); })) return kBusy;
  return attempt(range, [](RobustMutex& seat) { return seat.try_lock(); });
}

int RowClaims::claim(Range range, std::chrono::nanoseconds limit) {
  int own;
  if (spin([&] { return (own = try_claim(range)) != kBusy; })) return own;
  const auto deadline = Clock::now() + limit;
  if (!shared_->door.lock_by(deadline)) return kBusy;
  return attempt(range, [&](RobustMutex& seat) { return seat.lock_by(deadline); });
}

// Called with the door locked, which it unlocks. `lock` takes a seat that is in the way.
template <class Lock>
int RowClaims::attempt(Range range, Lock&& lock) {
  auto& [door, seats_used, claims, seats] = *shared_;
  const uint64_t wanted = packed(range);
  int own = kBusy;
  for (int seat = 0; seat < seats_used; ++seat) {
    const uint64_t held = claims[seat].load(std::memory_order_acquire);
    if (overlap(held, wanted) || (own == kBusy && seat == kSeats - 1)) {
      if (!lock(seats[seat])) {
        if (own != kBusy) seats[own].unlock();
        door.unlock();
        return kBusy;
      }
      claims[seat].store(kNoClaim, std::memory_order_relaxed);
      if (own == kBusy) own = seat;
      if (own != seat) seats[seat].unlock();
    } else if (own == kBusy && held == kNoClaim && seats[seat].try_lock()) {
      own = seat;
    }
  }
  if (own == kBusy) seats[own = seats_used++].try_lock();  // which nobody has had yet
  claims[own].store(wanted, std::memory_order_relaxed);
  door.unlock();
  return own;
}

void RowClaims::release(int seat) {
  shared_->claims[seat].store(kNoClaim, std::memory_order_release);
  shared_->seats[seat].unlock();
}

}  // namespace wholestore::cpu
