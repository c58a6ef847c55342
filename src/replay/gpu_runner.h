#pragma once

#include <map>

#include "device/accelerator.h"
#include "replay/executor.h"

namespace lockstep::replay {

class GpuRunner;

/// What the programs of one player share.
struct Workspace {
  Arena arena;
  /// On a GPU: the streams that they run on, and those of their captures that are still there.
  std::vector<c10::Stream> streams;
  std::vector<std::weak_ptr<device::Capture>> captures;
  /// The runner of the last tape, if that was a whole step.
  std::shared_ptr<GpuRunner> latest;
};

/// Runs a program on two streams of a GPU. From its third run as a whole step, it launches one capture of
/// that.
///
/// A capture has fixed addresses. So an external that has ever moved, such as the batch, is copied to a place
/// of its own before each launch, and outputs are copied from theirs after it.
class GpuRunner {
 public:
  GpuRunner(std::shared_ptr<Executor> executor, at::Device device);

  void run(std::span<const Port> ports, Workspace& workspace, bool is_whole_step);
  /// See Player.
  bool await_writes_to(const c10::Storage& storage) const;

 private:
  // An external or an output.
  struct Border {
    int buffer = 0;
    const Block* block = nullptr;
    /// The last stage that writes it, or -1.
    int last_write = -1;
    const std::byte* address = nullptr;
    bool has_moved = false;
    /// Defined while the capture has a place of its own for it.
    at::Tensor copy;
  };

  // A storage that the program writes in place.
  struct Target {
    int last_write = -1;
    std::shared_ptr<device::Milestone> written;
  };

  void note_addresses(std::span<const Port> ports);
  void find_targets(std::span<const Port> ports);
  void capture(std::span<const Port> ports, Workspace& workspace);
  void launch(std::span<const Port> ports);
  void run_on_streams(std::span<const Port> ports, Arena& arena, c10::Stream aside);

  std::shared_ptr<Executor> executor_;
  at::Device device_;
  device::Accelerator& accelerator_;
  std::vector<Border> borders_;
  std::map<const c10::StorageImpl*, Target> targets_;
  std::shared_ptr<device::Capture> capture_;
  int whole_runs_ = 0;
};

}  // namespace lockstep::replay
