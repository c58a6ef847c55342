#include "fixtures.h"

namespace lockstep::testing {
namespace {

class Step : public ::testing::TestWithParam<Path> {
 protected:
  static void on_ranks(int size, const std::function<void(const Group&)>& body) {
    run_ranks(size, body, {.path = GetParam()});
  }
};

INSTANTIATE_TEST_SUITE_P(, Step, ::testing::Values(Path::SharedMemory, Path::Gloo),
                         ::testing::PrintToStringParamName());

void reference_step(torch::nn::Sequential& model, torch::optim::Optimizer& optimizer,
                    const data::Batch& batch) {
  optimizer.zero_grad();
  loss_on(model, batch).backward();
  optimizer.step();
}

TEST_P(Step, UnequalAndEmptyBatchesGiveTheMeanOverAllSamples) {
  on_ranks(3, [](const Group& world) {
    auto model = mlp(), alone = mlp();
    optim::SGD optimizer(model->parameters(), {.lr = 0.5});
    torch::optim::SGD reference(alone->parameters(), 0.5);
    TrainStep step(world, model, optimizer);
    const data::Batch all = samples(10, 0);
    const std::vector<int64_t> counts = {1, 0, 9};
    const at::Tensor loss =
        step(all.inputs.split(counts)[world.rank()], all.targets.split(counts)[world.rank()]);
    EXPECT_EQ(loss.item<double>() == 0, world.rank() == 1);
    step(all.inputs.slice(0, 0, 0), all.targets.slice(0, 0, 0));  // no samples at all, and so no update
    reference_step(alone, reference, all);
    EXPECT_LT(distance(weights(*model), weights(*alone)), 1e-14);
  });
}

TEST_P(Step, AccumulatesAndClipsLikeOneProcess) {
  on_ranks(2, [](const Group& world) {
    for (const bool fused : {true, false}) {
      auto model = mlp(), alone = mlp();
      optim::SGD ours(model->parameters(), {.lr = 0.5});
      torch::optim::SGD foreign(model->parameters(), 0.5), reference(alone->parameters(), 0.5);
      TrainStep step(world, model, fused ? static_cast<torch::optim::Optimizer&>(ours) : foreign,
                     cross_entropy, {.accumulate = 4, .max_grad_norm = 0.1, .bucket_bytes = 400});
      for (const int parts : {4, 3}) {
        const data::Batch all = samples(23, parts), own = share(world, all);
        for (int i = 0; i < parts; ++i)
          step(own.inputs.tensor_split(parts)[i], own.targets.tensor_split(parts)[i]);
        step.flush();
        reference.zero_grad();
        loss_on(alone, all).backward();
        const double norm = torch::nn::utils::clip_grad_norm_(alone->parameters(), 0.1);
        reference.step();
        ASSERT_GT(norm, 0.1);
        EXPECT_NEAR(step.grad_norm().value(), norm, 1e-14);
        EXPECT_LT(distance(weights(*model), weights(*alone)), 1e-14);
      }
    }
  });
}

TEST_P(Step, AParameterThatNoRankUsesIsNotDecayed) {
  on_ranks(2, [](const Group& world) {
    Branches model, alone;
    optim::AdamW optimizer(model.parameters(), {.lr = 0.1, .weight_decay = 0.5});
    torch::optim::AdamW reference(alone.parameters(), torch::optim::AdamWOptions(0.1).weight_decay(0.5));
    TrainStep step(world, model, optimizer);
    for (int i = 0; i < 3; ++i) {
      const auto loss_of = [&](Branches& net, int rank) {
        return net.run(samples(4, rank).inputs, rank < i).square().mean();
      };
      step(4, [&] { return loss_of(model, world.rank()); });
      reference.zero_grad();
      ((loss_of(alone, 0) + loss_of(alone, 1)) / 2).backward();
      reference.step();
    }
    EXPECT_LT(distance(weights(model), weights(alone)), 1e-12);
    EXPECT_TRUE(model.idle->weight.equal(Branches().idle->weight));
  });
}

TEST_P(Step, NonFiniteValuesOnOneRankPoisonNothing) {
  on_ranks(2, [](const Group& world) {
    torch::nn::Sequential model(torch::nn::BatchNorm1d(5), torch::nn::Linear(5, 3));
    optim::Adam optimizer(model->parameters());
    TrainStep step(world, model, optimizer);
    const at::Tensor before = weights(*model);
    const data::Batch batch = samples(4, 0, at::kFloat);
    EXPECT_THAT(error_of([&] { step(batch.inputs * (world.rank() == 0 ? NAN : 1), batch.targets); }),
                HasSubstr("the loss on rank 0 is not finite"));
    EXPECT_TRUE(model->buffers()[0].isfinite().all().item<bool>());
    const auto finite_with_infinite_slope = [&] {
      return (model->parameters()[1] + world.rank()).sqrt().sum();
    };
    EXPECT_THAT(error_of([&] { step(1, finite_with_infinite_slope); }),
                HasSubstr("the gradient of 0.bias is not finite"));
    EXPECT_TRUE(weights(*model).equal(before));
    step(batch.inputs, batch.targets);
    EXPECT_NEAR(distance(weights(*model), before), 1e-3, 1e-6);  // Adam's first step
    EXPECT_TRUE(same_on_all_ranks(world, flat(model->buffers())));
  });
}

TEST_P(Step, FollowsUnfreezingNewGroupsAndEditsOfTheWeights) {
  on_ranks(3, [](const Group& world) {
    auto model = mlp(), alone = mlp();
    for (auto* each : {&model, &alone}) (*each)->parameters()[0].set_requires_grad(false);
    optim::Adam optimizer(model[2]->parameters(), {.lr = 0.01});
    torch::optim::Adam reference(alone[2]->parameters(), 0.01);
    TrainStep step(world, model, optimizer);
    const auto step_both = [&](int seed) {
      const data::Batch own = share(world, samples(7, seed));
      step(own.inputs, own.targets);
      alone->zero_grad();
      reference_step(alone, reference, samples(7, seed));
      EXPECT_LT(distance(weights(*model), weights(*alone)), 1e-12);
    };
    step_both(0);
    for (auto* each : {&model, &alone}) (*each)->parameters()[0].set_requires_grad(true);
    optimizer.add_param_group(model[0]->parameters(), {.lr = 0.1});
    reference.add_param_group({alone[0]->parameters(), std::make_unique<torch::optim::AdamOptions>(0.1)});
    step_both(1);
    for (auto* each : {&model, &alone}) {
      (*each)->parameters()[0].detach().mul_(0.5);
      (*each)->parameters()[2].set_data(at::full({3, 37}, 0.1, at::kDouble));
    }
    step_both(2);
  });
}

TEST_P(Step, StateIsShardedAndCanBeGatheredAndShardedAgain) {
  on_ranks(3, [](const Group& world) {
    auto model = mlp(), alone = mlp();
    optim::Adam optimizer(model->parameters(), {.lr = 0.01});
    torch::optim::Adam reference(alone->parameters(), 0.01);
    for (const size_t bucket_bytes : {100, 10'000}) {
      const data::Batch own = share(world, samples(7, 0));
      TrainStep(world, model, optimizer, cross_entropy, {.bucket_bytes = bucket_bytes})(own.inputs,
                                                                                        own.targets);
      reference_step(alone, reference, samples(7, 0));
    }
    std::stringstream archive;
    EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("gather_state()"));
    EXPECT_THAT(error_of([&] { torch::save(optimizer, archive); }), HasSubstr("gather_state()"));
    optimizer.gather_state();
    torch::save(optimizer, archive);
    optim::Adam resumed(model->parameters());
    torch::load(resumed, archive);
    reference_step(model, resumed, samples(7, 1));
    reference_step(alone, reference, samples(7, 1));
    EXPECT_LT(distance(weights(*model), weights(*alone)), 1e-12);
  });
}

TEST(StepAlone, RanksForkedLaterGetTheirOwnWeights) {
  auto model = mlp();
  optim::SGD optimizer(model->parameters());
  const TrainStep step({}, model, optimizer);
  run_ranks(1, [&](const Group&) { model->parameters()[0].detach().zero_(); });
  EXPECT_TRUE(weights(*model).equal(weights(*mlp())));
}

TEST(StepErrors, RefusesLearningRatesThatDifferBetweenRanks) {
  run_ranks(3, [](const Group& world) {
    auto model = mlp();
    optim::SGD optimizer(model->parameters(), {.lr = world.rank() == 0 ? 0.1 : 0.2});
    TrainStep step(world, model, optimizer);
    EXPECT_THAT(error_of([&] { step(samples(2, 0).inputs, samples(2, 0).targets); }),
                HasSubstr("differ between ranks"));
    EXPECT_TRUE(weights(*model).equal(weights(*mlp())));
  });
}

TEST(StepErrors, ReportsAReplacedParameterThatTheOptimizerLacks) {
  Branches model;
  optim::SGD optimizer(model.parameters());
  TrainStep step({}, model, optimizer);
  model.replace_module("left", torch::nn::Linear(5, 3));
  EXPECT_THAT(error_of([&] { step(0, nullptr); }), HasSubstr("shape [3, 5] that is not in the model"));
}

TEST(Evaluate, CountsEachSampleOnceEvenWithEmptyRanks) {
  run_ranks(3, [](const Group& world) {
    auto model = mlp();
    model->push_back(torch::nn::Dropout(0.9));
    model[0]->eval();
    for (const int64_t count : {1, 5, 20}) {
      const data::Batch all = samples(count, 1);
      const Metrics metrics = evaluate(world, model, {all.inputs, all.targets}, cross_entropy,
                                       {.batch_size = 2, .replay = count == 5});
      auto plain = mlp();
      EXPECT_EQ(metrics.samples, count);
      EXPECT_NEAR(metrics.loss, loss_on(plain, all).item<double>(), 1e-14);
      EXPECT_EQ(metrics.accuracy,
                plain->forward(all.inputs).argmax(1).eq(all.targets).sum().item<double>() / count);
    }
    EXPECT_FALSE(model[0]->is_training());
    EXPECT_TRUE(model[3]->is_training());
  });
}

TEST(Evaluate, AgreesOnBuffersAndReportsWeightsThatHaveDrifted) {
  run_ranks(2, [](const Group& world) {
    torch::nn::BatchNorm1d model(5);
    const data::Batch all = samples(6, 0, at::kFloat);
    const data::Dataset dataset(all.inputs, all.targets);
    model(all.inputs * (1 + 9 * world.rank()));
    const double together = evaluate(world, model, dataset).loss;
    EXPECT_NEAR(evaluate({}, model, dataset).loss, together, 1e-6);
    model->bias.detach()[3] += world.rank();
    EXPECT_THAT(error_of([&] { evaluate(world, model, dataset); }),
                HasSubstr("rank 1 has bias with checksum"));
  });
}

}  // namespace
}  // namespace lockstep::testing
