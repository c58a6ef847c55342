#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

#include <functional>
#include <vector>

namespace lockstep::optim {

/// The factor on the initial learning rate after a number of scheduler steps.
using Schedule = std::function<double(int64_t step)>;

/// Follows a schedule, for any optimizer. To resume, pass the steps already taken.
class LambdaLR : public torch::optim::LRScheduler {
 public:
  LambdaLR(torch::optim::Optimizer& optimizer, Schedule schedule, int64_t steps_taken = 0);

 private:
  std::vector<double> get_lrs() override;

  Schedule schedule_;
  std::vector<double> initial_;
};

/// From `start` to `end` in a straight line over `steps`, and then `end`: PyTorch's LinearLR.
Schedule linear(int64_t steps, double start, double end);
/// From 1 to `end` along half a cosine over `steps`, and then `end`: PyTorch's CosineAnnealingLR.
Schedule cosine(int64_t steps, double end = 0);
/// Multiplies by `gamma` at each step: PyTorch's ExponentialLR.
Schedule exponential(double gamma);
/// Multiplies by `gamma` at each milestone: PyTorch's MultiStepLR.
Schedule multi_step(std::vector<int64_t> milestones, double gamma = 0.1);
/// Rises to 1 in `steps` equal parts, and then starts `then`.
Schedule warm_up(int64_t steps, Schedule then = exponential(1));
/// The rates of PyTorch's OneCycleLR, with the optimizer's own as the peak. Momentum is left alone.
Schedule one_cycle(int64_t steps, double pct_start = 0.3, double div_factor = 25,
                   double final_div_factor = 1e4);

}  // namespace lockstep::optim
