#include "comm/sequencer.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "lockstep/error.h"
#include "shm/host.h"

namespace lockstep::comm {

struct Sequencer::Queue {
  std::atomic<uint64_t> issued = 0;
  std::atomic<uint64_t> serving = 0;

  std::mutex mutex;
  /// The worker listens apart, so that it is woken only when there is something for it to do.
  std::condition_variable served;
  std::condition_variable runnable;
  std::deque<std::shared_ptr<Task>> tasks;
  /// The thread that is running a task.
  std::thread::id runner;
  /// Null once the sequencer is gone.
  std::function<void(const std::string&)> fail;

  bool has_runnable_task() const;
  void run_task(std::unique_lock<std::mutex>& lock);
  void notify() {
    served.notify_all();
    if (has_runnable_task()) runnable.notify_one();
  }

  /// Waits for `done()`, running the tasks ahead of it meanwhile unless there is a `timeout` to keep.
  template <class Done>
  void wait(std::unique_lock<std::mutex>& lock, Done done, std::optional<std::chrono::milliseconds> timeout);
};

class Sequencer::Task final : public Work::State {
 public:
  Task(std::shared_ptr<Queue> queue, std::function<void()> job)
      : queue(std::move(queue)), job(std::move(job)) {}

  bool is_completed() override { return done; }

  void wait(std::optional<std::chrono::milliseconds> timeout) override {
    std::unique_lock lock(queue->mutex);
    if (queue->runner == std::this_thread::get_id() && ticket >= queue->serving && !done) {
      // A future's callback runs at the end of the task that completes the future, and may wait for that
      // task.
      if (ticket == queue->serving) return;
      throw InputError("a background task cannot wait for work that comes after it");
    }
    queue->wait(lock, [this] { return done.load(); }, timeout);
    if (error) std::rethrow_exception(error);
  }

  void run() {
    try {
      job();
    } catch (...) {
      error = std::current_exception();
    }
  }

  std::shared_ptr<Queue> queue;
  std::function<void()> job;
  uint64_t ticket = 0;
  std::exception_ptr error;
  std::atomic<bool> done = false;
};

bool Sequencer::Queue::has_runnable_task() const {
  return !tasks.empty() && tasks.front()->ticket == serving;
}

void Sequencer::Queue::run_task(std::unique_lock<std::mutex>& lock) {
  std::shared_ptr<Task> task = std::move(tasks.front());
  tasks.pop_front();
  runner = std::this_thread::get_id();
  lock.unlock();
  task->run();
  lock.lock();
  runner = {};
  ++serving;
  notify();
  // The job may hold the last handle on the group, or tensors that need Python's lock, so it is dropped
  // without ours. That comes before `done`, so that a waiter's own handle is the last, and the group ends
  // with it.
  lock.unlock();
  task->job = nullptr;
  lock.lock();
  task->done = true;
  served.notify_all();
}

template <class Done>
void Sequencer::Queue::wait(std::unique_lock<std::mutex>& lock, Done done,
                            std::optional<std::chrono::milliseconds> timeout) {
  constexpr auto kNone = std::chrono::milliseconds::max();
  auto limit = timeout.value_or(kNone);
  for (const auto start = shm::Clock::now(); !done();) {
    if (limit == kNone && has_runnable_task()) {
      run_task(lock);
    } else if (std::chrono::floor<std::chrono::milliseconds>(shm::Clock::now() - start) >= limit) {
      if (fail) fail("timed out after the " + std::to_string(limit.count()) + " ms given to wait()");
      limit = kNone;
    } else if (served.wait_for(lock, shm::kTick) == std::cv_status::timeout) {
      lock.unlock();
      try {
        shm::check_interrupt();
      } catch (...) {
        lock.lock();
        if (fail) fail("was interrupted");
        throw;
      }
      lock.lock();
    }
  }
}

Sequencer::Sequencer(std::function<void(const std::string&)> fail) : queue_(std::make_shared<Queue>()) {
  queue_->fail = std::move(fail);
}

Sequencer::~Sequencer() {
  std::deque<std::shared_ptr<Task>> dropped;
  std::unique_lock lock(queue_->mutex);
  dropped.swap(queue_->tasks);
  if (!dropped.empty() || queue_->runner != std::thread::id())
    queue_->fail("left the group with work unfinished");
  queue_->served.wait(lock, [&] { return queue_->runner == std::thread::id(); });
  queue_->fail = nullptr;
  for (const auto& task : dropped) {
    task->error = std::make_exception_ptr(CommError("the group was destroyed before this work began"));
    task->done = true;
  }
  queue_->served.notify_all();
  queue_->runnable.notify_one();
  // The worker may be this very thread, or be waiting for a lock that this thread's caller holds. It shares
  // the queue, touches nothing else, and ends by itself.
  if (worker_.joinable()) worker_.detach();
}

Sequencer::Turn::Turn(Sequencer& sequencer) : queue_(sequencer.queue_.get()) {
  uint64_t ticket = queue_->serving.load(std::memory_order_acquire);
  if (queue_->issued.compare_exchange_strong(ticket, ticket + 1)) return;

  std::unique_lock lock(queue_->mutex);
  if (queue_->runner == std::this_thread::get_id()) {
    queue_ = nullptr;
    return;
  }
  ticket = queue_->issued++;
  try {
    queue_->wait(lock, [&] { return queue_->serving == ticket; }, std::nullopt);
  } catch (...) {
    // An empty task passes the ticket on.
    auto task = std::make_shared<Task>(sequencer.queue_, [] {});
    task->ticket = ticket;
    const auto later =
        std::ranges::find_if(queue_->tasks, [&](const auto& other) { return other->ticket > ticket; });
    queue_->tasks.insert(later, std::move(task));
    queue_->notify();
    throw;
  }
}

Sequencer::Turn::~Turn() {
  if (queue_ == nullptr || ++queue_->serving == queue_->issued) return;
  const std::scoped_lock lock(queue_->mutex);
  queue_->notify();
}

Work Sequencer::submit(std::function<void()> job) {
  const auto task = std::make_shared<Task>(queue_, std::move(job));
  std::unique_lock lock(queue_->mutex);
  if (queue_->runner == std::this_thread::get_id()) {
    lock.unlock();
    task->run();
    task->job = nullptr;
    task->done = true;
    return Work(task);
  }
  task->ticket = queue_->issued++;
  queue_->tasks.push_back(task);
  if (!worker_.joinable()) {
    worker_ = std::thread([queue = queue_] {
      std::unique_lock lock(queue->mutex);
      while (queue->runnable.wait(lock, [&] { return !queue->fail || queue->has_runnable_task(); }),
             queue->fail) {
        queue->run_task(lock);
      }
    });
  }
  const bool is_runnable = queue_->has_runnable_task();
  lock.unlock();
  if (is_runnable) queue_->runnable.notify_one();
  return Work(task);
}

}  // namespace lockstep::comm
