#pragma once

#include <functional>
#include <memory>

namespace lockstep::replay {

/// Runs host code with its tensor operations deferred: they are recorded on a tape, which runs as one
/// compiled program when a value is needed. The player keeps the programs, so a tape that comes again is
/// only matched.
class Player {
 public:
  Player();
  Player(const Player&) = delete;
  ~Player();

  /// When this returns, every tensor that is still alive has its values. `body` must reach the memory of
  /// tensors only through ATen's operations, a Group, or under a Pause.
  void run(const std::function<void()>& body);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Runs what this thread has deferred, and defers nothing while it lives. Outside a Player it does nothing.
class Pause {
 public:
  Pause();
  Pause(const Pause&) = delete;
  ~Pause();
};

}  // namespace lockstep::replay
