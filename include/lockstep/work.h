#pragma once

#include <chrono>
#include <memory>
#include <optional>

namespace lockstep {

/// An operation that goes on in the background, whether or not anyone waits. It keeps its tensors alive.
class Work {
 public:
  struct State {
    virtual ~State() = default;
    virtual bool is_completed() = 0;
    virtual void wait(std::optional<std::chrono::milliseconds> timeout) = 0;
    virtual int source_rank() const { return -1; }
  };

  /// Work that is already complete.
  Work() = default;
  explicit Work(std::shared_ptr<State> state) : state_(std::move(state)) {}

  /// Whether it has ended, well or badly. Never blocks.
  bool is_completed() const { return !state_ || state_->is_completed(); }

  /// Blocks until it has ended, and throws its error if it had one. Running out of `timeout`, which is the
  /// group's unless given, fails the group.
  void wait(std::optional<std::chrono::milliseconds> timeout = {}) const {
    if (state_) state_->wait(timeout);
  }

  /// Who sent the message that a completed irecv took.
  int source_rank() const { return state_ ? state_->source_rank() : -1; }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace lockstep
