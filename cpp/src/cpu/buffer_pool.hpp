#pragma once

#include <cstddef>
#include <memory>

// Recycled host buffers for results and workspace. The page faults of a fresh buffer cost more
// than the gather that fills it. A buffer returns to the pool when its last owner lets go.

namespace wholestore::cpu {

// Null if no idle buffer suits.
std::shared_ptr<void> reuse_buffer(size_t bytes);

std::shared_ptr<void> new_buffer(size_t bytes);

// From now on the oldest idle buffers go back to the system when all together are larger.
void limit_idle_buffers(size_t bytes);

// Gives every idle buffer back to the system.
void trim_buffers();

}  // namespace wholestore::cpu
