#include "cpu/row_claims.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "common/error.hpp"

namespace wholestore::cpu {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int kSeats = 256, kNobody = -1;
constexpr auto kSpin = 50us;  // most claims are over sooner than a sleeper could be woken
constexpr auto kNap = 1ms;    // after which the awaited seat may be another writer's
// A sleeper lets others pass for so long for each seat in use, and only then stays in the queue. A
// queue of sleepers moves slowly, and so must have the time to empty.
constexpr auto kPatience = 150us;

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

  bool lock_within_nap() {
    const auto end = std::chrono::system_clock::now().time_since_epoch() + kNap;
    const timespec time = {end / 1s, end % 1s / 1ns};
    return has_locked(pthread_mutex_timedlock(&mutex, &time));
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

// A writer shows its claim at a seat, draws a ticket, and waits for the overlapping claims that
// have lower tickets. So none starves, and one that waits or is suspended holds up only its own
// rows. It holds its seat's mutex throughout, so a claim whose mutex is free is a dead thread's.
struct RowClaims::Shared {
  std::atomic<uint64_t> tickets_drawn;
  std::atomic<int> seats_used;
  struct {
    std::atomic<uint64_t> range, ticket;
  } claims[kSeats];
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
  int code = 0;
  for (RobustMutex& seat : shared_->seats) code = code != 0 ? code : seat.create();
  if (code != 0) {
    munmap(mapped, size());
    errno = code;
    throw_system_error("create the locks of writes");
  }
}

RowClaims::~RowClaims() { munmap(shared_, size()); }

int RowClaims::try_claim(Range range) {
  const int own = join_queue(range);
  if (own == kBusy || seat_ahead_of(own) == kNobody) return own;
  release(own);
  return kBusy;
}

int RowClaims::claim(Range range, std::chrono::nanoseconds limit) {
  int own;
  if (spin([&] { return (own = try_claim(range)) != kBusy; })) return own;
  for (const auto start = Clock::now();;) {
    if (own == kBusy) own = join_queue(range);
    const int ahead = own == kBusy ? kSeats - 1 : seat_ahead_of(own);
    if (ahead == kNobody) return own;
    const auto waited = Clock::now() - start;
    const bool stays = waited >= kPatience * shared_->seats_used.load() && waited < limit;
    if (own != kBusy && !stays) release(std::exchange(own, kBusy));
    if (waited >= limit) return kBusy;
    if (shared_->seats[ahead].lock_within_nap()) release(ahead);
  }
}

// Returns kBusy if all seats are taken. The second round finds those of dead threads.
int RowClaims::join_queue(Range range) {
  auto& [tickets_drawn, seats_used, claims, seats] = *shared_;
  for (int tries = 0; tries < 2 * kSeats; ++tries) {
    const int own = tries % kSeats;
    if ((tries < kSeats && claims[own].range != kNoClaim) || !seats[own].try_lock()) continue;
    for (int used = seats_used; used <= own;) seats_used.compare_exchange_weak(used, own + 1);
    // Whoever draws a later ticket sees this range, and beside it this ticket or an older one.
    claims[own].range.store(packed(range), std::memory_order_release);
    claims[own].ticket.store(++tickets_drawn, std::memory_order_release);
    return own;
  }
  return kBusy;
}

int RowClaims::seat_ahead_of(int own) {
  auto& [tickets_drawn, seats_used, claims, seats] = *shared_;
  const uint64_t range = claims[own].range, ticket = claims[own].ticket;
  for (int seat = 0, end = seats_used; seat < end; ++seat) {
    if (!overlap(claims[seat].range, range) || claims[seat].ticket >= ticket) continue;
    if (!seats[seat].try_lock()) return seat;
    release(seat);
  }
  return kNobody;
}

void RowClaims::release(int seat) {
  shared_->claims[seat].range.store(kNoClaim, std::memory_order_release);
  shared_->seats[seat].unlock();
}

}  // namespace wholestore::cpu
