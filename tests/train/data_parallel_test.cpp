#include <latch>
#include <thread>

#include "fixtures.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

const std::vector<at::Device> kThree(3, at::kCPU);

// Not cloneable, with a tied weight and a layer that is never used.
struct Tied : nn::Module {
  Tied() {
    register_parameter("again", first->weight);
    to(at::kDouble);
  }
  at::Tensor forward(const at::Tensor& x) { return last(first(first(x).tanh_())); }

  nn::Linear first = (torch::manual_seed(0), register_module("first", nn::Linear(5, 5)));
  nn::Linear idle = register_module("idle", nn::Linear(5, 5));
  nn::Linear last = register_module("last", nn::Linear(5, 3));
};

// All run in a child, since the test process must start no threads.
TEST(DataParallelism, GivesTheOutputsAndWeightsOfOneDeviceForAnyBatch) {
  run_ranks(1, [](const Group&) {
    auto model = mlp(), stepped = mlp(), alone = mlp();
    const DataParallel parallel(model, kThree);
    torch::optim::Adam optimizer(model->parameters()), reference(alone->parameters());
    optim::Adam fused(stepped->parameters());
    TrainStep step({}, DataParallel(stepped, kThree), fused);
    for (const int64_t count : {10, 1, 2, 3, 7}) {
      const data::Batch batch = samples(count, count);
      optimizer.zero_grad();
      reference.zero_grad();
      EXPECT_LT(distance(parallel(batch.inputs), alone->forward(batch.inputs)), 1e-12);
      cross_entropy(parallel(batch.inputs), batch.targets).backward();
      loss_on(alone, batch).backward();
      optimizer.step();
      reference.step();
      step(batch.inputs, batch.targets);
    }
    EXPECT_LT(distance(weights(*model), weights(*alone)), 1e-12);
    EXPECT_LT(distance(weights(*stepped), weights(*alone)), 1e-12);
    EXPECT_THAT(parallel(samples(0, 0).inputs).sizes(), ElementsAre(0, 3));
  });
}

TEST(DataParallelism, FollowsTiesFreezingTwoForwardsAndGradientsOfTheInputs) {
  run_ranks(1, [](const Group&) {
    Tied model, alone;
    const DataParallel parallel(model, kThree, [] { return std::make_shared<Tied>(); });
    const auto slope_of = [](Tied& each, const auto& forward) {
      each.last->bias.set_requires_grad(false);
      const at::Tensor x = samples(7, 0).inputs.requires_grad_();
      const at::Tensor loss = forward(x).square().sum() + forward(x * 2).sum();
      loss.backward({}, /*retain_graph=*/true);
      loss.backward();
      return x.grad();
    };
    EXPECT_LT(distance(slope_of(model, parallel), slope_of(alone, Model(alone).forward)), 1e-13);
    EXPECT_LT(distance(gradients(model), gradients(alone)), 1e-12);
    EXPECT_FALSE(model.idle->weight.grad().defined() || model.last->bias.grad().defined());
  });
}

TEST(DataParallelism, KeepsTheFirstDevicesStatisticsAndFollowsTheMode) {
  run_ranks(1, [](const Group&) {
    nn::BatchNorm1d model(5), alone(5);
    const DataParallel parallel(model, kThree);
    const at::Tensor x = samples(12, 0, at::kFloat).inputs;
    for (int i = 0; i < 2; ++i) {
      parallel(x).square().sum().backward();
      alone(x.slice(0, 0, 4));
    }
    EXPECT_TRUE(flat(model->buffers()).equal(flat(alone->buffers())));
    model->eval();
    alone->eval();
    const at::NoGradGuard no_grad;
    EXPECT_LT(distance(parallel(x), alone(x)), 1e-6);
    EXPECT_FALSE(parallel(x).requires_grad());
  });
}

TEST(DataParallelism, ReplicasRunAtOnceOnLastingThreadsAndTheirErrorsReachTheCaller) {
  run_ranks(1, [](const Group&) {
    std::latch forward(3), backward(3);
    std::mutex mutex;
    std::set<std::thread::id> threads;
    const auto meet = [&](std::latch& latch) {
      if (!latch.try_wait()) latch.arrive_and_wait();
      const std::lock_guard lock(mutex);
      threads.insert(std::this_thread::get_id());
    };
    const auto build = [&] {
      return nn::Sequential(nn::Linear(5, 3), nn::Functional(std::function([&](at::Tensor x) {
                              meet(forward);
                              x.register_hook([&](const at::Tensor&) { meet(backward); });
                              return x;
                            })));
    };
    const DataParallel parallel(build(), kThree, build);
    EXPECT_THAT(error_of([&] { parallel(at::ones({6, 4})); }), HasSubstr("cannot be multiplied"));
    for (int i = 0; i < 3; ++i) parallel(at::ones({6, 5})).sum().backward();
    EXPECT_EQ(threads.size(), 3);
    EXPECT_THAT(error_of([&] { parallel(at::ones({6, 5})).sum().backward({}, true, true); }),
                HasSubstr("second derivatives"));
  });
}

}  // namespace
}  // namespace lockstep::testing
