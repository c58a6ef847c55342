#include <map>
#include <random>

#include "train/fixtures.h"

namespace lockstep::testing {
namespace {

using data::Crop;
using data::Dataset;

at::Tensor bytes_of(const at::Tensor& inputs) { return (inputs * 255).round(); }

// One image, drawn with `count` keys.
at::Tensor draws(const at::Tensor& image, const data::Transform& transform, int64_t count) {
  return bytes_of(
      Dataset::images(image, at::zeros({1}), {}, transform).batch(std::vector<int64_t>(count)).inputs);
}

TEST(Transforms, ResizeAsATenDoes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 60; ++round) {
    const int64_t channels = 1 + random() % 6, height = 2 + random() % 90, width = 2 + random() % 90;
    const int64_t side = 2 + random() % 50, shorter = std::min(height, width);
    const at::Tensor image = at::randint(256, {1, channels, height, width}, at::kByte);
    const at::Tensor expected = at::_upsample_bilinear2d_aa(
        image.to(at::kFloat), {side * height / shorter, side * width / shorter}, false);
    EXPECT_LT(distance(draws(image, {.resize = side}, 1), expected), 0.51) << image.sizes() << " to " << side;
  }
}

TEST(Transforms, APaddedCropAndFlipReachEveryPlaceAlike) {
  const at::Tensor image = at::randint(1, 256, {1, 3, 6, 6}, at::kByte);
  const at::Tensor drawn = draws(image, {.crop = Crop::Random, .size = 6, .padding = 2, .flip = true}, 5000);
  const at::Tensor padded = at::constant_pad_nd(image, {2, 2, 2, 2});
  int64_t total = 0;
  for (int place = 0; place < 50; ++place) {
    const at::Tensor crop = padded.narrow(2, place % 5, 6).narrow(3, place / 5 % 5, 6);
    const auto count = drawn.eq(place < 25 ? crop : crop.flip(3)).flatten(1).all(1).sum().item<int64_t>();
    EXPECT_NEAR(count, 100, 50) << place;  // five standard deviations
    total += count;
  }
  EXPECT_EQ(total, 5000);
}

TEST(Transforms, ARandomResizedCropKeepsToItsAreasAndAspects) {
  const at::Tensor ramp = at::arange(200, at::kByte).expand({200, 200});
  const at::Tensor drawn =
      draws(at::stack({ramp, ramp.t()}).unsqueeze(0), {.crop = Crop::RandomResized, .size = 20}, 2000);
  // The first and last pixels' centres lie 19/20 of the crop apart.
  const at::Tensor sides = (drawn.amax({2, 3}) - drawn.amin({2, 3})) * 20 / 19 / 200;
  const at::Tensor areas = sides.prod(1), aspects = sides.select(1, 0) / sides.select(1, 1);
  EXPECT_NEAR(areas.min().item<double>(), 0.08, 0.01);
  EXPECT_NEAR(areas.max().item<double>(), 1, 0.05);
  EXPECT_NEAR(aspects.min().item<double>(), 0.75, 0.03);
  EXPECT_NEAR(aspects.max().item<double>(), 1.33, 0.05);
  EXPECT_NEAR(drawn.mean().item<double>(), 99.5, 2);
}

TEST(Transforms, RefuseWhatMakesNoSense) {
  const auto refusal = [](const data::Transform& transform) {
    return error_of([&] { draws(at::zeros({1, 2, 4, 4}, at::kByte), transform, 1); });
  };
  EXPECT_THAT(refusal({.size = -1}), HasSubstr("must be 0 to"));
  EXPECT_THAT(refusal({.crop = Crop::Random}), HasSubstr("needs a size"));
  EXPECT_THAT(refusal({.size = 2, .padding = 1}), HasSubstr("padding is for"));
  EXPECT_THAT(refusal({.channels = 3}), HasSubstr("2 channels into 3"));
}

TEST(Position, ResumesWithTheSameSamplesAndAugmentationAtAnotherRankCount) {
  run_ranks(3, [](const Group& world) {
    torch::manual_seed(0);
    const Dataset plain = Dataset::images(at::randint(256, {23, 3, 8, 8}, at::kByte), at::arange(23), {},
                                          {.crop = Crop::Random, .size = 8, .padding = 2, .flip = true});
    std::map<int64_t, at::Tensor> unbroken;
    Loader alone({}, plain.with_prefetch(), {.batch_size = 5, .seed = 7});
    alone.set_epoch(2);
    LoaderPosition stopped;
    for (const auto& [inputs, targets] : alone) {
      if (stopped.consumed < 10) {
        stopped = alone.position();
        continue;
      }
      for (int64_t i = 0; i < targets.size(0); ++i) unbroken[targets[i].item<int64_t>()] = inputs[i];
    }
    EXPECT_EQ(stopped, (LoaderPosition{7, 2, 10}));
    EXPECT_EQ(alone.position(), (LoaderPosition{7, 3, 0}));

    Loader resumed(world, plain, {.batch_size = 2, .seed = 99});
    resumed.seek(stopped);
    const at::Tensor seen = at::zeros({23});
    for (const auto& [inputs, targets] : resumed) {
      for (int64_t i = 0; i < targets.size(0); ++i)
        EXPECT_TRUE(inputs[i].equal(unbroken.at(targets[i].item<int64_t>())));
      seen.index_add_(0, targets, at::ones(targets.sizes()));
    }
    world.all_reduce(seen);
    EXPECT_EQ(seen.eq(1).sum().item<int>(), 13);

    resumed.seek({7, 2, 23});
    EXPECT_TRUE(resumed.begin() == resumed.end());
    EXPECT_EQ(resumed.epoch(), 3);
    EXPECT_THAT(error_of([&] { resumed.seek({7, 0, 24}); }), HasSubstr("cannot skip 24"));
  });
}

struct Squares : torch::data::Dataset<Squares> {
  torch::data::Example<> get(size_t index) override {
    return {at::full({2}, static_cast<double>(index)), at::scalar_tensor(static_cast<double>(index * index))};
  }
  std::optional<size_t> size() const override { return 5; }
};

TEST(TorchData, IsBatchedWithOrWithoutStack) {
  for (const Dataset& dataset : {Dataset::from_torch(Squares()),
                                 Dataset::from_torch(Squares().map(torch::data::transforms::Stack<>()))}) {
    EXPECT_EQ(dataset.size(), 5);
    EXPECT_TRUE(dataset.batch({4, 2}).targets.equal(at::tensor({16.F, 4.F})));
    EXPECT_THAT(dataset.batch({}).inputs.sizes(), ElementsAre(0, 2));
  }
}

}  // namespace
}  // namespace lockstep::testing
