#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace lockstep::cli {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// One line on the standard error stream, redrawn in place and erased at the end. If that stream is not a
/// terminal, it gets a plain line now and then.
class ProgressBar {
 public:
  /// It starts with `done` of its `steps` behind it. The time left also covers the `later_steps` of bars to
  /// come.
  ProgressBar(bool wanted, std::string label, int64_t done, int64_t steps, int64_t later_steps,
              int64_t samples_a_step);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// A bar with no loss appears only once it has lasted a while.
  void advance(std::optional<double> loss = {});

 private:
  bool shown_, in_place_;
  std::string label_;
  int64_t skipped_, steps_, later_steps_, samples_a_step_;
  Stopwatch watch_;
  int64_t done_ = 0;
  double next_draw_;
  double loss_ = 0;
};

}  // namespace lockstep::cli
