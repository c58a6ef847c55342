#include <sys/resource.h>

#include <fstream>
#include <random>

#include "train/fixtures.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;
namespace nn = torch::nn;
using Optimizer = std::unique_ptr<torch::optim::Optimizer>;
using MakeOptimizer = Optimizer (*)(const std::vector<at::Tensor>&);

Optimizer own_adam(const std::vector<at::Tensor>& parameters) {
  return std::make_unique<optim::Adam>(parameters, optim::AdamOptions{.lr = 0.01, .amsgrad = true});
}

Optimizer stock_adam(const std::vector<at::Tensor>& parameters) {
  return std::make_unique<torch::optim::Adam>(parameters, torch::optim::AdamOptions(0.01).amsgrad(true));
}

// With a channels-last weight, whose order in memory is not that of the file.
nn::Sequential network(int seed, bool noisy) {
  torch::manual_seed(seed);
  nn::Sequential model(nn::Unflatten(1, std::vector<int64_t>{5, 1, 1}),
                       nn::Conv2d(nn::Conv2dOptions(5, 4, 2).padding(1)), nn::Flatten(), nn::Tanh());
  if (noisy) model->extend(*nn::Sequential(nn::BatchNorm1d(16), nn::Dropout(0.5)));
  model->push_back(nn::Linear(16, 3));
  model->to(at::kDouble);
  const at::Tensor weight = model->parameters()[0];
  weight.set_data(weight.detach().contiguous(at::MemoryFormat::ChannelsLast));
  return model;
}

struct Recipe {
  int seed = 0;
  MakeOptimizer optimizer = own_adam;
  bool noisy = false;
  int64_t samples = 54;
  int accumulate = 1;
};

// Epochs of 5 steps, whose global batch is 12 at any number of ranks.
struct Training {
  Training(const Group& world, const fs::path& folder, const Recipe& recipe = {})
      : model(network(recipe.seed, recipe.noisy)),
        optimizer(recipe.optimizer(model->parameters())),
        scheduler(*optimizer, optim::cosine(20)),
        step(world, model, *optimizer, cross_entropy, {.accumulate = recipe.accumulate}),
        loader(world, {samples(recipe.samples, 0).inputs, samples(recipe.samples, 0).targets},
               {.batch_size = 12 / world.size()}),
        checkpoints(world, folder,
                    {.model = model,
                     .optimizers = {optimizer.get()},
                     .schedulers = {&scheduler},
                     .loader = loader,
                     .meters = {&meter},
                     .values = {{"steps", &steps}, {"best", &best}, {"log", &log}, {"average", average}}}) {}

  // Trains until `last` steps are done, saving at each of `saves`.
  void run(int64_t last, const std::set<int64_t>& saves = {}) {
    while (steps < last) {
      for (const auto& [inputs, targets] : loader) {
        const at::Tensor loss = step(inputs, targets);
        meter.add(loss, step.outputs(), targets);
        scheduler.step();
        average.lerp_(model->parameters().back().detach(), 0.1);
        log += {'\xff', '\0', static_cast<char>(++steps)};
        if (saves.contains(steps)) checkpoints.save(steps);
        if (steps == last) break;
      }
    }
    checkpoints.wait();
  }

  at::Tensor outcome(const Group& world) {
    const Metrics metrics = meter.total(world);
    return flat({weights(*model), average, at::tensor({metrics.loss, static_cast<double>(metrics.samples)})});
  }

  nn::Sequential model;
  Optimizer optimizer;
  optim::LambdaLR scheduler;
  TrainStep step;
  Loader loader;
  Meter meter;
  int64_t steps = 0;
  double best = -std::numeric_limits<double>::infinity();
  std::string log;
  at::Tensor average = at::zeros(3, at::kDouble);
  Checkpointer checkpoints;
};

std::string content_of(const fs::path& path) {
  return (std::stringstream() << std::ifstream(path).rdbuf()).str();
}

class Checkpoints : public ::testing::Test {
 protected:
  std::set<std::string> names() const {
    std::set<std::string> found;
    for (const auto& entry : fs::directory_iterator(folder)) found.insert(entry.path().filename());
    found.erase(".lock");
    return found;
  }

  at::Tensor unbroken(int64_t steps) const {
    Training alone({}, temporary.path / "unbroken");
    alone.run(steps);
    return alone.outcome({});
  }

  TemporaryFolder temporary;
  fs::path folder = temporary.path / "run";
};

TEST_F(Checkpoints, ResumingGivesTheBitsOfARunThatWentOnDuringItsSave) {
  const std::vector<MakeOptimizer> optimizers = {
      own_adam,
      stock_adam,
      [](const auto& all) -> Optimizer {
        return std::make_unique<optim::SGD>(all, optim::SGDOptions{0.1, 0.9, 0.5});
      },
      [](const auto& all) -> Optimizer {
        return std::make_unique<torch::optim::SGD>(all, torch::optim::SGDOptions(0.1).momentum(0.9));
      },
      [](const auto& all) -> Optimizer { return std::make_unique<torch::optim::AdamW>(all); },
      [](const auto& all) -> Optimizer {
        return std::make_unique<torch::optim::Adagrad>(all, torch::optim::AdagradOptions().lr_decay(0.1));
      },
      [](const auto& all) -> Optimizer {
        return std::make_unique<torch::optim::RMSprop>(
            all, torch::optim::RMSpropOptions().momentum(0.5).centered(true));
      }};
  run_ranks(2, [&](const Group& world) {
    for (int i = 0; i < std::ssize(optimizers); ++i) {
      const int64_t saved = 3 + i;  // in mid-epoch, and in an epoch's last step
      const fs::path own = folder / std::to_string(i);
      std::optional<Training> run(std::in_place, world, own, Recipe{0, optimizers[i], true});
      EXPECT_EQ(run->checkpoints.resume(), std::nullopt);
      run->run(12, {saved});
      const at::Tensor expected = flat({run->outcome(world), flat(run->model->buffers()), at::rand(3)});
      const std::string log = run->log;

      run.emplace(world, own, Recipe{1, optimizers[i], true});
      run->best = 0;
      EXPECT_EQ(run->checkpoints.resume(), saved);
      run->run(12);
      EXPECT_TRUE(flat({run->outcome(world), flat(run->model->buffers()), at::rand(3)}).equal(expected)) << i;
      EXPECT_EQ(run->log, log);
      EXPECT_TRUE(std::isinf(run->best));
    }
  });
}

TEST_F(Checkpoints, AdamMovesBetweenRankCountsHostsAndImplementations) {
  int64_t steps = 0;
  for (const auto& leg : {std::tuple(2, Path::SharedMemory, &own_adam),
                          {3, Path::Mixed, own_adam},
                          {1, Path::SharedMemory, stock_adam},
                          {2, Path::Gloo, own_adam}}) {
    run_ranks(std::get<0>(leg),
              [&](const Group& world) {
                // Only rank 0 needs the folder.
                Training run(world, world.rank() == 0 ? folder : temporary.path / "elsewhere",
                             {.optimizer = std::get<2>(leg)});
                EXPECT_EQ(run.checkpoints.resume().value_or(0), steps);
                const auto draws = world.all_gather_strings(c10::str(at::rand(4)));
                EXPECT_EQ(std::set(draws.begin(), draws.end()).size(), world.size());
                run.run(steps + 3, {steps + 3});
              },
              {.path = std::get<1>(leg)});
    steps += 3;
  }
  Training last({}, folder);
  last.checkpoints.resume();
  EXPECT_LT(distance(last.outcome({}), unbroken(12)), 1e-12);
  EXPECT_EQ(dynamic_cast<optim::Adam&>(*last.optimizer).state_of(last.model->parameters()[0]).step, 12);
  EXPECT_THAT(names(), ElementsAre("step-000000006", "step-000000009", "step-000000012"));
  EXPECT_FALSE(fs::exists(temporary.path / "elsewhere"));
}

TEST_F(Checkpoints, RandomStreamsSurviveWrappingAfterResuming) {
  run_ranks(2, [&](const Group& world) {
    at::Tensor expected;
    {
      const auto model = mlp();
      const DistributedDataParallel ddp(world, model);
      Checkpointer(world, folder, {.model = model}).save(1);
      expected = at::rand(4);
    }
    const auto model = mlp();
    Checkpointer(world, folder, {.model = model}).resume();
    const DistributedDataParallel ddp(world, model);
    EXPECT_TRUE(at::rand(4).equal(expected));
  });
}

TEST_F(Checkpoints, AKillDuringASaveLeavesTheLastWholeOneAndThatStepCanBeSavedAgain) {
  const nn::Linear model(2048, 2048);
  run_ranks(1,
            [&](const Group& world) {
              Checkpointer checkpoints(world, folder, {.model = model});
              checkpoints.save(1);
              checkpoints.wait();
              const rlimit limit = {1 << 20, 1 << 20}, no_core = {0, 0};
              setrlimit(RLIMIT_CORE, &no_core);
              setrlimit(RLIMIT_FSIZE, &limit);  // SIGXFSZ kills it in mid-file
              checkpoints.save(2);
            },
            {.victim = 0});
  EXPECT_THAT(names(), ElementsAre(".partial", "step-000000001"));
  Checkpointer checkpoints({}, folder, {.model = model});
  EXPECT_EQ(checkpoints.resume(), 1);
  for (const float value : {1.0F, 2.0F}) {
    model->bias.detach().fill_(value);
    checkpoints.save(2);
  }
  model->bias.detach().zero_();
  EXPECT_EQ(checkpoints.resume(), 2);
  EXPECT_EQ(model->bias[0].item<float>(), 2);
  EXPECT_THAT(names(), ElementsAre("step-000000001", "step-000000002", "step-000000002-2"));
}

TEST_F(Checkpoints, AFullDiskReachesEveryRankAndTheEarlierCheckpointStays) {
  run_ranks(3, [&](const Group& world) {
    Training run(world, folder);
    run.run(1, {1});
    rlimit before{};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit full = {3000, before.rlim_max};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &full);
    run.checkpoints.save(2);
    const std::string error = error_of([&] { run.checkpoints.save(3); });
    setrlimit(RLIMIT_FSIZE, &before);
    EXPECT_THAT(error, AllOf(HasSubstr("cannot write"), HasSubstr("File too large")));
    EXPECT_THAT(names(), ElementsAre("step-000000001"));
    run.run(4, {4});
    EXPECT_EQ(run.checkpoints.resume(), 4);
  });
}

TEST_F(Checkpoints, AnyDamageIsReportedAndKeptAndTheOneBeforeIsUsed) {
  const at::Tensor expected = unbroken(1);
  Training run({}, folder);
  run.run(1, {1});
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  size_t kept = 0;
  for (const char* file : {"manifest.json", "model.safetensors", "optimizer.safetensors", "ranks.safetensors",
                           "values.safetensors"}) {
    for (int kind = 0; kind < 4; ++kind) {
      run.run(2, {2});
      const fs::path path = folder / "step-000000002" / file;
      std::string bytes = content_of(path);
      if (kind == 0) bytes[random() % bytes.size()] ^= 1;
      if (kind == 1) bytes.resize(random() % bytes.size());
      if (kind == 2) bytes.replace(0, 8, 8, '\x7f');  // a huge header
      std::ofstream(path) << bytes;
      if (kind == 3) fs::remove(path);
      ::testing::internal::CaptureStderr();
      EXPECT_EQ(run.checkpoints.resume(), 1);
      EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("step-000000002 is damaged"));
      EXPECT_TRUE(run.outcome({}).equal(expected));
      EXPECT_EQ(names().size(), 1 + ++kept);
    }
  }
  fs::resize_file(folder / "step-000000001/model.safetensors", 9);
  EXPECT_THAT(error_of([&] { run.checkpoints.resume(); }), HasSubstr("no sound checkpoint"));
  EXPECT_TRUE(names().contains("step-000000001"));
}

TEST_F(Checkpoints, AnotherRunOrALaterFormatIsRefusedAndNothingChanges) {
  Training({}, folder).run(2, {1, 2});
  const auto refusal = [&](const Recipe& recipe) {
    Training other({}, folder, recipe);
    const at::Tensor before = weights(*other.model);
    std::string error = error_of([&] { other.checkpoints.resume(); });
    EXPECT_TRUE(weights(*other.model).equal(before));
    EXPECT_THAT(error_of([&] { other.checkpoints.save(9); }), HasSubstr("checkpoints of an earlier run"));
    return error;
  };
  EXPECT_THAT(refusal({.noisy = true}), HasSubstr("4.bias is [3] in the file, but [16] in the model"));
  EXPECT_THAT(
      refusal({.optimizer = [](const auto& all) -> Optimizer { return std::make_unique<optim::SGD>(all); }}),
      HasSubstr(R"(its optimizer is "Adam", but this run's is "SGD")"));
  EXPECT_THAT(refusal({.samples = 55}), HasSubstr("its number of samples is 54, but this run's is 55"));
  const fs::path manifest = folder / "step-000000002/manifest.json";
  std::string text = content_of(manifest);
  std::ofstream(manifest) << text.replace(text.find(R"("version": 1)"), 12, R"("version": 2)");
  EXPECT_THAT(refusal({}), HasSubstr("use a newer Lockstep"));
  EXPECT_THAT(names(), ElementsAre("step-000000001", "step-000000002"));
}

TEST_F(Checkpoints, RefuseASecondJobAndAFolderThatOnlyAnotherHostHas) {
  std::optional<Training> first(std::in_place, Group(), folder);
  first->run(1, {1});
  run_ranks(2,
            [&](const Group& world) {
              EXPECT_THAT(error_of([&] { Training(world, folder); }), HasSubstr("another job is writing"));
              EXPECT_THAT(
                  error_of([&] { Training(world, world.rank() == 0 ? temporary.path / "new" : folder); }),
                  HasSubstr("on the host of rank 1, but not on that of rank 0"));
            },
            {.path = Path::Gloo});
}

TEST_F(Checkpoints, RefuseStateThatCouldNotBeResumed) {
  run_ranks(2, [&](const Group& world) {
    Training run(world, folder, {.accumulate = 2});
    run.run(1);
    EXPECT_THAT(error_of([&] { run.checkpoints.save(1); }), HasSubstr("gradients are accumulating"));
    run.run(2, {2});
    EXPECT_THAT(error_of([&] { run.checkpoints.save(1); }), HasSubstr("cannot save step 1 after step 2"));
    EXPECT_THAT(error_of([&] { run.checkpoints.save(3 + world.rank()); }),
                HasSubstr("differs between ranks"));
    run.model->parameters()[1].detach().add_(world.rank());
    run.checkpoints.save(3);
    EXPECT_THAT(error_of([&] { run.checkpoints.wait(); }), HasSubstr("a parameter differs between ranks"));
    torch::optim::LBFGS unknown(run.model->parameters());
    EXPECT_THAT(error_of([&] { Checkpointer(world, folder / "b", {run.model, {&unknown}}); }),
                HasSubstr("RMSprop only"));
  });
  EXPECT_THAT(names(), ElementsAre("step-000000002"));
}

// The stored checkpoint is step 7 of Training on 2 ranks. Never write it anew: users have files like it.
TEST_F(Checkpoints, TheFirstVersionOfTheFormatStillResumes) {
  fs::copy(STORED_CHECKPOINTS, folder, fs::copy_options::recursive);
  Training run({}, folder, {.seed = 1});
  EXPECT_EQ(run.checkpoints.resume(), 7);
  run.run(12);
  // The first weights are drawn in float32, which processors round differently.
  EXPECT_LT(distance(run.outcome({}), unbroken(12)), 1e-6);
}

}  // namespace
}  // namespace lockstep::testing
