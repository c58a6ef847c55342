// What both levels offer beside the plain step: join, synchronised batch norm, autocast and hooks.

#include "fixtures.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

// Rank 0 has 5 batches and rank 1 has 6, twice over, so that a moment lost in the first round shows.
TEST(Join, RanksWithFewerBatchesFollowTheOthersAtBothLevels) {
  for (const Path path : {Path::SharedMemory, Path::Gloo}) {
    run_ranks(2,
              [](const Group& world) {
                for (const bool whole_step : {false, true}) {
                  auto model = mlp(), alone = mlp();
                  model->register_buffer("batches", at::zeros({}));
                  optim::SGD optimizer(model->parameters(), {.lr = 0.1, .momentum = 0.9});
                  torch::optim::SGD reference(alone->parameters(),
                                              torch::optim::SGDOptions(0.1).momentum(0.9));
                  optim::LambdaLR scheduler(optimizer, optim::exponential(0.9)),
                      same(reference, optim::exponential(0.9));
                  std::optional<TrainStep> step;
                  std::optional<DistributedDataParallel> ddp;
                  whole_step ? (void)step.emplace(world, model, optimizer)
                             : (void)ddp.emplace(world, model, DDPOptions{.bucket_bytes = 100});
                  const auto update = [&] {
                    if (ddp) optimizer.step();
                    scheduler.step();
                  };
                  for (int round = 0; round < 2; ++round) {
                    for (int i = 0; i < 5 + world.rank(); ++i) {
                      const data::Batch own = share(world, samples(8, i));
                      model->buffers()[0] += 1;
                      optimizer.zero_grad();
                      step ? (void)(*step)(own.inputs, own.targets) : loss_on(model, own).backward();
                      update();
                    }
                    if (world.rank() == 1 && step) {
                      EXPECT_THROW((*step)(at::full({1, 5}, NAN, at::kDouble), at::zeros(1, at::kLong)),
                                   NonFiniteError);
                    }
                    step ? step->join(update) : ddp->join(update);

                    for (int i = 0; i < 6; ++i) {
                      const data::Batch all = samples(8, i),
                                        last = {all.inputs.slice(0, 4), all.targets.slice(0, 4)};
                      reference.zero_grad();
                      (i < 5 ? loss_on(alone, all) : loss_on(alone, last) / (whole_step ? 1 : 2)).backward();
                      reference.step();
                      same.step();
                    }
                  }
                  EXPECT_LT(distance(weights(*model), weights(*alone)), 1e-13);
                  EXPECT_EQ(model->buffers()[0].item<int>(), 12);
                }
              },
              {.path = path});
  }
}

TEST(Join, ReportsAnUpdateThatIsNotThatOfTheOthers) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp();
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    DistributedDataParallel ddp(world, model);
    if (world.rank() == 0) {
      loss_on(model, samples(4, 0)).backward();
      optimizer.step();
    }
    EXPECT_THAT(error_of([&] { ddp.join([] {}); }), HasSubstr("a parameter differs between ranks"));
  });
}

template <class Norm>
nn::Sequential normed(const Norm& norm) {
  torch::manual_seed(0);
  nn::Sequential model(nn::Linear(5, 24), nn::Unflatten(1, std::vector<int64_t>{4, 2, 3}), norm, nn::Tanh(),
                       nn::Flatten(), nn::Linear(24, 3));
  model->to(at::kDouble);
  return model;
}

TEST(SyncBatchNorms, UnequalAndEmptyBatchesGiveTheWeightsAndStatisticsOfOneProcess) {
  run_ranks(3, [](const Group& world) {
    const nn::BatchNormOptions plain(4);
    for (const auto& options : {plain, nn::BatchNormOptions(plain).affine(false).momentum(std::nullopt)}) {
      for (const bool whole_step : {false, true}) {
        auto model = normed(SyncBatchNorm(world, options)), alone = normed(nn::BatchNorm2d(options));
        optim::SGD optimizer(model->parameters(), {.lr = 0.5});
        torch::optim::SGD reference(alone->parameters(), 0.5);
        std::optional<TrainStep> step;
        std::optional<DistributedDataParallel> ddp;
        whole_step ? (void)step.emplace(world, model, optimizer)
                   : (void)ddp.emplace(world, model, DDPOptions{.bucket_bytes = 8, .overlap = true});
        for (int i = 0; i < 3; ++i) {
          const data::Batch all = samples(10, i);
          const auto own = [&](const at::Tensor& rows) {
            return rows.split({1, 0, 9})[(world.rank() + i) % 3];
          };
          if (step) {
            (*step)(own(all.inputs), own(all.targets));
          } else {
            optimizer.zero_grad();
            (at::cross_entropy_loss(model->forward(own(all.inputs)), own(all.targets), {},
                                    at::Reduction::Sum) *
             0.3)
                .backward();
            optimizer.step();
          }
          reference.zero_grad();
          loss_on(alone, all).backward();
          reference.step();
        }
        EXPECT_LT(distance(weights(*model), weights(*alone)), 1e-12);
        EXPECT_LT(distance(flat(model->buffers()), flat(alone->buffers())), 1e-12);
        const data::Dataset valid(samples(7, 9).inputs, samples(7, 9).targets);
        if (world.rank() == 0) {
          EXPECT_NEAR(evaluate({}, model, valid).loss, evaluate({}, alone, valid).loss, 1e-12);
        }
        EXPECT_THAT(error_of([&] { step ? step->join() : ddp->join([] {}); }), HasSubstr("SyncBatchNorm"));
      }
    }
  });
}

TEST(SyncBatchNorms, StayAccurateFarFromZeroAndKeepTheInputsDtype) {
  run_ranks(2, [](const Group& world) {
    const data::Batch all = {samples(64, 0, at::kFloat).inputs + 1e4, at::zeros(64)};
    nn::BatchNorm1d exact(5);
    exact->to(at::kDouble);
    SyncBatchNorm norm(world, 5);
    const at::Tensor own = share(world, all).inputs;
    EXPECT_LT(distance(norm(own), exact(all.inputs.to(at::kDouble)).chunk(2)[world.rank()]), 5e-3);
    EXPECT_EQ(norm(own.to(at::kBFloat16)).scalar_type(), at::kBFloat16);
  });
}

TEST(Precision, AutocastRunsProductsInBfloat16AndSeesEachUpdateAtBothLevels) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp(0, at::kFloat), looped = mlp(0, at::kFloat), alone = mlp(0, at::kFloat);
    optim::SGD optimizer(model->parameters(), {.lr = 0.5});
    torch::optim::SGD foreign(looped->parameters(), 0.5), reference(alone->parameters(), 0.5);
    TrainStep step(world, model, optimizer, cross_entropy, {.autocast = at::kBFloat16});
    const DistributedDataParallel ddp(world, looped);
    const data::Batch all = samples(16, 0, at::kFloat), own = share(world, all);
    for (int i = 0; i < 5; ++i) {
      step(own.inputs, own.targets);
      foreign.zero_grad();
      reference.zero_grad();
      const at::Tensor loss = (Autocast(), loss_on(looped, own));
      loss.backward();
      loss_on(alone, all).backward();
      foreign.step();
      reference.step();
    }
    EXPECT_EQ(step.outputs().scalar_type(), at::kBFloat16);
    EXPECT_EQ(model->forward(own.inputs).scalar_type(), at::kFloat);
    for (const auto& each : {model, looped}) {
      EXPECT_THAT(distance(weights(*each), weights(*alone)), AllOf(::testing::Gt(1e-5), ::testing::Lt(5e-3)));
    }
  });
}

TEST(Hooks, Bfloat16RoundsEachHostsSumOnceAtBothLevels) {
  for (const Path path : {Path::SharedMemory, Path::Mixed}) {
    run_ranks(3,
              [path](const Group& world) {
                const auto slope = [](int rank) { return samples(20, rank, at::kFloat).inputs.flatten(); };
                const at::Tensor exact = (slope(0) + slope(1) + slope(2)) / 3;
                const at::Tensor rounded =
                    ((slope(0) + slope(2)) / 3).to(at::kBFloat16) + (slope(1) / 3).to(at::kBFloat16);
                for (const bool whole_step : {false, true}) {
                  nn::Module model;
                  const at::Tensor weight = model.register_parameter("weight", at::zeros(100));
                  const auto loss = [&] { return weight.dot(slope(world.rank())); };
                  optim::SGD optimizer({weight}, {.lr = 1});
                  if (whole_step) {
                    TrainStep(world, model, optimizer, {}, {.comm_hook = bf16_between_hosts(world)})(1, loss);
                  } else {
                    const DistributedDataParallel ddp(world, model, {.comm_hook = bf16_between_hosts(world)});
                    loss().backward();
                    optimizer.step();
                  }
                  EXPECT_LT(distance(-weight, path == Path::Mixed ? rounded : exact), 1e-6);
                  EXPECT_TRUE(same_on_all_ranks(world, weight.detach()));
                }
              },
              {.path = path});
  }
}

TEST(Hooks, AUsersOwnKeepsItsStateAndClippingFollowsIt) {
  run_ranks(2, [](const Group& world) {
    auto model = mlp(), alone = mlp();
    const CommHook growing = [calls = 0](const Group& group, const at::Tensor& gradients) mutable {
      group.all_reduce(gradients.mul_(++calls), ReduceOp::Avg);
    };
    const DistributedDataParallel ddp(world, model, {.overlap = true, .comm_hook = growing});
    for (int i = 0; i < 2; ++i) {
      model->zero_grad();
      loss_on(model, share(world, samples(8, 0))).backward();
      loss_on(alone, samples(8, 0)).backward();
    }
    EXPECT_NEAR(nn::utils::clip_grad_norm_(model->parameters(), 0.1),
                nn::utils::clip_grad_norm_(alone->parameters(), 0.1), 1e-14);
    EXPECT_LT(distance(gradients(*model), gradients(*alone)), 1e-14);
  });
}

}  // namespace
}  // namespace lockstep::testing
