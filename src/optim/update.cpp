#include "optim/update.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <c10/util/hash.h>
#include <fmt/format.h>

#include <unordered_set>

#include "device/accelerator.h"
#include "kernels/update.h"
#include "parallel/piece.h"

namespace lockstep::optim {
namespace {

using kernels::Method;

// Fewer elements than this are done before another thread has woken.
constexpr int64_t kGrain = 1 << 16;
// A schedule that ends at 0, such as PyTorch's LinearLR, may miss it by this much.
constexpr double kRoundingOfZero = 1e-12;

void require(bool holds, const char* option, double value, const char* range) {
  if (!holds || !std::isfinite(value)) {
    throw InputError(fmt::format("the optimizer's {} is {}, but must be {}", option, value, range));
  }
}

void check(const SGDOptions& options) {
  require(options.momentum >= 0, "momentum", options.momentum, "0 or more");
  require(true, "dampening", options.dampening, "finite");
  if (options.nesterov && (options.momentum == 0 || options.dampening != 0)) {
    throw InputError("nesterov needs a momentum above 0 and a dampening of 0");
  }
}

void check(const auto& adam) {
  for (double beta : {adam.betas.first, adam.betas.second}) {
    require(beta >= 0 && beta < 1, "beta", beta, "0 or more, and below 1");
  }
  require(adam.eps >= 0, "eps", adam.eps, "0 or more");
}

void check_any(const GroupOptions::Value& value) {
  std::visit(
      [](const auto& options) {
        require(options.lr >= -kRoundingOfZero, "lr", options.lr, "0 or more");
        require(options.weight_decay >= 0, "weight_decay", options.weight_decay, "0 or more");
        check(options);
      },
      value);
}

kernels::Update plan(const SGDOptions& options, const SliceState& state) {
  return {.method = options.momentum == 0 ? Method::Sgd : Method::Momentum,
          .rule = {.scale = options.maximize ? -1.0 : 1.0,
                   .l2 = options.weight_decay,
                   .keep1 = options.momentum,
                   .gain1 = state.moments.empty() ? 1 : 1 - options.dampening,
                   .of_gradient = options.nesterov ? 1.0 : 0.0,
                   .of_moment = options.nesterov ? options.momentum : 1,
                   .step_size = options.lr}};
}

template <class Options>
kernels::Update plan(const Options& adam, const SliceState& state) {
  constexpr bool kDecoupled = std::is_same_v<Options, AdamWOptions>;
  const auto [beta1, beta2] = adam.betas;
  return {.method = adam.amsgrad ? Method::AmsGrad : Method::Adam,
          .rule = {.scale = adam.maximize ? -1.0 : 1.0,
                   .l2 = kDecoupled ? 0 : adam.weight_decay,
                   .shrink = kDecoupled ? 1 - adam.lr * adam.weight_decay : 1,
                   .keep1 = beta1,
                   .gain1 = 1 - beta1,
                   .keep2 = beta2,
                   .gain2 = 1 - beta2,
                   .unbias = 1 / std::sqrt(1 - std::pow(beta2, state.step)),
                   .eps = adam.eps,
                   .step_size = adam.lr / (1 - std::pow(beta1, state.step))}};
}

const GroupOptions::Value& options_of(const torch::optim::OptimizerParamGroup& group) {
  const auto* options = dynamic_cast<const GroupOptions*>(&group.options());
  if (options == nullptr) {
    throw InputError(
        "a parameter group has the options of another optimizer: use add_param_group(parameters, options)");
  }
  return options->value;
}

// at::parallel_for is serial in code that is compiled without OpenMP, but TensorIterator's loop is LibTorch's
// own.
void run_on_all_threads(const kernels::Update& job, int64_t count) {
  if (count < 2 * kGrain || at::get_num_threads() == 1) return kernels::update(job, 0, count);
  auto* start = const_cast<std::byte*>(job.weights);
  const at::Tensor positions = at::from_blob(start, {count}, at::kByte);
  at::TensorIteratorConfig().add_const_input(positions).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t length, int64_t /*one_row*/) {
        const size_t begin = reinterpret_cast<std::byte*>(data[0]) - start;
        kernels::update(job, begin, begin + length);
      },
      kGrain);
}

// The state for a slice of `weights`. Whole state is cut down to it.
SliceState& cut_state(Optimizer& optimizer, const at::Tensor& parameter, const at::Tensor& weights,
                      const Slice& slice) {
  SliceState* state = find_state(optimizer, parameter);
  if (state != nullptr && state->begin == slice.begin && state->size == slice.size &&
      weights.sizes() == at::IntArrayRef(state->sizes) &&
      weights.strides() == at::IntArrayRef(state->strides) &&
      state->shared_with.has_value() == (slice.shared_with != nullptr)) {
    return *state;
  }
  require_whole(state);
  return store_state(optimizer, parameter, optimizer.state_of(parameter), weights.strides(), slice);
}

}  // namespace

GroupOptions::GroupOptions(const Value& options) : value(options) { check_any(value); }

double GroupOptions::get_lr() const {
  return std::visit([](const auto& options) { return options.lr; }, value);
}

void GroupOptions::set_lr(double lr) {
  std::visit([&](auto& options) { options.lr = lr; }, value);
}

SliceState* find_state(const Optimizer& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found == optimizer.state().end() ? nullptr : dynamic_cast<SliceState*>(found->second.get());
}

ParameterState fitted(const at::Tensor& parameter, ParameterState state) {
  if (state.step < 0 || state.moments.size() > kernels::kMaxMoments) {
    throw InputError(fmt::format("an optimizer's state cannot have {} moments after {} steps",
                                 state.moments.size(), state.step));
  }
  for (at::Tensor& moment : state.moments) {
    if (moment.sizes() == parameter.sizes()) continue;
    if (moment.sizes() != at::IntArrayRef(parallel::place_of(parameter).sizes)) {
      throw InputError(c10::str("optimizer state of shape ", moment.sizes(),
                                " does not fit a parameter of shape ", parameter.sizes()));
    }
    moment = parallel::share_of(moment, parameter);
  }
  return state;
}

void follow_pieces(Optimizer& optimizer) {
  for (const Member& member : members_of(optimizer)) {
    const SliceState* state = find_state(optimizer, member.parameter);
    if (state != nullptr && member.parameter.sizes() != at::IntArrayRef(state->sizes))
      optimizer.set_state(member.parameter, optimizer.state_of(member.parameter));
  }
}

void require_whole(const SliceState* state) {
  if (state != nullptr && state->shared_with) {
    throw InputError(
        "a TrainStep has sharded this optimizer's state over the ranks: first call gather_state() "
        "on every rank");
  }
}

std::vector<Member> members_of(const Optimizer& optimizer) {
  std::vector<Member> members;
  std::unordered_set<const void*> seen;
  for (const auto& group : optimizer.param_groups()) {
    const GroupOptions::Value& options = options_of(group);
    check_any(options);
    for (const at::Tensor& parameter : group.params()) {
      if ((parameter.requires_grad() || parameter.grad().defined()) && !parallel::kernel_dtype(parameter)) {
        throw InputError(
            fmt::format("lockstep::optim updates real tensors of 16 bits or more, not a {}: use a "
                        "torch::optim optimizer",
                        parameter.toString()));
      }
      if (seen.insert(parameter.unsafeGetTensorImpl()).second) members.push_back({parameter, &options});
    }
  }
  return members;
}

uint32_t fingerprint(const Optimizer& optimizer) {
  size_t hash = 0;
  for (const auto& group : optimizer.param_groups()) {
    SliceState later;
    later.step = 2;
    const auto job = std::visit([&](const auto& options) { return plan(options, later); }, options_of(group));
    // Only coefficients that no library function rounds, since hosts may differ in those.
    hash = c10::get_hash(hash, group.params().size(), group.options().get_lr(), job.rule.scale, job.rule.l2,
                         job.rule.shrink, job.rule.keep1, job.rule.keep2, job.rule.eps);
  }
  return hash ^ (hash >> 32);
}

Slice slice_of(const parallel::Slot& slot, const Group& group) {
  const auto within_slot = [&](int64_t element) {
    return std::clamp<int64_t>(element - slot.offset, 0, slot.weight.numel());
  };
  const int64_t begin = within_slot(slot.bucket->shard_begin);
  return {.begin = begin,
          .size = within_slot(slot.bucket->shard_begin + slot.bucket->shard_size) - begin,
          .shared_with = group.size() > 1 ? &group : nullptr};
}

SliceState& store_state(Optimizer& optimizer, const at::Tensor& parameter, const ParameterState& whole,
                        at::IntArrayRef strides, const Slice& slice) {
  auto state = std::make_unique<SliceState>();
  state->parameter = parameter;
  state->step = whole.step;
  state->begin = slice.begin;
  state->size = slice.size;
  state->sizes = at::DimVector(parameter.sizes());
  state->strides = at::DimVector(strides);
  if (slice.shared_with != nullptr) state->shared_with = *slice.shared_with;
  for (const at::Tensor& moment : fitted(parameter, whole).moments) {
    const at::Tensor range =
        parallel::memory_of(with_strides(moment, strides)).narrow(0, slice.begin, slice.size);
    state->moments.push_back(range.to(moment_options(parameter), /*non_blocking=*/false, /*copy=*/true));
  }
  return static_cast<SliceState&>(*(optimizer.state()[parameter.unsafeGetTensorImpl()] = std::move(state)));
}

void GpuUpdates::launch() {
  for (const auto& [device, jobs] : std::exchange(jobs_, {})) {
    const c10::DeviceGuard on_device(device);
    device::accelerator_for(device).update(jobs);
  }
}

void update(Optimizer& optimizer, const Member& member, const at::Tensor& weights, const Slice& slice,
            GpuUpdates& later) {
  SliceState& state = cut_state(optimizer, member.parameter, weights, slice);
  ++state.step;
  kernels::Update job =
      std::visit([&](const auto& options) { return plan(options, state); }, *member.options);
  for (size_t i = 0; i < static_cast<size_t>(job.method); ++i) {
    if (i == state.moments.size()) state.moments.push_back(at::zeros({slice.size}, moment_options(weights)));
    job.moments.at(i) = state.moments[i].data_ptr();
  }
  job.rule.scale *= slice.scale;
  job.dtype = parallel::kernel_dtype(weights).value();
  job.gradients = slice.gradients;
  job.weights =
      static_cast<const std::byte*>(weights.const_data_ptr()) + slice.begin * weights.element_size();
  job.targets = slice.targets;
  if (weights.is_cpu()) {
    run_on_all_threads(job, slice.size);
  } else {
    later.add(weights.device(), {job.rule,
                                 job.gradients[0],
                                 job.weights,
                                 job.targets[0],
                                 {job.moments[0], job.moments[1], job.moments[2]},
                                 slice.size,
                                 job.method,
                                 job.dtype});
  }
  member.parameter.unsafeGetTensorImpl()->bump_version();
}

at::Tensor with_strides(const at::Tensor& tensor, at::IntArrayRef strides) {
  if (tensor.strides() == strides) return tensor;
  return tensor.new_empty_strided(tensor.sizes(), strides).copy_(tensor);
}

at::TensorOptions moment_options(const at::Tensor& parameter) {
  return parameter.options().dtype(parameter.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

}  // namespace lockstep::optim
