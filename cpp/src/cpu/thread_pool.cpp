#include "cpu/thread_pool.hpp"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "cpu/fork_local.hpp"

namespace wholestore::cpu {
namespace {

struct Job {
  const std::function<void(int64_t)>& task;
  int64_t tasks;
  std::atomic<int64_t> next = 0;

  void work() {
    for (int64_t index = next++; index < tasks; index = next++) task(index);
  }
};

class ThreadPool {
 public:
  void run(Job& job, int helpers, const std::function<void()>& meanwhile) {
    std::unique_lock lock(mutex_);
    if (job_ != nullptr) {
      lock.unlock();
      return job.work();
    }
    hire(helpers);
    job_ = &job;
    vacancies_ = helpers;
    lock.unlock();
    for (int i = 0; i < helpers; ++i) posted_.notify_one();
    job.work();
    lock.lock();
    vacancies_ = 0;
    const auto is_done = [&] { return working_ == 0; };
    while (meanwhile && !finished_.wait_for(lock, std::chrono::milliseconds(50), is_done)) {
      lock.unlock();
      meanwhile();
      lock.lock();
    }
    finished_.wait(lock, is_done);
    job_ = nullptr;
  }

 private:
  void hire(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // At the process limit, the threads that exist do the work.
    }
  }

  [[noreturn]] void serve() {
    pthread_setname_np(pthread_self(), "wholestore");
    std::unique_lock lock(mutex_);
    for (;;) {
      posted_.wait(lock, [&] { return vacancies_ > 0; });
      --vacancies_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  Job* job_ = nullptr;
  int workers_ = 0, vacancies_ = 0, working_ = 0;
};

}  // namespace

void run_tasks(int threads, int64_t tasks, const std::function<void(int64_t)>& task,
               const std::function<void()>& meanwhile) {
  Job job{task, tasks};
  const int helpers = static_cast<int>(std::min<int64_t>(threads, tasks)) - 1;
  if (helpers <= 0) return job.work();
  fork_local<ThreadPool>().run(job, helpers, meanwhile);
}

}  // namespace wholestore::cpu
