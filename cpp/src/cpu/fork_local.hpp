#pragma once

#include <pthread.h>

namespace wholestore::cpu {

// One T for each process, never destroyed, so that it outlives every thread. A forked child gets a
// new one: the parent's threads do not exist there, and its locks may be held for ever.
template <class T>
T& fork_local() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

}  // namespace wholestore::cpu
