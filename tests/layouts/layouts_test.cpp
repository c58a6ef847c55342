#include <random>

#include "layouts/fixtures.h"

namespace lockstep::testing {
namespace {

const std::vector<Case> kLayouts = {
    {"Unsharded", 2, {}, {}, Path::SharedMemory, {.shard_optimizer = false}},
    {"Recomputed", 2, {}, {}, Path::SharedMemory, {.replay = true}, false, true},
    {"Full2", 2, {1, 2}},
    {"Full3Spread", 3, {1, 3}, {}, Path::SharedMemory, {}, false, false, true},
    {"Full4Replayed", 4, {1, 4}, {}, Path::SharedMemory, {.replay = true}},
    {"Full3OnTwoHosts", 3, {1, 3}, {}, Path::Mixed, {.replay = true}},
    {"Full2RecomputedStockOptimizer", 2, {1, 2}, {}, Path::Gloo, {}, true, true},
    {"Full2MicroBatches", 2, {1, 2}, {.micro_batches = 2}},
    {"Hybrid", 4, {1, 2}},
    {"HybridOnTwoHosts", 4, {1, 2}, {}, Path::Mixed, {.shard_optimizer = false}},
    {"Stages2OneMicroBatch", 2, {2, 1}},
    {"Stages2Replayed", 2, {2, 1}, {.micro_batches = 3}, Path::SharedMemory, {.replay = true}},
    {"Stages3GPipeSpread",
     3,
     {3, 1},
     {.micro_batches = 3, .schedule = gpipe},
     Path::Mixed,
     {},
     true,
     false,
     true},
    {"Stages4", 4, {4, 1}, {.micro_batches = 5}},
    {"Stages2Replicas2", 4, {2, 1}, {.micro_batches = 3}},
    {"Stages2Shards2", 4, {2, 2}, {.micro_batches = 3}, Path::SharedMemory, {.replay = true}},
    {"Stages2Shards2OnTwoHosts", 4, {2, 2}, {.micro_batches = 2}, Path::Mixed, {}, false, true}};

class Layouts : public ::testing::TestWithParam<Case> {
 protected:
  static void on_ranks(const std::function<void(const Group&)>& body) {
    run_ranks(GetParam().ranks, body, {.path = GetParam().path});
  }
};

INSTANTIATE_TEST_SUITE_P(All, Layouts, ::testing::ValuesIn(kLayouts), ::testing::PrintToStringParamName());

TEST_P(Layouts, GiveTheLossesNormsWeightsAndScoresOfOneProcess) {
  on_ranks([](const Group& world) {
    for (const Problem& problem : {gpt(), odd()}) {
      Reference one(problem);
      Rank rank(world, GetParam(), problem.build(world.rank()));  // rank 0's weights win
      for (int step = 0; step < 5; ++step) {
        EXPECT_NEAR(rank.train(problem.batch(step)), one.step(problem.batch(step)), 1e-10);
        EXPECT_NEAR(*rank.step.grad_norm(), one.norm, 1e-10);
      }
      EXPECT_LT(distance(values_of(world, rank.model), values_of(one.model)), 1e-10);

      const auto [inputs, targets] = problem.batch(3);  // the last step leaves most ranks nothing
      const Metrics metrics =
          evaluate(world, rank.model, {inputs, targets}, cross_entropy, {.batch_size = 2});
      const at::Tensor logits = one.model.forward(inputs);
      EXPECT_EQ(metrics.samples, 5);
      EXPECT_NEAR(metrics.loss, nn::functional::cross_entropy(logits, targets).item<double>(), 1e-10);
      EXPECT_NEAR(*metrics.accuracy, logits.argmax(1).eq(targets).to(at::kDouble).mean().item<double>(),
                  1e-10);
    }
  });
}

TEST_P(Layouts, AccumulateRefuseWhatIsNotFiniteAndFollowUnfreezing) {
  on_ranks([](const Group& world) {
    const Problem problem = odd();
    Reference one(problem);
    Case layout = GetParam();
    layout.options.accumulate = 2;
    Rank rank(world, layout, problem.build(0));
    const auto update = [&](int step) {
      const data::Batch first = problem.batch(step), second = problem.batch(step + 1);
      one.step(data::Batch{at::cat({first.inputs, second.inputs}), at::cat({first.targets, second.targets})});
      rank.train(first);
      evaluate(world, rank.model, {first.inputs, first.targets});
      rank.train(second);
    };
    update(0);
    data::Batch bad = problem.batch(1);
    bad.inputs[-1].fill_(NAN);
    rank.train(bad);
    EXPECT_THROW(rank.train(problem.batch(0)), NonFiniteError);
    update(2);
    for (const Model& model : {one.model, rank.model}) {
      model.parameters()[0].second.set_requires_grad(false);
      model.parameters()[5].second.set_requires_grad(true);
    }
    update(1);
    EXPECT_LT(distance(values_of(world, rank.model), values_of(one.model)), 1e-10);
  });
}

TEST(Checkpoints, MoveThroughEveryLayout) {
  for (const Problem& problem : {gpt(), odd()}) {
    const TemporaryFolder folder;
    Reference one(problem);
    int step = 0;
    for (Case layout : kLayouts) {
      SCOPED_TRACE(layout.name);
      layout.options.replay = false;
      one.step(problem.batch(step));
      run_ranks(layout.ranks,
                [&](const Group& world) {
                  Rank rank(world, layout, problem.build(step));
                  Checkpointer checkpoints(world, folder.path, {rank.model, {rank.optimizer.get()}},
                                           {.background = step % 2 == 0});
                  EXPECT_EQ(checkpoints.resume().value_or(0), step);
                  rank.train(problem.batch(step));
                  checkpoints.save(step + 1);
                  EXPECT_LT(distance(values_of(world, rank.model), values_of(one.model)), 1e-9);
                  rank.train(problem.batch(0));  // which the checkpoint must not hold
                  checkpoints.wait();
                },
                {.path = layout.path});
      ++step;
    }
  }
}

TEST(Checkpoints, ResumingInOneLayoutGivesTheBitsOfAnUnbrokenRun) {
  const auto noisy = [](int seed) {
    nn::Sequential model = mlp(seed);
    model->extend(*nn::Sequential(nn::BatchNorm1d(3), nn::Dropout(0.3), nn::Linear(3, 3)));
    model->to(at::kDouble);
    return model;
  };
  const TemporaryFolder folder;
  run_ranks(4, [&](const Group& world) {
    std::vector<at::Tensor> results;
    for (const int seed : {0, 1}) {
      Rank rank(world, {.shape = {2, 2}, .pipeline = {.micro_batches = 2}}, noisy(seed));
      Checkpointer checkpoints(world, folder.path, {rank.model, {rank.optimizer.get()}});
      for (int64_t step = checkpoints.resume().value_or(0); step < 4; ++step) {
        rank.train(samples(16, step));
        if (step == 1) checkpoints.save(2);
      }
      results.push_back(values_of(world, rank.model));
    }
    EXPECT_TRUE(results[0].equal(results[1]));
  });
}

TEST(Autocasting, GivesShardsAndStagesTheResultsOfOneRank) {
  const Problem problem = gpt(at::kFloat);
  const auto train = [&](const Group& world, const Case& layout) {
    Rank rank(world, layout, problem.build(0));
    const double first = rank.train(problem.batch(0));
    return at::tensor({first, *rank.step.grad_norm(), rank.train(problem.batch(0))});
  };
  const at::Tensor expected = train({}, {.options = {.autocast = at::kBFloat16}});
  ASSERT_GT(distance(expected, train({}, {})), 1e-4);
  run_ranks(2, [&](const Group& world) {
    for (const bool replay : {false, true}) {
      for (const MeshShape shape : {MeshShape{1, 2}, {2, 1}}) {
        const at::Tensor found =
            train(world, {.shape = shape, .options = {.autocast = at::kBFloat16, .replay = replay}});
        EXPECT_LT(distance(found / expected, at::ones(3)), 0.01);
      }
    }
  });
}

TEST(Recomputing, DrawsTheSameMasksAndCountsABatchOnce) {
  const auto pass = [](bool recompute, bool replay) {
    nn::Sequential block(nn::Linear(5, 9), nn::BatchNorm1d(9), nn::Dropout(0.5));
    torch::manual_seed(0);
    for (const at::Tensor& parameter : block->parameters()) parameter.detach().normal_();
    nn::Sequential model(Unit(block, UnitOptions{recompute}), nn::Dropout(0.5));
    optim::SGD optimizer(model->parameters(), {.lr = 1});
    const data::Batch batch = samples(6, 0, at::kFloat);
    TrainStep(Group(), model, optimizer, cross_entropy, {.replay = replay})(batch.inputs, batch.targets);
    return flat({values_of(model), at::rand(3)});
  };
  for (const bool replay : {false, true}) EXPECT_LT(distance(pass(true, replay), pass(false, replay)), 1e-5);
}

TEST(Recomputing, RefusesAParameterThatThePartDoesNotName) {
  nn::Linear named(5, 5), stranger(5, 3);
  const Part part = recomputed(Part([&](const at::Tensor& x) { return stranger(named(x)); }, {named}));
  EXPECT_THAT(error_of([&] { part.forward(at::ones({2, 5})).sum().backward(); }),
              HasSubstr("that it does not name"));
}

TEST(ModelParallelism, WorksUnderDistributedDataParallel) {
  run_ranks(2, [](const Group& world) {
    const at::Device other = torch::cuda::is_available() ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU);
    nn::Sequential one = mlp(), own = mlp();
    const Model model = model_parallel(own, {at::kCPU, other, other});
    const DistributedDataParallel ddp(world, model);
    const data::Batch all = samples(8, 0), batch = share(world, all);
    loss_on(one, all).backward();
    cross_entropy(model.forward(batch.inputs), batch.targets).backward();
    EXPECT_EQ(own->parameters()[2].device(), other);
    for (size_t i = 0; i < 4; ++i)
      EXPECT_LT(distance(own->parameters()[i].grad().cpu(), one->parameters()[i].grad()), 1e-12);
  });
}

TEST(ModelParallelism, MovesActivationsToEachPartsDeviceAndRefusesATieBetweenDevices) {
  std::vector<at::Device> seen;
  const Part note(
      [&](const at::Tensor& x) {
        seen.push_back(x.device());
        return at::zeros(x.sizes());
      },
      {});
  Model model = nn::Sequential();
  model.parts = [&] { return std::vector(3, note); };
  model_parallel(model, {at::kCPU, at::kMeta, at::kCPU}).forward(at::ones(2));
  EXPECT_THAT(seen, ElementsAre(at::kCPU, at::kMeta, at::kCPU));
  EXPECT_THAT(error_of([&] { model_parallel(model, {at::kCPU}); }),
              HasSubstr("3 parts, but there are 1 devices"));
  std::vector<at::Device> devices(4, at::kCPU);
  devices.emplace_back(at::kMeta);
  EXPECT_THAT(error_of([&] { model_parallel(gpt().build(0), devices); }),
              HasSubstr("part 4 on meta shares a tensor"));
}

TEST(Measuring, CountsProductsAndWhatBackwardNeedsAndChangesNothing) {
  const nn::Sequential model(nn::Linear(400, 300), nn::BatchNorm1d(300), nn::Dropout(), nn::Linear(300, 2));
  torch::manual_seed(0);
  const at::Tensor expected = flat({values_of(model), at::rand(3)});
  torch::manual_seed(0);
  const std::vector<PartCost> costs = measure(model, at::ones({500, 400}));
  EXPECT_TRUE(flat({values_of(model), at::rand(3)}).equal(expected));
  EXPECT_NEAR(costs[0].work / (500 * 400 * 300), 1.1, 0.1);
  EXPECT_EQ(costs[0].kept_bytes, 500 * 300 * 4);
  EXPECT_EQ(costs[3].output_bytes, 500 * 2 * 4);
  drop_weights(model);
  EXPECT_EQ(measure(model, at::ones({500, 400}))[0].work, costs[0].work);
}

TEST(Balancing, FindsTheBestOfAllSplitsInThree) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<PartCost> costs(3 + random() % 8);
    std::vector<double> sums = {0};
    for (PartCost& cost : costs) sums.push_back(sums.back() + (cost.work = random() % 100));
    const auto busiest = [&](size_t a, size_t b) {
      return std::max({sums[a], sums[b] - sums[a], sums.back() - sums[b]});
    };
    double best = INFINITY;
    for (size_t a = 1; a < costs.size(); ++a) {
      for (size_t b = a + 1; b < costs.size(); ++b) best = std::min(best, busiest(a, b));
    }
    const std::vector<int> split = balance(costs, 3);
    EXPECT_GE(std::ranges::min(split), 1);
    EXPECT_EQ(split[0] + split[1] + split[2], costs.size());
    EXPECT_EQ(busiest(split[0], split[0] + split[1]), best);
  }
}

}  // namespace
}  // namespace lockstep::testing
