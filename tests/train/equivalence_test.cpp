// Both levels of API against LibTorch's own optimizers in one process.

#include "fixtures.h"

namespace lockstep::testing {
namespace {

using Parameters = std::vector<at::Tensor>;
using MakeOptimizer = std::function<std::unique_ptr<torch::optim::Optimizer>(Parameters)>;

template <class Optimizer, class Options>
MakeOptimizer make(const Options& options) {
  return [=](const Parameters& parameters) { return std::make_unique<Optimizer>(parameters, options); };
}

struct Recipe {
  std::string name;
  MakeOptimizer ours, reference;
};

std::vector<Recipe> recipes() {
  namespace theirs = torch::optim;
  return {
      {"sgd", make<optim::SGD>(optim::SGDOptions{.lr = 0.1}), make<theirs::SGD>(theirs::SGDOptions(0.1))},
      {"dampened",
       make<optim::SGD>(optim::SGDOptions{.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.1}),
       make<theirs::SGD>(theirs::SGDOptions(0.1).momentum(0.9).dampening(0.3).weight_decay(0.1))},
      {"nesterov", make<optim::SGD>(optim::SGDOptions{.lr = 0.1, .momentum = 0.8, .nesterov = true}),
       make<theirs::SGD>(theirs::SGDOptions(0.1).momentum(0.8).nesterov(true))},
      {"adam", make<optim::Adam>(optim::AdamOptions{.lr = 0.01, .eps = 1e-4, .weight_decay = 0.1}),
       make<theirs::Adam>(theirs::AdamOptions(0.01).eps(1e-4).weight_decay(0.1))},
      {"amsgrad",
       make<optim::Adam>(optim::AdamOptions{.lr = 0.01, .betas = {0.8, 0.5}, .eps = 1e-4, .amsgrad = true}),
       make<theirs::Adam>(theirs::AdamOptions(0.01).betas({0.8, 0.5}).eps(1e-4).amsgrad(true))},
      {"adamw", make<optim::AdamW>(optim::AdamWOptions{.lr = 0.01, .eps = 1e-4}),
       make<theirs::AdamW>(theirs::AdamWOptions(0.01).eps(1e-4))},
      {"foreign", make<theirs::RMSprop>(theirs::RMSpropOptions(0.01).eps(1e-3)),
       make<theirs::RMSprop>(theirs::RMSpropOptions(0.01).eps(1e-3))},
  };
}

enum class Level { Alone, DDP, Step };

// Small buckets, so that the model spans several. The other ranks' own seeds must not matter.
at::Tensor train(const Group& world, Level level, const MakeOptimizer& make_optimizer, at::ScalarType dtype) {
  auto model = mlp(world.rank(), dtype);
  const auto optimizer = make_optimizer(model->parameters());
  torch::optim::StepLR scheduler(*optimizer, 2, 0.5);
  std::optional<DistributedDataParallel> ddp;
  std::optional<TrainStep> step;
  if (level == Level::DDP) ddp.emplace(world, model, DDPOptions{.bucket_bytes = 400});
  if (level == Level::Step)
    step.emplace(world, model, *optimizer, cross_entropy, TrainStepOptions{.bucket_bytes = 400});
  for (int i = 0; i < 5; ++i) {
    const data::Batch batch = share(world, samples(30, i, dtype));
    if (step) {
      (*step)(batch.inputs, batch.targets);
    } else {
      optimizer->zero_grad(/*set_to_none=*/i % 2 == 0);
      loss_on(model, batch).backward();
      optimizer->step();
    }
    scheduler.step();
  }
  return weights(*model);
}

class Equivalence : public ::testing::TestWithParam<std::tuple<int, Path>> {};

TEST_P(Equivalence, BothLevelsGiveTheWeightsOfOneProcessWithEqualBitsOnEveryRankAndRun) {
  const auto body = [](const Group& world) {
    for (const Recipe& recipe : recipes()) {
      for (const at::ScalarType dtype : {at::kDouble, at::kFloat}) {
        const at::Tensor expected = train({}, Level::Alone, recipe.reference, dtype);
        ASSERT_GT(distance(expected, weights(*mlp(0, dtype))), 1e-3);
        for (const Level level : {Level::DDP, Level::Step}) {
          SCOPED_TRACE(c10::str(recipe.name, " in ", dtype, " at level ", static_cast<int>(level)));
          const at::Tensor got = train(world, level, recipe.ours, dtype);
          EXPECT_LT(distance(got, expected), dtype == at::kDouble ? 1e-13 : 5e-6);
          EXPECT_TRUE(same_on_all_ranks(world, got));
          if (dtype == at::kFloat) {
            EXPECT_TRUE(got.equal(train(world, level, recipe.ours, dtype)));
          }
        }
      }
    }
  };
  run_ranks(std::get<0>(GetParam()), body, {.path = std::get<1>(GetParam())});
}

INSTANTIATE_TEST_SUITE_P(
    , Equivalence,
    ::testing::Values(std::tuple(1, Path::SharedMemory), std::tuple(2, Path::SharedMemory),
                      std::tuple(3, Path::SharedMemory), std::tuple(5, Path::SharedMemory),
                      std::tuple(2, Path::Gloo), std::tuple(3, Path::Gloo), std::tuple(5, Path::Mixed)),
    [](const auto& info) {
      return path_name(std::get<1>(info.param)) + std::to_string(std::get<0>(info.param));
    });

// A channels-last convolution, a weight tied to another layer's, and parameters of two dtypes.
struct Awkward : torch::nn::Module {
  Awkward() {
    to(at::kDouble);
    conv->weight.set_data(conv->weight.detach().to(at::MemoryFormat::ChannelsLast));
    register_parameter("tied", head->weight);
    gain = register_parameter("gain", at::ones({}, at::kFloat));
  }

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor hidden =
        conv(x.view({-1, 5, 1, 1}) * at::arange(9, x.options()).view({3, 3}).cos()).flatten(1);
    return head(hidden.tanh()) * gain + at::linear(hidden, head->weight);
  }

  torch::nn::Conv2d conv = (torch::manual_seed(0), register_module("conv", torch::nn::Conv2d(5, 7, 3)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(7, 3));
  at::Tensor gain;
};

TEST(Layouts, StridesTiesAndDtypesSurviveBothLevels) {
  run_ranks(3, [](const Group& world) {
    Awkward alone, wrapped, stepped;
    Parameters distinct = alone.parameters();
    distinct.erase(distinct.begin());  // the tied one, which LibTorch would update twice
    torch::optim::SGD reference(distinct, torch::optim::SGDOptions(0.1).momentum(0.9));
    optim::SGD first(wrapped.parameters(), {.lr = 0.1, .momentum = 0.9});
    optim::SGD second(stepped.parameters(), {.lr = 0.1, .momentum = 0.9});
    const DistributedDataParallel ddp(world, wrapped);
    TrainStep step(world, stepped, second);
    for (int i = 0; i < 3; ++i) {
      const data::Batch all = samples(6, i), own = share(world, all);
      reference.zero_grad();
      cross_entropy(alone.forward(all.inputs), all.targets).backward();
      reference.step();
      first.zero_grad();
      cross_entropy(wrapped.forward(own.inputs), own.targets).backward();
      first.step();
      step(own.inputs, own.targets);
    }
    EXPECT_LT(distance(weights(wrapped), weights(alone)), 1e-6);
    EXPECT_LT(distance(weights(stepped), weights(alone)), 1e-6);
    EXPECT_EQ(stepped.conv->weight.strides(), alone.conv->weight.strides());
    EXPECT_EQ(wrapped.conv->weight.grad().strides(), alone.conv->weight.strides());
    const auto& expected = dynamic_cast<torch::optim::SGDParamState&>(
        *reference.state().at(alone.conv->weight.unsafeGetTensorImpl()));
    EXPECT_LT(distance(second.state_of(stepped.conv->weight).moments.at(0), expected.momentum_buffer()),
              1e-6);
  });
}

}  // namespace
}  // namespace lockstep::testing
