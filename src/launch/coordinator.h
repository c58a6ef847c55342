#pragma once

#include <optional>
#include <set>

#include "launch/plan.h"

namespace lockstep::launch {

struct JobRules {
  int min_hosts = 1;
  int max_hosts = 1;
  int max_restarts = 0;
  /// How long to wait for `min_hosts`.
  std::chrono::milliseconds join_timeout = std::chrono::minutes(10);
  /// How long to wait for further hosts, so that several that come together cause one start.
  std::chrono::milliseconds last_call = std::chrono::seconds(30);
  /// A host that is silent for this long is lost.
  std::chrono::milliseconds silence = std::chrono::seconds(15);
};

/// The flag that names a job. A host of another job is turned away, and never ends this one.
inline constexpr auto kJobTerm = "--rdzv-id";

/// The first of `faults` with its last lines, and then the others in brief.
std::string summarize(std::vector<Fault> faults);

/// Makes all of a job's decisions, from its hosts' statuses and the time. It does no input or output.
///
/// Whatever disturbs a round, the answer is to gather: every host stops its workers, or is found lost. Only
/// then is the cause judged, since workers fail from a host's death long before its silence proves it. A
/// failure spends one of `max_restarts`; a change of hosts spends none, unless it leaves too few.
class Coordinator {
 public:
  using Time = std::chrono::steady_clock::time_point;

  explicit Coordinator(const JobRules& rules) : rules_(rules) {}

  /// `hosts` are all that have ever come, in that order. The store's host is the first.
  const Plan& update(const std::vector<Status>& hosts, Time now);

  /// Whether the job has ended, and every host but the store's has heard so or is lost.
  bool is_finished() const { return plan_.phase == Plan::Ended && others_present_ == 0; }

 private:
  using Hosts = std::vector<const Status*>;

  Hosts take_attendance(const std::vector<Status>& hosts, Time now);
  void admit(const Status& host, const Hosts& present);
  void watch(const std::vector<Status>& hosts, const Hosts& present, Time now);
  void gather(const std::vector<Status>& hosts, const Hosts& present, Time now);
  void judge(const std::vector<Status>& hosts, const Hosts& present);
  void start(Hosts present);
  void start_gathering(int signal);
  void announce(std::string news);
  void end(int exit_code, std::string news);

  struct Pulse {
    int64_t beat = 0;
    Time time;
  };

  JobRules rules_;
  Plan plan_;
  std::map<std::string, Pulse> pulses_;
  /// The hosts of the last round that ran, until it has been judged, and those of them that succeeded.
  std::set<std::string> members_, done_;
  int restarts_spent_ = 0;
  int others_present_ = 0;
  bool told_of_wait_ = false;
  /// Since when there have been too few hosts, and since when more have been waiting to start.
  std::optional<Time> short_since_, waiting_since_;
};

}  // namespace lockstep::launch
