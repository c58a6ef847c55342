#include <fmt/format.h>
#include <torch/serialize/archive.h>

#include "optim/update.h"
#include "parallel/buckets.h"

namespace lockstep::optim {
namespace {

constexpr int64_t kArchiveVersion = 1;

// It lies among the states of the parameters, under an address that none of them has.
struct InitialRates : torch::optim::OptimizerCloneableParamState<InitialRates> {
  static inline char key = 0;
  std::vector<double> rates;
};

}  // namespace

std::vector<double>& initial_rates(Optimizer& optimizer) {
  auto& state = optimizer.state()[&InitialRates::key];
  if (!state) state = std::make_unique<InitialRates>();
  return static_cast<InitialRates&>(*state).rates;
}

Optimizer::Optimizer(std::vector<at::Tensor> parameters, const GroupOptions::Value& defaults)
    : torch::optim::Optimizer(std::move(parameters), std::make_unique<GroupOptions>(defaults)) {}

at::Tensor Optimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  const at::NoGradGuard no_grad;
  const std::vector<Member> members = members_of(*this);
  for (const Member& member : members) require_whole(find_state(*this, member.parameter));
  GpuUpdates later;
  for (const Member& member : members) {
    const at::Tensor& parameter = member.parameter;
    if (!parameter.grad().defined()) continue;
    const at::Tensor weights = with_strides(parameter, parallel::dense_strides(parameter));
    const at::Tensor gradient =
        with_strides(parameter.grad().to_dense().to(weights.dtype()), weights.strides());
    const auto* source = static_cast<const std::byte*>(gradient.const_data_ptr());
    auto* target = static_cast<std::byte*>(weights.data_ptr());
    update(*this, member, weights,
           {.size = weights.numel(), .gradients = {&source, 1}, .targets = {&target, 1}}, later);
    if (!weights.is_same(parameter) || !gradient.is_same(parameter.grad()))
      later.launch();  // while the copies live
    if (!weights.is_same(parameter)) parameter.copy_(weights);
  }
  later.launch();
  return loss;
}

ParameterState Optimizer::state_of(const at::Tensor& parameter) const {
  const SliceState* state = find_state(*this, parameter);
  if (state == nullptr) return {};
  ParameterState whole{.step = state->step};
  for (const at::Tensor& moment : state->moments) {
    const at::Tensor flat =
        state->shared_with ? moment.new_zeros({c10::multiply_integers(state->sizes)}) : moment.clone();
    if (state->shared_with) {
      flat.narrow(0, state->begin, state->size).copy_(moment);
      state->shared_with->all_reduce(flat.view(at::kByte), ReduceOp::BitOr);
    }
    whole.moments.push_back(flat.as_strided(state->sizes, state->strides).to(moment_options(parameter)));
  }
  return whole;
}

void Optimizer::set_state(const at::Tensor& parameter, const ParameterState& state) {
  store_state(*this, parameter, state, parallel::dense_strides(parameter), {.size = parameter.numel()});
}

void Optimizer::gather_state() {
  for (const Member& member : members_of(*this)) {
    const SliceState* state = find_state(*this, member.parameter);
    if (state != nullptr && state->shared_with) set_state(member.parameter, state_of(member.parameter));
  }
}

void Optimizer::save(torch::serialize::OutputArchive& archive) const {
  std::vector<double> rates;
  std::vector<int64_t> steps;
  c10::List<c10::List<at::Tensor>> moments;
  for (const auto& group : param_groups()) rates.push_back(group.options().get_lr());
  for (const Member& member : members_of(*this)) {
    require_whole(find_state(*this, member.parameter));
    const ParameterState state = state_of(member.parameter);
    steps.push_back(state.step);
    moments.push_back(c10::List<at::Tensor>(state.moments));
  }
  archive.write("lockstep_version", c10::IValue(kArchiveVersion));
  archive.write("lr", c10::IValue(rates));
  if (const auto initial = state_.find(&InitialRates::key); initial != state_.end())
    archive.write("initial_lr", c10::IValue(static_cast<InitialRates&>(*initial->second).rates));
  archive.write("steps", c10::IValue(steps));
  archive.write("moments", c10::IValue(moments));
}

void Optimizer::load(torch::serialize::InputArchive& archive) {
  c10::IValue version, rates, steps, moments;
  if (!archive.try_read("lockstep_version", version) || version.toInt() != kArchiveVersion) {
    throw InputError(
        "the archive was not saved by a lockstep::optim optimizer of this version or an earlier one");
  }
  archive.read("lr", rates);
  archive.read("steps", steps);
  archive.read("moments", moments);
  const std::vector<Member> members = members_of(*this);
  if (rates.toListRef().size() != param_groups().size() || steps.toListRef().size() != members.size()) {
    throw InputError(fmt::format("the archive has {} parameters in {} groups, but the optimizer has {} in {}",
                                 steps.toListRef().size(), rates.toListRef().size(), members.size(),
                                 param_groups().size()));
  }
  std::vector<ParameterState> states;
  states.reserve(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    states.push_back(fitted(members[i].parameter,
                            {steps.toListRef()[i].toInt(), moments.toListRef().at(i).toTensorVector()}));
  }
  for (size_t i = 0; i < members.size(); ++i) set_state(members[i].parameter, states[i]);
  for (size_t i = 0; i < param_groups().size(); ++i) {
    param_groups()[i].options().set_lr(rates.toListRef()[i].toDouble());
  }
  if (c10::IValue initial; archive.try_read("initial_lr", initial))
    initial_rates(*this) = initial.toDoubleVector();
}

}  // namespace lockstep::optim
