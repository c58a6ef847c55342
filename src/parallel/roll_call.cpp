// A skipped backward pass shows for certain when ranks that loop over one Loader are at different steps of
// it.
//
// Other programs leave only a trace: autograd numbers its nodes as it records them, so a forward pass that
// was dropped leaves a gap. But so does an evaluation with gradients on. A gap therefore counts only if it is
// exactly one training graph, while rank 0 has dropped nothing.

#include "parallel/roll_call.h"

#include <ATen/ATen.h>
#include <ATen/SequenceNumber.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "lockstep/loader.h"

namespace lockstep::parallel {

RollCall::RollCall(Group group) : group_(std::move(group)) { restart(); }

void RollCall::restart() {
  own_ = {};
  graph_end_ = at::sequence_number::peek();
}

void RollCall::observe_pass(bool local) {
  own_.local_passes += local;
  const BatchMark mark = latest_batch().value_or(BatchMark());
  own_.samples = mark.samples;
  own_.step = mark.step;

  uint64_t first = UINT64_MAX, end = 0;
  for (const auto* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    if (node->sequence_nr() == UINT64_MAX) continue;  // a gradient accumulator
    first = std::min(first, node->sequence_nr());
    end = std::max(end, node->sequence_nr() + 1);
  }
  if (end == 0) return;
  ++end;  // for the root, which is not listed
  if (first > graph_end_) own_.gap = std::max<int64_t>(own_.gap, first - graph_end_);
  own_.span = end - first;
  graph_end_ = std::max(graph_end_, end);
}

std::function<void()> RollCall::prepare(bool active) {
  own_.active = active;
  const at::Tensor own = at::from_blob(&own_, {sizeof own_ / sizeof(int64_t)}, at::kLong).clone();
  own_.gap = 0;
  answers_ = own.new_empty({group_.size(), own.numel()});
  return [group = group_, all = answers_, own] { group.all_gather(all, own); };
}

std::optional<int> RollCall::first_active() const {
  const auto* all = static_cast<const Answer*>(answers_.const_data_ptr());
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (all[rank].active != 0) return rank;
  }
  return std::nullopt;
}

std::optional<std::string> RollCall::skipper() const {
  const auto* all = static_cast<const Answer*>(answers_.const_data_ptr());
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (all[rank].active != 0) ranks.push_back(rank);
  }
  const auto agree_on = [&](int64_t Answer::* field) {
    return std::ranges::all_of(ranks, [&](int rank) { return all[rank].*field == all[ranks[0]].*field; });
  };
  if (ranks.size() < 2 || !agree_on(&Answer::local_passes))
    return std::nullopt;  // then batches need not pair up

  if (all[ranks[0]].samples != 0 && agree_on(&Answer::samples)) {
    const auto [behind, ahead] = std::ranges::minmax(ranks, {}, [&](int rank) { return all[rank].step; });
    if (all[behind].step == all[ahead].step) return std::nullopt;
    return fmt::format(
        "rank {} skipped a backward pass: it is at step {} of its loader, and rank {} at step {}", ahead,
        all[ahead].step, behind, all[behind].step);
  }
  const int64_t least = all[std::ranges::min(ranks, {}, [&](int rank) { return all[rank].gap; })].gap;
  if (all[ranks[0]].gap != least) return std::nullopt;
  for (const int rank : ranks) {
    if (least >= all[rank].span || all[rank].gap != least + all[rank].span) continue;
    return fmt::format("rank {} skipped a backward pass: it recorded a whole step's graph and dropped it",
                       rank);
  }
  return std::nullopt;
}

}  // namespace lockstep::parallel
