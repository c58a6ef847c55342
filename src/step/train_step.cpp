// Backward is seeded with the number of samples, so that gradients are sums over samples, which may be added
// across calls and ranks in any grouping. The update divides by the total.

#include "lockstep/train_step.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "lockstep/autocast.h"
#include "step/passes.h"
#include "step/sharded_update.h"
#include "step/stages.h"
#include "support/timeline.h"

namespace lockstep {
namespace {

// What ranks tell each other before an update, summed in one all-reduce.
class Census {
 public:
  Census(size_t slots, int ranks) : values_(2 + slots + 2 * ranks), slots_(slots), ranks_(ranks) {}

  double& samples() { return values_[0]; }
  double& fingerprint() { return values_[1]; }
  // For each slot, how many ranks have a gradient. NaN if one of those is not finite.
  std::span<double> users() { return std::span(values_).subspan(2, slots_); }
  // For each rank, whether its loss was not finite.
  std::span<double> bad_losses() { return std::span(values_).subspan(2 + slots_, ranks_); }
  // For each rank, whether it has made calls since the last update. One that has joined has not.
  std::span<double> active() { return std::span(values_).last(ranks_); }

  void sum_over(const Group& group) {
    group.all_reduce(at::from_blob(values_.data(), {std::ssize(values_)}, at::kDouble));
  }

  // What is not finite on some rank, or empty.
  std::string not_finite;

 private:
  std::vector<double> values_;
  size_t slots_, ranks_;
};

TrainStepOptions validated(const TrainStepOptions& options) {
  if (options.accumulate < 1) {
    throw InputError(fmt::format("accumulate is {}, but must be 1 or more", options.accumulate));
  }
  if (options.max_grad_norm && !(*options.max_grad_norm > 0)) {
    throw InputError(fmt::format("max_grad_norm is {}, but must be above 0", *options.max_grad_norm));
  }
  if (options.replay_check_every.value_or(1) < 1) {
    throw InputError(
        fmt::format("replay_check_every is {}, but must be 1 or more", *options.replay_check_every));
  }
  if (options.autocast && options.autocast != at::kBFloat16 && options.autocast != at::kHalf)
    throw InputError(c10::str("autocast takes bfloat16 or float16, not ", *options.autocast));
  return options;
}

}  // namespace

class TrainStep::Impl {
 public:
  using Results = step::Passes::Results;

  Impl(const Group& group, const Model& model, torch::optim::Optimizer& optimizer, Loss loss,
       const TrainStepOptions& options)
      : passes(model, options),
        options_(validated(options)),
        optimizer_(optimizer),
        own_(dynamic_cast<optim::Optimizer*>(&optimizer)),
        fused_(options.comm_hook || !options.shard_optimizer ? nullptr : own_),
        loss_(std::move(loss)),
        model_(model),
        division_(model.division.get()),
        holder_(hold(group)) {
    if (is_pipeline() && options.autocast == at::kHalf)
      throw InputError("a pipeline cannot scale its loss: use bfloat16");
    check_optimizer();
    if (own_ == nullptr) return;
    own_->gather_state();  // an earlier TrainStep may have cut it differently
    optim::follow_pieces(*own_);
  }

  at::Tensor run(const at::Tensor& inputs, const at::Tensor& targets) {
    if (!model_.forward) {
      throw InputError(
          "the model has no forward() from one tensor to one tensor: call step(count, mean_loss)");
    }
    const auto forward = [&] {
      const at::Tensor result = model_.forward(inputs);
      return Results{loss_(result, targets), result};
    };
    const Results results =
        is_pipeline() ? call(inputs.size(0), [&] { return passes.run(*division_, inputs, targets, loss_); })
                      : run(inputs.size(0), forward, {inputs, targets});
    outputs_.assign(results.begin() + 1, results.end());
    return results[0];
  }

  Results run(int64_t count, const step::Passes::Forward& forward, const std::vector<at::Tensor>& batch) {
    if (count < 0) throw InputError(fmt::format("a batch cannot have {} samples", count));
    if (is_pipeline()) throw InputError("a pipeline cuts the batch itself: call step(inputs, targets)");
    const bool is_needed = count > 0 || model_.communicates();
    return call(count, [&] {
      if (division_ != nullptr) return passes.run(*division_, count, is_needed ? forward : nullptr);
      return is_needed ? passes.run(*replica_, count, forward, batch) : Results{at::Tensor()};
    });
  }

  const at::Tensor& outputs() {
    if (outputs_.size() != 1) outputs_ = {parallel::joined(outputs_)};
    return outputs_[0];
  }

  void flush() {
    if (calls_ > 0) update();
  }

  void join(const std::function<void()>& after_update) {
    holder_.require_joinable();
    while (true) {
      const bool own_batches = calls_ > 0;
      if (!own_batches) holder_.drop_gradients();
      try {
        if (!update()) return;
      } catch (const NonFiniteError&) {
        if (own_batches) throw;
        continue;  // the ranks that have batches have the error too, and decide whether to go on
      }
      if (after_update) after_update();
    }
  }

  bool accumulating() const { return holder_.accumulating; }

  step::Passes passes;
  std::optional<double> grad_norm;

 private:
  // The ranks of this stage.
  const Group& group() const { return holder_.group(); }
  const Group& stages() const { return division_->mesh().stages(); }
  bool is_pipeline() const { return division_ != nullptr && division_->is_pipeline(); }

  parallel::Holder& hold(const Group& all) {
    if (division_ == nullptr) {
      parallel::require_undivided(model_);
    } else if (all.size() != division_->mesh().world().size()) {
      throw InputError(fmt::format("the model is divided among {} ranks, but the TrainStep's group has {}",
                                   division_->mesh().world().size(), all.size()));
    } else if (parallel::Sharding* sharding = division_->sharding()) {
      sharding->refresh();
      sharding->broadcast_buffers();
      return *sharding;
    }
    return replica_.emplace(
        division_ != nullptr ? division_->mesh().data() : all,
        division_ != nullptr ? division_->stage() : model_,
        parallel::BucketOptions{.bytes = options_.bucket_bytes, .hold_weights = fused_ != nullptr},
        [this](const at::Tensor& parameter) { passes.on_gradient(*replica_, parameter); });
  }

  Results call(int64_t count, const auto& run_passes) {
    if (division_ != nullptr) division_->require_unchanged();
    holder_.refresh();
    check_optimizer();
    if (calls_ == 0) holder_.drop_gradients();
    outputs_.clear();
    Results results;
    try {
      const Span span(Activity::Compute, "forward and backward");
      results = run_passes();
    } catch (...) {
      // Their sums may now hold a part of this one.
      if (division_ != nullptr || passes.reached_backward()) forget_calls();
      rethrow();
    }
    if (count == 0) results[0] = at::zeros({});  // the mean of nothing is not a number
    samples_ += count;
    losses_.push_back(results[0]);
    holder_.accumulating = true;
    if (++calls_ == options_.accumulate) flush();
    return results;
  }

  // Returns whether any rank had made calls.
  bool update() {
    const Span span(Activity::Compute, "update");
    const auto start_afresh = c10::make_scope_exit([&] { forget_calls(); });
    const at::NoGradGuard no_grad;
    const auto members = fused_ != nullptr ? optim::members_of(*fused_) : std::vector<optim::Member>();
    if (is_pipeline()) step::sum_tied_gradients(*division_, holder_);
    // Checking before the reduction would have the host wait for a GPU, and so keep that from overlapping.
    const bool checks_first = is_pipeline() || !holder_.buckets().has_gpu();
    Census census = take_census(checks_first);
    if (!census.not_finite.empty()) return skip(census.not_finite, census.samples());
    const auto first_active = std::ranges::find(census.active(), 1) - census.active().begin();
    if (census.samples() == 0) return first_active < group().size();

    double scale = 1 / (census.samples() * passes.scale());
    const bool reduced = options_.max_grad_norm || !checks_first;
    const Group& replicas = holder_.buckets().group();
    step::for_each_when_filled(holder_, passes, [&](const parallel::Bucket& bucket) {
      if (options_.comm_hook) return options_.comm_hook(replicas, bucket.gradients);
      if (fused_ == nullptr) return replicas.all_reduce(bucket.gradients);
      if (reduced) step::reduce_to_shard(replicas, bucket);
    });
    if (options_.comm_hook) scale *= replicas.size();
    double squares = reduced ? step::squares_of_shards(holder_, losses_) : 0;
    if (!checks_first && !std::isfinite(squares)) {
      const std::string what = take_census(/*checks_values=*/true).not_finite;
      return skip(what.empty() ? "the gradient's norm" : what, census.samples());
    }
    if (passes.loss_scale) passes.loss_scale->note_success();
    if (options_.max_grad_norm) {
      if (is_pipeline()) stages().all_reduce(at::from_blob(&squares, {1}, at::kDouble));
      grad_norm = scale * std::sqrt(squares);
      scale *= std::min(1.0, *options_.max_grad_norm / (*grad_norm + 1e-6));  // as clip_grad_norm_ does
    }
    if (fused_ != nullptr) {
      step::update_shards(holder_, *fused_, members, census.users(), scale, reduced);
    } else {
      for (const auto& bucket : holder_.buckets().all()) bucket.gradients.mul_(scale);
      for (const auto* slot : holder_.buckets().slots()) slot->expose(census.users()[slot->index] > 0);
      const Autocast off(std::nullopt);
      optimizer_.step();
    }
    if (is_pipeline()) step::share_tied_weights(*division_, holder_);
    if (options_.broadcast_buffers) holder_.broadcast_buffers(first_active);
    return true;
  }

  // Under float16, a gradient that overflows is to be expected.
  bool skip(const std::string& not_finite, double samples) {
    if (not_finite.starts_with("the loss") || !passes.loss_scale || !passes.loss_scale->try_to_lower(samples))
      holder_.reject_step(not_finite);
    return true;
  }

  // Running out of memory ends the step on one rank alone, for which the others would wait.
  [[noreturn]] void rethrow() const {
    try {
      throw;
    } catch (const std::exception& error) {
      const std::string_view what = error.what();
      if (group().size() == 1 || what.find("out of memory") == what.npos ||
          dynamic_cast<const CommError*>(&error))
        throw;
      const std::string reason = fmt::format("rank {} cannot take its step, so lower the batch size: {}",
                                             group().rank(), what.substr(0, what.find('\n')));
      group().abort(reason);
      throw CommError(reason);
    }
  }

  void check_optimizer() const {
    for (const auto& param_group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : param_group.params()) {
        if (holder_.knows(parameter) || (is_pipeline() && parallel::piece_of(parameter) != nullptr)) continue;
        throw InputError(c10::str("the optimizer has a parameter of shape ", parameter.sizes(),
                                  " that is not in the model: register it, or if it was replaced, give the "
                                  "optimizer the new one in its place"));
      }
    }
  }

  // Also the point after which ranks may read each other's gradients. Throws on every rank or on none.
  Census take_census(bool checks_values) {
    const auto& slots = holder_.buckets().slots();
    Census census(slots.size(), group().size());
    for (const parallel::Slot* slot : slots) {
      slot->collect();
      if (!slot->has_gradient()) continue;
      const bool finite = !checks_values || std::isfinite(parallel::sum_of_squares(slot->gradient));
      census.users()[slot->index] = finite ? 1 : NAN;
    }
    census.active()[group().rank()] = calls_ > 0;
    census.bad_losses()[group().rank()] = checks_values && !std::isfinite(parallel::sum_of_squares(losses_));
    const double fingerprint = own_ != nullptr ? optim::fingerprint(*own_) : 0;
    census.fingerprint() = fingerprint;
    census.samples() = static_cast<double>(samples_);
    census.sum_over(group());

    bool options_differ = census.fingerprint() != fingerprint * group().size();
    census.not_finite = first_not_finite(census);
    if (is_pipeline()) {
      const std::string own = options_differ ? "differ" : fmt::to_string(fingerprint);
      options_differ |= std::ranges::count(stages().all_gather_strings(own), own) != stages().size();
      census.not_finite = step::first_of_stages(*division_, census.not_finite);
    }
    if (options_differ) {
      throw InputError(
          "the optimizer's learning rate or other options differ between ranks: step a scheduler on "
          "every rank, and with the same metric");
    }
    return census;
  }

  std::string first_not_finite(Census& census) const {
    // Every stage knows the loss, but the last has computed it.
    const int first = is_pipeline() ? (stages().size() - 1) * group().size() : 0;
    for (int rank = 0; rank < group().size(); ++rank) {
      if (census.bad_losses()[rank] != 0) return fmt::format("the loss on rank {}", first + rank);
    }
    for (const parallel::Slot* slot : holder_.buckets().slots()) {
      if (std::isnan(census.users()[slot->index])) return "the gradient of " + slot->name;
    }
    return "";
  }

  void forget_calls() {
    holder_.drop_gradients();
    holder_.accumulating = false;
    if (division_ != nullptr && division_->sharding() != nullptr) division_->sharding()->forget_calls();
    calls_ = 0;
    samples_ = 0;
    losses_.clear();
  }

  TrainStepOptions options_;
  torch::optim::Optimizer& optimizer_;
  optim::Optimizer* own_;
  // Null with a hook too: that gives every rank the whole gradient, and sending weights would undo its
  // saving.
  optim::Optimizer* fused_;
  Loss loss_;
  Model model_;
  const parallel::Division* division_;
  // The holder, unless the division has a sharding.
  std::optional<parallel::Replica> replica_;
  parallel::Holder& holder_;
  // The last call's, by micro-batch until they are asked for.
  std::vector<at::Tensor> outputs_;
  // Since the last update.
  int calls_ = 0;
  int64_t samples_ = 0;
  std::vector<at::Tensor> losses_;
};

TrainStep::TrainStep(const Group& group, const Model& model, torch::optim::Optimizer& optimizer, Loss loss,
                     const TrainStepOptions& options)
    : impl_(std::make_unique<Impl>(group, model, optimizer, std::move(loss), options)) {}
TrainStep::TrainStep(TrainStep&&) noexcept = default;
TrainStep& TrainStep::operator=(TrainStep&&) noexcept = default;
TrainStep::~TrainStep() = default;

at::Tensor TrainStep::operator()(const at::Tensor& inputs, const at::Tensor& targets) {
  return impl_->run(inputs, targets);
}

at::Tensor TrainStep::operator()(int64_t count, const std::function<at::Tensor()>& mean_loss) {
  return impl_->run(count, [&] { return std::vector{mean_loss()}; }, {})[0];
}

std::vector<at::Tensor> TrainStep::operator()(int64_t count, const std::vector<at::Tensor>& batch,
                                              const std::function<std::vector<at::Tensor>()>& forward) {
  return impl_->run(count, forward, batch);
}

void TrainStep::flush() { impl_->flush(); }
void TrainStep::join(const std::function<void()>& after_update) { impl_->join(after_update); }
bool TrainStep::accumulating() const { return impl_->accumulating(); }
const at::Tensor& TrainStep::outputs() const { return impl_->outputs(); }
std::optional<double> TrainStep::grad_norm() const { return impl_->grad_norm; }
const ReplayStatus& TrainStep::replay_status() const { return impl_->passes.replay_status(); }

}  // namespace lockstep
