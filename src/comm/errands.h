#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep::comm {

/// Runs jobs that block, each at once on a thread of its own. Threads are kept for later jobs.
class Errands {
 public:
  void run(std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    if (jobs_.size() > idle_) threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
    has_jobs_.notify_one();
  }

  /// Waits for the jobs to end. No more may be added.
  void join() { threads_.clear(); }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    for (++idle_; has_jobs_.wait(lock, stop, [&] { return !jobs_.empty(); }); ++idle_) {
      --idle_;
      std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      std::exchange(job, nullptr)();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any has_jobs_;
  std::deque<std::function<void()>> jobs_;
  size_t idle_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace lockstep::comm
