#pragma once

#include <functional>
#include <vector>

#include "lockstep/mesh.h"
#include "lockstep/model.h"

namespace lockstep {

struct Action {
  enum Kind { Forward, Backward };

  Kind kind = Forward;
  int micro_batch = 0;

  bool operator==(const Action&) const = default;
};

/// What a stage does with a batch, in order.
using Schedule = std::function<std::vector<Action>(int stage, int stages, int micro_batches)>;

/// All forward passes, and then all backward passes.
std::vector<Action> gpipe(int stage, int stages, int micro_batches);
/// Each backward pass as early as it can be, so that no more micro-batches are held than there are stages.
std::vector<Action> one_f_one_b(int stage, int stages, int micro_batches);

struct PipelineOptions {
  /// How many of the model's parts each stage has, as from balance(). By default, about equally many.
  std::vector<int> split;
  int micro_batches = 1;
  Schedule schedule = one_f_one_b;
};

/// A model whose parts are divided among the stages of a mesh, for TrainStep, evaluate, save and
/// Checkpointer. If the mesh has shards, each stage is also fully sharded. The tensors of other stages have
/// no elements here. A cheap handle.
class Pipeline {
 public:
  /// Divides rank 0's parameters and buffers, and gives every rank a random stream of its own. Collective.
  Pipeline(const Mesh& mesh, const Model& model, const PipelineOptions& options = {});

  /// Records no gradients. Only the last stage gets a result, and not for an empty batch. Collective.
  at::Tensor operator()(const at::Tensor& inputs) const { return model_.forward(inputs); }

  operator Model() const { return model_; }  // NOLINT(google-explicit-constructor)

 private:
  Model model_;
};

}  // namespace lockstep
