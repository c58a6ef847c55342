#include <csignal>
#include <thread>

#include "comm/cases.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using torch::Tensor;

class Diagnosis : public ::testing::TestWithParam<Path> {
 protected:
  /// Every rank of four must get `expected` from `call`, and again from its next call.
  static void expect_everywhere(const std::string& expected,
                                const std::function<void(const Group&, int)>& call) {
    const auto body = [&](const Group& group) {
      const auto once_all_have_joined = [&] {
        // A failure would otherwise reach a slow rank while it still forms the group.
        const Tensor word = torch::ones({1});
        for (int peer = 0; peer < group.size(); ++peer) group.send(word, peer, -1);
        for (int peer = 0; peer < group.size(); ++peer) group.recv(word, peer, -1);
        call(group, group.rank());
      };
      EXPECT_EQ(error_of(once_all_have_joined), expected);
      EXPECT_EQ(error_of([&] { group.barrier(); }), expected);
    };
    run_ranks(4, body, {.path = GetParam()});
  }

  /// `victim` raises `signal` after one barrier. The others must get an error from `call`.
  static void expect_after(int signal, int victim, const ::testing::Matcher<std::string>& expected,
                           const std::function<void(const Group&)>& call) {
    const auto body = [&](const Group& group) {
      group.barrier();
      std::this_thread::sleep_for(200ms);
      if (group.rank() == victim) raise(signal);
      if (signal == SIGSTOP) group.set_timeout(2s);
      EXPECT_THAT(error_of([&] { call(group); }), expected);
    };
    run_ranks(4, body, {.path = GetParam(), .victim = victim});
  }
};
INSTANTIATE_TEST_SUITE_P(, Diagnosis, all_paths(), ::testing::PrintToStringParamName());

TEST_P(Diagnosis, ShowsDifferentSizes) {
  expect_everywhere(
      "all_reduce #1 differs between ranks: ranks 0-2 called sum of float32[417]; rank 3 called sum of "
      "float32[839000]",
      [](const Group& group, int rank) { group.all_reduce(torch::ones({rank == 3 ? 839000 : 417})); });
}

TEST_P(Diagnosis, ShowsDifferentDtypesAndReductions) {
  expect_everywhere(
      "all_reduce #1 differs between ranks: ranks 0, 3 called sum of int32[8]; rank 1 called max of "
      "int32[8]; "
      "rank 2 called sum of float32[8]",
      [](const Group& group, int rank) {
        group.all_reduce(torch::ones({8}, rank == 2 ? torch::kFloat : torch::kInt),
                         rank == 1 ? ReduceOp::Max : ReduceOp::Sum);
      });
}

TEST_P(Diagnosis, ShowsDifferentOperationsAndRoots) {
  expect_everywhere(
      "collective calls differ between ranks: rank 0 called barrier #1; rank 1 called broadcast #1 "
      "(float32[2] from "
      "rank 0); ranks 2-3 called broadcast #1 (float32[2] from rank 1)",
      [](const Group& group, int rank) {
        rank == 0 ? group.barrier() : group.broadcast(torch::ones({2}), rank / 2);
      });
}

TEST_P(Diagnosis, NamesThePairWhoseUnevenSizesDiffer) {
  expect_everywhere(
      "gather #1 differs between ranks: rank 1 sends float32[5] to rank 2, which expects float32[4]",
      [](const Group& group, int rank) {
        group.gather(torch::zeros({4, 4}).unbind(), torch::ones({rank == 1 ? 5 : 4}), 2);
      });
}

TEST_P(Diagnosis, ARefusedCallIsNeverPairedWithTheNext) {
  expect_everywhere(
      "collective calls differ between ranks: ranks 0, 2-3 called all_reduce #1 (sum of float32[1]); rank 1 "
      "called "
      "all_reduce #2 (sum of float32[1])",
      [](const Group& group, int rank) {
        if (rank == 1) {
          EXPECT_THROW(group.all_reduce(Tensor()), InputError);
        }
        group.all_reduce(torch::ones({1}));
      });
}

TEST_P(Diagnosis, ShowsAMessageOfTheWrongSize) {
  for (const int64_t count : {3, 300000}) {
    expect_everywhere(
        fmt::format("a message with tag 7 differs between ranks: rank 1 sends float32[{}], but rank 0 "
                    "expects float32[2]",
                    count),
        [&](const Group& group, int rank) {
          if (rank == 1) group.send(torch::ones({count}), 0, 7);
          if (rank == 0) group.recv(torch::ones({2}), 1, 7);
          group.barrier();
        });
  }
}

TEST_P(Diagnosis, AnAbortReachesEveryRank) {
  expect_everywhere("out of patience", [](const Group& group, int rank) {
    if (rank == 2) group.abort("out of patience");
    group.recv(torch::ones({1}));
  });
}

// The group's timeout is a minute here, and its message would not match.
TEST_P(Diagnosis, NamesAKilledRankWithoutWaitingForTheTimeout) {
  for (const int victim : {0, 1, 2}) {
    const auto named = HasSubstr(fmt::format("cannot finish: rank {} has died", victim));
    expect_after(SIGKILL, victim, named, [](const Group& group) { group.all_reduce(torch::ones({1000})); });
    expect_after(SIGKILL, victim, named, [&](const Group& group) {
      const Tensor tensor = torch::ones({100000});
      const Work work = group.rank() == 3 ? group.isend(tensor, victim) : group.irecv(tensor, victim);
      while (!work.is_completed()) std::this_thread::sleep_for(1ms);
      work.wait();
    });
  }
}

TEST_P(Diagnosis, NamesARankThatIsKilledInTheMiddleOfACall) {
  const auto body = [](const Group& group) {
    const Tensor tensor = torch::zeros({1 << 20});
    const std::jthread killer([&] {
      std::this_thread::sleep_for(300ms);
      if (group.rank() == 1) raise(SIGKILL);
    });
    EXPECT_THAT(error_of([&] {
                  while (true) group.all_reduce(tensor);
                }),
                HasSubstr("rank 1 has died"));
  };
  run_ranks(4, body, {.path = GetParam(), .victim = 1});
}

TEST_P(Diagnosis, NamesAFrozenRankAtTheTimeout) {
  expect_after(SIGSTOP, 2,
               AllOf(HasSubstr("all_reduce #2 (sum of float32[1000]) timed out after 2 s: rank 2 is absent"),
                     HasSubstr("ranks 0-1, 3 waited in all_reduce #2")),
               [](const Group& group) { group.all_reduce(torch::ones({1000})); });
}

TEST_P(Diagnosis, APausedRankDoesNotBlameItsPeers) {
  const auto body = [](const Group& group) {
    const Tensor pid = torch::full({1}, getpid());
    group.broadcast(pid, 0);
    if (group.rank() == 0) group.set_timeout(2s);
    for (const auto& [signal, pause] : {std::pair(SIGSTOP, 200ms), {SIGCONT, 2500ms}, {0, 200ms}}) {
      if (group.rank() == 0) break;
      std::this_thread::sleep_for(pause);
      EXPECT_EQ(kill(pid.item<int>(), signal), 0);
    }
    group.barrier();
  };
  run_ranks(2, body, {.path = GetParam()});
}

TEST_P(Diagnosis, ATimeoutListsEachRanksLastCall) {
  const auto body = [](const Group& group) {
    group.broadcast(torch::ones({3}), 1);
    if (group.rank() == 0) group.set_timeout(2s);
    const std::string error = error_of([&] {
      if (group.rank() == 1) std::this_thread::sleep_for(4s);
      if (group.rank() == 2) group.recv(torch::ones({5}), 1, 9);
      group.barrier();
    });
    EXPECT_EQ(
        error,
        "barrier #2 timed out after 2 s: ranks 1-2 are absent. Last calls: ranks 0, 3 waited in barrier #2; "
        "rank 1 last called broadcast #1 (float32[3] from rank 1); rank 2 waited in recv (float32[5] from "
        "rank "
        "1, tag 9)");
  };
  run_ranks(4, body, {.path = GetParam()});
}

TEST_P(Diagnosis, AWaitKeepsItsOwnTimeout) {
  for (const bool is_message : {true, false}) {
    const auto body = [&](const Group& group) {
      if (group.rank() == 1) return (void)error_of([&] { group.recv(torch::ones({1}), 0); });
      const Work work = is_message ? group.irecv(torch::ones({1}), 1) : group.async([&] { group.barrier(); });
      EXPECT_THAT(error_of([&] { work.wait(200ms); }),
                  HasSubstr(is_message ? "after 0.2 s" : "after the 200 ms"));
    };
    run_ranks(2, body, {.path = GetParam()});
  }
}

TEST_P(Diagnosis, ARankThatThrowsLeavesWithoutWaiting) {
  const auto body = [](const Group& world) {
    const std::string error = error_of([&] {
      const Group group = world.split(0);
      world.barrier();
      if (group.rank() == 1) {
        const Work never_matched = group.irecv(torch::ones({100000}), 0);
        throw std::runtime_error("bad batch");
      }
      group.barrier();
    });
    EXPECT_EQ(error, world.rank() == 1
                         ? "bad batch"
                         : "barrier #1 cannot finish: rank 1 has left the group with an exception");
    world.barrier();
  };
  run_ranks(3, body, {.path = GetParam()});
}

TEST_P(Diagnosis, DestroyingAGroupEndsItsBackgroundWork) {
  const auto body = [](const Group& world) {
    std::optional<Group> group = world.split(0);
    world.barrier();
    if (world.rank() == 0) {
      std::atomic<bool> has_begun = false;
      const Work first = group->async([&] {
        has_begun = true;
        group->barrier();
      });
      const Work second = group->async([] {});
      while (!has_begun) std::this_thread::yield();
      std::this_thread::sleep_for(100ms);
      group.reset();
      EXPECT_THROW(first.wait(), CommError);
      EXPECT_THROW(second.wait(), CommError);
    } else {
      EXPECT_EQ(error_of([&] { group->recv(torch::ones({1})); }),
                "rank 0 left the group with work unfinished");
    }
  };
  run_ranks(2, body, {.path = GetParam()});
}

TEST(Arguments, AreRefusedWithTheReasonAndTheGroupGoesOn) {
  const auto body = [](const Group& group) {
    const Tensor three = torch::ones({3});
    const auto refusal = [&](const std::string& expected, const std::function<void()>& call) {
      EXPECT_THAT(error_of(call), HasSubstr(expected));
    };
    refusal("broadcast needs a root from 0 to 1, not 2", [&] { group.broadcast(three, 2); });
    refusal("send needs a destination from 0 to 1, not -1", [&] { group.send(three, -1); });
    refusal("cannot take the bitwise or of float32", [&] { group.all_reduce(three, ReduceOp::BitOr); });
    refusal("cannot cut 3 elements into 2 equal parts", [&] { group.all_to_all(three, three); });
    refusal("needs a list of 2 tensors, one a rank, but was given 3",
            [&] { group.all_gather(three.unbind(), three); });
    refusal("needs one dtype", [&] { group.all_gather(torch::ones({6}, torch::kInt), three); });
    refusal("expanded tensor", [&] { group.all_reduce(three.expand({2, 3})); });
    refusal("dense tensors", [&] { group.all_reduce(three.to_sparse()); });
    refusal("not on meta", [&] { group.all_reduce(three.to(torch::kMeta)); });
    refusal("resolve_conj", [&] { group.all_reduce(three.to(torch::kComplexFloat).conj()); });
    refusal("distinct ranks", [&] { group.subgroup({0, 0}); });
    group.all_reduce(three);
    EXPECT_EQ(three.sum().item<float>(), 6);
  };
  run_ranks(2, body);
}

}  // namespace
}  // namespace lockstep::testing
