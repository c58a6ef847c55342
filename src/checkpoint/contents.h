#pragma once

#include <nlohmann/json.hpp>

#include "checkpoint/optimizer_state.h"
#include "lockstep/checkpointer.h"

namespace lockstep::checkpoint {

/// A checkpoint that is open for reading, as docs/checkpoints.md describes it.
struct Contents {
  nlohmann::json manifest = nlohmann::json::object();
  /// By file name. Only rank 0 can read the values of the model and the optimizer.
  std::map<std::string, LazyTensors> files;
};

/// The files of every checkpoint, beside its manifest.
inline constexpr const char* kModelFile = "model.safetensors";
inline constexpr const char* kOptimizerFile = "optimizer.safetensors";
inline constexpr const char* kRanksFile = "ranks.safetensors";
inline constexpr const char* kValuesFile = "values.safetensors";

/// One rank's part of a checkpoint.
struct Snapshot {
  /// Its tensors are views of the state. Never communicates.
  Snapshot(const TrainingState& state, int64_t step, const Group& group);

  /// Makes them copies, which later training cannot change.
  void copy();

  nlohmann::json manifest;
  /// By file name.
  std::map<std::string, std::vector<Share>> files;
};

/// Throws an InputError for a state that no checkpoint can hold.
void check_savable(const TrainingState& state);

/// Throws an InputError that says why, if `contents` does not fit `state`. The result changes the state, and
/// is collective.
std::function<void()> plan_restore(const Contents& contents, TrainingState& state, const Group& group);

}  // namespace lockstep::checkpoint
