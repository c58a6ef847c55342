#include "support/timeline.h"

#include <utility>

namespace lockstep {

constinit thread_local Timeline* Timeline::current_ = nullptr;

std::shared_ptr<Timeline> Timeline::start(size_t most_events) {
  // The thread has a share, since its caller may be destroyed within a span, or on another thread.
  thread_local std::shared_ptr<Timeline> own;
  own = std::make_shared<Timeline>();
  own->most_events_ = most_events;
  own->events_.reserve(most_events);
  current_ = own.get();
  return own;
}

void Timeline::stop() {
  if (current_ == this) current_ = nullptr;
}

Timeline::Seconds Timeline::take_seconds() {
  turn_to(activity_);
  return std::exchange(seconds_, {});
}

Timeline::Clock::time_point Timeline::turn_to(Activity activity) {
  const auto now = Clock::now();
  const std::chrono::duration<double> spent = now - std::exchange(since_, now);
  seconds_[static_cast<size_t>(std::exchange(activity_, activity))] += spent.count();
  return now;
}

void Span::open(Activity activity, std::string_view name) {
  outer_ = timeline_->activity_;
  const auto now = timeline_->turn_to(activity);
  if (timeline_->events_.size() == timeline_->most_events_) return;
  event_ = timeline_->events_.size();
  timeline_->events_.push_back({name, activity, now, now});
}

void Span::close() {
  const auto now = timeline_->turn_to(outer_);
  if (event_ != SIZE_MAX) timeline_->events_[event_].end = now;
}

}  // namespace lockstep
