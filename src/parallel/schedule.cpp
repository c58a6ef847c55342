#include "parallel/schedule.h"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep {
namespace {

// `ahead` forward passes, and then a forward and a backward pass in turn.
std::vector<Action> in_turns(int ahead, int micro_batches) {
  std::vector<Action> actions;
  for (int i = 0; i < micro_batches + ahead; ++i) {
    if (i < micro_batches) actions.push_back({Action::Forward, i});
    if (i >= ahead) actions.push_back({Action::Backward, i - ahead});
  }
  return actions;
}

}  // namespace

std::vector<Action> gpipe(int /*stage*/, int /*stages*/, int micro_batches) {
  return in_turns(micro_batches - 1, micro_batches);
}

std::vector<Action> one_f_one_b(int stage, int stages, int micro_batches) {
  return in_turns(stages - 1 - stage, micro_batches);
}

std::vector<std::vector<Action>> parallel::checked_schedule(const Schedule& schedule, int stages,
                                                            int micro_batches) {
  if (micro_batches < 1)
    throw InputError(fmt::format("micro_batches is {}, but must be 1 or more", micro_batches));
  std::vector<std::vector<Action>> all;
  for (int stage = 0; stage < stages; ++stage) {
    all.push_back(schedule(stage, stages, micro_batches));
    if (std::ssize(all.back()) == 2 * int64_t{micro_batches}) continue;
    throw InputError(fmt::format("the schedule gives stage {} {} actions, but {} micro-batches need {}",
                                 stage, all.back().size(), micro_batches, 2 * int64_t{micro_batches}));
  }

  // A micro-batch goes through the stages and back. This is how many of those actions each has had.
  std::vector<int> progress(micro_batches);
  std::vector<size_t> done(stages);
  const auto take = [&](int stage) {
    if (done[stage] == all[stage].size()) return false;
    const auto [kind, index] = all[stage][done[stage]];
    if (index < 0 || index >= micro_batches) return false;
    if (progress[index] != (kind == Action::Forward ? stage : 2 * stages - 1 - stage)) return false;
    ++progress[index];
    ++done[stage];
    return true;
  };
  for (bool moved = true; std::exchange(moved, false);) {
    for (int stage = 0; stage < stages; ++stage) moved |= take(stage);
  }
  for (int stage = 0; stage < stages; ++stage) {
    if (done[stage] == all[stage].size()) continue;
    const auto [kind, index] = all[stage][done[stage]];
    throw InputError(fmt::format("under this schedule, stage {} can never run the {} pass of micro-batch {}",
                                 stage, kind == Action::Forward ? "forward" : "backward", index));
  }
  return all;
}

}  // namespace lockstep
