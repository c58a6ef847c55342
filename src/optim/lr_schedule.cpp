#include "lockstep/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "optim/update.h"

namespace lockstep::optim {
namespace {

void require_length(int64_t steps) {
  if (steps < 1) throw InputError("a schedule needs 1 step or more, not " + std::to_string(steps));
}

double progress(double done, double length) { return done >= length ? 1 : done / length; }

double along_cosine(double start, double end, double part) {
  return std::lerp(end, start, (1 + std::cos(std::numbers::pi * part)) / 2);
}

}  // namespace

LambdaLR::LambdaLR(torch::optim::Optimizer& optimizer, Schedule schedule, int64_t steps_taken)
    : LRScheduler(optimizer), schedule_(std::move(schedule)), initial_(get_current_lrs()) {
  if (auto* own = dynamic_cast<Optimizer*>(&optimizer)) {
    // An optimizer that has been loaded has the rates that the schedule had got to.
    std::vector<double>& known = initial_rates(*own);
    if (steps_taken > 0 && known.size() == initial_.size()) initial_ = known;
    known = initial_;
  } else if (steps_taken > 0 && !optimizer.state().empty()) {
    throw InputError(
        "this optimizer has been loaded, and LibTorch's do not keep their initial learning rates: make the "
        "LambdaLR before torch::load");
  }
  step_count_ = steps_taken;
  step();  // sets the rates for step_count_, and then counts
}

std::vector<double> LambdaLR::get_lrs() {
  std::vector<double> rates = initial_;
  for (double& rate : rates) rate *= schedule_(step_count_);
  return rates;
}

Schedule linear(int64_t steps, double start, double end) {
  require_length(steps);
  return [=](int64_t step) { return std::lerp(start, end, progress(step, steps)); };
}

Schedule cosine(int64_t steps, double end) {
  require_length(steps);
  return [=](int64_t step) { return along_cosine(1, end, progress(step, steps)); };
}

Schedule exponential(double gamma) {
  return [=](int64_t step) { return std::pow(gamma, step); };
}

Schedule multi_step(std::vector<int64_t> milestones, double gamma) {
  return [milestones = std::move(milestones), gamma](int64_t step) {
    return std::pow(gamma,
                    std::ranges::count_if(milestones, [&](int64_t milestone) { return milestone <= step; }));
  };
}

Schedule warm_up(int64_t steps, Schedule then) {
  return [steps, then = std::move(then)](int64_t step) {
    return step < steps ? progress(step + 1, steps) : then(step - steps);
  };
}

Schedule one_cycle(int64_t steps, double pct_start, double div_factor, double final_div_factor) {
  require_length(steps);
  const double peak = pct_start * steps - 1;
  return [=](int64_t step) {
    if (step <= peak) return along_cosine(1 / div_factor, 1, progress(step, peak));
    return along_cosine(1, 1 / div_factor / final_div_factor, progress(step - peak, steps - 1 - peak));
  };
}

}  // namespace lockstep::optim
