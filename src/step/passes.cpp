#include "step/passes.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "device/streams.h"
#include "parallel/forward_autocast.h"

namespace lockstep::step {
namespace {

// All that a model's code is likely to depend on, and that can be seen without running it.
std::vector<int64_t> facts_about(const parallel::Replica& replica) {
  std::vector<int64_t> facts = replica.model().settings();
  for (const at::DeviceType type : {at::kCPU, at::kCUDA})
    facts.push_back(at::autocast::is_autocast_enabled(type)
                        ? static_cast<int>(at::autocast::get_autocast_dtype(type))
                        : -1);
  const auto add = [&](const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      facts.push_back(tensor.has_storage() ? reinterpret_cast<intptr_t>(tensor.const_data_ptr()) : 0);
      facts.push_back(tensor.numel() << 2 | tensor.requires_grad() << 1 | tensor.grad().defined());
    }
  };
  add(replica.parameters());
  add(replica.model().buffers());
  return facts;
}

}  // namespace

Passes::Passes(const Model& model, const TrainStepOptions& options)
    : loss_scale(options.autocast == at::kHalf ? LossScale::of(model) : nullptr),
      autocast_(options.autocast),
      replay_(options.replay),
      check_every_(options.replay_check_every) {}

Passes::Results Passes::run(const parallel::Replica& replica, int64_t count, const Forward& forward,
                            const std::vector<at::Tensor>& batch) {
  set_count(count, replica.model());
  is_replica_ = true;
  reached_backward_ = false;
  if (!replay_) return run_code(forward);

  const std::vector<parallel::Slot*>& slots = replica.buckets().slots();
  std::vector<bool> had_gradient;
  had_gradient.reserve(slots.size());
  for (const parallel::Slot* slot : slots) had_gradient.push_back(slot->has_gradient());
  const auto body = [&] {
    // The player may stop this and start it again.
    for (const parallel::Slot* slot : slots) slot->expose(had_gradient[slot->index]);
    Results results = run_code(forward);
    for (const parallel::Slot* slot : slots)
      results.push_back(slot->has_gradient() ? slot->gradient : at::Tensor());
    return results;
  };
  Results results;
  if (batch.empty()) {
    player_.run([&] { results = body(); });
  } else {
    reached_backward_ = true;  // unless the code runs, and stops sooner
    results = player_.run({batch, facts_about(replica), check_every_}, body);
  }
  const size_t count_of_own = results.size() - slots.size();
  for (const parallel::Slot* slot : slots) slot->expose(results[count_of_own + slot->index].defined());
  results.resize(count_of_own);
  return results;
}

Passes::Results Passes::run(const parallel::Division& division, int64_t count, const Forward& forward) {
  set_count(count, division.stage());
  Results results = {at::zeros({})};
  play([&] {
    division.pass([&] {
      if (forward) results = run_code(forward, &division);
    });
  });
  return results;
}

Passes::Results Passes::run(const parallel::Division& division, const at::Tensor& inputs,
                            const at::Tensor& targets, const Loss& loss) {
  const at::AutoGradMode with_grad(true);
  in_backward_ = true;
  const auto leave = c10::make_scope_exit([&] { in_backward_ = false; });
  Results results;
  play([&] { results = parallel::train(division, inputs, targets, loss, autocast_); });
  return results;
}

void Passes::set_count(int64_t count, const Model& model) {
  if (!seed_.defined()) {
    const NamedTensors parameters = model.parameters();
    seed_ = at::zeros(
        {}, at::dtype(at::kDouble).device(parameters.empty() ? at::kCPU : parameters.back().second.device()));
  }
  const double value = static_cast<double>(count) * scale();
  if (std::exchange(seed_value_, value) != value) seed_.fill_(value);
}

Passes::Results Passes::run_code(const Forward& forward, const parallel::Division* division) {
  reached_backward_ = false;
  const at::AutoGradMode with_grad(true);
  Results results = (parallel::ForwardAutocast(autocast_), forward());
  if (results.empty() || !results[0].defined()) throw InputError("the step's function gave no loss");
  const at::Tensor& loss = results[0];
  parallel::require_one_number(loss);
  in_backward_ = reached_backward_ = true;
  const auto leave = c10::make_scope_exit([&] { in_backward_ = false; });
  const at::Tensor seed = seed_.to(loss.options()).expand(loss.sizes());
  const Autocast off(std::nullopt);
  division != nullptr ? division->backward(loss, seed) : loss.backward(seed);
  for (at::Tensor& result : results) result = result.defined() ? result.detach() : result;
  return results;
}

// Moving each gradient at once finds it in the cache, and frees its memory for the rest of backward.
void Passes::on_gradient(const parallel::Replica& replica, const at::Tensor& parameter) {
  const parallel::Slot* slot = in_backward_ ? replica.slot_of(parameter) : nullptr;
  if (slot == nullptr) return;
  slot->collect();
  if (replay_ || parameter.is_cpu() || replica.group().size() == 1) return;
  const std::scoped_lock lock(mutex_);  // each device has a backward thread
  filled_.insert_or_assign(slot->bucket->index, device::event_on(device::current_stream(parameter.device())));
}

bool Passes::await_gradients(const parallel::Bucket& bucket) const {
  // A slot with no gradient has been zeroed since, and a pipeline goes on to add those of tied weights.
  if (!is_replica_ || !std::ranges::all_of(bucket.slots, &parallel::Slot::has_gradient)) return false;
  if (replay_) return player_.await_writes_to(bucket.gradients.storage());
  const auto found = filled_.find(bucket.index);
  if (found != filled_.end()) found->second.block(device::current_stream(bucket.gradients.device()));
  return found != filled_.end();
}

}  // namespace lockstep::step
