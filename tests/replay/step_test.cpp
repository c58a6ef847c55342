// What only C++ models can do under replay. The tests in Python cover the rest.

#include "train/fixtures.h"

namespace lockstep::testing {
namespace {

struct Net : torch::nn::Module {
  using Middle = std::function<at::Tensor(const at::Tensor&)>;

  Net(const Group& world, Middle middle, bool synchronised) : middle(std::move(middle)) {
    torch::manual_seed(0);
    first->push_back(torch::nn::Linear(5, 20));
    synchronised ? first->push_back(SyncBatchNorm(world, 20)) : first->push_back(torch::nn::BatchNorm1d(20));
    first->push_back(torch::nn::Dropout(0.2));
    last = register_module("last", torch::nn::Linear(20, 3));
  }

  at::Tensor forward(const at::Tensor& x) { return last(middle(first->forward(x).tanh())); }

  Middle middle;
  torch::nn::Sequential first = register_module("first", torch::nn::Sequential());
  torch::nn::Linear last = nullptr;
};

struct Recipe {
  Net::Middle middle = std::identity();
  bool synchronised = false, as_closure = false;
};

ReplayStatus train_as_eagerly(const Group& world, const Recipe& recipe) {
  std::vector<at::Tensor> states;
  ReplayStatus status;
  for (const bool replay : {false, true}) {
    Net model(world, recipe.middle, recipe.synchronised);
    optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    TrainStep step(world, model, optimizer, cross_entropy, {.replay = replay, .replay_check_every = 100});
    for (int i = 0; i < 14; ++i) {
      const auto [inputs, targets] = share(world, samples(16, i, at::kFloat));
      recipe.as_closure ? step(3 + i, [&] { return cross_entropy(model.forward(inputs), targets); })
                        : step(inputs, targets);
    }
    states.push_back(at::cat({weights(model), flat(model.buffers())}));
    status = step.replay_status();
  }
  EXPECT_LT(distance(states[0], states[1]), 1e-5);
  return status;
}

TEST(Replay, GivesTheWeightsOfEagerStepsOnEveryPath) {
  for (const Path path : {Path::SharedMemory, Path::Mixed})
    run_ranks(3, [](const Group& world) { EXPECT_GT(train_as_eagerly(world, {}).repeated, 0); },
              {.path = path});
}

TEST(Replay, AClosureIsAlwaysRecordedAndItsCountMakesNoNewProgram) {
  run_ranks(2, [](const Group& world) {
    const ReplayStatus status = train_as_eagerly(world, {.as_closure = true});
    EXPECT_EQ(status.recorded, 14);
    EXPECT_EQ(status.programs_compiled, 1);
  });
}

TEST(Replay, SynchronisedBatchNormRunsBetweenPrograms) {
  run_ranks(
      2, [](const Group& world) { EXPECT_EQ(train_as_eagerly(world, {.synchronised = true}).recorded, 14); });
}

TEST(Replay, MemoryThatIsGoneBeforeTheTapeRunsIsReadInTime) {
  const auto with_locals = [](const at::Tensor& x) {
    std::vector<float> local(20, 0.5F);
    const at::Tensor y = x + at::from_blob(local.data(), {20}) * torch::tensor({2.0F});
    std::ranges::fill(local, NAN);
    return y;
  };
  run_ranks(1, [&](const Group& world) { EXPECT_EQ(train_as_eagerly(world, {with_locals}).recorded, 14); });
}

TEST(Replay, AnAccessorMakesTheStepEager) {
  const auto peek = [](const at::Tensor& x) { return x * x.accessor<float, 2>()[0][0]; };
  run_ranks(2, [&](const Group& world) {
    const ReplayStatus status = train_as_eagerly(world, {peek});
    EXPECT_EQ(status.eager, 14);
    EXPECT_THAT(status.notes, ElementsAre(HasSubstr("reaches a tensor's memory directly")));
  });
}

}  // namespace
}  // namespace lockstep::testing
