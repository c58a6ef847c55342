#include "step/stages.h"

namespace lockstep::step {

void sum_tied_gradients(const parallel::Division& division, const parallel::Holder& holder) {
  for (const auto& [parameter, stages] : division.ties()) {
    const parallel::Slot* slot = holder.slot_of(parameter);
    if (slot == nullptr) continue;
    slot->collect();
    uint8_t used = slot->has_gradient();
    stages.all_reduce(at::from_blob(&used, {1}, at::kByte), ReduceOp::Max);
    if (used != 0) stages.reduce(parallel::memory_of(slot->gradient));
    slot->expose(used != 0 && stages.rank() == 0);
  }
}

void share_tied_weights(const parallel::Division& division, const parallel::Holder& holder) {
  for (const auto& [parameter, stages] : division.ties()) {
    if (holder.slot_of(parameter) != nullptr) stages.broadcast(parallel::memory_of(parameter));
  }
}

std::string first_of_stages(const parallel::Division& division, const std::string& own) {
  for (const std::string& each : division.mesh().stages().all_gather_strings(own)) {
    if (!each.empty()) return each;
  }
  return "";
}

}  // namespace lockstep::step
