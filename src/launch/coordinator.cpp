#include "launch/coordinator.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "cluster/network.h"
#include "cluster/text.h"
#include "launch/signals.h"

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;
using cluster::seconds_text;

/// A wait for hosts that lasts this long is worth a message.
constexpr auto kNoticeableWait = 10s;
constexpr size_t kMostListed = 8;
constexpr int kDisagreement = 2;

bool precedes(const Fault& a, const Fault& b) {
  return std::tie(a.blame, a.microseconds) < std::tie(b.blame, b.microseconds);
}

bool has(const std::vector<const Status*>& hosts, const Status& host) {
  // Hosts are in the order of their vector, so their addresses are too.
  return std::ranges::binary_search(hosts, &host);
}

std::string names(const std::vector<const Status*>& hosts) {
  std::vector<std::string> listed;
  for (size_t i = 0; i < std::min(hosts.size(), kMostListed); ++i) listed.push_back(hosts[i]->name);
  return fmt::format("{}{}", fmt::join(listed, ", "), hosts.size() > kMostListed ? ", ..." : "");
}

std::string value_of(const Terms& terms, const std::string& flag) {
  const auto found = terms.find(flag);
  return found == terms.end() ? "" : found->second;
}

}  // namespace

std::string summarize(std::vector<Fault> faults) {
  if (faults.empty()) return "";
  std::ranges::stable_sort(faults, precedes);
  std::string text = faults.front().text;
  if (std::string_view lines = faults.front().last_lines; !lines.empty()) {
    text += ". Its last lines:";
    for (size_t end = 0; (end = lines.find('\n')) != std::string_view::npos; lines.remove_prefix(end + 1))
      text.append("\n  | ").append(lines.substr(0, end));
  }
  for (size_t i = 1; i < std::min(faults.size(), kMostListed); ++i) text += "\nthen " + faults[i].text;
  if (faults.size() > kMostListed) text += "\nand more ranks failed";
  return text;
}

const Plan& Coordinator::update(const std::vector<Status>& hosts, Time now) {
  const Hosts present = take_attendance(hosts, now);
  others_present_ = int(present.size()) - 1;
  for (const Status* host : present) {
    if (host->notices <= plan_.notices) continue;
    plan_.notices = host->notices;
    plan_.notice_signal = host->notice_signal;
    ++plan_.version;
  }
  if (plan_.phase == Plan::Running) watch(hosts, present, now);
  if (plan_.phase == Plan::Gathering) gather(hosts, present, now);
  return plan_;
}

Coordinator::Hosts Coordinator::take_attendance(const std::vector<Status>& hosts, Time now) {
  Hosts present;
  for (const Status& host : hosts) {
    const auto [entry, is_new] = pulses_.try_emplace(host.id, Pulse{host.beat, now});
    Pulse& pulse = entry->second;
    if (pulse.beat != host.beat) pulse = {host.beat, now};
    if (is_new && !present.empty()) admit(host, present);
    const bool heard = host.state != Status::Gone && now - pulse.time <= rules_.silence;
    if (present.empty() || (heard && !plan_.refusals.contains(host.id))) present.push_back(&host);
  }
  return present;
}

void Coordinator::admit(const Status& host, const Hosts& present) {
  const Status& first = *present.front();
  const bool same_job = value_of(host.terms, kJobTerm) == value_of(first.terms, kJobTerm);
  const bool begun = plan_.round > 0 || plan_.phase != Plan::Gathering;
  std::string reason;
  for (const auto& [flag, value] : first.terms) {
    if (value_of(host.terms, flag) != value && (same_job || flag == kJobTerm))
      reason = fmt::format("{} has {} {}, but {} has {}", first.name, flag, value, host.name,
                           value_of(host.terms, flag));
  }
  // Later, such a host may be the replacement of one that is about to be found lost.
  for (const Status* other : present) {
    if (reason.empty() && !begun && host.node_rank >= 0 && other->node_rank == host.node_rank)
      reason = fmt::format("{} and {} both have --node-rank {}", other->name, host.name, host.node_rank);
  }
  if (reason.empty()) return;
  reason = "hosts disagree on the job: " + reason;
  if (same_job && !begun) return end(kDisagreement, reason);
  plan_.refusals[host.id] = reason;
  announce("a host was turned away, since " + reason);
}

void Coordinator::watch(const std::vector<Status>& hosts, const Hosts& present, Time now) {
  size_t waiting = 0;
  for (const Status& host : hosts) {
    if (!members_.contains(host.id)) {
      waiting += has(present, host) && host.leaving == 0;
    } else if (host.state == Status::Done && host.round == plan_.round) {
      done_.insert(host.id);
    }
  }
  if (done_.size() == members_.size()) return end(0, "");
  for (const Status& host : hosts) {
    if (!members_.contains(host.id) || (done_.contains(host.id) && &host != present.front())) continue;
    if (host.leaving != 0) return start_gathering(host.leaving == SIGPIPE ? SIGTERM : host.leaving);
    const bool failed = !host.faults.empty() && host.faults.front().round == plan_.round;
    if (failed || !has(present, host)) return start_gathering(SIGTERM);
  }
  const size_t room = rules_.max_hosts - members_.size();
  if (waiting == 0 || room == 0 || !done_.empty()) return waiting_since_.reset();
  waiting_since_ = waiting_since_.value_or(now);
  if (waiting >= room || now - *waiting_since_ >= rules_.last_call) start_gathering(SIGTERM);
}

void Coordinator::start_gathering(int signal) {
  plan_.phase = Plan::Gathering;
  plan_.signal = signal;
  ++plan_.round;
  ++plan_.version;
}

void Coordinator::gather(const std::vector<Status>& hosts, const Hosts& present, Time now) {
  const auto is_ready = [&](const Status* host) {
    const bool on_its_way_out = host->leaving != 0 && host != present.front();
    return host->state == Status::Ready && host->round == plan_.round && !on_its_way_out;
  };
  if (!std::ranges::all_of(present, is_ready)) return;
  if (!members_.empty() || present.front()->leaving != 0) judge(hosts, present);
  if (plan_.phase == Plan::Ended) return;

  Hosts eligible;
  std::set<int> node_ranks;
  for (const Status* host : present)
    if (host->node_rank < 0 || node_ranks.insert(host->node_rank).second) eligible.push_back(host);
  if (int(eligible.size()) >= rules_.min_hosts) {
    short_since_.reset();
    waiting_since_ = waiting_since_.value_or(now);
    const bool full = int(eligible.size()) >= rules_.max_hosts;
    if (full || plan_.round > 0 || now - *waiting_since_ >= rules_.last_call) start(std::move(eligible));
    return;
  }
  waiting_since_.reset();
  short_since_ = short_since_.value_or(now);
  const auto shortage = fmt::format("the job needs at least {} hosts and has {} ({})", rules_.min_hosts,
                                    eligible.size(), names(eligible));
  if (now - *short_since_ >= rules_.join_timeout) {
    end(1, fmt::format("{}: no more came within {}", shortage, seconds_text(rules_.join_timeout)));
  } else if (plan_.round == 0 && now - *short_since_ >= kNoticeableWait &&
             !std::exchange(told_of_wait_, true)) {
    announce(fmt::format("{}: waiting up to {} for more", shortage, seconds_text(rules_.join_timeout)));
  }
}

void Coordinator::judge(const std::vector<Status>& hosts, const Hosts& present) {
  std::vector<Fault> faults;
  std::vector<std::string> departures;
  bool on_notice = false;
  for (const Status& host : hosts) {
    if (!members_.contains(host.id)) continue;
    if (!has(present, host)) {
      departures.push_back(host.leaving != 0
                               ? fmt::format("host {} left on {}", host.name, signal_name(host.leaving))
                               : fmt::format("host {} was lost, with no heartbeat for {}", host.name,
                                             seconds_text(rules_.silence)));
    } else if (!host.faults.empty() && host.faults.front().round == plan_.round - 1) {
      faults.insert(faults.end(), host.faults.begin(), host.faults.end());
      on_notice |= host.failed_on_notice;
    }
  }
  members_.clear();
  const auto outcome = [&](const std::string& decision) {
    return faults.empty() ? decision : summarize(faults) + "\n" + decision;
  };
  if (const Status& first = *present.front(); first.leaving != 0) {
    const auto where = hosts.size() > 1 ? " on " + first.name + ", which serves the job's store" : "";
    return end(128 + first.leaving, outcome("stopped by " + signal_name(first.leaving) + where));
  }

  const bool can_restart = restarts_spent_ < rules_.max_restarts;
  const auto count = fmt::format("restart {} of {}", restarts_spent_ + 1, rules_.max_restarts);
  if (!departures.empty()) {
    const auto cause = fmt::format("{}", fmt::join(departures, "; "));
    const int staying = std::min(int(present.size()), rules_.max_hosts);
    if (staying >= rules_.min_hosts)
      return announce(fmt::format("{}: going on with {} of the hosts", cause, staying));
    const auto shortage = fmt::format("{}: that leaves {}, and the job needs at least {} hosts", cause,
                                      staying, rules_.min_hosts);
    if (!can_restart) return end(1, shortage);
    announce(fmt::format("{}: waiting up to {} for more ({})", shortage, seconds_text(rules_.join_timeout),
                         count));
  } else if (std::ranges::any_of(faults, [](auto& fault) { return fault.blame != Blame::Provoked; })) {
    const int code = std::ranges::min(faults, precedes).exit_code;
    if (on_notice || rules_.max_restarts == 0) return end(code, summarize(faults));
    if (!can_restart)
      return end(code, outcome(fmt::format("all {} restarts are spent", rules_.max_restarts)));
    announce(outcome("starting the workers again (" + count + ")"));
  } else {
    return announce(fmt::format("the job now has {} hosts: starting the workers again",
                                std::min(int(present.size()), rules_.max_hosts)));
  }
  ++restarts_spent_;
}

void Coordinator::start(Hosts present) {
  plan_.store_port = present.front()->store_port;
  present.resize(std::min<size_t>(present.size(), rules_.max_hosts));
  std::ranges::stable_sort(present, {}, &Status::node_rank);
  plan_.members.clear();
  for (const Status* host : present) {
    plan_.members.push_back({host->id, host->workers, host->role});
    members_.insert(host->id);
    if (!cluster::is_loopback(host->reached)) plan_.address = host->reached;
  }
  done_.clear();
  waiting_since_.reset();
  plan_.phase = Plan::Running;
  ++plan_.version;
}

void Coordinator::announce(std::string news) {
  if (plan_.phase == Plan::Ended) return;
  plan_.news = std::move(news);
  ++plan_.news_number;
  ++plan_.version;
}

void Coordinator::end(int exit_code, std::string news) {
  announce(std::move(news));
  plan_.phase = Plan::Ended;
  plan_.exit_code = exit_code;
  ++plan_.version;
}

}  // namespace lockstep::launch
