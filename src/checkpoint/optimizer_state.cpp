#include "checkpoint/optimizer_state.h"

#include <torch/optim.h>

#include "optim/update.h"

namespace lockstep::checkpoint {
namespace {

namespace stock = torch::optim;

constexpr const char* kStep = "step";

// The members of one of LibTorch's states.
struct Members {
  int64_t* step = nullptr;
  std::map<std::string, at::Tensor*> tensors;
};

Members members_of(stock::SGDParamState& state) {
  return {nullptr, {{"momentum_buffer", &state.momentum_buffer()}}};
}

Members members_of(stock::AdagradParamState& state) { return {&state.step(), {{"sum", &state.sum()}}}; }

Members members_of(stock::RMSpropParamState& state) {
  return {&state.step(),
          {{"square_avg", &state.square_avg()},
           {"momentum_buffer", &state.momentum_buffer()},
           {"grad_avg", &state.grad_avg()}}};
}

Members members_of(auto& adam) {
  return {&adam.step(),
          {{"exp_avg", &adam.exp_avg()},
           {"exp_avg_sq", &adam.exp_avg_sq()},
           {"max_exp_avg_sq", &adam.max_exp_avg_sq()}}};
}

struct Algorithm {
  const char* name;
  bool (*matches)(const stock::Optimizer&);
  // Of the state, which is made if it is null.
  Members (*members)(std::unique_ptr<stock::OptimizerParamState>&);
  // Of Lockstep's optimizer, in its order.
  std::vector<std::string> moments;
};

template <class State, class... Optimizers>
Algorithm algorithm(const char* name, std::vector<std::string> moments = {}) {
  return {name,
          [](const stock::Optimizer& optimizer) -> bool {
            return (dynamic_cast<const Optimizers*>(&optimizer) || ...);
          },
          [](std::unique_ptr<stock::OptimizerParamState>& state) {
            if (!state) state = std::make_unique<State>();
            return members_of(static_cast<State&>(*state));
          },
          std::move(moments)};
}

const Algorithm& find_algorithm(const stock::Optimizer& optimizer) {
  static const std::vector<std::string> adam = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  static const std::array all = {
      algorithm<stock::SGDParamState, stock::SGD, optim::SGD>("SGD", {"momentum_buffer"}),
      algorithm<stock::AdamParamState, stock::Adam, optim::Adam>("Adam", adam),
      algorithm<stock::AdamWParamState, stock::AdamW, optim::AdamW>("AdamW", adam),
      algorithm<stock::AdagradParamState, stock::Adagrad>("Adagrad"),
      algorithm<stock::RMSpropParamState, stock::RMSprop>("RMSprop")};
  for (const Algorithm& candidate : all) {
    if (candidate.matches(optimizer)) return candidate;
  }
  throw InputError(
      "a checkpoint holds the state of SGD, Adam, AdamW, Adagrad and RMSprop only: put that of another "
      "optimizer among its values");
}

}  // namespace

std::string algorithm_of(const stock::Optimizer& optimizer) { return find_algorithm(optimizer).name; }

StateCopy copy_state(stock::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return {};
  const Algorithm& algorithm = find_algorithm(optimizer);
  StateCopy copy;
  if (const auto* own = dynamic_cast<const optim::SliceState*>(found->second.get())) {
    copy.fields[kStep] = at::scalar_tensor(own->step, at::kLong);
    if (own->shared_with) copy.sharded = {at::DimVector(parameter.sizes()), own->strides};
    for (size_t i = 0; i < own->moments.size(); ++i) {
      const at::Tensor range = own->moments[i].clone();
      copy.fields[algorithm.moments.at(i)] =
          copy.sharded ? range : range.as_strided(parameter.sizes(), own->strides);
    }
    return copy;
  }
  const Members members = algorithm.members(found->second);
  if (members.step != nullptr) copy.fields[kStep] = at::scalar_tensor(*members.step, at::kLong);
  for (const auto& [name, tensor] : members.tensors) {
    if (tensor->defined()) copy.fields[name] = tensor->is_sparse() ? tensor->to_dense() : tensor->clone();
  }
  return copy;
}

// Ranks hold the ranges of a parameter's memory in their own order.
Fields StateCopy::gather(const Group& group) const {
  if (!sharded) return fields;
  Fields whole = fields;
  for (auto& [name, field] : whole) {
    if (name == kStep) continue;
    std::vector<int64_t> lengths(group.size());
    const at::Tensor table = at::from_blob(lengths.data(), {group.size()}, at::kLong);
    group.all_gather(table, at::full({1}, field.numel(), at::kLong));
    const auto total = table.sum().item<int64_t>();
    if (total != c10::multiply_integers(sharded->sizes)) {
      throw InputError(
          "the optimizer's state is sharded over other ranks: give the Checkpointer the TrainStep's group");
    }
    const at::Tensor flat = field.new_empty({group.rank() == 0 ? total : 0});
    group.gather(group.rank() == 0 ? flat.split_with_sizes(lengths) : Group::Tensors(), field);
    if (group.rank() == 0) field = flat.as_strided(sharded->sizes, sharded->strides);
  }
  return whole;
}

void set_state(stock::Optimizer& optimizer, const at::Tensor& parameter, const Fields& fields) {
  optimizer.state().erase(parameter.unsafeGetTensorImpl());
  const Algorithm& algorithm = find_algorithm(optimizer);
  const int64_t step = fields.contains(kStep) ? fields.at(kStep).item<int64_t>() : 0;
  if (fields.size() == fields.count(kStep)) return;  // a step count means nothing without moments
  if (auto* own = dynamic_cast<optim::Optimizer*>(&optimizer)) {
    optim::ParameterState state{.step = step};
    for (const std::string& name : algorithm.moments) {
      if (fields.contains(name)) state.moments.push_back(fields.at(name));
    }
    return own->set_state(parameter, state);
  }
  const Members members = algorithm.members(optimizer.state()[parameter.unsafeGetTensorImpl()]);
  if (members.step != nullptr) *members.step = step;
  for (const auto& [name, tensor] : members.tensors) {
    if (fields.contains(name)) *tensor = at::empty_like(parameter).copy_(fields.at(name));
  }
}

}  // namespace lockstep::checkpoint
