// Weights on disk, and tensors in the allocator.

#include <c10/core/CPUAllocator.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <fstream>
#include <thread>

#include "fixtures.h"

namespace lockstep::testing {
namespace {

std::string bytes_of(const std::filesystem::path& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

class Weights : public ::testing::Test {
 protected:
  std::string refusal_of(const std::string& header, size_t data_bytes) const {
    const uint64_t length = header.size();
    std::ofstream(file).write(reinterpret_cast<const char*>(&length), 8)
        << header << std::string(data_bytes, 0);
    return error_of([&] { read_safetensors(file); });
  }

  TemporaryFolder folder;
  std::filesystem::path file = folder.path / "model.safetensors";
};

TEST_F(Weights, EqualTensorsGiveEqualBytesAndComeBack) {
  const at::Tensor matrix = at::randn({3, 4});
  NamedTensors tensors = {{"a", at::randn(3).to(at::kBFloat16)},
                          {"b \"\u00e9", matrix},
                          {"c", at::scalar_tensor(7, at::kLong)},
                          {"d", at::empty({0, 2})},
                          {"e", matrix.gt(0)}};
  write_safetensors(file, tensors);
  const std::string bytes = bytes_of(file);
  const NamedTensors back = read_safetensors(file);
  EXPECT_TRUE(std::ranges::equal(back, tensors, [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.dtype() == b.second.dtype() && a.second.equal(b.second);
  }));
  tensors[1].second = matrix.t().contiguous().t();
  std::ranges::reverse(tensors);
  write_safetensors(file, tensors);
  EXPECT_EQ(bytes_of(file), bytes);
}

TEST_F(Weights, EveryTruncationAndFalseClaimIsRefused) {
  write_safetensors(file, {{"w", at::ones(3)}});
  for (auto size = std::filesystem::file_size(file); size-- > 0;) {
    std::filesystem::resize_file(file, size);
    EXPECT_THROW(read_safetensors(file), InputError) << size;
  }
  EXPECT_THAT(
      refusal_of(R"({"w":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}})", 4),
      HasSubstr("but it holds 4"));
  EXPECT_THAT(refusal_of(R"({"w":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0),
              HasSubstr("is too large"));
  EXPECT_THAT(refusal_of(R"({"w":{"dtype":"U8","shape":[-4],"data_offsets":[0,4]}})", 4),
              HasSubstr("not a whole number"));
  EXPECT_THAT(refusal_of(R"({"w":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}})", 4), HasSubstr("gap"));
  EXPECT_THAT(refusal_of(std::string(100'000, '[') + std::string(100'000, ']'), 0), HasSubstr("malformed"));
}

TEST_F(Weights, LoadTakesAllOrNothingAndIgnoresAWrappersPrefix) {
  const auto source = mlp(1), model = mlp(2);
  NamedTensors stored = Model(source).state();
  for (auto& [name, tensor] : stored) name.insert(0, "module.");
  const auto refusal = [&](const NamedTensors& tensors) {
    write_safetensors(file, tensors);
    return error_of([&] { load(model, file); });
  };
  EXPECT_THAT(refusal({stored.begin(), stored.end() - 1}), HasSubstr("the file has no 2.bias"));
  EXPECT_THAT(refusal({{"other", at::ones(1)}}), HasSubstr("the model has no \"other\""));
  EXPECT_THAT(refusal({{"2.bias", at::ones(1)}}),
              HasSubstr("2.bias is [1] in the file, but [3] in the model"));
  EXPECT_TRUE(weights(*model).equal(weights(*mlp(2))));
  write_safetensors(file, stored);
  load(model, file);
  EXPECT_TRUE(weights(*model).equal(weights(*source)));
}

TEST_F(Weights, AFailedSaveReachesEveryRankAndKeepsTheEarlierFile) {
  save({}, mlp(1), file);
  const std::string earlier = bytes_of(file);
  run_ranks(2, [&](const Group& world) {
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit small{1000, usual.rlim_max};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &small);
    const std::string error = error_of([&] { save(world, mlp(2), file); });
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_THAT(error, HasSubstr("model.safetensors: File too large"));
  });
  EXPECT_EQ(bytes_of(file), earlier);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path), {}), 1);
}

int64_t page_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt;
}

TEST(Allocator, ASteadyStepTakesNoPageFaults) {
  run_ranks(1, [](const Group& world) {
    use_caching_allocator();
    using namespace torch::nn;
    const Sequential model(Conv2d(1, 32, 3), ReLU(), Flatten(), Linear(32 * 26 * 26, 10));
    optim::Adam optimizer(model->parameters());
    TrainStep step(world, model, optimizer);
    const auto faults_in = [&](int steps) {
      const int64_t before = page_faults();
      for (int i = 0; i < steps; ++i) step(at::rand({400, 1, 28, 28}), at::zeros(400, at::kLong));
      return page_faults() - before;
    };
    EXPECT_GT(faults_in(3), 50);
    EXPECT_LT(faults_in(5), 50);  // malloc would take 8,000 for each activation
  });
}

TEST(Allocator, ServesThreadsAndForksAndFreesEarlierMemory) {
  run_ranks(1, [](const Group&) {
    void* earlier = c10::GetCPUAllocator()->raw_allocate(1 << 20);
    use_caching_allocator();
    c10::GetCPUAllocator()->raw_deallocate(earlier);
    const auto intact = [](int mark) {
      return at::full({5000 + 997 * (mark % 50)}, mark, at::kInt).eq(mark).all().item<bool>();
    };
    EXPECT_TRUE(intact(0));
    const auto churn = [&](const std::stop_token& stop, int mark) {
      for (; !stop.stop_requested(); mark += 2) EXPECT_TRUE(intact(mark));
    };
    const std::jthread first(churn, 0), second(churn, 1);
    for (int i = 0; i < 10; ++i) {
      const pid_t child = fork();
      if (child == 0) _exit(c10::GetCPUAllocator()->raw_allocate(1 << 20) == nullptr ? 1 : 0);
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
      empty_cache();
    }
  });
}

}  // namespace
}  // namespace lockstep::testing
