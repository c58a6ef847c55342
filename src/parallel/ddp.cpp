// The first gradient of a backward pass asks the autograd engine for a callback at the pass's end. Buckets
// are averaged in one fixed order: each as soon as it is full if overlapping, and the rest in that callback.
// One small all-reduce then tells which parameters any rank used.

#include "lockstep/ddp.h"

#include <ATen/SequenceNumber.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>

#include "parallel/replica.h"

namespace lockstep {
namespace {

// Autograd numbers its nodes in the order that it records them. Numbers that lie between one backward pass's
// graph and the next one's were recorded in vain: a forward pass's worth of them means a skipped backward.
class GraphGaps {
 public:
  void observe_current_pass() {
    uint64_t first = UINT64_MAX, end = 0, nodes = 0;
    for (const auto* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      if (node->sequence_nr() == UINT64_MAX) continue;  // a gradient accumulator
      first = std::min(first, node->sequence_nr());
      end = std::max(end, node->sequence_nr() + 1);
      ++nodes;
    }
    if (nodes == 0) return;
    if (first > end_) gap_ = std::max(gap_, first - end_);
    end_ = std::max(end_, end);
    nodes_ = nodes;
  }

  // This rank's widest gap since the last report, and the size of its last graph.
  void report(double* pair) {
    pair[0] = static_cast<double>(std::exchange(gap_, 0));
    pair[1] = static_cast<double>(nodes_);
  }

  // A rank whose gap exceeds another's by a whole graph, or -1.
  static int find_skipper(const double* pairs, int ranks) {
    double least = pairs[0];
    for (int rank = 0; rank < ranks; ++rank) least = std::min(least, pairs[2 * rank]);
    for (int rank = 0; rank < ranks; ++rank) {
      if (pairs[2 * rank] - least >= pairs[2 * rank + 1]) return rank;
    }
    return -1;
  }

 private:
  uint64_t end_ = at::sequence_number::peek(), gap_ = 0, nodes_ = 1;
};

}  // namespace

class DistributedDataParallel::Reducer {
 public:
  Reducer(const Group& group, const Model& model, const DDPOptions& options)
      : replica(group, model, {.bytes = options.bucket_bytes},
                [this](const at::Tensor& parameter) { on_gradient(parameter); }),
        options_(options),
        overlap_(options.overlap.value_or(group.host_count() > 1)) {}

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
    while (started_.size() < buckets().size() && awaited_[started_.size()] == 0) start_next();
  }

  void begin_pass() {
    if (!started_.empty()) fail("a backward pass failed after some of its gradients had been sent");
    replica.refresh_in_backward();
    gaps_.observe_current_pass();
    arrived_.assign(replica.buckets().slots().size(), false);
    awaited_.assign(buckets().size(), 0);
    for (const parallel::Slot* slot : replica.buckets().slots()) {
      awaited_[slot->bucket->index] += slot->parameter.defined() && slot->parameter.requires_grad();
    }
    // The engine destroys the callback without calling it if the pass fails.
    auto token = std::make_shared<int>();
    pass_ = token;
    torch::autograd::Engine::get_default_engine().queue_callback([this, token] { end_pass(); });
  }

  void start_next() {
    const parallel::Bucket& bucket = buckets()[started_.size()];
    for (const parallel::Slot& slot : bucket.slots) slot.collect();
    const auto average = [group = group(), flat = bucket.gradients] {
      group.all_reduce(flat, ReduceOp::Avg);
    };
    started_.push_back(overlap_ ? group().async(average) : (average(), Work()));
  }

  void end_pass() {
    const std::lock_guard lock(mutex_);
    pass_.reset();
    replica.accumulating = no_sync_depth > 0;
    if (replica.accumulating) return;
    while (started_.size() < buckets().size()) start_next();
    for (const Work& work : std::exchange(started_, {})) work.wait();

    const at::NoGradGuard no_grad;
    const auto& slots = replica.buckets().slots();
    const at::Tensor control =
        at::zeros({static_cast<int64_t>(slots.size()) + 2 * group().size()}, at::kDouble);
    auto* users = control.data_ptr<double>();
    double* gaps = users + slots.size();
    for (const parallel::Slot* slot : slots) users[slot->index] = slot->has_gradient();
    gaps_.report(gaps + 2 * group().rank());
    group().all_reduce(control);

    const int skipper = GraphGaps::find_skipper(gaps, group().size());
    if (options_.check_skipped_backward && skipper >= 0) {
      fail(fmt::format(
          "rank {} skipped a backward pass: it recorded a forward pass more than the other ranks. "
          "Skip a batch on every rank or on none, and evaluate under NoGradGuard. If this is "
          "meant, turn off check_skipped_backward",
          skipper));
    }
    for (const parallel::Slot* slot : slots) {
      slot->expose(users[slot->index] > 0);
      if (options_.check_finite && !std::isfinite(parallel::sum_of_squares(slot->gradient))) {
        replica.reject_step("the gradient of " + slot->name);
      }
    }
    if (options_.broadcast_buffers) replica.broadcast_buffers();
  }

  [[noreturn]] void fail(const std::string& reason) const {
    group().abort(reason);
    throw CommError(reason);
  }

  DDPOptions options_;
  bool overlap_;
  GraphGaps gaps_;
  std::mutex mutex_;
  std::weak_ptr<int> pass_;
  std::vector<bool> arrived_;  // by slot
  std::vector<int> awaited_;   // by bucket
  std::vector<Work> started_;
};

DistributedDataParallel::DistributedDataParallel(const Group& group, const Model& model,
                                                 const DDPOptions& options)
    : reducer_(std::make_shared<Reducer>(group, model, options)) {}
DistributedDataParallel::DistributedDataParallel(DistributedDataParallel&&) noexcept = default;
DistributedDataParallel& DistributedDataParallel::operator=(DistributedDataParallel&&) noexcept = default;
DistributedDataParallel::~DistributedDataParallel() = default;

std::shared_ptr<void> DistributedDataParallel::no_sync() {
  ++reducer_->no_sync_depth;
  return {reducer_.get(), [reducer = reducer_](void*) { --reducer->no_sync_depth; }};
}

void DistributedDataParallel::refresh() { reducer_->replica.refresh(); }

}  // namespace lockstep
