#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "lockstep/work.h"

namespace lockstep::comm {

/// Runs a group's collectives one at a time, in the order in which they were asked for.
///
/// Each takes a ticket. A blocking call runs on its caller's thread when its ticket comes up, which with
/// nothing ahead of it costs two atomic operations. A background task runs on a worker thread, or on a thread
/// that would otherwise wait for it.
class Sequencer {
  struct Queue;
  class Task;

 public:
  /// `fail` fails the group, which ends whatever collective is running.
  explicit Sequencer(std::function<void(const std::string&)> fail);
  /// Drops the tasks that have not started, and fails the group if there were any, or if one is running.
  ~Sequencer();

  /// The right to run collectives. A task has it already, and takes it again for nothing.
  class Turn {
   public:
    explicit Turn(Sequencer& sequencer);
    Turn(const Turn&) = delete;
    ~Turn();

   private:
    Queue* queue_;
  };

  /// From within a task, runs `job` at once.
  Work submit(std::function<void()> job);

 private:
  std::shared_ptr<Queue> queue_;
  std::thread worker_;
};

}  // namespace lockstep::comm
