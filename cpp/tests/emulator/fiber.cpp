#include "fiber.hpp"

#include <cstdint>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
static void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
static void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
#endif

#ifdef __x86_64__
// swapcontext makes a system call for the signal mask, which costs ten times as much as this.
extern "C" void emulator_switch(void** save, void* const* load);
asm(R"(
  .pushsection .text
  .type emulator_switch, @function
emulator_switch:
  .irp register, rbx, rbp, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret
  .popsection
)");
#else
#define emulator_switch swapcontext
#endif

namespace emulator {

static thread_local Fiber* running;

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_(new char[kStackBytes]) {
#ifdef __x86_64__
  // Six registers, where to return to, and one word that aligns the stack as after a call.
  void** frame = reinterpret_cast<void**>(stack_.get() + kStackBytes) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(start) : nullptr;
  own_ = frame;
#else
  getcontext(&own_);
  own_.uc_stack = {stack_.get(), 0, kStackBytes};
  makecontext(&own_, start, 0);
#endif
}

void Fiber::start() {
  __sanitizer_finish_switch_fiber(nullptr, &running->caller_stack_, &running->caller_stack_bytes_);
  running->entry_();
}

void Fiber::resume() {
  running = this;
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(&saved, stack_.get(), kStackBytes);
  emulator_switch(&caller_, &own_);
  __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

void Fiber::yield() {
  Fiber& self = *running;
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(&saved, self.caller_stack_, self.caller_stack_bytes_);
  emulator_switch(&self.own_, &self.caller_);
  __sanitizer_finish_switch_fiber(saved, &self.caller_stack_, &self.caller_stack_bytes_);
}

}  // namespace emulator
