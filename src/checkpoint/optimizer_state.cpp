#include "checkpoint/optimizer_state.h"

#include <torch/optim.h>

#include "optim/update.h"
#include "parallel/replica.h"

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

std::vector<Share> shares_of(stock::Optimizer& optimizer, const at::Tensor& parameter,
                             const std::string& prefix) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  const parallel::Piece place = parallel::place_of(parameter);
  const bool is_whole = parameter.sizes() == at::IntArrayRef(place.sizes);
  if (found == optimizer.state().end() || place.borrowed || (!is_whole && parameter.numel() == 0)) return {};
  const Algorithm& algorithm = find_algorithm(optimizer);
  std::vector<Share> shares;
  const auto add = [&](const std::string& field, const at::Tensor& tensor) -> Share& {
    return shares.emplace_back(Share::of(prefix + '.' + field, tensor));
  };
  if (const auto* own = dynamic_cast<const optim::SliceState*>(found->second.get())) {
    add(kStep, at::scalar_tensor(own->step, at::kLong));
    for (size_t i = 0; i < own->moments.size(); ++i) {
      add(algorithm.moments.at(i), own->moments[i]).place = {
          place.sizes, is_whole ? own->strides : place.strides, place.begin + own->begin};
    }
    return shares;
  }
  const Members members = algorithm.members(found->second);
  if (members.step != nullptr) add(kStep, at::scalar_tensor(*members.step, at::kLong));
  for (const auto& [name, tensor] : members.tensors) {
    if (!tensor->defined()) continue;
    Share& share = add(name, tensor->to_dense());
    if (!is_whole) share.place = place;
  }
  return shares;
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
    const auto* replica = parallel::Replica::of(parameter);
    const parallel::Slot* slot = replica != nullptr ? replica->slot_of(parameter) : nullptr;
    if (slot == nullptr || !slot->weight.defined()) return own->set_state(parameter, state);
    // Cut at once, so that no rank has the state of all parameters.
    optim::store_state(*own, parameter, state, slot->weight.strides(),
                       optim::slice_of(*slot, replica->group()));
    return;
  }
  const Members members = algorithm.members(optimizer.state()[parameter.unsafeGetTensorImpl()]);
  if (members.step != nullptr) *members.step = step;
  for (const auto& [name, tensor] : members.tensors) {
    if (fields.contains(name)) *tensor = at::empty_like(parameter).copy_(fields.at(name));
  }
}

}  // namespace lockstep::checkpoint
