#include "parallel/division.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>

#include "lockstep/agreement.h"
#include "lockstep/memory.h"
#include "lockstep/parts.h"
#include "parallel/schedule.h"
#include "parallel/stage_run.h"

namespace lockstep::parallel {
namespace {

const void* key_of(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl(); }

using FoundUnits = std::vector<std::pair<UnitImpl*, std::vector<at::Tensor>>>;

// A parameter goes to the innermost unit around its module. `current` is that unit's index, or -1.
void find_units(torch::nn::Module& module, int64_t current, FoundUnits& found) {
  if (auto* unit = dynamic_cast<UnitImpl*>(&module)) {
    current = std::ranges::find(found, unit, &FoundUnits::value_type::first) - found.begin();
    if (current == std::ssize(found)) found.emplace_back(unit, std::vector<at::Tensor>());
  }
  for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
    if (current >= 0 && parameter.defined()) found[current].second.push_back(parameter);
  }
  for (const auto& child : module.children()) find_units(*child, current, found);
}

}  // namespace

std::vector<Part> parts_of(const Model& model) {
  std::vector<Part> parts = model.parts ? model.parts() : std::vector<Part>();
  if (parts.empty()) throw InputError("the model has no parts: make it a Sequential, or give it a parts()");
  return parts;
}

std::vector<int> split_for(const PipelineOptions& options, size_t parts, int stages) {
  const std::vector<int>& split = options.split;
  if (split.empty()) return balance(std::vector<PartCost>(parts, {.work = 1}), stages);
  if (std::ssize(split) != stages || std::ranges::min(split) < 1 ||
      std::accumulate(split.begin(), split.end(), size_t{0}) != parts) {
    throw InputError(
        fmt::format("split {} does not fit: it needs {} numbers of 1 or more, one a stage, that add "
                    "up to the model's {} parts",
                    fmt::join(split, ","), stages, parts));
  }
  return split;
}

Model Division::divide(const Mesh& mesh, const Model& model, const Plan& plan) {
  const auto self = std::make_shared<Division>(mesh, model);
  self->listed_ = model.parameters();
  self->stage_ = model;
  require_same(mesh.world(), "the model", describe_parameters(self->listed_));
  require_same(mesh.world(), "the model", describe(model.buffers()));
  for (const auto& [name, parameter] : self->listed_) {
    if (!place_of(parameter).owner.expired())
      throw InputError("parameter " + name + " belongs to another FullyShardedDataParallel or Pipeline");
  }
  refuse_aliases(self->listed_);

  const Stages stages_of = plan.pipeline ? self->choose_stage(*plan.pipeline) : Stages();
  if (plan.sharding) {
    std::unordered_set<const void*> tied;
    for (const auto& [key, stages] : stages_of) {
      if (stages.size() > 1) tied.insert(key);
    }
    const Sharding::Units units = self->choose_units(*plan.sharding);
    self->sharding_ = std::make_unique<Sharding>(mesh, self->stage_, units, tied);
  }
  self->place(stages_of);
  empty_cache();  // of what the weights have left
  separate_random_streams(mesh.world());

  Model divided = model;
  divided.division = self;
  divided.parts = nullptr;
  if (model.forward || !self->parts_.empty()) {
    divided.forward = [self](const at::Tensor& inputs) {
      if (self->is_pipeline()) return infer(*self, inputs);
      if (self->sharding_->in_pass()) return self->forward(inputs);
      const at::NoGradGuard no_grad;
      at::Tensor outputs;
      self->pass([&] {
        if (inputs.size(0) > 0 || self->model_.communicates()) outputs = self->forward(inputs);
      });
      return outputs;
    };
  }
  return divided;
}

Division::Stages Division::choose_stage(const PipelineOptions& options) {
  const int stages = mesh_.stages().size(), own = mesh_.stages().rank();
  const std::vector<Part> parts = parts_of(model_);
  std::vector<std::string> facts = {fmt::format("{} micro-batches", options.micro_batches),
                                    fmt::format("the split {}", fmt::join(options.split, ","))};
  require_same(mesh_.world(), "the pipeline", facts);
  const std::vector<int> split = split_for(options, parts.size(), stages);
  micro_batches_ = options.micro_batches;
  actions_ = checked_schedule(options.schedule, stages, micro_batches_)[own];

  Stages stages_of;
  auto part = parts.begin();
  for (int stage = 0; stage < stages; ++stage) {
    for (const auto end = part + split[stage]; part != end; ++part) {
      if (stage == own) parts_.push_back(*part);
      for (const auto* tensors : {&part->parameters, &part->buffers}) {
        for (const at::Tensor& tensor : *tensors) {
          std::vector<int>& users = stages_of[key_of(tensor)];
          if (users.empty() || users.back() != stage) users.push_back(stage);
        }
      }
    }
  }
  const auto of_this_stage = [&](NamedTensors tensors) {
    std::erase_if(tensors, [&](const auto& item) {
      if (!stages_of.contains(key_of(item.second)))
        throw InputError(item.first + " is in none of the model's parts: name it in those that use it");
      return std::ranges::count(stages_of[key_of(item.second)], own) == 0;
    });
    return [tensors = std::move(tensors)] { return tensors; };
  };
  stage_.parameters = of_this_stage(listed_);
  stage_.buffers = of_this_stage(model_.buffers());
  return stages_of;
}

Sharding::Units Division::choose_units(const ShardOptions& options) {
  if (!options.units.empty()) return options.units;
  Sharding::Units units;
  FoundUnits found;
  if (const auto modules = model_.modules(); !modules.empty()) find_units(*modules[0], -1, found);
  for (auto& [unit, parameters] : found) {
    unit->division_ = weak_from_this();
    unit->index_ = units.size();
    units.push_back(std::move(parameters));
  }
  if (!found.empty() || !model_.parts) return units;
  if (parts_.empty()) parts_ = model_.parts();
  parts_are_units_ = true;
  for (const Part& part : parts_) units.push_back(part.parameters);
  return units;
}

// One tensor is whole at a time.
void Division::place(const Stages& stages_of) {
  const at::NoGradGuard no_grad;
  const int own = mesh_.stages().rank();
  std::unordered_set<const void*> placed;
  const NamedTensors state = model_.state();
  for (size_t i = 0; i < state.size(); ++i) {
    const at::Tensor& tensor = state[i].second;
    if (!placed.insert(key_of(tensor)).second) continue;
    const bool is_parameter = i < listed_.size();
    const std::vector<int> stages = stages_of.empty() ? std::vector{own} : stages_of.at(key_of(tensor));
    const at::Tensor whole = whole_of(mesh_.world(), tensor);
    const Piece piece{.sizes = at::DimVector(whole.sizes()),
                      .strides = at::DimVector(whole.strides()),
                      .borrowed = stages[0] != own,
                      .owner = weak_from_this()};
    if (std::ranges::count(stages, own) == 0) {
      cut(tensor, piece, tensor.new_empty({0}));
    } else if (sharding_ && is_parameter) {
      sharding_->take(tensor, whole, piece);
    } else {
      cut(tensor, piece, whole);
    }
    if (!is_parameter || stages.size() == 1) continue;
    if (const auto group = mesh_.stages().subgroup(stages)) ties_.push_back({tensor, *group});
  }
}

void Division::require_unchanged() const {
  const NamedTensors now = model_.parameters();
  const auto [new_one, old_one] = std::ranges::mismatch(
      now, listed_, [](const auto& a, const auto& b) { return a.second.is_same(b.second); });
  if (new_one == now.end() && old_one == listed_.end()) return;
  throw InputError(
      fmt::format("the model's parameters have changed since it was divided, from {} on: add or "
                  "replace parameters first",
                  (new_one != now.end() ? new_one : old_one)->first));
}

void Division::pass(const std::function<void()>& body) const { sharding_ ? sharding_->pass(body) : body(); }

at::Tensor Division::forward(at::Tensor inputs) const {
  if (parts_.empty()) return model_.forward(inputs);
  for (size_t i = 0; i < parts_.size(); ++i) {
    if (parts_are_units_) sharding_->enter(i);
    inputs = parts_[i].forward(inputs);
    if (parts_are_units_) sharding_->leave(i);
  }
  return inputs;
}

void Division::backward(const at::Tensor& root, const at::Tensor& gradient) const {
  sharding_ ? sharding_->backward(root, gradient) : root.backward(gradient);
}

}  // namespace lockstep::parallel

namespace lockstep {

Pipeline::Pipeline(const Mesh& mesh, const Model& model, const PipelineOptions& options)
    : model_(parallel::Division::divide(
          mesh, model, {options, mesh.shards().size() > 1 ? std::optional(ShardOptions()) : std::nullopt})) {}

}  // namespace lockstep
