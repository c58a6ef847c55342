// Training on a GPU, against the CPU.

#include "support/simulated_gpu.h"
#include "train/fixtures.h"

namespace lockstep::testing {
namespace {

using namespace torch::nn;

Sequential network(const Group& world, at::Device device, double dropout = 0, bool synchronised = false) {
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
  torch::manual_seed(0);
  at::Generator(at::globalContext().defaultGenerator(device)).set_current_seed(0);
  Sequential model(Conv2d(Conv2dOptions(3, 8, 3).bias(false)));
  synchronised ? model->push_back(SyncBatchNorm(world, 8)) : model->push_back(BatchNorm2d(8));
  model->extend(*Sequential(GELU(), Conv2d(8, 4, 3), Dropout(dropout), Flatten(), Linear(64, 10)));
  model->to(device);
  return model;
}

data::Dataset pictures(const data::Transform& transform = {
                           .crop = data::Crop::Random, .size = 8, .padding = 2, .flip = true}) {
  const auto generator = at::detail::createCPUGenerator(1);
  const at::Tensor pixels = at::randint(256, {250, 3, 7, 9}, generator, at::kByte);
  return data::Dataset::images(pixels, at::randint(10, {250}, generator, at::kLong), {{0.4, 0.5, 0.6}, {0.3}},
                               transform);
}

at::Tensor state_of(const Sequential& model) {
  return at::cat({weights(*model), flat(model->buffers())}).cpu();
}

struct Outcome {
  at::Tensor state;
  Metrics metrics;
  ReplayStatus status;
};

Outcome train(const Group& world, at::Device device, const TrainStepOptions& options, double dropout = 0,
              bool synchronised = false) {
  Sequential model = network(world, device, dropout, synchronised);
  optim::AdamW optimizer(model->parameters(), {.lr = 1e-3, .eps = 1e-3});
  TrainStep step(world, model, optimizer, cross_entropy, options);
  const data::Dataset dataset = pictures().to(device);
  for (const auto& [inputs, targets] : Loader(world, dataset, {.batch_size = 6, .seed = 1}))
    step(inputs, targets);
  return {state_of(model), evaluate(world, model, dataset), step.replay_status()};
}

TEST(GpuData, BatchesAreTheCpusWhetherTheSetIsMovedOrStreamed) {
  run_ranks(1, [](const Group& world) {
    const data::Batch rows = samples(40, 1);
    for (const data::Dataset& dataset :
         {pictures(), pictures({.size = 4}), pictures({.resize = 12, .size = 8}).with_prefetch(),
          data::Dataset(rows.inputs, rows.targets)}) {
      const Loader expected(world, dataset, {.batch_size = 240, .seed = 1}),
          actual(world, dataset.to(gpu()), {.batch_size = 240, .seed = 1});
      const int waits = SimulatedGpu::waits;
      const data::Batch batch = *actual.begin();
      EXPECT_EQ(SimulatedGpu::waits, waits);
      EXPECT_EQ(batch.inputs.device(), gpu());
      EXPECT_LT(distance(batch.inputs.cpu(), expected.begin()->inputs), 1e-6);
      EXPECT_TRUE(batch.targets.cpu().equal(expected.begin()->targets));
    }
  });
}

TEST(GpuTraining, GivesTheCpusWeightsAndScores) {
  for (const int ranks : {1, 2}) {
    run_ranks(ranks, [](const Group& world) {
      for (const TrainStepOptions& options : std::vector<TrainStepOptions>{
               {},
               {.replay = true},
               {.accumulate = 2, .max_grad_norm = 0.5, .bucket_bytes = 256, .replay = true}}) {
        const Outcome expected = train(world, at::kCPU, options), actual = train(world, gpu(), options);
        EXPECT_LT(distance(actual.state, expected.state), 1e-4);
        EXPECT_NEAR(actual.metrics.loss, expected.metrics.loss, 1e-4);
        EXPECT_NEAR(*actual.metrics.accuracy, *expected.metrics.accuracy, 0.005);
        EXPECT_THAT(actual.status.notes, ElementsAre());
        EXPECT_EQ(actual.status.repeated > 0, options.replay);
      }
    });
  }
}

TEST(GpuTraining, SynchronisedBatchNormGivesTheCpusWeights) {
  run_ranks(2, [](const Group& world) {
    const auto run = [&](at::Device device) {
      return train(world, device, {.replay = true}, 0, /*synchronised=*/true).state;
    };
    EXPECT_LT(distance(run(gpu()), run(at::kCPU)), 1e-4);
  });
}

TEST(GpuTraining, DropoutUnderReplayDrawsWhatItDoesEagerly) {
  run_ranks(2, [](const Group& world) {
    const Outcome replayed = train(world, gpu(), {.replay = true}, 0.3);
    EXPECT_GT(replayed.status.repeated, 0);
    EXPECT_LT(distance(replayed.state, train(world, gpu(), {}, 0.3).state), 1e-4);
  });
}

TEST(GpuTraining, ASteadyStepIsOneLaunchAndOneWait) {
  if (!gpu_is_simulated()) GTEST_SKIP() << "only the simulated GPU counts them";
  run_ranks(2, [](const Group& world) {
    Sequential model = network(world, gpu());
    optim::SGD optimizer(model->parameters(), {.momentum = 0.9});
    TrainStep step(world, model, optimizer, cross_entropy, {.replay = true});
    Meter meter;
    std::vector<data::Batch> kept;  // so that each batch has another address
    for (const data::Batch& batch :
         Loader(world, pictures().to(gpu()), {.batch_size = 6, .drop_last = true})) {
      if (kept.size() == 10) SimulatedGpu::waits = SimulatedGpu::launches = 0;
      const at::Tensor loss = step(batch.inputs, batch.targets);
      meter.add(loss, step.outputs(), kept.emplace_back(batch).targets);
    }
    EXPECT_EQ(SimulatedGpu::captures, 1);
    EXPECT_EQ(SimulatedGpu::launches, 10);
    EXPECT_EQ(SimulatedGpu::waits, 10);
    EXPECT_EQ(meter.total(world).samples, 240);
  });
}

TEST(GpuTraining, ALossThatIsNotFiniteOnOneRankChangesNoWeight) {
  run_ranks(2, [](const Group& world) {
    Sequential model = network(world, gpu());
    optim::SGD optimizer(model->parameters());
    TrainStep step(world, model, optimizer, cross_entropy, {.replay = true});
    const auto [inputs, targets] = pictures().to(gpu()).batch({0, 1, 2});
    for (int i = 0; i < 4; ++i) step(inputs, targets);
    const at::Tensor before = weights(*model).cpu();
    EXPECT_THAT(error_of([&] { step(inputs / (1 - world.rank()), targets); }),
                HasSubstr("the loss on rank 1"));
    EXPECT_TRUE(weights(*model).cpu().equal(before));
    step(inputs, targets);
    EXPECT_TRUE(state_of(model).isfinite().all().item<bool>());
  });
}

TEST(GpuTraining, RunningOutOfMemoryOnOneRankIsAnErrorOnAll) {
  run_ranks(2, [](const Group& world) {
    Sequential model = network(world, gpu());
    optim::SGD optimizer(model->parameters());
    TrainStep step(world, model, optimizer);
    const auto too_much = [&] {
      return at::zeros({int64_t{world.rank()} << 40}, gpu()).sum() + model->parameters()[0].sum();
    };
    EXPECT_THAT(error_of([&] { step(1, too_much); }), AllOf(HasSubstr("rank 1"), HasSubstr("out of memory")));
  });
}

TEST(GpuTraining, ShardsAndPipelinesGiveTheCpusWeights) {
  run_ranks(2, [](const Group& world) {
    for (const int stages : {1, 2}) {
      const auto run = [&](at::Device device) {
        Sequential net = mlp(0, at::kFloat);
        net->to(device);
        const Mesh mesh(world, {.stages = stages, .shards = 2 / stages});
        const Model model = stages == 1 ? Model(FullyShardedDataParallel(mesh, net))
                                        : Model(Pipeline(mesh, net, {.split = {2, 1}, .micro_batches = 2}));
        optim::Adam optimizer(net->parameters(), {.lr = 0.01});
        TrainStep step(world, model, optimizer, cross_entropy, {.replay = true});
        const auto [inputs, targets] = samples(40, 1, at::kFloat);
        const data::Dataset dataset = data::Dataset(inputs, targets).to(device);
        for (const data::Batch& batch : Loader(mesh, dataset, {.batch_size = 4, .seed = 1}))
          step(batch.inputs, batch.targets);
        return evaluate(world, model, dataset).loss;
      };
      EXPECT_NEAR(run(gpu()), run(at::kCPU), 1e-5);
    }
  });
}

TEST(GpuTraining, DataParallelOverTheCpuAndAGpuGivesTheGradientsOfOneDevice) {
  run_ranks(1, [](const Group&) {
    Sequential model = mlp(), alone = mlp();
    const auto [inputs, targets] = samples(9, 1);
    lockstep::cross_entropy(DataParallel(model, {at::kCPU, gpu()})(inputs), targets).backward();
    lockstep::cross_entropy(alone->forward(inputs), targets).backward();
    EXPECT_LT(distance(gradients(*model), gradients(*alone)), 1e-12);
  });
}

TEST(GpuTraining, AResumedRunHasTheWeightsOfAnUnbrokenOne) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Group& world) {
    const auto run = [&](bool resumes) {
      Sequential model = network(world, gpu(), 0.3);
      optim::AdamW optimizer(model->parameters());
      TrainStep step(world, model, optimizer, cross_entropy, {.replay = true});
      Loader loader(world, pictures().to(gpu()), {.batch_size = 10, .seed = 1});
      Checkpointer checkpoints(world, folder.path,
                               {.model = model, .optimizers = {&optimizer}, .loader = loader});
      int64_t steps = resumes ? checkpoints.resume().value() : 0;
      for (const auto& [inputs, targets] : loader) {
        step(inputs, targets);
        if (++steps == 5) checkpoints.save(steps);
      }
      checkpoints.wait();
      return state_of(model);
    };
    const at::Tensor unbroken = run(false);
    EXPECT_TRUE(run(true).equal(unbroken));
  });
}

TEST(LossScaling, SkipsTheStepsThatOverflowAndThenGivesTheGradientOfFloat32) {
  run_ranks(2, [](const Group& world) {
    const at::Device device = gpu_is_simulated() ? at::kCPU : gpu();
    const auto [inputs, targets] = share(world, samples(16, 1, at::kFloat));
    const auto first_change = [&](std::optional<at::ScalarType> dtype) {
      Sequential model = mlp(0, at::kFloat);
      model->to(device);
      optim::SGD optimizer(model->parameters(), {.lr = 1});
      TrainStep step(world, model, optimizer, cross_entropy, {.autocast = dtype, .replay = true});
      const at::Tensor before = weights(*model);
      int steps = 0;
      for (; steps < 20 && weights(*model).equal(before); ++steps)
        step(inputs.to(device), targets.to(device));
      EXPECT_EQ(steps > 1, dtype.has_value());
      return weights(*model) - before;
    };
    EXPECT_LT(distance(first_change(at::kHalf), first_change(std::nullopt)), 2e-3);
  });
}

TEST(GpuTraining, DistributedDataParallelGivesTheCpusWeights) {
  run_ranks(2, [](const Group& world) {
    const auto run = [&](at::Device device) {
      Sequential model = network(world, device);
      const DistributedDataParallel ddp(world, model, {.bucket_bytes = 256});
      optim::SGD optimizer(model->parameters(), {.lr = 0.01, .momentum = 0.9});
      for (const auto& [inputs, targets] :
           Loader(world, pictures().to(device), {.batch_size = 25, .seed = 1})) {
        optimizer.zero_grad();
        lockstep::cross_entropy(model->forward(inputs), targets).backward();
        optimizer.step();
      }
      return state_of(model);
    };
    EXPECT_LT(distance(run(gpu()), run(at::kCPU)), 1e-4);
  });
}

}  // namespace
}  // namespace lockstep::testing
