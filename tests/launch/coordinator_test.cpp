#include "launch/coordinator.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <random>

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;

/// Hosts that obey plans, on a clock that the test turns.
class Simulation {
 public:
  explicit Simulation(const JobRules& rules) : coordinator_(rules) {}

  void add_host() {
    const auto name = "host" + std::to_string(hosts.size());
    hosts.push_back({.id = name, .name = name});
  }

  /// One second passes, in which each live host acts on the plan, unless `is_late` says that it does not.
  void tick(const std::function<bool()>& is_late = [] { return false; }) {
    now_ += 1s;
    for (Status& host : hosts) {
      if (dead.contains(host.id)) continue;
      ++host.beat;
      if (is_late()) continue;
      if (plan.phase != Plan::Running || !is_member(host)) {
        host.state = Status::Ready;
        host.round = plan.round;
      } else if (host.state == Status::Ready) {
        host.state = Status::Running;
        host.faults.clear();
      }
    }
    plan = coordinator_.update(hosts, now_);
  }

  void wait(int seconds) {
    while (seconds-- > 0) tick();
  }
  bool is_member(const Status& host) const {
    return std::ranges::count(plan.members, host.id, &Member::id) > 0;
  }
  void fail(int host) {
    hosts[host].faults = {{.round = hosts[host].round, .exit_code = 7, .text = "it failed"}};
  }

  std::vector<Status> hosts;
  std::set<std::string> dead;
  Plan plan;

 private:
  Coordinator coordinator_;
  Coordinator::Time now_;
};

TEST(Coordinator, WaitsOutTheLastCallUnlessTheJobIsFull) {
  for (const int count : {2, 3}) {
    Simulation job({.min_hosts = 2, .max_hosts = 3, .last_call = 30s});
    for (int i = 0; i < count; ++i) job.add_host();
    job.wait(29);
    EXPECT_EQ(job.plan.phase, count == 3 ? Plan::Running : Plan::Gathering);
    job.wait(3);
    EXPECT_EQ(job.plan.members.size(), count);
  }
}

TEST(Coordinator, FailuresThatALostHostCausedSpendNoRestart) {
  Simulation job({.min_hosts = 2, .max_hosts = 3, .max_restarts = 0, .silence = 15s});
  for (int i = 0; i < 3; ++i) job.add_host();
  job.wait(3);
  job.dead = {"host1"};
  job.fail(0);
  job.wait(14);
  EXPECT_EQ(job.plan.phase, Plan::Gathering);
  job.wait(4);
  EXPECT_EQ(job.plan.phase, Plan::Running);
  EXPECT_THAT(job.plan.news, HasSubstr("host1 was lost"));
  job.fail(2);
  job.wait(3);
  EXPECT_EQ(job.plan.exit_code, 7);
}

TEST(Coordinator, AReplacementTakesTheFixedPlaceOfALostHost) {
  Simulation job({.min_hosts = 3, .max_hosts = 3});
  for (const int place : {0, 2, 1, 1}) {
    job.add_host();
    job.hosts.back().node_rank = place;
    job.wait(2);
  }
  job.dead = {"host2"};
  job.wait(20);
  EXPECT_EQ(job.plan.round, 1);
  ASSERT_EQ(job.plan.members.size(), 3);
  EXPECT_EQ(job.plan.members[1].id, "host3");
}

TEST(Coordinator, KeepsItsPromisesUnderRandomJoinsDeathsFailuresAndDelays) {
  int restarts_seen = 0;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto one_in = [&](unsigned n) { return random() % n == 0; };
    const int least = 1 + int(random() % 3), most = least + int(random() % 3);
    Simulation job({least, most, 1000, 60s, 3s, 5s});
    job.add_host();
    for (int second = 0; second < 150 && job.plan.phase != Plan::Ended; ++second) {
      const int chosen = int(random() % job.hosts.size());
      if (one_in(10)) job.add_host();
      if (one_in(15) && chosen != 0) job.dead.insert(job.hosts[chosen].id);
      if (one_in(10) && job.hosts[chosen].state == Status::Running) job.fail(chosen);
      const Plan before = job.plan;
      job.tick([&] { return one_in(3); });
      ASSERT_THAT(job.plan.round - before.round, ::testing::AnyOf(0, 1));
      if (job.plan.phase != Plan::Running || before.phase == Plan::Running) continue;
      restarts_seen += job.plan.round > 0;
      ASSERT_THAT(int(job.plan.members.size()), ::testing::AllOf(::testing::Ge(least), ::testing::Le(most)));
      ASSERT_EQ(job.plan.members.front().id, "host0");
      for (const Status& host : job.hosts)
        ASSERT_TRUE(job.dead.contains(host.id) || host.state == Status::Ready) << "two rounds overlap";
    }
    // Left in peace, it runs on as many live hosts as it may, or has ended for want of them.
    job.wait(100);
    const int alive = int(job.hosts.size() - job.dead.size());
    if (job.plan.phase == Plan::Ended) {
      EXPECT_THAT(job.plan.news, HasSubstr("no more came"));
    } else {
      ASSERT_EQ(job.plan.phase, Plan::Running);
      EXPECT_EQ(job.plan.members.size(), std::min(alive, most));
    }
  }
  EXPECT_GT(restarts_seen, 500);
}

}  // namespace
}  // namespace lockstep::launch
