#include "checkpoint/contents.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "checkpoint/weights.h"
#include "parallel/replica.h"
#include "step/loss_scale.h"

namespace lockstep::checkpoint {
namespace {

using nlohmann::json;
using Value = TrainingState::Value;
using Steps = std::vector<std::function<void()>>;

// LibTorch's schedulers keep their one number in a protected member.
struct SchedulerAccess : torch::optim::LRScheduler {
  static unsigned& count(torch::optim::LRScheduler& scheduler) {
    return scheduler.*&SchedulerAccess::step_count_;
  }
};

// For each optimizer, its parameters by name, and the manifest's entry for it.
struct OptimizerView {
  torch::optim::Optimizer* optimizer;
  std::map<std::string, at::Tensor> parameters;
  json entry;
};

std::vector<OptimizerView> view_optimizers(const TrainingState& state) {
  std::map<const void*, std::string> names;  // a tied parameter goes by the first of its names
  for (const auto& [name, parameter] : without_prefix(state.model.parameters()))
    names.emplace(parameter.unsafeGetTensorImpl(), name);
  std::vector<OptimizerView> views;
  for (torch::optim::Optimizer* optimizer : state.optimizers) {
    OptimizerView view{optimizer, {}, {{"algorithm", algorithm_of(*optimizer)}, {"groups", json::array()}}};
    for (const auto& group : optimizer->param_groups()) {
      std::set<std::string> members;
      for (const at::Tensor& parameter : group.params()) {
        const auto name = names.find(parameter.unsafeGetTensorImpl());
        if (name == names.end()) {
          throw InputError(c10::str("an optimizer has a parameter of shape ", parameter.sizes(),
                                    " that is not in the model, so a checkpoint has no name for it"));
        }
        members.insert(name->second);
        view.parameters[name->second] = parameter;
      }
      view.entry["groups"].push_back({{"lr", group.options().get_lr()}, {"parameters", members}});
    }
    views.push_back(std::move(view));
  }
  return views;
}

// Over the variable's own memory.
at::Tensor view_of(const Value& value) {
  if (auto* const* number = std::get_if<int64_t*>(&value)) return at::from_blob(*number, {}, at::kLong);
  if (auto* const* number = std::get_if<double*>(&value)) return at::from_blob(*number, {}, at::kDouble);
  if (auto* const* text = std::get_if<std::string*>(&value))
    return at::from_blob((*text)->data(), {std::ssize(**text)}, at::kByte);
  return std::get<at::Tensor>(value);
}

std::string meter_name(size_t index) { return fmt::format("meter.{}", index); }
constexpr const char *kRandomName = "random.cpu", *kGpuRandomName = "random.gpu";

// Undefined for a model on the CPU.
at::Generator gpu_generator(const Model& model) {
  for (const auto& [name, parameter] : model.parameters()) {
    if (!parameter.is_cpu()) return at::globalContext().defaultGenerator(parameter.device());
  }
  return {};
}

void require_equal(std::string_view what, const json& stored, const json& own) {
  if (stored != own)
    throw InputError(fmt::format("its {} is {}, but this run's is {}", what, stored.dump(), own.dump()));
}

void require_identity(Metadata stored, const Metadata& own) {
  std::vector<std::string> differences;
  for (const auto& [name, fact] : own) {
    if (stored[name] != fact)
      differences.push_back(fmt::format("its {} is '{}', but this run's is '{}'", name, stored[name], fact));
  }
  if (!differences.empty()) throw InputError(fmt::to_string(fmt::join(differences, "; ")));
}

void restore_fields(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                    const LazyTensors& stored, const Group& group) {
  Fields fields;
  for (const auto& [name, field] : stored) {
    const at::Tensor whole = fetch(group, field);
    fields[name] = name == "step" ? whole : parallel::share_of(whole, parameter);
  }
  set_state(optimizer, parameter, parallel::place_of(parameter).borrowed ? Fields() : fields);
}

void plan_optimizers(const Contents& contents, const TrainingState& state, const Group& group, Steps& steps) {
  const json& entries = contents.manifest.at("optimizers");
  require_equal("number of optimizers", entries.size(), state.optimizers.size());
  std::map<std::string, LazyTensors> stored;
  for (const auto& [name, tensor] : contents.files.at(kOptimizerFile)) {
    const size_t dot = name.rfind('.');
    stored[name.substr(0, dot)][name.substr(dot + 1)] = tensor;
  }
  size_t index = 0;
  for (const OptimizerView& view : view_optimizers(state)) {
    const json &groups = entries.at(index).at("groups"), &own_groups = view.entry.at("groups");
    require_equal("optimizer", entries.at(index).at("algorithm"), view.entry.at("algorithm"));
    require_equal("number of parameter groups", groups.size(), own_groups.size());
    for (size_t i = 0; i < groups.size(); ++i) {
      if (groups.at(i).at("parameters") != own_groups.at(i).at("parameters"))
        throw InputError(fmt::format("its optimizer has other parameters in group {}", i));
      steps.emplace_back([&options = view.optimizer->param_groups()[i].options(),
                          lr = groups.at(i).at("lr").get<double>()] { options.set_lr(lr); });
    }
    for (const auto& [name, parameter] : view.parameters) {
      const LazyTensors& fields = stored[fmt::format("{}.{}", index, name)];
      const parallel::Piece place = parallel::place_of(parameter);
      for (const auto& [field, tensor] : fields) {
        if (tensor.form.sizes() != (field == "step" ? at::IntArrayRef() : place.sizes))
          throw InputError(c10::str("its ", field, " of ", name, " has the shape ", tensor.form.sizes()));
      }
      steps.emplace_back([optimizer = view.optimizer, target = parameter, fields, group] {
        restore_fields(*optimizer, target, fields, group);
      });
    }
    ++index;
  }
}

void plan_values(const Contents& contents, const TrainingState& state, Steps& steps) {
  const LazyTensors& stored = contents.files.at(kValuesFile);
  for (const auto& [name, value] : state.values) {
    if (!stored.contains(name)) throw InputError(fmt::format("it has no value {:?}", name));
    const at::Tensor source = stored.at(name).values();
    const at::Tensor target = view_of(value);
    auto* const* text = std::get_if<std::string*>(&value);
    if (source.dtype() != target.dtype() || (text == nullptr && source.sizes() != target.sizes()))
      throw InputError(fmt::format("its value {:?} has another type or shape", name));
    steps.emplace_back([source, variable = value, text] {
      if (text != nullptr) (*text)->resize(source.numel());
      view_of(variable).copy_(source);
    });
  }
}

void plan_ranks(const Contents& contents, const TrainingState& state, const Group& group, Steps& steps) {
  const LazyTensors& stored = contents.files.at(kRanksFile);
  const auto rows = [&](const std::string& name) {
    if (!stored.contains(name)) throw InputError("it has no " + name);
    return stored.at(name).values();
  };
  for (size_t i = 0; i < state.meters.size(); ++i) {
    // Each stored row goes to one rank, so the totals stay.
    const at::Tensor sums = rows(meter_name(i)).slice(0, group.rank(), INT64_MAX, group.size()).sum(0);
    steps.emplace_back([meter = state.meters[i], sums] { meter->sums().copy_(sums); });
  }

  const at::Tensor streams = rows(kRandomName);
  const bool is_new = group.rank() >= streams.size(0);
  at::Generator trial = at::detail::createCPUGenerator();
  trial.set_state(streams[is_new ? 0 : group.rank()].clone());
  steps.emplace_back([trial, is_new, rank = group.rank()] {
    at::Generator(at::detail::getDefaultCPUGenerator()).set_state(trial.get_state());
    if (is_new) parallel::branch_random_stream(rank);
  });
  const at::Generator gpu = gpu_generator(state.model);
  if (gpu.defined() && stored.contains(kGpuRandomName) && !is_new) {
    const at::Tensor own = rows(kGpuRandomName)[group.rank()].clone();
    if (own.sizes() != gpu.get_state().sizes())
      throw InputError("its random state is for another kind of GPU");
    steps.emplace_back([gpu, own] { at::Generator(gpu).set_state(own); });
  }
}

}  // namespace

void check_savable(const TrainingState& state) {
  if (!state.model.parameters) throw InputError("the training state has no model");
  view_optimizers(state);
}

Snapshot::Snapshot(const TrainingState& state, int64_t step, const Group& group)
    : manifest{{"step", step},
               {"ranks", group.size()},
               {"identity", state.identity},
               {"optimizers", json::array()},
               {"schedulers", json::array()},
               {"loader", nullptr}},
      files{{kModelFile, shares_of(state.model, /*parameters_must_agree=*/true)},
            {kOptimizerFile, {}},
            {kValuesFile, {}}} {
  const at::NoGradGuard no_grad;
  for (const auto& [name, parameter] : state.model.parameters()) {
    const auto* replica = parallel::Replica::of(parameter);
    if (replica != nullptr ? replica->accumulating
                           : parallel::piece_of(parameter) && parameter.grad().defined())
      throw InputError(
          "gradients are accumulating, and a checkpoint would lose them: save just after an update");
  }
  for (const OptimizerView& view : view_optimizers(state)) {
    for (const auto& [name, parameter] : view.parameters) {
      const std::string prefix = fmt::format("{}.{}", manifest["optimizers"].size(), name);
      std::ranges::move(shares_of(*view.optimizer, parameter, prefix),
                        std::back_inserter(files[kOptimizerFile]));
    }
    manifest["optimizers"].push_back(view.entry);
  }
  for (auto* scheduler : state.schedulers)
    manifest["schedulers"].push_back({{"steps", SchedulerAccess::count(*scheduler)}});
  if (state.loader) {
    const LoaderPosition at = state.loader->position();
    manifest["loader"] = {{"samples", state.loader->samples()},
                          {"seed", std::to_string(at.seed)},
                          {"epoch", at.epoch},
                          {"consumed", at.consumed}};
  }
  if (const auto scale = step::LossScale::find(state.model))
    manifest["loss_scale"] = {{"value", scale->value}, {"successes", scale->successes}};
  const auto add_row = [&](const std::string& name, const at::Tensor& row) {
    const int64_t length = row.numel();
    files[kRanksFile].push_back({name, {{group.size(), length}, {length, 1}, group.rank() * length}, row});
  };
  add_row(kRandomName, at::detail::getDefaultCPUGenerator().get_state());
  if (const at::Generator gpu = gpu_generator(state.model); gpu.defined())
    add_row(kGpuRandomName, gpu.get_state());
  for (size_t i = 0; i < state.meters.size(); ++i) add_row(meter_name(i), state.meters[i]->sums());
  if (group.rank() > 0) return;
  for (const auto& [name, value] : state.values)
    files[kValuesFile].push_back(Share::of(name, view_of(value)));
}

void Snapshot::copy() {
  for (auto& [file, shares] : files) {
    for (Share& share : shares)
      share.values = share.values.to(at::device(at::kCPU), /*non_blocking=*/false, /*copy=*/true);
  }
}

std::function<void()> plan_restore(const Contents& contents, TrainingState& state, const Group& group) {
  const json& manifest = contents.manifest;
  require_identity(manifest.at("identity").get<Metadata>(), state.identity);
  Steps steps = {
      plan_load(without_prefix(state.model.state()), without_prefix(contents.files.at(kModelFile)), group)};
  plan_optimizers(contents, state, group, steps);
  require_equal("number of schedulers", manifest.at("schedulers").size(), state.schedulers.size());
  for (size_t i = 0; i < state.schedulers.size(); ++i) {
    steps.emplace_back(
        [&count = SchedulerAccess::count(*state.schedulers[i]),
         stored = manifest.at("schedulers").at(i).at("steps").get<unsigned>()] { count = stored; });
  }
  if (state.loader) {
    const json& loader = manifest.at("loader");
    if (loader.is_null()) throw InputError("it has no position for a loader");
    require_equal("number of samples", loader.at("samples"), state.loader->samples());
    const LoaderPosition position{std::stoull(loader.at("seed").get<std::string>()), loader.at("epoch"),
                                  loader.at("consumed")};
    steps.emplace_back([&state, position] { state.loader->seek(position); });
  }
  if (const auto stored = manifest.find("loss_scale"); stored != manifest.end()) {
    const step::LossScale scale{stored->at("value"), stored->at("successes")};
    steps.emplace_back([&state, scale] { *step::LossScale::of(state.model) = scale; });
  }
  plan_values(contents, state, steps);
  plan_ranks(contents, state, group, steps);
  return [steps = std::move(steps)] {
    const at::NoGradGuard no_grad;
    for (const auto& step : steps) step();
  };
}

}  // namespace lockstep::checkpoint
