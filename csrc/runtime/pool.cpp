#include "runtime/pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace fac {
namespace {

// Waking a thread takes about this long, and the passes of one call follow each other sooner. Waiting any longer
// without sleeping would hold a core that PyTorch's next operator needs.
constexpr std::chrono::microseconds kSpinTime{50};

template <class Condition>
void spin_until(Condition condition) {
  const auto end = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition() && std::chrono::steady_clock::now() < end) {
  }
}

class Pool {
 public:
  void run(void (*work)(void*), void* argument, int threads) {
    Call call{work, argument, threads - 1};
    open(call);
    work(argument);
    close(call);
  }

 private:
  struct Call {
    void (*work)(void*);
    void* argument;
    int vacancies;
    std::atomic<int> helpers{0};  // at work now
  };

  void open(Call& call) {
    const int wanted = call.vacancies;
    {
      const std::lock_guard lock(mutex_);
      try {
        for (; threads_ < wanted; ++threads_) std::thread(&Pool::help, this).detach();
      } catch (const std::system_error&) {
        // The threads that did start share all the work.
      }
      open_.push_back(&call);
      has_work_ = true;
    }
    for (int i = 0; i < wanted; ++i) opened_.notify_one();
  }

  void close(Call& call) {
    const auto finished = [&] { return call.helpers == 0; };
    std::unique_lock lock(mutex_);
    withdraw(call);
    lock.unlock();
    spin_until(finished);
    lock.lock();
    finished_.wait(lock, finished);
  }

  void withdraw(const Call& call) {
    open_.erase(std::remove(open_.begin(), open_.end(), &call), open_.end());
    has_work_ = !open_.empty();
  }

  [[noreturn]] void help() {
    const auto has_work = [this] { return has_work_.load(); };
    for (;; spin_until(has_work)) {
      std::unique_lock lock(mutex_);
      opened_.wait(lock, has_work);
      Call& call = *open_.front();
      ++call.helpers;
      if (--call.vacancies == 0) withdraw(call);
      lock.unlock();
      call.work(call.argument);
      lock.lock();
      if (--call.helpers == 0) finished_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable opened_, finished_;
  std::vector<Call*> open_;
  std::atomic<bool> has_work_{false};
  int threads_ = 0;
};

// Never destroyed: its threads sleep in it until the process ends, and after a fork its mutex may stay locked.
std::atomic<Pool*> current{nullptr};

Pool& pool() {
  Pool* found = current;
  if (found) return *found;
  auto made = std::make_unique<Pool>();
  return current.compare_exchange_strong(found, made.get()) ? *made.release() : *found;
}

}  // namespace

void run_on_pool(void (*work)(void*), void* argument, int threads) { pool().run(work, argument, threads); }

void abandon_pool() { current = nullptr; }

}  // namespace fac
