#include "progress.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

namespace lockstep::cli {
namespace {

constexpr double kSecondsBetweenDraws = 0.1, kSecondsBetweenLines = 10;
constexpr int64_t kStepsOfMeanLoss = 50;
constexpr int64_t kWidestBar = 30;
constexpr const char* kEraseLine = "\r\033[K";

int64_t terminal_columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string clock_text(int64_t seconds) {
  if (seconds < 3600) return fmt::format("{}:{:02}", seconds / 60, seconds % 60);
  return fmt::format("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
}

}  // namespace

ProgressBar::ProgressBar(bool wanted, std::string label, int64_t done, int64_t steps, int64_t later_steps,
                         int64_t samples_a_step)
    : shown_(wanted),
      in_place_(isatty(STDERR_FILENO) != 0),
      label_(std::move(label)),
      skipped_(done),
      steps_(steps),
      later_steps_(later_steps),
      samples_a_step_(samples_a_step),
      next_draw_(in_place_ ? 0 : kSecondsBetweenLines) {}

ProgressBar::~ProgressBar() {
  if (shown_ && in_place_) std::fputs(kEraseLine, stderr);
}

void ProgressBar::advance(std::optional<double> loss) {
  if (!shown_) return;
  loss_ += (loss.value_or(0) - loss_) / std::min(++done_, kStepsOfMeanLoss);
  const double elapsed = watch_.seconds();
  if (elapsed < next_draw_ || (!loss && elapsed < 1)) return;
  next_draw_ = elapsed + (in_place_ ? kSecondsBetweenDraws : kSecondsBetweenLines);

  const double pace = done_ / elapsed;
  const int64_t reached = std::min(skipped_ + done_, steps_);
  const std::string figures =
      fmt::format("{:3}%  {}{:.0f} samples/s  {} left", 100 * reached / steps_,
                  loss ? fmt::format("loss {:.4f}  ", loss_) : "", pace * samples_a_step_,
                  clock_text((steps_ - reached + later_steps_) / pace));
  if (!in_place_) return fmt::print(stderr, "{} {}\n", label_, figures);
  const int64_t columns = terminal_columns() - 1;
  const int64_t width =
      std::clamp(columns - std::ssize(label_) - std::ssize(figures) - 4, int64_t{0}, kWidestBar);
  const std::string line =
      fmt::format("{} [{:{}}] {}", label_, std::string(width * reached / steps_, '='), width, figures);
  std::fputs((kEraseLine + line.substr(0, columns)).c_str(), stderr);
}

}  // namespace lockstep::cli
