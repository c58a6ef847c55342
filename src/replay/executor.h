#pragma once

#include <span>

#include "replay/recorder.h"
#include "replay/schedule.h"

namespace lockstep::replay {

/// The memory of the temporaries of one program at a time.
class Arena {
 public:
  std::byte* reserve(size_t bytes, at::Device device);

 private:
  c10::Storage memory_;
};

/// Compiles a tape, and runs its stages.
class Executor {
 public:
  explicit Executor(const Tape& tape);
  Executor(const Executor&) = delete;
  /// With LOCKSTEP_REPLAY_PROFILE set, prints the time that each node has taken.
  ~Executor();

  /// Is given each stage, and a function that runs it.
  using Conductor = std::function<void(const Stage&, const std::function<void()>&)>;

  /// Takes a port for each buffer of the tape, and gives memory to the storages of the outputs.
  void run(std::span<const Port> ports, Arena& arena, const Conductor& conductor = {});

  const Schedule& plan() const { return schedule_; }

 private:
  void run_stage(const Stage& stage);
  void run_foreign(const Node& node);

  at::Device device_;
  Schedule schedule_;
  std::vector<std::byte*> addresses_;
  std::vector<c10::Storage> adopted_;
  /// Empty unless it is asked for.
  std::vector<double> seconds_;
  int64_t runs_ = 0;
};

}  // namespace lockstep::replay
