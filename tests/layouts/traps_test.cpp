#include <ATen/autocast_mode.h>

#include "layouts/fixtures.h"

namespace lockstep::testing {
namespace {

class Sharding : public ::testing::TestWithParam<Path> {
 protected:
  static void on_ranks(int size, const std::function<void(const Group&)>& body) {
    run_ranks(size, body, {.path = GetParam()});
  }
};

INSTANTIATE_TEST_SUITE_P(All, Sharding, ::testing::Values(Path::SharedMemory, Path::Gloo),
                         ::testing::PrintToStringParamName());

// Units in any order, nested and repeated. The last two share a weight.
struct Experts : nn::Module {
  static nn::Linear linear(int64_t in, int64_t out) {
    nn::Linear layer(in, out);
    layer->to(at::kDouble);
    return layer;
  }
  static Unit tied_to(const nn::Linear& other) {
    const auto owner = std::make_shared<nn::Module>();
    owner->register_parameter("weight", other->weight);
    return Unit(owner);
  }

  at::Tensor run(at::Tensor x, int route) {
    x = x * scale;
    if (route % 2 == 0) x = left(x).relu_();  // in place, and so past the unit's own last operation
    if (route > 0) x = right(right(x.unsqueeze(1)).tanh_()).squeeze(1);
    at::Tensor aside;
    x = first->run([&] {
      aside = shared(x).square().mean(1, true);
      return x;
    });
    return (second->run([&] { return at::linear(x, shared->weight); }) + aside).narrow(1, 0, 3);
  }

  at::Tensor scale = (torch::manual_seed(0), register_parameter("scale", at::randn(5, at::kDouble)));
  Unit left = register_module("left", Unit(nn::Sequential(linear(5, 3001), Unit(linear(3001, 5)))));
  Unit right = register_module("right", Unit(linear(5, 5)));
  Unit idle = register_module("idle", Unit(linear(5, 5)));
  nn::Linear shared = linear(5, 5);
  Unit first = register_module("first", Unit(shared));
  Unit second = register_module("second", tied_to(shared));
};

TEST_P(Sharding, RanksThatRunDifferentUnitsGetTheResultOfOneProcess) {
  on_ranks(3, [](const Group& world) {
    Experts alone, own;
    // LibTorch's optimizers would step a tied parameter twice.
    Model once = alone;
    once.parameters = [all = once.parameters()] { return NamedTensors(all.begin(), all.end() - 1); };
    Reference one(once);
    const FullyShardedDataParallel model(world, own);
    optim::AdamW optimizer(own.parameters(), {.lr = kRate, .eps = kEpsilon});
    TrainStep step(world, model, optimizer, {}, {.max_grad_norm = kMostNorm});
    for (int turn = 0; turn < 6; ++turn) {
      const auto loss = [&](Experts& experts, int rank) {
        const data::Batch batch = samples(4, 10 * turn + rank);
        return cross_entropy(experts.run(batch.inputs, (rank * turn + turn / 2) % 3), batch.targets);
      };
      one.step([&] { return (loss(alone, 0) + loss(alone, 1) + loss(alone, 2)) / 3; });
      step(4, [&] { return loss(own, world.rank()); });
    }
    EXPECT_LT(distance(values_of(world, model), values_of(alone)), 1e-10);
    EXPECT_THAT(own.named_parameters().keys(), ::testing::Contains("left.1.weight"));

    const at::Tensor inputs = samples(2, 0).inputs;
    model.run(
        [&] { EXPECT_LT(distance(own.run(inputs, world.rank()), alone.run(inputs, world.rank())), 1e-10); });
    const Part around = recomputed(Part(own.right));
    EXPECT_THAT(error_of([&] { model.run([&] { around.forward(inputs); }); }),
                HasSubstr("cannot contain a Unit"));
    EXPECT_THAT(error_of([&] { own.left(inputs); }), HasSubstr("the model is sharded"));
  });
}

TEST_P(Sharding, AGradientOfThreeAndFourOverTwoShardsHasNormFive) {
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, [](const Group& world) {
      nn::Module model;
      const at::Tensor weight = model.register_parameter("weight", at::zeros(64));
      const at::Tensor gradient = at::zeros(64);
      gradient[0] = 3;
      gradient[63] = 4;
      const FullyShardedDataParallel sharded(Mesh(world, {.shards = 2}), model);
      ASSERT_EQ(weight.numel(), 32);
      optim::SGD optimizer(model.parameters(), {.lr = 1});
      TrainStep step(world, sharded, optimizer, {}, {.max_grad_norm = 1});
      step(1, [&] { return weight.dot(gradient); });
      EXPECT_DOUBLE_EQ(*step.grad_norm(), 5);
      EXPECT_LT(distance(values_of(world, sharded), gradient / -5), 1e-6);
    });
  }
}

TEST_P(Sharding, AUnitHasItsWholeWeightsOnlyWhileItRunsAndAutocastKeepsNoCopy) {
  on_ranks(2, [](const Group& world) {
    const nn::Sequential layers = mlp(0, at::kFloat);
    const std::vector<at::Tensor> all = layers->parameters();
    const FullyShardedDataParallel model(world, layers, {.units = {{all[0], all[1]}, {all[2], all[3]}}});
    optim::SGD optimizer(all);
    TrainStep step(world, model, optimizer, {}, {.autocast = at::kBFloat16});
    step(1, [&] {
      at::Tensor x = at::ones({1, 5}).requires_grad_();
      for (size_t unit = 0; unit < 2; ++unit) {
        const at::Tensor& weight = all[2 * unit];
        EXPECT_EQ(weight.dim(), 1);
        model.enter(unit);
        const c10::Storage whole = weight.detach().storage();
        const c10::Storage cast = at::autocast::cached_cast(at::kBFloat16, weight, at::kCPU).storage();
        x = at::linear(x, weight, all[2 * unit + 1]);
        model.leave(unit);
        EXPECT_EQ(whole.data(), nullptr);
        EXPECT_EQ(cast.data(), nullptr);
      }
      return x.sum();
    });
    const at::Tensor held = at::tensor(flat(all).numel());
    world.all_reduce(held);
    EXPECT_EQ(held.item<int64_t>(), weights(*mlp()).numel());
  });
}

TEST_P(Sharding, MisuseIsAnErrorAndNeverACrash) {
  on_ranks(2, [](const Group& world) {
    nn::Sequential layers = mlp();
    const FullyShardedDataParallel model(world, layers);
    optim::SGD optimizer(layers->parameters());
    EXPECT_THAT(error_of([&] { TrainStep(world, layers, optimizer); }), HasSubstr("is divided among ranks"));
    EXPECT_THAT(error_of([&] { DistributedDataParallel(world, layers); }),
                HasSubstr("is divided among ranks"));
    EXPECT_THAT(error_of([&] { FullyShardedDataParallel(world, layers); }), HasSubstr("belongs to another"));
    EXPECT_THAT(error_of([&] { save({}, layers, "never.safetensors"); }),
                HasSubstr("sharded over other ranks"));
    TrainStep step(world, model, optimizer, cross_entropy, {.accumulate = 2});
    const data::Batch batch = samples(2, 0);
    const auto penalty = [&] {
      const at::Tensor x = batch.inputs.clone().requires_grad_();
      return torch::autograd::grad({model(x).sum()}, {x}, {}, true, true)[0].square().sum();
    };
    EXPECT_THAT(error_of([&] { step(2, penalty); }), HasSubstr("modified by an inplace operation"));
    const auto edit = [&] { return layers->parameters()[0].detach().zero_(), model(batch.inputs).sum(); };
    EXPECT_THAT(error_of([&] { step(2, edit); }), HasSubstr("the forward pass changes parameter 0.weight"));
    EXPECT_THAT(error_of([&] { step.join(); }), HasSubstr("empty batches"));

    step(batch.inputs, batch.targets);
    const TemporaryFolder folder;
    EXPECT_THAT(error_of([&] { Checkpointer(world, folder.path, {model}).save(1); }),
                HasSubstr("accumulating"));
    layers->to(at::kFloat);
    EXPECT_THAT(error_of([&] { step(batch.inputs, batch.targets); }),
                HasSubstr("0.weight changed its dtype"));
    layers->register_parameter("new", at::ones(1));
    EXPECT_THAT(error_of([&] { step(batch.inputs, batch.targets); }), HasSubstr("from new on"));
  });
}

TEST_P(Sharding, ARankThatDiesInAStepIsNamed) {
  for (const MeshShape shape : {MeshShape{1, 2}, {2, 1}}) {
    run_ranks(2,
              [&](const Group& world) {
                nn::Sequential layers = mlp();
                layers->push_back(nn::Functional([&](const at::Tensor& x) {
                  if (world.rank() == 1) std::raise(SIGKILL);
                  return x;
                }));
                Rank rank(world, {.shape = shape}, layers);
                EXPECT_THAT(error_of([&] { rank.train(samples(4, 0)); }), HasSubstr("rank 1"));
              },
              {.path = GetParam(), .victim = 1});
  }
}

TEST(Pipelines, WeightsTiedAcrossStagesAreStillTiedAfterLoading) {
  const TemporaryFolder folder;
  const Problem problem = gpt();
  save({}, problem.build(7), folder.path / "model.safetensors");
  run_ranks(4, [&](const Group& world) {
    const Model whole = problem.build(0);
    drop_weights(whole);
    Rank rank(world, {.shape = {2, 2}}, whole);
    load(rank.model, folder.path / "model.safetensors");
    Reference one(problem.build(7));
    for (int step = 0; step < 2; ++step)
      EXPECT_NEAR(rank.train(problem.batch(step)), one.step(problem.batch(step)), 1e-10);
    EXPECT_TRUE(same_on_all_ranks(rank.mesh.stages(), whole.parameters()[1].second.detach()));
  });
}

TEST(Pipelines, AFrozenFirstStageWaitsForNoGradientAndOnlyTheLastHasOutputs) {
  run_ranks(2, [](const Group& world) {
    const auto build = [] {
      nn::Sequential model = mlp();
      for (const at::Tensor& parameter : model[0]->parameters()) parameter.set_requires_grad(false);
      return model;
    };
    Reference one{Model(build())};
    Rank rank(world, {.shape = {2, 1}, .pipeline = {.split = {2, 1}, .micro_batches = 3}}, build());
    const data::Batch batch = samples(8, 0);
    const at::Tensor outputs = one.model.forward(batch.inputs);
    EXPECT_NEAR(rank.train(batch), one.step(batch), 1e-12);
    EXPECT_LT(distance(values_of(world, rank.model), values_of(one.model)), 1e-12);
    EXPECT_TRUE(world.rank() == 0 ? !rank.step.outputs().defined() : rank.step.outputs().allclose(outputs));
  });
}

TEST(Pipelines, StagesThatDisagreeOrFailGetOneError) {
  run_ranks(2, [](const Group& world) {
    Rank rank(world, {.shape = {2, 1}, .pipeline = {.micro_batches = 2}}, mlp());
    EXPECT_THAT(error_of([&] { rank.train(samples(8, world.rank())); }),
                HasSubstr("same on every stage, differs"));
    EXPECT_THAT(error_of([&] { rank.step(1, [] { return at::ones({}); }); }),
                HasSubstr("cuts the batch itself"));
    rank.optimizer->param_groups()[0].options().set_lr(1 + world.rank());
    EXPECT_THAT(error_of([&] { rank.train(samples(8, 0)); }), HasSubstr("learning rate"));
    data::Batch batch = samples(8, 0);
    batch.targets[7] = 99;
    EXPECT_THAT(error_of([&] { rank.train(batch); }), HasSubstr("99 is out of bounds"));
  });
}

TEST(Pipelines, RefuseWhatDoesNotFit) {
  EXPECT_THAT(error_of([] { MeshShape{3, 1}.replicas(8); }),
              "stages 3 does not divide 8 ranks: use 1, 2, 4 or 8");
  EXPECT_THAT(error_of([] { MeshShape{2, 3}.replicas(8); }),
              "shards 3 does not divide 4 ranks a stage (8 ranks / 2 stages): use 1, 2 or 4");
  run_ranks(2, [](const Group& world) {
    const Mesh mesh(world, {.stages = 2});
    const auto refusal = [&](const Model& model, const PipelineOptions& options) {
      return error_of([&] { Pipeline(mesh, model, options); });
    };
    EXPECT_THAT(refusal(mlp(), {.split = {2, 2}}), HasSubstr("add up to the model's 3 parts"));
    EXPECT_THAT(refusal(mlp(), {.micro_batches = 0}), HasSubstr("must be 1 or more"));
    EXPECT_THAT(refusal(nn::Sequential(nn::Linear(2, 2)), {}), HasSubstr("does not fit a model of 1 parts"));
    EXPECT_THAT(refusal(nn::Linear(2, 2), {}), HasSubstr("has no parts"));
    nn::Sequential loose = mlp();
    loose->register_buffer("count", at::ones(1));
    EXPECT_THAT(refusal(loose, {}), HasSubstr("count is in none of the model's parts"));
    const auto swapped = [](int stage, int stages, int count) {
      return one_f_one_b(stages - 1 - stage, stages, count);
    };
    EXPECT_THAT(refusal(mlp(), {.micro_batches = 2, .schedule = swapped}),
                HasSubstr("stage 0 can never run the backward pass of micro-batch 0"));
  });
}

TEST(Pipelines, SchedulesAreThoseOfThePapers) {
  const auto text = [](const std::vector<Action>& actions) {
    std::string all;
    for (const auto& [kind, index] : actions)
      all += fmt::format("{}{} ", kind == Action::Forward ? 'F' : 'B', index);
    return all;
  };
  EXPECT_EQ(text(gpipe(1, 3, 3)), "F0 F1 F2 B0 B1 B2 ");
  EXPECT_EQ(text(one_f_one_b(0, 3, 4)), "F0 F1 F2 B0 F3 B1 B2 B3 ");
  EXPECT_EQ(text(one_f_one_b(2, 3, 2)), "F0 B0 F1 B1 ");
  EXPECT_EQ(text(one_f_one_b(0, 4, 1)), "F0 B0 ");
}

}  // namespace
}  // namespace lockstep::testing
