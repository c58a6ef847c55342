#include "parallel/replica.h"

#include <fmt/format.h>
#include <torch/csrc/autograd/function.h>

#include <span>
#include <unordered_set>

#include "lockstep/agreement.h"

namespace lockstep::parallel {
namespace {

namespace autograd = torch::autograd;

// A type of our own, by which a parameter that is hooked already can be recognised.
struct Hook : autograd::FunctionPostHook {
  Hook(const Replica* owner, std::function<void()> call) : owner(owner), call(std::move(call)) {}
  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    call();
    return outputs;
  }
  const Replica* owner;
  std::function<void()> call;
};

InputError changed(const std::string& name) {
  return InputError{
      fmt::format("the model's parameters have changed since it was wrapped, from {} on: call refresh() "
                  "on every rank after adding or replacing one",
                  name)};
}

// This one is on the tensor itself, and runs just before its accumulator does.
struct TensorHook : autograd::FunctionPreHook {
  explicit TensorHook(std::function<void()> call) : call(std::move(call)) {}
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    call();
    return gradients;
  }
  std::function<void()> call;
};

}  // namespace

// A parameter's hook. Frozen parameters have one too, which fires once they are unfrozen.
class Replica::Tracked {
 public:
  Tracked(const std::string& name, const at::Tensor& parameter, const Replica& owner)
      : parameter_(parameter), owner_(owner) {
    if (!parameter.is_floating_point() && !parameter.is_complex()) return;
    autograd::impl::materialize_autograd_meta(parameter);
    if (std::ranges::any_of(autograd::impl::hooks(parameter), is_own)) {
      throw InputError(
          fmt::format("parameter {} belongs to another DistributedDataParallel or TrainStep: use "
                      "one of them at a time",
                      name));
    }
    const bool trainable = parameter.requires_grad();
    parameter.set_requires_grad(true);
    hook_accumulator();
    parameter.set_requires_grad(trainable);
    // add_hook() would refuse a parameter that has a hook of the user's.
    autograd::impl::hooks(parameter).push_back(std::make_unique<TensorHook>([this] { hook_accumulator(); }));
  }
  Tracked(const Tracked&) = delete;
  Tracked& operator=(const Tracked&) = delete;
  ~Tracked() {
    if (!accumulator_) return;
    accumulator_->del_post_hook(key_);
    std::erase_if(autograd::impl::hooks(parameter_), is_own);
    if (slot != nullptr) slot->parameter = at::Tensor();
  }

  Slot* slot = nullptr;

 private:
  static bool is_own(const std::unique_ptr<autograd::FunctionPreHook>& hook) {
    return dynamic_cast<TensorHook*>(hook.get()) != nullptr;
  }

  // torch::load and conversions give a parameter a new accumulator.
  void hook_accumulator() {
    auto current = autograd::impl::grad_accumulator(parameter_);
    if (!current || current == accumulator_) return;
    if (accumulator_) accumulator_->del_post_hook(key_);
    accumulator_ = std::move(current);
    key_ = accumulator_->add_post_hook(
        std::make_unique<Hook>(&owner_, [this] { owner_.listener_(parameter_); }));
  }

  at::Tensor parameter_;
  const Replica& owner_;
  decltype(autograd::impl::grad_accumulator({})) accumulator_;
  uintptr_t key_ = 0;
};

Replica::Replica(const Group& group, Model model, BucketOptions options, Listener listener)
    : Holder(group, std::move(model), {group, options}), listener_(std::move(listener)) {
  require_same(group_, "the model", describe(model_.state()));
  refresh();
  broadcast_buffers();
  separate_random_streams(group_);
}

Replica::~Replica() = default;

const Replica* Replica::of(const at::Tensor& parameter) {
  const auto accumulator = autograd::impl::try_get_grad_accumulator(parameter);
  if (!accumulator) return nullptr;
  for (const auto& hook : accumulator->post_hooks()) {
    if (const auto* own = dynamic_cast<Hook*>(hook.get())) return own->owner;
  }
  return nullptr;
}

void Replica::refresh(bool may_adopt) {
  NamedTensors parameters = model_.parameters();
  const auto same = [](const auto& a, const auto& b) { return a.second.is_same(b.second); };
  const auto [now, before] = std::ranges::mismatch(parameters, listed_, same);
  if (now != parameters.end() || before != listed_.end()) {
    if (!may_adopt) throw changed((now != parameters.end() ? now : before)->first);
    adopt(parameters);
    listed_ = std::move(parameters);
  }

  NamedTensors unfrozen;
  std::unordered_set<const void*> seen;
  for (const auto& [name, parameter] : listed_) {
    if (const Slot* slot = slot_of(parameter)) {
      const at::Tensor& view = slot->gradient;
      if (parameter.dtype() != view.dtype() || parameter.device() != view.device() ||
          parameter.sizes() != view.sizes()) {
        throw converted(name);
      }
      slot->hold_weight();
    } else if (parameter.requires_grad() && seen.insert(parameter.unsafeGetTensorImpl()).second) {
      unfrozen.emplace_back(name, parameter);
    }
  }
  if (!unfrozen.empty()) give_slots(unfrozen);
}

void Replica::refuse_strangers() const {
  for (const auto& [name, parameter] : model_.parameters()) {
    if (!knows(parameter) && parameter.grad().defined()) throw changed(name);
  }
}

void Replica::adopt(const NamedTensors& parameters) {
  // With the frozen ones marked, ranks cannot disagree on whether any parameter needs a slot.
  require_same(group_, "the model", describe_parameters(parameters));
  refuse_aliases(parameters);

  std::unordered_set<const void*> present;
  for (const auto& [name, parameter] : parameters) present.insert(parameter.unsafeGetTensorImpl());
  std::erase_if(tracked_, [&](const auto& item) { return !present.contains(item.first); });
  for (const auto& [name, parameter] : parameters) {
    if (knows(parameter)) continue;
    tracked_.emplace(parameter.unsafeGetTensorImpl(), std::make_unique<Tracked>(name, parameter, *this));
    group_.broadcast(parameter.detach());
  }
}

void Replica::give_slots(const NamedTensors& parameters) {
  require_same(group_, "the set of trainable parameters", describe(parameters));
  const size_t first = buckets_.slots().size();
  buckets_.add(parameters);
  for (Slot* slot : std::span(buckets_.slots()).subspan(first)) {
    tracked_.at(slot->parameter.unsafeGetTensorImpl())->slot = slot;
  }
}

const Slot* Replica::slot_of(const at::Tensor& parameter) const {
  const auto found = tracked_.find(parameter.unsafeGetTensorImpl());
  return found == tracked_.end() ? nullptr : found->second->slot;
}

}  // namespace lockstep::parallel
