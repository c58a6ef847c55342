#include <sys/wait.h>

#include <filesystem>
#include <fstream>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "comm/cases.h"
#include "lockstep/autograd.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using torch::Tensor;

class Groups : public ::testing::TestWithParam<Path> {};
INSTANTIATE_TEST_SUITE_P(, Groups, all_paths(), ::testing::PrintToStringParamName());

TEST_P(Groups, SplitByColorAndOrderByKey) {
  const auto body = [](const Group& world) {
    const Group half = world.split(world.rank() % 2, -world.rank());
    const auto names = half.all_gather_strings(std::string(world.rank(), 'x'));
    using List = std::vector<std::string>;
    EXPECT_EQ(names, (world.rank() % 2 == 0 ? List{"xxxx", "xx", ""} : List{"xxx", "x"}));
    EXPECT_EQ(half.split(half.rank()).size(), 1);
  };
  run_ranks(5, body, {.path = GetParam()});
}

TEST_P(Groups, ASubgroupFailsAloneAndUsesTheWorldsNumbers) {
  const auto body = [](const Group& world) {
    const std::optional<Group> pair = world.subgroup({3, 1});
    ASSERT_EQ(pair.has_value(), world.rank() % 2 == 1);
    if (pair) {
      EXPECT_EQ(pair->rank(), world.rank() == 3 ? 0 : 1);
      EXPECT_THAT(error_of([&] { pair->all_reduce(torch::ones({world.rank()})); }),
                  HasSubstr("rank 3 called sum of float32[3]; rank 1 called sum of float32[1]"));
    }
    world.barrier();
  };
  run_ranks(4, body, {.path = GetParam()});
}

TEST_P(Groups, GradientsFlowThroughCollectivesAsInOneProcess) {
  const auto body = [](const Group& group) {
    const auto input = [](int rank) {
      return torch::randn({rank + 1, 2}, at::detail::createCPUGenerator(rank), torch::kDouble)
          .requires_grad_();
    };
    const auto loss = [](int rank, const Tensor& joined, const Tensor& mean) {
      return (joined.pow(3) * (rank + 1) * mean.sin()).sum();
    };
    const std::vector<Tensor> all = {input(0), input(1), input(2)};
    const Tensor joined = torch::cat(all), mean = joined.sum(0) / 3;
    const auto first =
        torch::autograd::grad({loss(0, joined, mean) + loss(1, joined, mean) + loss(2, joined, mean)}, all,
                              {}, true, /*create_graph=*/true);
    torch::cat(first).square().sum().backward();

    const Tensor mine = input(group.rank());
    const Tensor gathered = autograd::all_gather(group, mine);
    const Tensor own_loss =
        loss(group.rank(), gathered, autograd::all_reduce(group, mine.sum(0), ReduceOp::Avg));
    const Tensor gradient = torch::autograd::grad({own_loss}, {mine}, {}, true, /*create_graph=*/true)[0];
    gradient.square().sum().backward();
    EXPECT_TRUE(gathered.equal(joined));
    EXPECT_TRUE(gradient.allclose(first[group.rank()]));
    EXPECT_TRUE(mine.grad().allclose(all[group.rank()].grad()));
  };
  run_ranks(3, body, {.path = GetParam()});
}

TEST(Group, KnowsItsHosts) {
  const auto body = [](const Group& group) {
    EXPECT_EQ(group.host_count(), 2);
    EXPECT_EQ(group.host(), (std::array{0, 1, 0, 0, 1}[group.rank()]));
    EXPECT_EQ(group.local_rank(), (std::array{0, 0, 1, 2, 1}[group.rank()]));
    EXPECT_EQ(group.local_size(), (std::array{3, 2, 3, 3, 2}[group.rank()]));
    EXPECT_TRUE(group.peer_views(group.shared_zeros({4})).empty());
  };
  run_ranks(5, body, {.path = Path::Mixed});
}

int64_t shared_kib() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "RssShmem:") continue;
  int64_t kib = 0;
  status >> kib;
  return kib;
}

TEST(SharedTensors, AreSeenByPeersAndFreedWithTheirLastView) {
  run_ranks(3, [](const Group& group) {
    EXPECT_TRUE(group.peer_views(torch::ones({4})).empty());
    for (int round = 0; round < 20; ++round) {
      const Tensor column = group.shared_zeros({1 << 20, 2}).select(1, 1);
      EXPECT_EQ(column.sum().item<float>(), 0);
      column.fill_(group.rank());
      group.barrier();
      std::vector<float> seen;
      for (const Tensor& view : group.peer_views(column)) seen.push_back(view.mean().item<float>());
      EXPECT_THAT(seen, ElementsAre(0, 1, 2));
      group.barrier();
    }
    group.barrier();
    EXPECT_LT(shared_kib(), 4096) << "after tensors of 480 MiB in all";
  });
}

TEST(SharedTensors, AreReducedWithNoStaging) {
  const auto body = [](const Group& group) {
    const Tensor tensor = group.shared_zeros({4 << 20}).fill_(1);
    for (const Tensor& view : group.peer_views(tensor)) view.sum();
    const int64_t before = shared_kib();
    group.all_reduce(tensor);
    group.broadcast(tensor, 1);
    EXPECT_LT(shared_kib() - before, 1024) << "with staging slots of 16 MiB";
    EXPECT_EQ(tensor.mean().item<float>(), 2);
  };
  run_ranks(2, body, on(Path::SharedMemory, 16 << 20));
}

TEST(Group, AForkedChildCanNeitherUseNorHarmIt) {
  run_ranks(2, [](const Group& world) {
    std::optional<Group> group = world.split(0);
    Tensor tensor = group->shared_zeros({100}).fill_(1);
    group->async([&] { group->barrier(); }).wait();
    const pid_t child = fork();
    if (child == 0) {
      const bool refused = error_of([&] { group->barrier(); }).find("before a fork") != std::string::npos;
      tensor.reset();
      group.reset();
      _exit(refused ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    group->all_reduce(tensor);
    EXPECT_EQ(tensor.sum().item<float>(), 200);
  });
}

TEST(Group, AChildDoesNotHideItsParentsDeath) {
  const auto body = [](const Group& group) {
    if (group.rank() == 1) {
      if (fork() == 0) {
        sleep(3);
        _exit(0);
      }
      raise(SIGKILL);
    }
    group.set_timeout(2s);
    EXPECT_THAT(error_of([&] { group.barrier(); }), HasSubstr("cannot finish: rank 1 has died"));
  };
  run_ranks(2, body, {.victim = 1});
}

TEST(Group, OnOneHostHoldsNoSocketAndNoNamedMemory) {
  run_ranks(2, [](const Group& group) {
    group.all_reduce(torch::ones({100000}));
    int segments = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (std::stoi(entry.path().filename()) <= 2) continue;
      const std::string target = std::filesystem::read_symlink(entry);
      EXPECT_FALSE(target.starts_with("socket:") || target.starts_with("/dev/shm")) << target;
      if (!target.starts_with("/memfd:lockstep")) continue;
      ++segments;
      EXPECT_EQ(entry.status().permissions(), std::filesystem::perms(0600));
    }
    EXPECT_EQ(segments, 1);
  });
}

TEST(Init, NamesTheRanksThatNeverCome) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  EXPECT_EQ(error_of([&] { Group(store, 1, 4, {.timeout = 200ms}); }),
            "init timed out after 0.2 s: ranks 0, 2-3 did not join");
  EXPECT_THAT(error_of([&] { Group(store, 1, 4); }), HasSubstr("two processes are rank 1"));
  EXPECT_EQ(error_of([&] { Group(store, 4, 4); }), "a group of 4 has no rank 4");
}

}  // namespace
}  // namespace lockstep::testing
