#pragma once

#include "commands.h"
#include "lockstep/footprint.h"
#include "workloads.h"

namespace lockstep::cli {

/// Whether each rank has the whole model, and runs it on whole batches.
bool is_plain(const LayoutFlags& flags);

/// Throws an InputError if the flags do not fit the ranks or the task's model. Starts no thread.
void check_layout(const LayoutFlags& flags, const Task& task, int nproc);

/// Prints what each rank would need to train.
void dry_run(const TrainFlags& flags, const Task& task);

/// The dtype for autocast.
std::optional<at::ScalarType> dtype_of(const std::string& precision);

/// This rank's device, made ready for speed. Collective.
at::Device choose_device(const Group& world, const std::string& choice);

/// Moves the tensors that are elsewhere, and returns the model.
Model moved(const Model& model, at::Device device);

/// A model on the ranks, as the flags say.
struct Placement {
  /// For a model that is not plain, `whole` may have been spread. Collective.
  Placement(const Group& world, const Model& whole, const LayoutFlags& flags, const data::Dataset& data,
            int64_t batch_size);

  Mesh mesh;
  Model model;
};

}  // namespace lockstep::cli
