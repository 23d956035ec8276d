#include "simt.hpp"

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.hpp"
#include "state.hpp"

thread_local uint3 blockIdx, gridDim;
static thread_local uint3 thread_index;
static thread_local unsigned block_size;

const uint3 emulated_thread_index() { return thread_index; }
const dim3 emulated_block_size() { return block_size; }

namespace emulator {
namespace {

// Runs the threads of one block at a time, in rounds from one barrier to the next. Each thread
// hands over straight to the next one, so that the processor predicts where a switch returns to.
class Scheduler {
 public:
  void run(unsigned blocks, unsigned threads, const Closure& kernel) {
    gridDim = {blocks, 1, 1};
    block_size = threads;
    kernel_ = &kernel;
    while (fibers_.size() < threads) fibers_.push_back(std::make_unique<Fiber>(run_kernels));
    order_ = shuffled(threads);
    for (const unsigned block : shuffled(blocks)) {
      blockIdx = {block, 0, 0};
      first_round_ = true;
      do {
        waiting_ = turn_ = 0;
        std::rotate(order_.begin(), order_.begin() + random_() % threads, order_.end());
        caller_.switch_to(*begin_turn());
        require(waiting_ == 0 || waiting_ == threads, "some threads skipped a __syncthreads");
        first_round_ = false;
      } while (waiting_ > 0);
    }
  }

  void end_turn(bool at_barrier) {
    waiting_ += at_barrier;
    std::unique_ptr<Fiber>& own = fibers_[order_[turn_]];
    if (++turn_ == order_.size()) return own->switch_to(caller_);
    std::unique_ptr<Fiber>& next = begin_turn();
    // This thread has ended and the next has not begun, so it can have this stack with no switch.
    if (first_round_ && !at_barrier) return own.swap(next);
    own->switch_to(*next);
  }

 private:
  static void run_kernels();

  std::unique_ptr<Fiber>& begin_turn() {
    thread_index = {order_[turn_], 0, 0};
    return fibers_[order_[turn_]];
  }

  std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

  Fiber caller_;
  std::vector<std::unique_ptr<Fiber>> fibers_;  // by thread
  std::vector<unsigned> order_;
  std::mt19937 random_{1};
  const Closure* kernel_ = nullptr;
  unsigned turn_ = 0, waiting_ = 0;
  bool first_round_ = true;
};

thread_local Scheduler scheduler;

void Scheduler::run_kernels() {
  for (Scheduler& own = scheduler;; own.end_turn(false)) (*own.kernel_)();
}

}  // namespace

void launch(unsigned blocks, unsigned threads, cudaStream_t stream, const Closure& kernel) {
  require(blocks >= 1 && blocks <= INT32_MAX, "a grid has 1 to 2^31 - 1 blocks");
  require(threads >= 1 && threads <= 1024, "a block has 1 to 1024 threads");
  count_launch();
  state().threads += int64_t{blocks} * threads;
  // Few blocks, so that the loops over the grid run more than once in tests of modest size.
  machine()->launch(stream, kernel, [=] { scheduler.run(std::min(blocks, 5u), threads, kernel); });
}

void call_library(cudaStream_t stream, const Closure& call) {
  count_launch();
  machine()->call_library(stream, call);
}

void note_sort(int key_bits, int sorted_bits) {
  state().key_bits = key_bits;
  state().sorted_bits = sorted_bits;
}

void violation(const char* rule) {
  fprintf(stderr, "emulator: CUDA rule broken: %s\n", rule);
  abort();
}

}  // namespace emulator

void __syncthreads() { emulator::scheduler.end_turn(true); }
