#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <filesystem>
#include <variant>

#include "lockstep/loader.h"
#include "lockstep/metrics.h"

namespace lockstep {

/// All that a run needs to go on. It refers to the program's own objects, which must outlive the
/// Checkpointer. Every rank's random state is saved too.
struct TrainingState {
  using Value = std::variant<int64_t*, double*, std::string*, at::Tensor>;

  Model model;
  /// Lockstep's, or LibTorch's SGD, Adam, AdamW, Adagrad or RMSprop.
  std::vector<torch::optim::Optimizer*> optimizers;
  std::vector<torch::optim::LRScheduler*> schedulers;
  std::optional<Loader> loader;
  /// Each rank's sums so far.
  std::vector<Meter*> meters;
  /// Variables of the program's own. Rank 0's are saved, and every rank gets them back.
  std::map<std::string, Value> values;
  /// What must not change when a run resumes, such as {"data set", splits.fingerprint}.
  Metadata identity;
};

struct CheckpointOptions {
  /// How many of the latest checkpoints stay.
  int keep = 3;
  /// Whether save() copies the state and returns, or writes it with no copy. By default it copies, unless the
  /// model is sharded or in stages, where memory is what is short.
  std::optional<bool> background;
};

/// The checkpoints of one run, in a folder that only rank 0 needs to see. Every call is collective, and an
/// error reaches every rank.
class Checkpointer {
 public:
  /// Makes the folder, and refuses one that another job is using.
  Checkpointer(const Group& group, const std::filesystem::path& folder, TrainingState state,
               const CheckpointOptions& options = {});
  Checkpointer(Checkpointer&&) noexcept;
  Checkpointer& operator=(Checkpointer&&) noexcept;
  /// Finishes a save that is under way, but can only print its error: call wait() first.
  ~Checkpointer();

  /// Restores the latest sound checkpoint, from any number and layout of ranks, and returns its step. Returns
  /// nothing if the folder has none. One that does not fit the state is an InputError, and nothing is
  /// changed.
  std::optional<int64_t> resume();

  /// Saves the state, if need be in the background. First waits for the save before.
  /// Steps must not decrease, and a folder that held checkpoints must have been resumed from.
  void save(int64_t step);
  /// Returns once the last save is on disk, or throws its error.
  void wait();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
