#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "commands.h"
#include "lockstep/checkpoint.h"
#include "lockstep/optim.h"
#include "model_card.h"
#include "models.h"

namespace lockstep::cli {

/// What a model takes: 28 x 28 grey images, colour images of any size, tokens, or made-up numbers.
enum class Inputs { Digits, Images, Tokens, Numbers };

/// A built-in model with its recipe. bench/peers/workloads.py has the same in PyTorch.
struct Workload {
  std::string name;
  Model (*build)(const Recipe& recipe);
  /// The layer whose size is the number of classes.
  struct {
    std::string name;
    int64_t inputs;
  } head;
  Inputs inputs;
  /// For each rank.
  int64_t batch_size;
  double lr;
  /// SGD's. Without it, the optimizer is AdamW.
  std::optional<double> momentum;
  /// Of digits. That of other images goes with their size.
  data::Normalization normalization;
  Loss loss = cross_entropy;
  int64_t eval_batch_size = 256;

  bool takes_images() const { return inputs == Inputs::Digits || inputs == Inputs::Images; }
  /// For images of this side, if the model takes any size.
  ImageInput image_input(std::optional<int64_t> side) const;
};

/// Throws an InputError for an unknown name.
const Workload& workload_named(const std::string& name);
bool is_workload(const std::string& name);
std::string workload_names();

/// A file of weights that fits a workload.
struct StoredModel {
  /// Throws an InputError if it does not.
  StoredModel(std::filesystem::path weights, const Workload& workload);

  /// For a model of its number of classes, or else all but the head.
  void load_into(const Model& model, const std::string& new_head = "") const;

  std::filesystem::path path;
  int64_t classes = 0;
  bool counts_batches = false;
};

/// A workload with its data.
struct Task {
  Workload workload;
  data::Splits splits;
  /// For the header of a weights file: all that `eval` and `predict` need to know beside the tensors.
  Metadata metadata;
  std::optional<StoredModel> pretrained;

  void load_pretrained(const Model& model) const;
  std::unique_ptr<optim::Optimizer> optimizer(const Model& model) const;
};

// Call these before the ranks are forked, so that they share the data. Under a launcher they are collective.

Task prepare(const TrainFlags& flags);
/// With the validation split alone, for a model of this many classes.
Task prepare_evaluation(const Workload& workload, const ModelCard& card, int64_t classes,
                        const EvalFlags& flags);

}  // namespace lockstep::cli
