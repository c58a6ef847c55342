#pragma once

#include <memory>

#include "lockstep/fsdp.h"
#include "lockstep/pipeline.h"
#include "parallel/sharding.h"

namespace lockstep::parallel {

/// A model's place on a mesh: the stage that this rank has, and its shard of that.
class Division : public std::enable_shared_from_this<Division> {
 public:
  struct Plan {
    /// Nothing unless it is a Pipeline, which needs parts.
    std::optional<PipelineOptions> pipeline;
    /// Nothing to leave each stage whole.
    std::optional<ShardOptions> sharding;
  };

  /// A parameter of several stages. The first of them updates it, and the others borrow it.
  struct Tie {
    at::Tensor parameter;
    Group stages;
  };

  /// Returns the model with a collective forward pass, and its division. Collective.
  static Model divide(const Mesh& mesh, const Model& model, const Plan& plan);
  Division(Mesh mesh, Model model) : mesh_(std::move(mesh)), model_(std::move(model)) {}

  const Mesh& mesh() const { return mesh_; }
  /// With this stage's parameters and buffers alone.
  const Model& stage() const { return stage_; }
  /// Null unless the stage is sharded.
  Sharding* sharding() const { return sharding_.get(); }
  const std::vector<Tie>& ties() const { return ties_; }
  int micro_batches() const { return micro_batches_; }
  /// This stage's. For a model that is only sharded, there are none.
  const std::vector<Action>& actions() const { return actions_; }
  bool is_pipeline() const { return !actions_.empty(); }

  /// Throws if a parameter has been added or replaced.
  void require_unchanged() const;

  /// Every forward and backward pass must be within one of these. Collective over the shards.
  void pass(const std::function<void()>& body) const;
  /// That of this stage.
  at::Tensor forward(at::Tensor inputs) const;
  void backward(const at::Tensor& root, const at::Tensor& gradient) const;

 private:
  // For each tensor, the stages that use it, in order.
  using Stages = std::unordered_map<const void*, std::vector<int>>;

  Stages choose_stage(const PipelineOptions& options);
  Sharding::Units choose_units(const ShardOptions& options);
  void place(const Stages& stages_of);

  Mesh mesh_;
  Model model_, stage_;
  NamedTensors listed_;
  // This stage's. Empty if the model's own forward pass is to run.
  std::vector<Part> parts_;
  bool parts_are_units_ = false;
  int micro_batches_ = 1;
  std::vector<Action> actions_;
  std::unique_ptr<Sharding> sharding_;
  std::vector<Tie> ties_;
};

/// The options' split, or the default. Throws an InputError unless it fits.
std::vector<int> split_for(const PipelineOptions& options, size_t parts, int stages);

/// Throws an InputError if the model has none.
std::vector<Part> parts_of(const Model& model);

}  // namespace lockstep::parallel
