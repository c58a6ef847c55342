#include "lockstep/model.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/nn/modules/container/sequential.h>

#include "lockstep/agreement.h"
#include "lockstep/fsdp.h"
#include "lockstep/sync_batch_norm.h"
#include "parallel/caller.h"
#include "parallel/division.h"
#include "parallel/piece.h"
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

std::vector<Part> members_of(torch::nn::SequentialImpl& sequence) {
  std::vector<Part> parts;
  for (torch::nn::AnyModule& member : sequence) {
    parts.emplace_back([&member](const at::Tensor& inputs) { return member.forward(inputs); },
                       std::vector<Model>{member.ptr()});
  }
  return parts;
}

}  // namespace

Part::Part(const Model& module) : Part(module.forward, {module}) {
  if (!forward) throw InputError("a part needs a forward() from one tensor to one tensor");
}

Part::Part(Forward forward, const std::vector<Model>& modules, std::vector<at::Tensor> parameters)
    : forward(std::move(forward)), parameters(std::move(parameters)) {
  for (const Model& module : modules) {
    for (const auto& [name, tensor] : module.parameters()) this->parameters.push_back(tensor);
    for (const auto& [name, tensor] : module.buffers()) buffers.push_back(tensor);
  }
}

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
    std::vector<Module*> all;
    module->apply([&](Module& each) {
      all.push_back(&each);
      if (const auto* unit = dynamic_cast<const UnitImpl*>(&each)) all.push_back(&unit->wrapped());
    });
    return all;
  };
  // A class that derives from it may have another forward().
  if (const Module& own = *module; typeid(own) == typeid(torch::nn::SequentialImpl))
    parts = [module] { return members_of(*module->as<torch::nn::Sequential>()); };
  settings = [module] {
    std::vector<int64_t> training;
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
    return norm != nullptr ? norm->communicates() : part->as<parallel::CollectiveModule>() != nullptr;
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
    facts.push_back(fmt::format("{} with checksum {:016x}", name, parallel::checksum(tensor)));
  }
  require_same(group, "a parameter", facts);
}

void synchronize(const Group& group, const Model& model) {
  if (model.division) {
    const Mesh& mesh = model.division->mesh();
    parallel::require_same_parameters(mesh.replicas(), model.parameters());
    return parallel::Buffers().broadcast(mesh.data(), model.buffers());
  }
  parallel::require_undivided(model);
  if (group.size() == 1) return;
  parallel::require_same_parameters(group, model.parameters());
  parallel::Buffers().broadcast(group, model.buffers());
}

}  // namespace lockstep
