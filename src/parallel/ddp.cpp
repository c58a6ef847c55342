// The first gradient of a backward pass asks the autograd engine for a callback at the pass's end. After a
// roll call, buckets are averaged in one fixed order: each as soon as it is full if overlapping, and the rest
// in that callback. One small all-reduce then tells which parameters any rank used.

#include "lockstep/ddp.h"

#include <fmt/format.h>
#include <torch/csrc/autograd/engine.h>

#include <mutex>

#include "parallel/caller.h"
#include "parallel/piece.h"
#include "parallel/replica.h"
#include "parallel/roll_call.h"
#include "parallel/stranger_watch.h"

namespace lockstep {
namespace {

parallel::Caller current_caller;

void in_backward(const auto& body) {
  try {
    body();
  } catch (const Error&) {
    current_caller.raise(std::current_exception());
  }
}

}  // namespace

void parallel::set_caller(const Caller& caller) { current_caller = caller; }

class DistributedDataParallel::Reducer {
 public:
  Reducer(const Group& group, const Model& model, const DDPOptions& options)
      : replica(group, model, {.bytes = options.bucket_bytes},
                [this](const at::Tensor& parameter) { in_backward([&] { on_gradient(parameter); }); }),
        options_(options),
        overlap_(options.overlap.value_or(group.host_count() > 1 || replica.buckets().has_gpu())),
        roll_call_(group),
        watch_([this] { in_backward([&] { replica.refuse_strangers(); }); }) {}

  void join(const std::function<void()>& update) {
    replica.require_joinable();
    for (roll_call_.prepare(false)(); roll_call_.first_active(); roll_call_.prepare(false)()) {
      if (!std::exchange(replica.accumulating, false)) replica.drop_gradients();
      replica.refresh_in_backward();
      try {
        average_the_rest();
      } catch (const NonFiniteError&) {
        continue;  // the other ranks have it too, and decide whether to go on
      }
      update();
    }
    roll_call_.restart();
    parallel::require_same_parameters(group(), replica.model().parameters());
  }

  parallel::Replica replica;
  int no_sync_depth = 0;

 private:
  const Group& group() const { return replica.group(); }
  const std::deque<parallel::Bucket>& buckets() const { return replica.buckets().all(); }

  void on_gradient(const at::Tensor& parameter) {
    const std::lock_guard lock(mutex_);  // each device has a backward thread
    if (pass_.expired()) begin_pass();
    const parallel::Slot* slot = replica.slot_of(parameter);
    if (slot == nullptr) return;
    if (slot->bucket->index < started_.size()) {
      fail(fmt::format(
          "parameter {} got a second gradient in one backward pass, after its first had been sent: "
          "set overlap to false",
          slot->name));
    }
    slot->collect();
    if (!overlap_ || no_sync_depth > 0 || arrived_[slot->index]) return;
    arrived_[slot->index] = true;
    --awaited_[slot->bucket->index];
    while (started_.size() < buckets().size() && awaited_[started_.size()] == 0) {
      call_roll();
      start_next();
    }
  }

  void begin_pass() {
    if (roll_called_) fail("a backward pass failed after some of its gradients had been sent");
    replica.refresh_in_backward();
    roll_call_.observe_pass(no_sync_depth > 0);
    arrived_.assign(replica.buckets().slots().size(), false);
    awaited_.assign(buckets().size(), 0);
    for (const parallel::Slot* slot : replica.buckets().slots()) {
      awaited_[slot->bucket->index] += slot->parameter.defined() && slot->parameter.requires_grad();
    }
    // The engine destroys the callback without calling it if the pass fails.
    auto token = std::make_shared<int>();
    pass_ = token;
    torch::autograd::Engine::get_default_engine().queue_callback(
        [this, token] { in_backward([&] { end_pass(); }); });
  }

  Work start(const std::function<void()>& collectives, at::Device device = at::kCPU) const {
    return overlap_ ? group().async(collectives, device) : (collectives(), Work());
  }

  void call_roll() {
    if (!roll_called_) roll_called_ = start(roll_call_.prepare(true));
  }

  void start_next() {
    const parallel::Bucket& bucket = buckets()[started_.size()];
    for (const parallel::Slot& slot : bucket.slots) slot.collect();
    started_.push_back(start(
        [group = group(), flat = bucket.gradients, hook = comm_hook_] {
          const at::NoGradGuard no_grad;
          *hook ? (*hook)(group, flat) : group.all_reduce(flat, ReduceOp::Avg);
        },
        bucket.gradients.device()));
  }

  void end_pass() {
    const std::lock_guard lock(mutex_);
    pass_.reset();
    replica.accumulating = no_sync_depth > 0;
    if (replica.accumulating) return;
    call_roll();
    roll_called_->wait();
    average_the_rest();
  }

  void average_the_rest() {
    if (const auto skipper = roll_call_.skipper(); skipper && options_.check_skipped_backward) {
      fail(*skipper +
           ". Skip a batch on every rank or on none. If this is meant, turn off check_skipped_backward");
    }
    while (started_.size() < buckets().size()) start_next();
    for (const Work& work : std::exchange(started_, {})) work.wait();
    roll_called_.reset();

    const at::NoGradGuard no_grad;
    const auto& slots = replica.buckets().slots();
    const at::Tensor census = at::zeros({std::ssize(slots)}, at::kInt);
    auto* users = census.data_ptr<int32_t>();
    for (const parallel::Slot* slot : slots) users[slot->index] = slot->has_gradient();
    group().all_reduce(census);
    std::vector<at::Tensor> flats;
    for (const parallel::Bucket& bucket : buckets()) flats.push_back(bucket.gradients);
    const bool is_suspect = options_.check_finite && !std::isfinite(parallel::sum_of_squares(flats)) &&
                            !current_caller.has_loss_scaler();
    for (const parallel::Slot* slot : slots) {
      slot->expose(users[slot->index] > 0);
      if (is_suspect && !std::isfinite(parallel::sum_of_squares(slot->gradient))) {
        replica.reject_step("the gradient of " + slot->name);
      }
    }
    if (options_.broadcast_buffers) replica.broadcast_buffers(*roll_call_.first_active());
  }

  [[noreturn]] void fail(const std::string& reason) const {
    group().abort(reason);
    throw CommError(reason);
  }

  DDPOptions options_;
  bool overlap_;
  // Shared, so that a hook with state of its own is not copied for each bucket.
  std::shared_ptr<CommHook> comm_hook_ = std::make_shared<CommHook>(options_.comm_hook);
  parallel::RollCall roll_call_;
  parallel::StrangerWatch watch_;
  std::optional<Work> roll_called_;
  std::mutex mutex_;
  std::weak_ptr<int> pass_;
  std::vector<bool> arrived_;  // by slot
  std::vector<int> awaited_;   // by bucket
  std::vector<Work> started_;
};

DistributedDataParallel::DistributedDataParallel(const Group& group, const Model& model,
                                                 const DDPOptions& options)
    : reducer_((parallel::require_undivided(model), std::make_shared<Reducer>(group, model, options))) {}
DistributedDataParallel::DistributedDataParallel(DistributedDataParallel&&) noexcept = default;
DistributedDataParallel& DistributedDataParallel::operator=(DistributedDataParallel&&) noexcept = default;
DistributedDataParallel::~DistributedDataParallel() = default;

std::shared_ptr<void> DistributedDataParallel::no_sync() {
  ++reducer_->no_sync_depth;
  return {reducer_.get(), [reducer = reducer_](void*) { --reducer->no_sync_depth; }};
}

void DistributedDataParallel::join(const std::function<void()>& update) { reducer_->join(update); }
void DistributedDataParallel::refresh() { reducer_->replica.refresh(); }

}  // namespace lockstep
