#pragma once

#include <cstddef>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

// A stack that runs in turns with others on one thread.
class Fiber {
 public:
  // Stands for the thread's own stack.
  Fiber() = default;
  // `entry` never returns.
  explicit Fiber(void (*entry)());

  // Called on this fiber. Returns when another one switches back to it.
  void switch_to(Fiber& next);

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  static void start();

#ifdef __x86_64__
  using Context = void*;
#else
  using Context = ucontext_t;
#endif

  void (*entry_)() = nullptr;
  std::unique_ptr<char[]> own_stack_;
  Context context_{};
  // For ASan, which tells where the thread's own stack lies at the first switch from it.
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  Fiber* previous_ = nullptr;
};

}  // namespace emulator
