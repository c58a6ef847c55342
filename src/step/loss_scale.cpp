#include "step/loss_scale.h"

#include "parallel/tensor_notes.h"

namespace lockstep::step {
namespace {

using Scales = parallel::TensorNotes<std::shared_ptr<LossScale>>;

constexpr int kGrowthInterval = 2000;

}  // namespace

std::shared_ptr<LossScale> LossScale::find(const Model& model) {
  for (const auto& [name, parameter] : model.parameters()) {
    if (const auto* scale = Scales::find(parameter)) return *scale;
  }
  return nullptr;
}

std::shared_ptr<LossScale> LossScale::of(const Model& model) {
  std::shared_ptr<LossScale> scale = find(model);
  if (!scale) scale = std::make_shared<LossScale>();
  for (const auto& [name, parameter] : model.parameters()) Scales::set(parameter, scale);
  return scale;
}

void LossScale::note_success() {
  if (++successes == kGrowthInterval) *this = {.value = value * 2};
}

bool LossScale::try_to_lower(double samples) {
  if (value * samples <= 1) return false;
  *this = {.value = value / 2};
  return true;
}

}  // namespace lockstep::step
