#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace lockstep {

enum class Activity : uint8_t { Data, Compute, Communication, Waiting, Checkpoint, Other };

inline constexpr std::array<std::string_view, 6> kActivityNames = {"data",    "compute",    "communication",
                                                                   "waiting", "checkpoint", "other"};

/// Where one thread's time goes. Each moment counts for the innermost Span around it.
class Timeline {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::array<double, kActivityNames.size()>;

  struct Event {
    std::string_view name;
    Activity activity;
    Clock::time_point start, end;
  };

  /// Follows the calling thread from now on, and keeps its first `most_events` spans.
  static std::shared_ptr<Timeline> start(size_t most_events);
  void stop();

  /// By activity, since the last call.
  Seconds take_seconds();
  const std::vector<Event>& events() const { return events_; }

 private:
  friend class Span;

  Clock::time_point turn_to(Activity activity);

  static constinit thread_local Timeline* current_;
  Activity activity_ = Activity::Other;
  Clock::time_point since_ = Clock::now();
  Seconds seconds_{};
  std::vector<Event> events_;
  size_t most_events_ = 0;
};

/// Marks its lifetime as an activity. On a thread with no Timeline, it does nothing.
class Span {
 public:
  /// The name is a literal.
  Span(Activity activity, std::string_view name) : timeline_(Timeline::current_) {
    if (timeline_ != nullptr) open(activity, name);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (timeline_ != nullptr) close();
  }

 private:
  void open(Activity activity, std::string_view name);
  void close();

  Timeline* timeline_;
  Activity outer_ = Activity::Other;
  size_t event_ = SIZE_MAX;
};

}  // namespace lockstep
