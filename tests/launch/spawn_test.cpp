#include "lockstep/spawn.h"

#include <sys/wait.h>
#include <torch/torch.h>

#include <csignal>
#include <thread>

#include "support/ranks.h"

namespace lockstep {
namespace {

using namespace std::chrono_literals;
using ::testing::StartsWith;
using ::testing::StrEq;
using ::testing::ThrowsMessage;

// A rank's failed expectation would stay in its own process, so ranks throw instead.

TEST(Spawn, RanksSeeTheCallersDataAndFormOneGroup) {
  const auto data = torch::tensor({10, 20, 30, 40, 50});
  for (const auto& [size, sum] : {std::pair(1, 10), {2, 30}, {5, 150}}) {
    const auto throw_total = [&](const Group& world) {
      world.all_reduce(data[world.rank()]);
      if (world.rank() == world.size() - 1) throw Error(std::to_string(data[world.rank()].item<int>()));
    };
    EXPECT_THAT([&] { spawn(size, throw_total); }, ThrowsMessage<Error>(StrEq(std::to_string(sum))));
  }
}

TEST(Spawn, WorksAfterTheCallerHasUsedThreadsAndAutograd) {
  const auto gradient = [] {
    const auto x = torch::ones({512, 512}, torch::requires_grad());
    x.mm(x).relu().sum().backward();
    return x.grad().mean().item<float>();
  };
  at::set_num_threads(3);
  setenv("OMP_NUM_THREADS", "3", 1);
  EXPECT_EQ(gradient(), 1024);
  spawn(2, [&](const Group&) { TORCH_CHECK(at::get_num_threads() == 3 && gradient() == 1024); });
  EXPECT_EQ(gradient(), 1024);
  unsetenv("OMP_NUM_THREADS");
  at::set_num_threads(1);
}

/// Three ranks, of which rank 1 does `fault` while the others wait for it.
auto failing_with(const std::function<void()>& fault) {
  return [=] {
    spawn(3, [&](const Group& world) {
      world.barrier();
      if (world.rank() == 1) fault();
      world.barrier();
    });
  };
}

TEST(Spawn, ThrowsTheFirstFailureWithItsTypeAndPrintsNothing) {
  ::testing::internal::CaptureStderr();
  for (int repeat = 0; repeat < 5; ++repeat) {
    EXPECT_THAT(failing_with([] { throw InputError("no such file"); }),
                ThrowsMessage<InputError>(StrEq("no such file")));
    EXPECT_THAT(failing_with([] { TORCH_CHECK(false, "bad shape"); }),
                ThrowsMessage<Error>(StrEq("rank 1: bad shape")));
    EXPECT_THAT(failing_with([] { raise(SIGKILL); }),
                ThrowsMessage<Error>(StrEq("rank 1 was killed by SIGKILL")));
    EXPECT_THAT(failing_with([] { _exit(3); }), ThrowsMessage<Error>(StrEq("rank 1 exited with code 3")));
  }
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");
}

TEST(Spawn, ARankThatReturnsEarlyFailsThoseThatWaitForIt) {
  const auto leave_early = [](const Group& world) {
    if (world.rank() != 1) world.barrier();
  };
  EXPECT_THAT([&] { spawn(2, leave_early); }, ThrowsMessage<CommError>(::testing::HasSubstr("rank 1")));
}

TEST(Spawn, KillsARankThatWillNotStop) {
  const auto stubborn = [](const Group& world) {
    std::signal(SIGTERM, SIG_IGN);
    world.barrier();
    if (world.rank() == 0) throw Error("the cause");
    std::this_thread::sleep_for(1h);
  };
  EXPECT_THAT([&] { spawn(2, stubborn, {.shutdown_timeout = 100ms}); },
              ThrowsMessage<Error>(StrEq("the cause")));
}

TEST(Spawn, LeavesTheCallersChildrenAndHandlersAlone) {
  const pid_t child = fork();
  if (child == 0) _exit(42);
  static int caught = 0;
  const auto previous = std::signal(SIGTERM, [](int) { ++caught; });
  const pid_t caller = getpid();
  const auto interrupt = [&](const Group& world) {
    std::signal(SIGTERM, SIG_DFL);
    world.barrier();
    if (world.rank() == 0) kill(caller, SIGTERM);
    std::this_thread::sleep_for(1h);
  };
  EXPECT_THAT([&] { spawn(2, interrupt); }, ThrowsMessage<Error>(StrEq("stopped by SIGTERM")));
  EXPECT_EQ(caught, 1);
  std::signal(SIGTERM, previous);
  int status = 0;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), 42);
}

TEST(Spawn, RefusesASenselessNumberOfRanks) {
  for (const int size : {0, -1, 100'000})
    EXPECT_THAT([&] { spawn(size, [](const Group&) {}); },
                ThrowsMessage<InputError>(StartsWith("cannot start")));
}

}  // namespace
}  // namespace lockstep
