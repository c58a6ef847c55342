#include <numeric>
#include <random>

#include "fixtures.h"

namespace lockstep::testing {
namespace {

using Indices = std::vector<int64_t>;

data::Dataset numbers(int64_t size) { return {at::arange(size), at::arange(size)}; }

// Each step's samples on all ranks, in rank order.
std::vector<Indices> epoch_of(const Group& world, const Loader& loader) {
  std::vector<Indices> steps;
  for (const auto& [inputs, targets] : loader) {
    Indices& step = steps.emplace_back();
    for (const auto& bytes :
         world.all_gather_strings({static_cast<const char*>(inputs.const_data_ptr()), inputs.nbytes()})) {
      const at::IntArrayRef part(reinterpret_cast<const int64_t*>(bytes.data()),
                                 bytes.size() / sizeof(int64_t));
      step.insert(step.end(), part.begin(), part.end());
    }
  }
  return steps;
}

TEST(Sampling, StepsAreThoseOfOneProcessAndCoverEachSampleOnce) {
  for (const int ranks : {2, 7}) {
    run_ranks(ranks, [](const Group& world) {
      std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
      for (int round = 0; round < 12; ++round) {
        const int64_t size = round == 0 ? 3 : 1 + random() % 60, batch = 1 + random() % 5;
        const Loader loader(world, numbers(size), {.batch_size = batch, .seed = 5 + world.rank()});
        const Loader alone({}, numbers(size), {.batch_size = batch * world.size(), .seed = 5});
        for (int epoch = 0; epoch < 2; ++epoch) {
          const auto steps = epoch_of(world, loader);
          EXPECT_EQ(steps, epoch_of({}, alone));
          EXPECT_EQ(std::ssize(steps), loader.size());
          Indices seen, all(size);
          for (const Indices& step : steps) seen.insert(seen.end(), step.begin(), step.end());
          std::iota(all.begin(), all.end(), 0);
          std::ranges::sort(seen);
          EXPECT_EQ(seen, all);
        }
      }
    });
  }
}

TEST(Sampling, EachLoopHasANewOrderEvenThroughACopyButALookUsesUpNothing) {
  torch::manual_seed(3);
  Loader loader({}, numbers(50), {.batch_size = 50});
  const at::Tensor look = loader.begin()->inputs;
  const auto first = epoch_of({}, Loader(loader));
  EXPECT_TRUE(look.equal(at::tensor(first.at(0))));
  EXPECT_NE(epoch_of({}, loader), first);
  loader.set_epoch(0);
  EXPECT_EQ(epoch_of({}, loader), first);
  torch::manual_seed(4);
  EXPECT_NE(epoch_of({}, Loader({}, numbers(50), {.batch_size = 50})), first);
}

TEST(Sampling, KeepsTheOrderAndDropsTheLastStepWhenAsked) {
  const Loader loader({}, numbers(5), {.batch_size = 2, .shuffle = false, .drop_last = true});
  EXPECT_THAT(epoch_of({}, loader), ElementsAre(Indices{0, 1}, Indices{2, 3}));
}

TEST(Sampling, LossWeightsMakeAnUnevenLastStepExactUnderDdp) {
  run_ranks(3, [](const Group& world) {
    for (const int64_t count : {2, 4}) {
      auto model = mlp(), alone = mlp();
      const DistributedDataParallel ddp(world, model);
      const data::Batch all = samples(count, 0);
      const Loader loader(world, {all.inputs, all.targets}, {.batch_size = 8});
      for (const data::Batch& batch : loader) (loss_on(model, batch) * loader.loss_weight()).backward();
      loss_on(alone, all).backward();
      EXPECT_LT(distance(gradients(*model), gradients(*alone)), 1e-14);
    }
  });
}

TEST(Sampling, WeightedOrdersAreDistributedToo) {
  run_ranks(2, [](const Group& world) {
    const Loader loader(world, numbers(4),
                        {.batch_size = 2000, .seed = 0, .order = weighted({1, 0, 3, 0}, 4000)});
    const at::Tensor counts = at::tensor(epoch_of(world, loader).at(0)).bincount();
    EXPECT_EQ(counts.numel(), 3);
    EXPECT_EQ(counts[1].item<int>(), 0);
    EXPECT_NEAR(counts[2].item<int>(), 3000, 140);  // five standard deviations
  });
}

TEST(Sampling, RefusesWhatCannotWork) {
  run_ranks(2, [](const Group& world) {
    const auto refusal = [&](int64_t size, const SamplerOptions& options) {
      return error_of([&] { Loader(world, numbers(size), options); });
    };
    EXPECT_EQ(refusal(0, {}), "the data set has no samples");
    EXPECT_THAT(refusal(4, {.batch_size = 0}), HasSubstr("batch_size is 0"));
    EXPECT_THAT(refusal(3, {.batch_size = 2, .drop_last = true}), HasSubstr("3 samples do not fill 2 ranks"));
    EXPECT_THAT(refusal(4 + world.rank(), {}), HasSubstr("rank 0 has 4 samples, rank 1 has 5 samples"));
    EXPECT_THAT(refusal(4, {.order = [&](uint64_t) { return Indices{world.rank()}; }}),
                HasSubstr("only on its seed"));
  });
}

TEST(Images, AreNormalisedAsByATen) {
  for (const int64_t channels : {1, 3}) {
    const at::Tensor pixels = at::randint(256, {4, channels, 37, 41}, at::kByte);
    std::vector<double> mean = {0.5, 0.4, 0.1}, std = {0.2, 0.3, 2};
    mean.resize(channels);
    std.resize(channels);
    const auto dataset = data::Dataset::images(pixels, at::arange(4), {mean, std});
    const auto [inputs, targets] = dataset.batch({3, 0, 3});
    const at::Tensor expected = (pixels.index({targets}) / 255 - at::tensor(mean).view({-1, 1, 1})) /
                                at::tensor(std).view({-1, 1, 1});
    EXPECT_TRUE(targets.equal(at::tensor({3, 0, 3}, at::kLong)));
    EXPECT_LT(distance(inputs, expected), 1e-6);
    EXPECT_EQ(dataset.batch({}).inputs.size(0), 0);
    EXPECT_THAT(error_of([&] { dataset.batch({4}); }), HasSubstr("no sample 4"));
  }
}

}  // namespace
}  // namespace lockstep::testing
