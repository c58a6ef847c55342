#pragma once

#include <memory>
#include <vector>

#include "lockstep/mesh.h"
#include "lockstep/model.h"

namespace lockstep {

struct ShardOptions {
  /// The parameters of each unit, for a caller that makes the calls to enter() and leave() itself. By default
  /// the units are the model's Unit modules, or without any, its parts.
  std::vector<std::vector<at::Tensor>> units;
};

/// A model whose weights, gradients and optimizer state are divided among ranks, for TrainStep, evaluate,
/// save and Checkpointer. A cheap handle.
///
/// A unit has its whole weights only while it runs, and parameters in no unit have theirs for the whole of a
/// call. At other times each parameter is this rank's piece of it, with one dimension and perhaps no
/// elements.
class FullyShardedDataParallel {
 public:
  /// Divides rank 0's parameters, and gives every rank its buffers and a random stream of its own.
  /// Collective.
  FullyShardedDataParallel(const Group& group, const Model& model, const ShardOptions& options = {});
  /// The same over mesh.shards(), with replicas. For several stages, use a Pipeline.
  FullyShardedDataParallel(const Mesh& mesh, const Model& model, const ShardOptions& options = {});

  /// Outside a TrainStep, this is collective, records no gradients, and returns nothing for an empty batch.
  at::Tensor operator()(const at::Tensor& inputs) const { return model_.forward(inputs); }
  /// The same for any other use of the model's own forward pass, which has its units' weights in `body`.
  void run(const std::function<void()>& body) const;

  /// To be called around each forward pass of a unit of ShardOptions::units. Ranks may differ in these calls.
  void enter(size_t unit) const;
  void leave(size_t unit) const;

  operator Model() const { return model_; }  // NOLINT(google-explicit-constructor)

 private:
  Model model_;
};

struct UnitOptions {
  /// Whether forward() keeps only its input, and runs again in the backward pass.
  bool recompute = false;
};

/// Makes a module a unit of sharding, and otherwise changes nothing: not even the names of its tensors.
class UnitImpl : public torch::nn::Module {
 public:
  explicit UnitImpl(Model module, const UnitOptions& options = {});

  at::Tensor forward(const at::Tensor& inputs);

  /// For any other signature: `unit->run([&] { return attention(query, key, mask); })`.
  template <class Body>
  auto run(const Body& body) {
    enter();
    auto result = body();
    leave();
    return result;
  }

  torch::nn::Module& wrapped() const { return *wrapped_; }
  void train(bool on = true) override;

 private:
  friend parallel::Division;

  void enter() const;
  void leave() const;

  Model module_;
  torch::nn::Module* wrapped_;
  UnitOptions options_;
  std::weak_ptr<parallel::Division> division_;
  size_t index_ = 0;
};

TORCH_MODULE(Unit);

/// Leaves each rank with only a piece of rank 0's parameters, until a FullyShardedDataParallel or Pipeline of
/// the same ranks takes the model. Call it on each module as soon as that is built, and no rank ever holds
/// the whole model. Collective.
void spread(const Group& group, const Model& module);

/// The same for a model whose weights will be loaded, or that will only be measured: it keeps their shapes
/// alone, and they count as zeros.
void drop_weights(const Model& module);

}  // namespace lockstep
