#include "lockstep/model.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/agreement.h"
#include "lockstep/sync_batch_norm.h"
#include "parallel/replica.h"

namespace lockstep {
namespace {

using torch::nn::Module;

// Modules register an absent bias or statistic as an undefined tensor.
NamedTensors defined(torch::OrderedDict<std::string, at::Tensor> tensors) {
  NamedTensors result;
  result.reserve(tensors.size());
  for (auto& item : tensors) {
    if (item->defined()) result.emplace_back(item.key(), std::move(item.value()));
  }
  return result;
}

size_t checksum(const at::Tensor& tensor) {
  const at::Tensor bytes = tensor.detach().cpu().contiguous();
  return std::hash<std::string_view>()({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

}  // namespace

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets) {
  return at::cross_entropy_loss(logits, targets);
}

at::Tensor mse_loss(const at::Tensor& outputs, const at::Tensor& targets) {
  if (outputs.sizes() != targets.sizes()) {
    throw InputError(fmt::format("mse_loss needs outputs and targets of one shape, but got {} and {}",
                                 c10::str(outputs.sizes()), c10::str(targets.sizes())));
  }
  return at::mse_loss(outputs, targets);
}

void Model::bind(const std::shared_ptr<Module>& module) {
  parameters = [module] { return defined(module->named_parameters()); };
  buffers = [module] { return defined(module->named_buffers()); };
  modules = [module] {
    std::vector<Module*> parts;
    module->apply([&](Module& part) { parts.push_back(&part); });
    return parts;
  };
  modes = [module] {
    std::vector<bool> training;
    module->apply([&](const Module& part) { training.push_back(part.is_training()); });
    return training;
  };
}

void Model::in_eval_mode(const std::function<void()>& body) const {
  std::vector<std::pair<Module*, bool>> before;
  for (Module* part : modules()) before.emplace_back(part, part->is_training());
  // train() recurses, and parents come before their children.
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [part, training] : before) part->train(training);
  });
  before[0].first->eval();
  body();
}

bool Model::communicates() const {
  return std::ranges::any_of(modules(), [](const Module* part) {
    const auto* norm = dynamic_cast<const SyncBatchNormImpl*>(part);
    return norm != nullptr && norm->communicates();
  });
}

NamedTensors Model::state() const {
  NamedTensors all = parameters();
  std::ranges::move(buffers(), std::back_inserter(all));
  return all;
}

void parallel::require_same_parameters(const Group& group, const NamedTensors& parameters) {
  if (group.size() == 1) return;
  std::vector<std::string> facts;
  for (const auto& [name, tensor] : parameters) {
    facts.push_back(fmt::format("{} with checksum {:016x}", name, checksum(tensor)));
  }
  require_same(group, "a parameter", facts);
}

void synchronize(const Group& group, const Model& model) {
  if (group.size() == 1) return;
  parallel::require_same_parameters(group, model.parameters());
  parallel::Buffers().broadcast(group, model.buffers());
}

}  // namespace lockstep
