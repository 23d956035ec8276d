#pragma once

#include <cstddef>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

// A stack that runs `entry`, which never returns, in turns with the code that resumes it.
class Fiber {
 public:
  explicit Fiber(void (*entry)());

  void resume();
  // Called on the fiber. Returns to `resume`.
  static void yield();

 private:
  static constexpr size_t kStackBytes = 64 << 10;

  static void start();

#ifdef __x86_64__
  using Context = void*;
#else
  using Context = ucontext_t;
#endif

  void (*entry_)();
  std::unique_ptr<char[]> stack_;
  Context own_, caller_;
  const void* caller_stack_ = nullptr;
  size_t caller_stack_bytes_ = 0;
};

}  // namespace emulator
