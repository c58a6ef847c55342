#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/group.h"

namespace lockstep {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Named pieces of UTF-8 text.
using Metadata = std::map<std::string, std::string>;

/// The mean loss of a batch's outputs and targets.
using Loss = std::function<at::Tensor(const at::Tensor& outputs, const at::Tensor& targets)>;

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets);
at::Tensor mse_loss(const at::Tensor& outputs, const at::Tensor& targets);

/// A loss or gradient was not finite. Every rank gets this error at the same step, with that step's gradients
/// dropped and the weights untouched, so a program may catch it and go on.
struct NonFiniteError : Error {
  using Error::Error;
};

struct Model;

namespace parallel {
class Division;
}

/// A stretch of a forward pass, with all the tensors that it uses.
struct Part {
  using Forward = std::function<at::Tensor(const at::Tensor&)>;

  /// The forward pass of one module.
  explicit Part(const Model& module);
  /// A function that uses these modules, and perhaps further parameters.
  Part(Forward forward, const std::vector<Model>& modules, std::vector<at::Tensor> parameters = {});

  Forward forward;
  std::vector<at::Tensor> parameters, buffers;
};

/// What Lockstep sees of a model. Any module converts to it: a holder or shared pointer is kept alive, and a
/// plain reference must outlive its use.
struct Model {
  std::function<NamedTensors()> parameters;
  std::function<NamedTensors()> buffers;
  /// Empty unless the module maps one tensor to one tensor.
  std::function<at::Tensor(const at::Tensor&)> forward;
  /// The module and all below it, parents first.
  std::function<std::vector<torch::nn::Module*>()> modules;
  /// Numbers that change when the model's code may act differently, such as each module's training mode.
  std::function<std::vector<int64_t>()> settings;
  /// The forward pass as a sequence: the members of a Sequential, or else what the module's own parts()
  /// returns. Empty if it has neither.
  std::function<std::vector<Part>()> parts;
  /// Null unless this is a FullyShardedDataParallel or a Pipeline.
  std::shared_ptr<parallel::Division> division;

  Model() = default;

  // NOLINTBEGIN(google-explicit-constructor)
  template <std::derived_from<torch::nn::Module> M>
  Model(const std::shared_ptr<M>& module) {
    bind(module);
    if constexpr (requires(const at::Tensor& x) {
                    { module->forward(x) } -> std::same_as<at::Tensor>;
                  }) {
      forward = [module](const at::Tensor& inputs) { return module->forward(inputs); };
    }
    if constexpr (requires {
                    { module->parts() } -> std::same_as<std::vector<Part>>;
                  }) {
      parts = [module] { return module->parts(); };
    }
  }
  template <class M>
  Model(const torch::nn::ModuleHolder<M>& holder) : Model(holder.ptr()) {}
  template <std::derived_from<torch::nn::Module> M>
  Model(M& module) : Model(std::shared_ptr<M>(std::shared_ptr<void>(), &module)) {}
  // NOLINTEND(google-explicit-constructor)

  /// Parameters and then buffers, as in PyTorch's state_dict().
  NamedTensors state() const;
  /// Runs `body` with the model in evaluation mode, and then restores each submodule's mode.
  void in_eval_mode(const std::function<void()>& body) const;
  /// Whether its forward pass is collective, as with a SyncBatchNorm in training mode.
  bool communicates() const;

 private:
  void bind(const std::shared_ptr<torch::nn::Module>& module);
};

/// Gives every rank the buffers of rank 0, and throws on every rank if the parameters are not the same bits
/// on all of them. evaluate() and save() call this. Collective.
void synchronize(const Group& group, const Model& model);

}  // namespace lockstep
