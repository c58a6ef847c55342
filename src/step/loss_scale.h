#pragma once

namespace lockstep::step {

/// The factor that keeps small gradients within the range of float16. It moves as PyTorch's GradScaler does,
/// and alike on all ranks.
class LossScale {
 public:
  explicit LossScale(bool is_needed) : is_needed_(is_needed), value_(is_needed ? 65536 : 1) {}

  double value() const { return value_; }

  void note_success() {
    if (is_needed_ && ++successes_ % kGrowthInterval == 0) value_ *= 2;
  }

  /// For a gradient that is not finite. False if the scale cannot be the cause.
  bool try_to_lower() {
    if (value_ <= 1) return false;
    value_ /= 2, successes_ = 0;
    return true;
  }

 private:
  static constexpr int kGrowthInterval = 2000;

  bool is_needed_;
  double value_;
  int successes_ = 0;
};

}  // namespace lockstep::step
