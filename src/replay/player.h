#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "lockstep/replay_status.h"
#include "replay/pause.h"

namespace lockstep::replay {

using Tensors = std::vector<at::Tensor>;

/// All that a piece of host code is known to depend on, apart from the values in tensors that last.
struct Circumstances {
  /// The tensors that may be others at the next run.
  Tensors inputs;
  /// Such as modes, and which parameters are trainable.
  std::vector<int64_t> facts;
  /// The most runs from one recording to the next. Nothing to choose it from their costs.
  std::optional<int> check_every;
};

/// Runs host code with its tensor operations deferred: they are recorded on a tape, which runs as one
/// compiled program when a value is needed. The player keeps the programs, so a tape that comes again is
/// only matched.
class Player {
 public:
  Player();
  Player(const Player&) = delete;
  ~Player();

  /// When this returns, every tensor that is still alive has its values. If `body` reaches a tensor's memory
  /// other than through ATen's operations, a Group, or under a Pause, it is stopped and run again eagerly,
  /// which is an error if it had paused.
  void run(const std::function<void()>& body);

  /// The same, but once `body` has recorded one tape several times under equal circumstances, that tape may
  /// run without it.
  Tensors run(const Circumstances& circumstances, const std::function<Tensors()>& body);

  /// Has the current stream of a GPU wait until the last run has written all that it writes of `storage`,
  /// which may be well before its end. False if that point is not known.
  bool await_writes_to(const c10::Storage& storage) const;

  const ReplayStatus& status() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep::replay
