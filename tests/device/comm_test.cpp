// A group's calls on a GPU's tensors, against the same calls on the CPU's.

#include <csignal>

#include "comm/cases.h"
#include "lockstep/device.h"
#include "support/simulated_gpu.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using torch::Tensor;

// Makes one random call, and gives every tensor that it took. `shared` is the same on all ranks.
std::vector<Placed> call(const Group& group, at::Device device, unsigned seed) {
  std::mt19937 shared(seed), own(seed * 31 + group.rank());
  const int size = group.size(), me = group.rank(), root = static_cast<int>(shared() % size);
  const auto dtype =
      std::array{at::kFloat, at::kFloat, at::kBFloat16, at::kLong, at::kShort, at::kBool}[shared() % 6];
  const auto op = std::array{ReduceOp::Sum, ReduceOp::Sum, ReduceOp::Max}[shared() % 3];
  const bool is_even = shared() % 2 == 0;
  std::vector<int64_t> counts(size * size, shared() % 50);
  for (int64_t& count : counts) count = is_even ? count : shared() % 50;

  std::vector<Placed> all;
  const auto one = [&](int64_t count) {
    return all.emplace_back(values(own(), count, dtype).to(device), own).tensor;
  };
  const auto list = [&](int first, int step, bool is_needed = true) {
    std::vector<Tensor> tensors;
    for (int rank = 0; rank < size && is_needed; ++rank) tensors.push_back(one(counts[first + rank * step]));
    return tensors;
  };
  std::function<void()> run;
  switch (shared() % 10) {
    case 0:
      run = [&, x = one(counts[0])] { group.broadcast(x, root); };
      break;
    case 1:
      run = [&, x = one(counts[0])] { group.all_reduce(x, op); };
      break;
    case 2:
      run = [&, x = one(counts[0])] { group.reduce(x, root, op); };
      break;
    case 3:
      run = [&, x = list(0, 1), y = one(counts[me])] { group.all_gather(x, y); };
      break;
    case 4:
      run = [&, x = one(counts[me]), y = list(0, 1)] { group.reduce_scatter(x, y, op); };
      break;
    case 5:
      run = [&, x = list(me, size), y = list(me * size, 1)] { group.all_to_all(x, y); };
      break;
    case 6:
      run = [&, x = list(0, 1, me == root), y = one(counts[me])] { group.gather(x, y, root); };
      break;
    case 7:
      run = [&, x = one(counts[me]), y = list(0, 1, me == root)] { group.scatter(x, y, root); };
      break;
    case 8:
      run = [&, x = one(counts[0] * size), y = one(counts[0])] { group.all_gather(x, y); };
      break;
    default:
      run = [&, x = one(counts[0]), y = one(counts[0] * size)] { group.reduce_scatter(x, y, op); };
  }
  own() % 3 == 0 ? group.async(run, device).wait() : run();
  return all;
}

TEST(GpuGroup, EveryCollectiveGivesWhatItDoesOnTheCpu) {
  for (const auto& [size, path] :
       {std::pair(1, Path::SharedMemory), {2, Path::SharedMemory}, {3, Path::Mixed}}) {
    run_ranks(
        size,
        [](const Group& group) {
          for (unsigned seed = 0; seed < 150; ++seed) {
            const std::vector<Placed> expected = call(group, at::kCPU, seed),
                                      actual = call(group, gpu(), seed);
            for (size_t i = 0; i < actual.size(); ++i)
              ASSERT_TRUE(actual[i].holds(expected[i].tensor.to(gpu()))) << "seed " << seed;
          }
        },
        on(path));
  }
}

TEST(GpuGroup, MessagesMayComeInAnyOrderAndFromAnotherDevice) {
  run_ranks(2, [](const Group& group) {
    const Tensor first = values(1, 12, at::kFloat), second = values(2, 12, at::kFloat);
    if (group.rank() == 0) {
      const Work work = group.isend(first.to(gpu()), 1, 1);
      group.send(second, 1, 2);
      return work.wait();
    }
    const Tensor both = at::zeros({12, 2}, gpu());
    const Work work = group.irecv(both.select(1, 1), kAnySource, 2);
    group.recv(both.select(1, 0), 0, 1);
    work.wait();
    EXPECT_TRUE(same_bits(both, at::stack({first, second}, 1)));
  });
}

TEST(GpuGroup, RanksThatDifferInSizeOrDeviceAreToldBeforeAnythingIsLaunched) {
  run_ranks(2, [](const Group& group) {
    EXPECT_THAT(error_of([&] { group.all_reduce(at::zeros({3 + group.rank()}, gpu())); }),
                HasSubstr("float32[4] on a GPU"));
  });
  run_ranks(2, [](const Group& group) {
    EXPECT_THAT(error_of([&] { group.all_reduce(at::zeros({3}, group.rank() == 0 ? gpu() : at::kCPU)); }),
                HasSubstr("rank 0 called sum of float32[3] on a GPU; rank 1 called sum of float32[3]"));
  });
}

TEST(GpuGroup, ARankThatDiesOrFreezesAfterTheLaunchEndsItAndIsNamed) {
  if (!gpu_is_simulated()) GTEST_SKIP() << "only the simulated GPU can be kept from finishing";
  for (const int signal : {SIGKILL, SIGSTOP}) {
    run_ranks(2,
              [&](const Group& group) {
                SimulatedGpu::is_stuck = true;
                group.all_reduce(at::ones({3}, gpu()));
                group.barrier();
                if (group.rank() == 1) raise(signal);
                group.set_timeout(std::chrono::seconds(signal == SIGKILL ? 60 : 1));
                while (SimulatedGpu::is_stuck) std::this_thread::sleep_for(std::chrono::milliseconds(5));
                EXPECT_THAT(error_of([&] { group.barrier(); }),
                            AllOf(HasSubstr("all_reduce #"), HasSubstr("rank 1")));
              },
              {.victim = 1});
  }
}

TEST(PickDevice, AChoiceThatOneRankCannotHaveIsAnErrorOnAll) {
  run_ranks(2, [](const Group& group) {
    const std::string type = c10::DeviceTypeName(gpu().type(), /*lower_case=*/true);
    EXPECT_EQ(pick_device(group, type).type(), gpu().type());
    EXPECT_EQ(pick_device(group, "cpu"), at::kCPU);
    EXPECT_THAT(error_of([&] { pick_device(group, group.rank() == 1 ? type + ":99" : type); }),
                AllOf(HasSubstr("rank 1"), HasSubstr(":99")));
    EXPECT_THAT(error_of([&] { pick_device(group, "tpu"); }), HasSubstr("choose auto, cpu, cuda"));
  });
}

}  // namespace
}  // namespace lockstep::testing
