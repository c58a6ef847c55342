#include "parallel/replica.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/function.h>
#include <torch/utils.h>

#include <map>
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

InputError converted(const std::string& name) {
  return InputError{fmt::format(
      "parameter {} changed its dtype, device or size after the model was wrapped: convert the model first",
      name)};
}

InputError changed(const std::string& name) {
  return InputError{
      fmt::format("the model's parameters have changed since it was wrapped, from {} on: call refresh() "
                  "on every rank after adding or replacing one",
                  name)};
}

// Converting a parameter gives it a new accumulator, without our hook. This hook is on the tensor, and stays.
struct ConversionGuard : autograd::FunctionPreHook {
  ConversionGuard(std::string name, at::Tensor parameter)
      : name(std::move(name)), parameter(std::move(parameter)), accumulator(current()) {}
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (current() != accumulator) throw converted(name);
    return gradients;
  }
  const autograd::Node* current() const { return autograd::impl::try_get_grad_accumulator(parameter).get(); }

  std::string name;
  at::Tensor parameter;
  const autograd::Node* accumulator;
};

std::vector<std::string> describe(const NamedTensors& tensors) {
  std::vector<std::string> facts;
  for (const auto& [name, tensor] : tensors) {
    facts.push_back(fmt::format("{} of {}[{}]", name, c10::getDtypeNames(tensor.scalar_type()).first,
                                fmt::join(tensor.sizes(), ", ")));
    if (!tensor.is_contiguous())
      facts.back() += fmt::format(" with strides {}", fmt::join(tensor.strides(), ", "));
  }
  return facts;
}

// Two tensors over one block of memory would come apart when their values move into a bucket.
void refuse_aliases(const NamedTensors& parameters) {
  std::map<const char*, const NamedTensors::value_type*> by_address;
  const auto refuse = [](const auto& a, const auto& b) {
    if (a.second.is_same(b.second)) return;
    throw InputError(
        fmt::format("parameters {} and {} share memory but are two tensors: to tie weights, use "
                    "one tensor in both places",
                    a.first, b.first));
  };
  for (const auto& item : parameters) {
    if (item.second.numel() == 0 || !item.second.is_non_overlapping_and_dense()) continue;
    refuse(*by_address.emplace(static_cast<const char*>(item.second.const_data_ptr()), &item).first->second,
           item);
  }
  for (auto it = by_address.begin(); it != by_address.end() && std::next(it) != by_address.end(); ++it) {
    if (it->first + it->second->second.nbytes() > std::next(it)->first)
      refuse(*it->second, *std::next(it)->second);
  }
}

// Rank 0 keeps its stream, so what it builds later is the same at any number of ranks. So does a rank that
// has its own already, as after a resume.
void separate_random_streams(const Group& group) {
  const auto seed = static_cast<uint32_t>(at::detail::getDefaultCPUGenerator().current_seed());
  const auto seeds = group.all_gather_strings(std::to_string(seed));
  if (std::ranges::find(seeds, seeds[group.rank()]) - seeds.begin() < group.rank())
    branch_random_stream(group.rank());
}

}  // namespace

void branch_random_stream(int rank) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;  // so that ranks differ in the low bits, which seed the CPU
  torch::manual_seed(at::empty({}, at::kLong).random_().item<int64_t>() + kOdd * rank);
}

// A parameter's hook. Frozen parameters have one too, which fires once they are unfrozen.
class Replica::Tracked {
 public:
  Tracked(const std::string& name, const at::Tensor& parameter, const Replica& owner)
      : parameter_(parameter) {
    if (!parameter.is_floating_point() && !parameter.is_complex()) return;
    const bool trainable = parameter.requires_grad();
    accumulator_ = autograd::impl::grad_accumulator(parameter.set_requires_grad(true));
    parameter.set_requires_grad(trainable);
    if (of(parameter) != nullptr) {
      throw InputError(
          fmt::format("parameter {} belongs to another DistributedDataParallel or TrainStep: use "
                      "one of them at a time",
                      name));
    }
    key_ = accumulator_->add_post_hook(
        std::make_unique<Hook>(&owner, [&owner, parameter] { owner.listener_(parameter); }));
    autograd::impl::add_hook(parameter, std::make_unique<ConversionGuard>(name, parameter));
  }
  Tracked(const Tracked&) = delete;
  Tracked& operator=(const Tracked&) = delete;
  ~Tracked() {
    if (!accumulator_) return;
    accumulator_->del_post_hook(key_);
    std::erase_if(autograd::impl::hooks(parameter_),
                  [](const auto& hook) { return dynamic_cast<ConversionGuard*>(hook.get()) != nullptr; });
    if (slot != nullptr) slot->parameter = at::Tensor();
  }

  Slot* slot = nullptr;

 private:
  at::Tensor parameter_;
  decltype(autograd::impl::grad_accumulator({})) accumulator_;
  uintptr_t key_ = 0;
};

Replica::Replica(Group group, Model model, BucketOptions options, Listener listener)
    : group_(std::move(group)),
      model_(std::move(model)),
      listener_(std::move(listener)),
      buckets_(group_, options) {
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

void Replica::require_joinable() const {
  if (!model_.communicates()) return;
  throw InputError(
      "join cannot stand in for a SyncBatchNorm: give a rank that has run out empty batches instead");
}

void Replica::adopt(const NamedTensors& parameters) {
  // With the frozen ones marked, ranks cannot disagree on whether any parameter needs a slot.
  std::vector<std::string> facts = describe(parameters);
  std::unordered_set<const void*> present;
  for (size_t i = 0; i < facts.size(); ++i) {
    const at::Tensor& parameter = parameters[i].second;
    if (!parameter.requires_grad()) facts[i] += ", frozen";
    if (!present.insert(parameter.unsafeGetTensorImpl()).second) facts[i] += ", tied";
  }
  require_same(group_, "the model", facts);
  refuse_aliases(parameters);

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

void Replica::drop_gradients() const {
  for (const Slot* slot : buckets_.slots()) slot->expose(false);
}

void Replica::reject_step(const std::string& what) const {
  drop_gradients();
  buffers_.heal();
  throw NonFiniteError(
      what + " is not finite, so no weight was changed: check the data, or lower the learning rate");
}

}  // namespace lockstep::parallel
