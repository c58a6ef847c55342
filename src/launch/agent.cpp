#include "launch/agent.h"

#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "launch/rendezvous.h"
#include "launch/workers.h"

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;

constexpr auto kNoticeableWait = 10s;
/// How late a silent store may be noticed.
constexpr auto kTick = 100ms;
constexpr size_t kMostFaults = 9;

/// Does what the plan says, and reports what happens.
class Agent {
 public:
  explicit Agent(const RunConfig& config)
      : config_(config),
        supervisor_(config.supervisor),
        rendezvous_(Rendezvous::open(config)),
        workers_(config) {
    status_ = {.id = unique_id(),
               .name = cluster::host_name(),
               .terms = config.rendezvous.terms,
               .node_rank = config.rendezvous.node_rank,
               .workers = config.workers.count,
               .role = config.workers.role,
               .reached = cluster::kLoopback};
    if (config.workers.log_dir.empty() && !workers_.log_folder().empty())
      supervisor_.say("the workers' logs are in " + workers_.log_folder().string());
  }

  int run() {
    try {
      while (!exit_code_) {
        observe();
        const auto before = std::tuple(status_.state, status_.round, supervisor_.running());
        follow(rendezvous_->exchange(status_));
        if (!exit_code_ && before == std::tuple(status_.state, status_.round, supervisor_.running())) wait();
      }
    } catch (const CommError&) {
      // The job may go on without this host, and must not find its workers still writing. But workers that
      // were told to stop may be saving, and keep their time.
      if (supervisor_.stop_signal() == 0) supervisor_.kill();
      while (supervisor_.running()) supervisor_.step();
      if (supervisor_.stop_signal() == 0) throw;
      observe();
      leave();
    }
    status_.state = Status::Gone;
    for (rendezvous_->exchange(status_); !rendezvous_->may_leave(); rendezvous_->exchange(status_)) wait();
    return *exit_code_;
  }

 private:
  void wait() {
    supervisor_.step(config_.is_one_host() ? Clock::time_point::max() : Clock::now() + kTick,
                     rendezvous_->wake_fd());
  }

  void observe() {
    status_.leaving = supervisor_.stop_signal();
    const auto& notices = supervisor_.notices();
    if (notices.count != notices_passed_on_) {
      status_.notices += notices.count - std::exchange(notices_passed_on_, notices.count);
      status_.notice_signal = notices.signal;
    }
    if (status_.state != Status::Running) return;
    const auto failures = supervisor_.failures();
    status_.faults.clear();
    for (size_t i = 0; i < std::min(failures.size(), kMostFaults); ++i) {
      const Failure& failure = failures[i];
      const auto where = config_.is_one_host() ? "" : " on " + status_.name;
      status_.faults.push_back({.round = status_.round,
                                .blame = failure.blame,
                                .microseconds = (failure.time.time_since_epoch() + clock_offset_) / 1us,
                                .exit_code = failure.exit_code,
                                .text = fmt::format("rank {}{} {}", failure.rank, where, failure.what),
                                .last_lines = i == 0 ? failure.last_lines : ""});
    }
    status_.failed_on_notice =
        !failures.empty() && notices.time > failures.front().time - config_.supervisor.shutdown_timeout;
    if (!supervisor_.running() && failures.empty() && !dismissed_ && status_.leaving == 0)
      status_.state = Status::Done;
  }

  void follow(const std::optional<Plan>& plan) {
    if (status_.leaving != 0 && (!plan || !rendezvous_->serves_store())) {
      if (!supervisor_.running()) leave();
      return;
    }
    if (!plan) return tell_of_wait("the job's store at " + config_.rendezvous.endpoint.text());
    if (const auto refusal = plan->refusals.find(status_.id); refusal != plan->refusals.end())
      throw InputError(refusal->second);
    const bool is_news = std::exchange(news_number_, plan->news_number) != plan->news_number;
    const bool concerns_us = status_.round >= 0 || plan->phase == Plan::Ended;
    if (is_news && concerns_us && !plan->news.empty()) supervisor_.say(plan->news);
    if (plan->notices > status_.notices) {
      if (supervisor_.running()) supervisor_.notify(plan->notice_signal);
      status_.notices = plan->notices;
      notices_passed_on_ = supervisor_.notices().count;
    }

    const auto member = std::ranges::find(plan->members, status_.id, &Member::id);
    if (plan->phase == Plan::Running && member != plan->members.end()) {
      if (status_.state == Status::Ready && status_.leaving == 0)
        start(*plan, member - plan->members.begin());
    } else if (supervisor_.running()) {
      dismissed_ = true;
      supervisor_.stop(plan->signal != 0 ? plan->signal : SIGTERM);
    } else if (plan->phase == Plan::Ended) {
      if (plan->exit_code == 0 && member == plan->members.end())
        supervisor_.say("the job has ended without this host");
      exit_code_ = plan->exit_code;
    } else {
      status_.state = Status::Ready;
      status_.round = plan->round;
      if (plan->phase == Plan::Running) tell_of_wait("a place in the job, which is running");
    }
  }

  void start(const Plan& plan, size_t index) {
    status_.state = Status::Running;
    status_.faults.clear();
    dismissed_ = false;
    clock_offset_ = std::chrono::system_clock::now().time_since_epoch() - Clock::now().time_since_epoch();
    supervisor_.start(workers_.specs(plan, index, rendezvous_->prepare_store(plan)));
    rendezvous_->serve_store();
  }

  void leave() {
    const auto faults = summarize(status_.faults);
    supervisor_.say(faults + (faults.empty() ? "" : "\n") + "stopped by " + signal_name(status_.leaving));
    exit_code_ = 128 + status_.leaving;
  }

  void tell_of_wait(const std::string& what) {
    if (Clock::now() > tell_of_wait_at_) {
      supervisor_.say("still waiting for " + what);
      tell_of_wait_at_ = Clock::time_point::max();
    }
  }

  const RunConfig& config_;
  Supervisor supervisor_;
  std::unique_ptr<Rendezvous> rendezvous_;
  Workers workers_;
  Status status_;
  /// Whether the plan has stopped the present workers, so that a clean exit is not their work done.
  bool dismissed_ = false;
  int news_number_ = 0;
  int notices_passed_on_ = 0;
  std::chrono::nanoseconds clock_offset_{};
  Clock::time_point tell_of_wait_at_ = Clock::now() + kNoticeableWait;
  std::optional<int> exit_code_;
};

}  // namespace

std::string unique_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

int run_agent(const RunConfig& config) { return Agent(config).run(); }

}  // namespace lockstep::launch
