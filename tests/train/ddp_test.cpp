#include "fixtures.h"

namespace lockstep::testing {
namespace {

class Ddp : public ::testing::TestWithParam<bool> {
 protected:
  static DDPOptions options() { return {.bucket_bytes = 100, .overlap = GetParam()}; }
};

INSTANTIATE_TEST_SUITE_P(, Ddp, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "Overlapped" : "AtTheEnd"; });

TEST_P(Ddp, AveragesLayersThatOneRankUsesAndLeavesUnusedOnesWithoutAGradient) {
  run_ranks(2, [](const Group& world) {
    Branches model, alone;
    const DistributedDataParallel ddp(world, model, options());
    for (int i = 0; i < 2; ++i) {
      model.zero_grad();
      alone.zero_grad();
      model.run(samples(4, world.rank()).inputs, world.rank() == i).sum().backward();
      ((alone.run(samples(4, 0).inputs, i == 0).sum() + alone.run(samples(4, 1).inputs, i == 1).sum()) / 2)
          .backward();
      EXPECT_LT(distance(gradients(model), gradients(alone)), 1e-14);
      EXPECT_FALSE(model.idle->weight.grad().defined());
    }
  });
}

TEST_P(Ddp, TwoForwardsAndAGradientPenaltyGiveTheResultOfOneProcess) {
  run_ranks(2, [](const Group& world) {
    const auto backward = [](torch::nn::Sequential& model, const data::Batch& batch) {
      const at::Tensor x = batch.inputs.clone().requires_grad_();
      const at::Tensor slope = torch::autograd::grad({model->forward(x).sum()}, {x}, {}, true, true)[0];
      (loss_on(model, batch) + slope.square().sum(1).mean()).backward();
    };
    auto model = mlp(), alone = mlp();
    const DistributedDataParallel ddp(world, model, options());
    backward(model, share(world, samples(8, 0)));
    backward(alone, samples(8, 0));
    EXPECT_LT(distance(gradients(*model), gradients(*alone)), 1e-14);
  });
}

TEST_P(Ddp, NoSyncAccumulatesWithoutCommunicating) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp(), alone = mlp();
    DistributedDataParallel ddp(world, model, options());
    // Ranks take different numbers of passes, which would hang or fail if those communicated.
    for (int i = 0; i < 3 * world.rank(); ++i) {
      const auto local = ddp.no_sync();
      loss_on(model, samples(4, 2 + i)).backward();
    }
    loss_on(model, samples(4, world.rank())).backward();
    for (int i = 0; i < 5; ++i) (loss_on(alone, samples(4, i)) / 2).backward();
    EXPECT_LT(distance(gradients(*model), gradients(*alone)), 1e-14);
  });
}

TEST_P(Ddp, FollowsParametersThatAreFrozenUnfrozenOrReplaced) {
  run_ranks(2, [](const Group& world) {
    Branches model, alone;
    const auto train_only = [&](const std::string& part) {
      for (Branches* each : {&model, &alone}) {
        for (auto& item : each->named_parameters()) item->set_requires_grad(item.key().starts_with(part));
        each->zero_grad();
      }
    };
    const auto expect_average = [&] {
      model.run(share(world, samples(8, 0)).inputs, true).mean().backward();
      alone.run(samples(8, 0).inputs, true).mean().backward();
      EXPECT_LT(distance(gradients(model), gradients(alone)), 1e-14);
    };
    train_only("left");
    DistributedDataParallel ddp(world, model, options());
    expect_average();
    train_only("trunk");
    expect_average();

    for (Branches* each : {&model, &alone}) {
      torch::manual_seed(each == &model ? world.rank() : 0);
      each->left = each->replace_module("left", torch::nn::Linear(5, 2));
      each->left->to(at::kDouble);
    }
    EXPECT_THAT(error_of(expect_average), AllOf(HasSubstr("left.weight"), HasSubstr("refresh()")));
    ddp.refresh();
    train_only("");
    expect_average();
  });
}

TEST_P(Ddp, ANonFiniteGradientOnOneRankStopsTheStepOnAllAndTrainingGoesOn) {
  run_ranks(3, [](const Group& world) {
    auto model = mlp(), alone = mlp();
    const DistributedDataParallel ddp(world, model, options());
    const data::Batch own = share(world, samples(6, 0));
    EXPECT_THROW((loss_on(model, own) * (world.rank() == 1 ? NAN : 1)).backward(), NonFiniteError);
    for (const at::Tensor& parameter : model->parameters()) EXPECT_FALSE(parameter.grad().defined());
    loss_on(model, own).backward();
    loss_on(alone, samples(6, 0)).backward();
    EXPECT_LT(distance(gradients(*model), gradients(*alone)), 1e-14);
  });
}

TEST_P(Ddp, ARankThatSkipsABackwardPassIsNamed) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp();
    const DistributedDataParallel ddp(world, model, options());
    loss_on(model, samples(4, 0)).backward();
    loss_on(model, samples(4, 1));  // skipped by all, which is fine
    loss_on(model, samples(4, 2)).backward();
    if (world.rank() == 1) loss_on(model, samples(4, 3));
    EXPECT_THAT(error_of([&] { loss_on(model, samples(4, 4)).backward(); }),
                HasSubstr("rank 1 skipped a backward pass"));
  });
}

TEST_P(Ddp, ARankThatSkipsALoadersBatchIsNamedEvenWithNoForwardPass) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp();
    const DistributedDataParallel ddp(world, model, options());
    int step = -1;
    const auto train = [&] {
      for (const auto& batch : Loader(world, {samples(20, 0).inputs, samples(20, 0).targets}, {})) {
        ++step;
        if (step == 1 || (step == 3 && world.rank() == 0)) continue;  // the first by all, which is fine
        loss_on(model, batch).backward();
      }
    };
    EXPECT_THAT(error_of(train), HasSubstr("rank 0 skipped a backward pass: it is at step 4 of its loader"));
  });
}

TEST_P(Ddp, GraphsThatOneRankDropsAreNoErrorInACorrectProgram) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp();
    const DistributedDataParallel ddp(world, model, options());
    const auto evaluate_with_gradients = [&](int rank, int batches) {
      for (int i = 0; i < batches && world.rank() == rank; ++i) loss_on(model, samples(4, i));
    };
    int step = 0;
    for (const auto& batch : Loader(world, {samples(8, 0).inputs, samples(8, 0).targets}, {})) {
      evaluate_with_gradients(step++ % 2, 1);
      EXPECT_NO_THROW(loss_on(model, batch).backward());
    }
    for (const auto& [rank, batches] : {std::pair(0, 1), {0, 5}, {1, 5}}) {
      evaluate_with_gradients(rank, batches);
      EXPECT_NO_THROW(loss_on(model, samples(4, 0)).backward());
    }
  });
}

TEST_P(Ddp, AReplacedHeadIsReportedEvenIfNothingElseGetsAGradient) {
  run_ranks(2, [](const Group& world) {
    Branches model;
    DistributedDataParallel ddp(world, model, options());
    for (const at::Tensor& parameter : model.parameters()) parameter.set_requires_grad(false);
    model.left = model.replace_module("left", torch::nn::Linear(5, 2));
    model.left->to(at::kDouble);
    at::ones(1).requires_grad_().sum().backward();  // no concern of this model's
    const auto backward = [&] { model.run(samples(4, world.rank()).inputs, true).sum().backward(); };
    EXPECT_THAT(error_of(backward), AllOf(HasSubstr("left.weight"), HasSubstr("refresh()")));
    ddp.refresh();
    backward();
    EXPECT_TRUE(same_on_all_ranks(world, gradients(model)));
  });
}

TEST_P(Ddp, ARankThatRunsOutOfBatchesIsNamed) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp();
    const DistributedDataParallel ddp(world, model, options());
    loss_on(model, samples(4, 0)).backward();
    if (world.rank() == 1) return;
    EXPECT_THAT(error_of([&] { loss_on(model, samples(4, 1)).backward(); }), HasSubstr("rank 1"));
  });
}

TEST(DdpBasics, RankZeroMayEvaluateAlone) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp();
    const DistributedDataParallel ddp(world, model);
    const data::Batch all = samples(9, 0);
    if (world.rank() == 0) {
      EXPECT_NEAR(evaluate({}, model, {all.inputs, all.targets}).loss,
                  evaluate({}, mlp(), {all.inputs, all.targets}).loss, 1e-14);
    }
    loss_on(model, samples(4, world.rank())).backward();
    EXPECT_TRUE(same_on_all_ranks(world, gradients(*model)));
  });
}

TEST(DdpBasics, RefusesDifferentModelsByName) {
  run_ranks(3, [](const Group& world) {
    const torch::nn::Sequential model(torch::nn::Linear(2, 3),
                                      torch::nn::Linear(3, world.rank() == 2 ? 5 : 4));
    EXPECT_EQ(error_of([&] { DistributedDataParallel(world, model); }),
              "the model differs between ranks: rank 0 has 1.weight of float32[4, 3], rank 2 has 1.weight of "
              "float32[5, 3]");
  });
}

TEST(DdpBasics, RefusesASecondWrapperAndParametersThatShareMemory) {
  Branches model;
  {
    const DistributedDataParallel ddp({}, model);
    EXPECT_THAT(error_of([&] { DistributedDataParallel({}, model); }), HasSubstr("belongs to another"));
  }
  model.left->weight.set_data(model.right->weight);
  EXPECT_THAT(error_of([&] { DistributedDataParallel({}, model); }),
              HasSubstr("left.weight and right.weight share memory"));
}

TEST(DdpBasics, BothLevelsGoOnAfterTorchLoad) {
  run_ranks(2, [](const Group& world) {
    const auto loaded = [](torch::nn::Sequential& model) {
      std::stringstream file;
      torch::save(mlp(1), file);
      torch::load(model, file);
    };
    const data::Batch all = samples(8, 0), own = share(world, all);
    auto alone = mlp(1), hooked = mlp(), stepped = mlp();
    loss_on(alone, all).backward();

    const DistributedDataParallel ddp(world, hooked);
    loaded(hooked);
    loss_on(hooked, own).backward();
    EXPECT_LT(distance(gradients(*hooked), gradients(*alone)), 1e-12);

    optim::SGD optimizer(stepped->parameters(), {.lr = 1});
    TrainStep step(world, stepped, optimizer, cross_entropy, {.replay = true, .replay_check_every = 100});
    for (int i = 0; i < 12; ++i) step(own.inputs, own.targets);
    loaded(stepped);
    step(own.inputs, own.targets);
    EXPECT_LT(distance(weights(*stepped), weights(*alone) - gradients(*alone)), 1e-12);
  });
}

TEST(DdpBasics, ReportsAModelThatIsConvertedAfterWrapping) {
  auto model = mlp();
  {
    const DistributedDataParallel ddp({}, model);
    model->to(at::kFloat);
    EXPECT_THAT(error_of([&] { loss_on(model, samples(2, 0, at::kFloat)).backward(); }),
                HasSubstr("convert the model first"));
  }
  EXPECT_NO_THROW(loss_on(model, samples(2, 0, at::kFloat)).backward());
}

TEST(DdpBasics, OneSeedGivesEachRankItsOwnDropoutAndRankZeroThatOfOneProcess) {
  run_ranks(3, [](const Group& world) {
    mlp();
    const at::Tensor expected = at::dropout(at::ones(200), 0.5, true);
    const DistributedDataParallel ddp(world, mlp());
    const at::Tensor masks = at::empty({3, 200});
    world.all_gather(masks, at::dropout(at::ones(200), 0.5, true));
    EXPECT_TRUE(masks[0].equal(expected));
    EXPECT_FALSE(masks[0].equal(masks[1]) || masks[0].equal(masks[2]) || masks[1].equal(masks[2]));
  });
}

TEST(DdpBasics, BatchNormStatisticsAreRankZerosAfterEachPass) {
  run_ranks(2, [](const Group& world) {
    torch::nn::BatchNorm1d model(5), alone(5);
    const DistributedDataParallel ddp(world, model);
    const at::Tensor first = model(samples(4, world.rank(), at::kFloat).inputs);
    const at::Tensor second = model(samples(4, 2 + world.rank(), at::kFloat).inputs);
    first.square().sum().backward();
    second.square().sum().backward();
    for (const int seed : {0, 2}) alone(samples(4, seed, at::kFloat).inputs);
    EXPECT_TRUE(flat(model->buffers()).equal(flat(alone->buffers())));
  });
}

TEST(DdpBasics, SparseGradientsAreAveraged) {
  run_ranks(2, [](const Group& world) {
    torch::nn::Embedding model(torch::nn::EmbeddingOptions(3, 1).sparse(true));
    const DistributedDataParallel ddp(world, model);
    model(at::tensor({0, world.rank()}, at::kLong)).sum().backward();
    EXPECT_TRUE(model->weight.grad().flatten().equal(at::tensor({1.5F, 0.5F, 0.0F})));
  });
}

}  // namespace
}  // namespace lockstep::testing
