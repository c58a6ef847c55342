#include "lockstep/footprint.h"

#include <span>

#include "parallel/division.h"
#include "parallel/schedule.h"

namespace lockstep {
namespace {

// The bytes of a stage's parameters.
struct Sizes {
  int64_t all = 0, trainable = 0, largest_unit = 0, largest = 0;
  // Of the trainable ones that an earlier stage has too, that a later one has, and that several parts have.
  int64_t borrowed = 0, lent = 0, tied = 0;
};

Sizes sizes_of(const std::vector<Part>& parts, int first, int end) {
  std::unordered_map<const void*, std::vector<int>> users;
  for (int i = 0; i < std::ssize(parts); ++i) {
    for (const at::Tensor& parameter : parts[i].parameters)
      users[parameter.unsafeGetTensorImpl()].push_back(i);
  }
  Sizes sizes;
  std::unordered_set<const void*> counted;
  for (int i = first; i < end; ++i) {
    int64_t unit = 0;
    for (const at::Tensor& parameter : parts[i].parameters) {
      const int64_t bytes = parallel::place_of(parameter).whole_count() * parameter.element_size();
      unit += bytes;
      if (!counted.insert(parameter.unsafeGetTensorImpl()).second) continue;
      sizes.all += bytes;
      sizes.largest = std::max(sizes.largest, bytes);
      if (!parameter.requires_grad()) continue;
      const std::vector<int>& own = users[parameter.unsafeGetTensorImpl()];
      sizes.trainable += bytes;
      sizes.borrowed += own.front() < first ? bytes : 0;
      sizes.lent += own.front() >= first && own.back() >= end ? bytes : 0;
      sizes.tied +=
          std::ranges::count_if(own, [&](int part) { return part >= first && part < end; }) > 1 ? bytes : 0;
    }
    sizes.largest_unit = std::max(sizes.largest_unit, unit);
  }
  return sizes;
}

int most_held(const std::vector<Action>& actions) {
  int held = 0, most = 0;
  for (const Action& action : actions) most = std::max(most, held += action.kind == Action::Forward ? 1 : -1);
  return most;
}

int64_t activations_of(std::span<const PartCost> costs, const std::vector<Action>& actions, bool is_last) {
  int64_t kept = 0, busiest = 0;
  for (const PartCost& cost : costs) {
    kept += cost.kept_bytes;
    busiest = std::max(busiest, cost.made_bytes);
  }
  // The outputs of all micro-batches stay, and a loss has about two more of their size.
  const int64_t of_loss = is_last ? (std::ssize(actions) / 2 + 1) * costs.back().output_bytes : 0;
  return most_held(actions) * kept + busiest + of_loss;
}

}  // namespace

std::vector<Footprint> estimate(const Model& model, const std::vector<PartCost>& costs,
                                const Layout& layout) {
  const std::vector<Part> parts = parallel::parts_of(model);
  if (costs.size() != parts.size()) throw InputError("the costs are not those of the model's parts");
  const int stages = layout.shape.stages, shards = layout.shape.shards;
  const int replicas = layout.shape.replicas(layout.ranks), micro_batches = layout.pipeline.micro_batches;
  const std::vector<int> split = parallel::split_for(layout.pipeline, parts.size(), stages);
  const auto actions = parallel::checked_schedule(layout.pipeline.schedule, stages, micro_batches);
  const auto from_others = [](int64_t bytes, int ranks) { return bytes - bytes / ranks; };

  std::vector<Footprint> all;
  for (int stage = 0, first = 0; stage < stages; first += split[stage++]) {
    const int end = first + split[stage];
    const Sizes sizes = sizes_of(parts, first, end);
    Footprint own{.weights = sizes.all / shards,
                  .gradients = sizes.trainable / shards,
                  .optimizer = layout.moments * (sizes.trainable - sizes.borrowed) / shards /
                               (layout.shard_optimizer ? replicas : 1),
                  .buffers = sizes.largest + sizes.tied,
                  .activations = activations_of(std::span(costs).subspan(first, split[stage]), actions[stage],
                                                stage == stages - 1)};
    // A unit's gradients and their staging, and between hosts its weights and those of the next.
    if (shards > 1) own.buffers = (layout.shards_share_a_host ? 2 : 4) * sizes.largest_unit + sizes.tied;
    if (shards == 1 && stages == 1 && micro_batches == 1) own.buffers += own.weights + own.optimizer;

    own.traffic = micro_batches * from_others(2 * sizes.all + sizes.trainable, shards) +
                  2 * from_others(own.gradients, replicas) + (sizes.borrowed + sizes.lent) / shards;
    if (stage > 0) own.traffic += micro_batches * costs[first - 1].output_bytes;
    if (stage < stages - 1) own.traffic += micro_batches * costs[end - 1].output_bytes;
    all.push_back(own);
  }
  return all;
}

}  // namespace lockstep
