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

static thread_local Fiber* starting;

Fiber::Fiber(void (*entry)())
    : entry_(entry),
      own_stack_(new char[kStackBytes]),
      stack_(own_stack_.get()),
      stack_bytes_(kStackBytes) {
#ifdef __x86_64__
  // Six registers, where to return to, and one word that aligns the stack as after a call.
  void** frame = reinterpret_cast<void**>(own_stack_.get() + kStackBytes) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(start) : nullptr;
  context_ = frame;
#else
  getcontext(&context_);
  context_.uc_stack = {own_stack_.get(), 0, kStackBytes};
  makecontext(&context_, start, 0);
#endif
}

void Fiber::start() {
  Fiber& previous = *starting->previous_;
  __sanitizer_finish_switch_fiber(nullptr, &previous.stack_, &previous.stack_bytes_);
  starting->entry_();
}

void Fiber::switch_to(Fiber& next) {
  if (next.previous_ == nullptr) starting = &next;
  next.previous_ = this;
  void* saved = nullptr;
  __sanitizer_start_switch_fiber(&saved, next.stack_, next.stack_bytes_);
  emulator_switch(&context_, &next.context_);
  __sanitizer_finish_switch_fiber(saved, &previous_->stack_, &previous_->stack_bytes_);
}

}  // namespace emulator
