#pragma once

#include <nlohmann/json.hpp>

#include "checkpoint/optimizer_state.h"
#include "lockstep/checkpointer.h"

namespace lockstep::checkpoint {

/// A checkpoint in memory, as docs/checkpoints.md describes it.
struct Contents {
  nlohmann::json manifest = nlohmann::json::object();
  /// By file name.
  std::map<std::string, NamedTensors> files;
};

/// The files of every checkpoint, beside its manifest.
inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kOptimizerFile = "optimizer.safetensors";
inline constexpr const char* kRanksFile = "ranks.safetensors";
inline constexpr const char* kValuesFile = "values.safetensors";

/// One rank's part of the state at one moment, which later training cannot change.
class Snapshot {
 public:
  /// Never communicates.
  Snapshot(const TrainingState& state, int64_t step);

  /// The whole checkpoint, on rank 0. Throws if the ranks' parameters differ. Collective.
  Contents gather(const Group& group) &&;

 private:
  nlohmann::json manifest_;
  NamedTensors parameters_, buffers_, own_, values_;
  std::vector<std::pair<std::string, StateCopy>> optimizer_states_;
};

/// Throws an InputError for a state that no checkpoint can hold.
void check_savable(const TrainingState& state);

/// Throws an InputError that says why, if `contents` does not fit `state`. The result changes the state.
std::function<void()> plan_restore(const Contents& contents, TrainingState& state, const Group& group);

}  // namespace lockstep::checkpoint
