#include <csignal>
#include <fstream>
#include <thread>

#include "comm/cases.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using torch::Tensor;

class Messages : public ::testing::TestWithParam<Path> {};
INSTANTIATE_TEST_SUITE_P(, Messages, all_paths(), ::testing::PrintToStringParamName());

/// Every rank starts its part of one random list of messages, the receives in another order than the sends.
void trade_random_messages(const Group& group, unsigned seed) {
  struct Message {
    int from, to, tag;
    Tensor values;
  };
  std::mt19937 shared(seed), own(seed + 1 + group.rank());
  std::vector<Message> messages;
  for (int i = 0; i < 120; ++i) {
    const int from = shared() % group.size(), to = shared() % group.size(), tag = shared() % 3;
    const int64_t scale = std::array{4, 100, 20000}[shared() % 3];
    const auto dtype =
        std::array{torch::kByte, torch::kBFloat16, torch::kFloat, torch::kComplexDouble}[shared() % 4];
    messages.push_back({from, to, tag - 1, values(seed + i, shared() % scale, dtype)});
  }
  std::vector<Work> works;
  std::vector<std::pair<Placed, Tensor>> checks;
  const auto start_sends = [&] {
    for (const auto& [from, to, tag, values] : messages) {
      if (from == group.rank()) works.push_back(group.isend(Placed(values, own).tensor, to, tag));
    }
  };
  const bool sends_first = own() % 2 == 0;
  if (sends_first) start_sends();
  for (const int wanted : {1, -1, 0}) {
    for (const auto& [from, to, tag, values] : messages) {
      if (to != group.rank() || tag != wanted) continue;
      checks.emplace_back(Placed(torch::zeros_like(values), own), values);
      works.push_back(group.irecv(checks.back().first.tensor, from, tag));
    }
  }
  if (!sends_first) start_sends();
  std::ranges::shuffle(works, own);
  for (const Work& work : works) work.wait();
  for (const auto& [placed, expected] : checks) EXPECT_TRUE(placed.holds(expected)) << "seed " << seed;
}

TEST_P(Messages, RandomMessagesArriveWholeAndInOrder) {
  for (const int size : {1, 2, 3, 7}) {
    const auto body = [](const Group& group) {
      for (unsigned round = 0; round < 5; ++round)
        trade_random_messages(group, 1000 * (group.size() + 10 * round));
    };
    run_ranks(size, body, on(GetParam()));
  }
}

TEST_P(Messages, AReceiveFromAnyRankNamesItsSender) {
  const auto body = [](const Group& group) {
    for (const int64_t count : {1, 5000}) {
      const Tensor tensor = torch::full({count}, group.rank());
      if (group.rank() > 0) group.send(tensor, 0, count);
      std::set<int> senders;
      for (int i = 1; i < 4 && group.rank() == 0; ++i) {
        Work work;
        if (i == 2) (work = group.irecv(tensor, kAnySource, count)).wait();
        const int sender = i == 2 ? work.source_rank() : group.recv(tensor, kAnySource, count);
        EXPECT_TRUE((tensor == sender).all().item<bool>());
        senders.insert(sender);
      }
      EXPECT_EQ(senders, group.rank() == 0 ? std::set({1, 2, 3}) : std::set<int>());
    }
  };
  run_ranks(4, body, on(GetParam()));
}

TEST_P(Messages, LargeMutualSendsFinishByPollingAlone) {
  const auto body = [](const Group& group) {
    const int other = 1 - group.rank();
    const Tensor inbox = torch::empty({4 << 20});
    const Work sent = group.isend(torch::full_like(inbox, group.rank()), other),
               received = group.irecv(inbox, other);
    while (!sent.is_completed() || !received.is_completed()) std::this_thread::sleep_for(10ms);
    EXPECT_TRUE((inbox == other).all().item<bool>());
  };
  run_ranks(2, body, {.path = GetParam()});
}

TEST_P(Messages, MoveWhileTheirRankIsBusyElsewhere) {
  const auto body = [](const Group& group) {
    const Tensor tensor = torch::full({1 << 20}, 1 - group.rank());
    // Rank 0 is in a barrier that rank 1 reaches only once both messages have moved.
    std::vector<Work> works;
    if (group.rank() == 0) {
      works = {group.isend(torch::ones_like(tensor), 1), group.irecv(tensor, 1)};
    } else {
      group.recv(tensor, 0);
      group.send(tensor + 1, 0);
    }
    group.barrier();
    for (const Work& work : works) work.wait();
    EXPECT_TRUE((tensor == 2 - group.rank()).all().item<bool>());
  };
  run_ranks(2, body, {.path = GetParam()});
}

TEST_P(Messages, AFloodOutlivesItsSender) {
  const auto body = [](const Group& group) {
    const Tensor number = torch::zeros({}, torch::kInt);
    for (int i = 0; i < 2000; ++i) {
      if (group.rank() == 1) {
        group.send(number.fill_(i), 0);
      } else {
        if (i == 0 || i == 1990) std::this_thread::sleep_for(200ms);
        group.recv(number, 1);
        ASSERT_EQ(number.item<int>(), i);
      }
    }
  };
  run_ranks(2, body, {.path = GetParam()});
}

TEST_P(Messages, AReceiveThatFailedLeavesItsMemoryAlone) {
  const auto body = [](const Group& group) {
    const Tensor process = torch::tensor(getpid()), tensor = torch::full({1 << 20}, group.rank());
    group.broadcast(process, 1);
    // Rank 1 freezes with its message on offer, and goes on to send it after rank 0's timeout.
    if (group.rank() == 1) {
      const Work sent = group.isend(tensor, 0);
      raise(SIGSTOP);
      return std::this_thread::sleep_for(200ms);
    }
    for (std::string state; state != "T"; std::this_thread::sleep_for(1ms))
      std::ifstream(fmt::format("/proc/{}/stat", process.item<int>())) >> state >> state >> state;
    const Work other = group.irecv(torch::zeros({1}), 1, 7);
    group.set_timeout(100ms);
    EXPECT_THAT(error_of([&] { group.recv(tensor, 1); }), ::testing::HasSubstr("timed out"));
    kill(process.item<int>(), SIGCONT);
    for (int i = 0; i < 100; ++i, std::this_thread::sleep_for(1ms)) EXPECT_TRUE(other.is_completed());
    EXPECT_EQ(tensor.sum().item<int64_t>(), 0);
  };
  run_ranks(2, body, {.path = GetParam()});
}

TEST_P(Messages, ThreadsCanTalkAtOnce) {
  const auto body = [](const Group& group) {
    std::vector<std::jthread> threads;
    threads.reserve(3);
    for (int tag = 0; tag < 3; ++tag) {
      threads.emplace_back([=] {
        const Tensor ball = torch::zeros({1 + 500 * tag});
        for (int turn = 0; turn < 100; ++turn) {
          if (turn % 2 == group.rank()) group.send(ball.add_(1), 1 - group.rank(), tag);
          if (turn % 2 != group.rank()) group.recv(ball, 1 - group.rank(), tag);
        }
        EXPECT_TRUE((ball == 100).all().item<bool>());
      });
    }
    for (int i = 0; i < 50; ++i) group.barrier();
  };
  run_ranks(2, body, on(GetParam()));
}

}  // namespace
}  // namespace lockstep::testing
