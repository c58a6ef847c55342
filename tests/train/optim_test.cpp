#include <random>

#include "fixtures.h"

namespace lockstep::testing {
namespace {

at::Tensor parameter_of(const at::Tensor& values) { return values.detach().clone().requires_grad_(); }

TEST(Optimizers, MatchLibTorchAtRandomSizesAndInEveryDtype) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  torch::manual_seed(1);
  for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}) {
    for (int round = 0; round < 20; ++round) {
      const at::Tensor ours = parameter_of(at::randn({1 + int64_t(random() % 300)}, dtype));
      const at::Tensor theirs = parameter_of(ours.to(at::kDouble));
      optim::AdamW optimizer({ours}, {.lr = 0.1, .amsgrad = round % 2 == 0, .maximize = true});
      torch::optim::AdamW reference({theirs}, torch::optim::AdamWOptions(0.1).amsgrad(round % 2 == 0));
      for (int step = 0; step < 3; ++step) {
        ours.mutable_grad() = at::randn_like(ours);
        theirs.mutable_grad() = -ours.grad().to(at::kDouble);
        optimizer.step();
        reference.step();
        const double unit = dtype == at::kDouble  ? 1e-13
                            : dtype == at::kFloat ? 1e-6
                            : dtype == at::kHalf  ? 0x1p-11
                                                  : 0x1p-8;
        EXPECT_TRUE(at::allclose(ours.to(at::kDouble), theirs, unit, 1e-6)) << dtype << ours.sizes();
        theirs.detach().copy_(ours.detach());
      }
    }
  }
}

TEST(Optimizers, UpdateStridedParametersAndLeaveTheirNeighbours) {
  const at::Tensor memory = at::zeros({4, 6});
  const at::Tensor parameter = memory.slice(1, 0, 6, 2).detach().requires_grad_();
  parameter.mutable_grad() = at::arange(12.0F).view({3, 4}).t();
  optim::SGD({parameter}, {.lr = 1}).step();
  EXPECT_TRUE(memory.slice(1, 0, 6, 2).equal(-parameter.grad()));
  EXPECT_EQ(memory.slice(1, 1, 6, 2).count_nonzero().item<int>(), 0);
}

TEST(Optimizers, ThreadsGiveTheSameBits) {
  run_ranks(1, [](const Group&) {
    const at::Tensor start = at::randn(300'001);
    std::vector<at::Tensor> results;
    for (const int threads : {1, 3}) {
      at::set_num_threads(threads);
      results.push_back(parameter_of(start));
      results.back().mutable_grad() = start;
      optim::Adam({results.back()}).step();
    }
    EXPECT_TRUE(results[0].equal(results[1]));
    EXPECT_LT(distance(results[1], start - 1e-3 * start / (start.abs() + 1e-8)), 1e-6);
  });
}

TEST(Optimizers, RefuseSenselessOptions) {
  const std::vector parameters = {parameter_of(at::ones(1))};
  EXPECT_THAT(error_of([&] { optim::SGD(parameters, {.lr = NAN}); }), HasSubstr("lr is nan"));
  EXPECT_THAT(error_of([&] { optim::SGD(parameters, {.nesterov = true}); }), HasSubstr("nesterov needs"));
  EXPECT_THAT(error_of([&] { optim::Adam(parameters, {.betas = {0.9, 1}}); }), HasSubstr("beta is 1"));
  optim::AdamW optimizer(parameters);
  optimizer.options().weight_decay = -1;
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("weight_decay is -1"));
}

// The expected rates were printed by PyTorch's schedulers that the header names.
TEST(Schedules, GivePyTorchsRates) {
  const auto expect_rates = [](const optim::Schedule& schedule, const std::vector<double>& expected,
                               int first = 0) {
    optim::SGD optimizer({parameter_of(at::ones(1))}, {.lr = 2});
    optim::LambdaLR scheduler(optimizer, schedule, first);
    for (const double rate : expected) {
      EXPECT_NEAR(optimizer.options().lr, rate, 1e-6);
      scheduler.step();
    }
  };
  expect_rates(optim::linear(2, 0.25, 1), {0.5, 1.25, 2, 2});
  expect_rates(optim::cosine(4, 0.1), {2, 1.736396, 1.1, 0.463604, 0.2});
  expect_rates(optim::exponential(0.5), {0.5, 0.25}, 2);
  expect_rates(optim::multi_step({1, 3}), {2, 0.2, 0.2, 0.02});
  expect_rates(optim::warm_up(2, optim::exponential(0.5)), {1, 2, 2, 1});
  expect_rates(optim::one_cycle(8), {0.08, 1.63855, 1.943884, 1.623491, 1.111968, 0.566122, 0.153283, 8e-06});
}

TEST(Schedules, GoOnFromTheInitialRateOfALoadedOptimizer) {
  const std::vector parameters = {parameter_of(at::ones(1))};
  optim::SGD saved(parameters, {.lr = 2}), loaded(parameters);
  optim::LambdaLR(saved, optim::exponential(0.5)).step();
  std::stringstream file;
  torch::save(saved, file);
  torch::load(loaded, file);
  optim::LambdaLR(loaded, optim::exponential(0.5), /*steps_taken=*/1).step();
  EXPECT_EQ(loaded.options().lr, 0.5);
}

TEST(Schedules, RefuseToGuessTheInitialRateOfALoadedStockOptimizer) {
  const std::vector parameters = {parameter_of(at::ones(1))};
  parameters[0].mutable_grad() = at::ones(1);
  torch::optim::Adam saved(parameters), loaded(parameters);
  saved.step();
  std::stringstream file;
  torch::save(saved, file);
  torch::load(loaded, file);
  EXPECT_THROW(optim::LambdaLR(loaded, optim::exponential(0.5), /*steps_taken=*/1), InputError);
}

}  // namespace
}  // namespace lockstep::testing
