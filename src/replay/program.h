#pragma once

#include "replay/executor.h"
#include "replay/gpu_runner.h"

namespace lockstep::replay {

/// A compiled tape.
class Program {
 public:
  explicit Program(const Tape& tape)
      : device_(tape.device),
        executor_(std::make_shared<Executor>(tape)),
        gpu_(device_.is_cpu() ? nullptr : std::make_shared<GpuRunner>(executor_, device_)) {}

  /// Takes a port for each buffer of the tape, and gives memory to the storages of the outputs.
  void run(std::span<const Port> ports, Workspace& workspace, bool is_whole_step) {
    if (!gpu_) return executor_->run(ports, workspace.arena);
    gpu_->run(ports, workspace, is_whole_step);
    workspace.latest = is_whole_step ? gpu_ : nullptr;
  }

  at::Device device() const { return device_; }

 private:
  at::Device device_;
  std::shared_ptr<Executor> executor_;
  std::shared_ptr<GpuRunner> gpu_;
};

}  // namespace lockstep::replay
