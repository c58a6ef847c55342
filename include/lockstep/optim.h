#pragma once

#include <torch/optim/optimizer.h>

#include <utility>
#include <variant>
#include <vector>

#include "lockstep/error.h"

namespace lockstep::optim {

// The options mean what they mean in PyTorch, and have its defaults.

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
  bool maximize = false;
};

struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  bool maximize = false;
};

struct AdamWOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool amsgrad = false;
  bool maximize = false;
};

/// The options of a parameter group, in the form that LibTorch stores and its schedulers change.
struct GroupOptions : torch::optim::OptimizerCloneableOptions<GroupOptions> {
  using Value = std::variant<SGDOptions, AdamOptions, AdamWOptions>;

  /// Throws an InputError for a value out of range.
  explicit GroupOptions(const Value& options);
  double get_lr() const override;
  void set_lr(double lr) override;

  Value value;
};

/// All that an optimizer remembers of one parameter.
struct ParameterState {
  int64_t step = 0;
  /// Shaped like the parameter: SGD's momentum_buffer, or Adam's exp_avg, exp_avg_sq and max_exp_avg_sq.
  std::vector<at::Tensor> moments;
};

/// The base of Lockstep's optimizers. They work wherever a torch::optim optimizer does. Under a TrainStep,
/// the update is fused with the communication and the state is sharded: each rank keeps only its part.
class Optimizer : public torch::optim::Optimizer {
 public:
  /// Updates whole parameters from their grad(). An error while the state is sharded.
  at::Tensor step(LossClosure closure = nullptr) override;

  /// A copy of the whole state. Collective while it is sharded.
  ParameterState state_of(const at::Tensor& parameter) const;
  void set_state(const at::Tensor& parameter, const ParameterState& state);
  /// Gives every rank the whole state, until a TrainStep shards it again. Collective while it is sharded.
  void gather_state();

  /// The state and the learning rates, for torch::save and torch::load. Saving sharded state is an error.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  Optimizer(std::vector<at::Tensor> parameters, const GroupOptions::Value& defaults);
};

template <class Options>
class BasicOptimizer : public Optimizer {
 public:
  explicit BasicOptimizer(std::vector<at::Tensor> parameters, const Options& options = {})
      : Optimizer(std::move(parameters), options) {}

  /// Later releases of LibTorch put the defaults in the place of options that are not of their own types.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it is not virtual
  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    std::unique_ptr<torch::optim::OptimizerOptions> own =
        (group.has_options() ? group.options() : defaults()).clone();
    Optimizer::add_param_group(group);
    param_groups().back().set_options(std::move(own));
  }
  void add_param_group(std::vector<at::Tensor> parameters, const Options& options) {
    add_param_group({std::move(parameters), std::make_unique<GroupOptions>(options)});
  }

  /// A group's options, which may be changed between steps.
  Options& options(size_t group = 0) {
    return std::get<Options>(dynamic_cast<GroupOptions&>(param_groups().at(group).options()).value);
  }
};

using SGD = BasicOptimizer<SGDOptions>;
using Adam = BasicOptimizer<AdamOptions>;
using AdamW = BasicOptimizer<AdamWOptions>;

}  // namespace lockstep::optim
