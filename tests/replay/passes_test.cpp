// What each pass does to a small graph. That they keep its results is tested on whole models.

#include "replay/passes/passes.h"

#include <gmock/gmock.h>

#include "replay/lower/builder.h"
#include "replay/slices.h"

namespace lockstep::replay {
namespace {

using ::testing::ElementsAre;

struct Opaque : compute::Kernel {
  void run(compute::Operands /*operands*/, std::byte* /*scratch*/, int64_t /*first*/,
           int64_t /*count*/) const override {}
};

class Passes : public ::testing::Test, protected Builder {
 protected:
  Value external(int64_t rows = 4096, int64_t columns = 256) {
    const Value value = allocate({rows, columns}, {0, 1}, DType::Float32, Pull::None);
    graph.buffers[value.buffer].role = Buffer::Role::External;
    return value;
  }

  // Stands for a matrix product or the like, which goes a row at a time.
  Value kernel(const std::string& name, const Value& input) {
    const Value output = allocate(input.sizes(), {0, 1}, DType::Float32, Pull::Matrix);
    label = name;
    add({std::make_shared<Opaque>(), std::make_shared<Opaque>()}, input.sizes()[0],
        {{input, 0}, {output, 0, true}});
    return output;
  }

  Value loop(const std::string& name, const Expr& expr) { return label = name, keep(expr); }
  void store(const std::string& name, const Value& target, const Expr& expr) {
    label = name, assign(target, expr);
  }

  Schedule planned() {
    for (Node& node : graph.nodes) {
      if (node.is_loop()) node.kernels = graph.kernels_for(node.loop);
    }
    return schedule(graph);
  }

  // With the number of operands of each loop.
  std::vector<std::string> nodes() {
    remove_dead_work(graph);
    std::vector<std::string> names;
    names.reserve(graph.nodes.size());
    for (const Node& node : graph.nodes)
      names.push_back(node.is_loop() ? node.label + " " + std::to_string(node.operands.size()) : node.label);
    return names;
  }
};

TEST_F(Passes, WorkThatNothingNeedsIsDropped) {
  const Value x = external();
  kernel("unused", loop("feeds it", x * 2));
  store("kept", external(), x + 1);
  EXPECT_THAT(nodes(), ElementsAre("kept 2"));
}

TEST_F(Passes, AGradientIsMadeInItsBucket) {
  const Value bucket = external();
  store("copy", bucket, kernel("product", external()));
  forward_copies(graph);
  EXPECT_THAT(nodes(), ElementsAre("product"));
  EXPECT_TRUE(graph.nodes[0].writes(bucket.buffer));
}

TEST_F(Passes, ACopyStaysIfItsTargetIsReadMeanwhileOrItsSourceChanges) {
  const Value state = external(), next = kernel("product", external());
  store("read", external(), state * 2);
  store("copy", state, next);
  const Value old = loop("clone", state);
  store("change", state, state + 1);
  store("use", external(), old * 2);
  forward_copies(graph);
  EXPECT_THAT(nodes(), ElementsAre("product", "read 2", "copy 2", "clone 2", "change 2", "use 2"));
}

TEST_F(Passes, AChainAndItsSumBecomeOneLoop) {
  const Value y = loop("tanh", tanh(loop("add", external() + external(1))));
  store("scale", external(), y * 2);
  label = "sum";
  const Value total = sum(y, {0});
  store("mean", external(1), total / 4096);
  fuse_loops(graph);
  EXPECT_THAT(nodes(), ElementsAre("add tanh scale sum 4", "mean 2"));
}

TEST_F(Passes, ALoopIsNotFusedWithOneThatReadsItsResultsInAnotherOrder) {
  const Value y = loop("exp", exp(external(64, 64)));
  const Value transposed{y.buffer, 0, {y.dims[1], y.dims[0]}};
  store("symmetric", external(64, 64), y + transposed);
  fuse_loops(graph);
  EXPECT_THAT(nodes(), ElementsAre("exp 2", "symmetric 3"));
}

TEST_F(Passes, AMaskIsComputedAgainFromWhatALoopReadsAnywayButAnExponentialIsNot) {
  const Value x = external(), cheap = loop("relu", Expr(Op::Relu, {x})), dear = loop("exp", exp(x));
  const Value gradient = kernel("second", kernel("first", cheap));
  store("backward", external(), gradient * cheap * dear * x);
  store("other", external(), kernel("third", dear));
  recompute_values(graph, 20);
  EXPECT_THAT(nodes(), ElementsAre("relu 2", "exp 2", "first", "second", "backward 4", "third", "other 2"));
}

TEST_F(Passes, AValueIsNotComputedAgainFromAnInputThatHasChanged) {
  const Value x = external(), y = loop("double", x * 2);
  store("change", x, external());
  store("use", external(), y + 1);
  recompute_values(graph, 20);
  EXPECT_THAT(nodes(), ElementsAre("double 2", "change 2", "use 2"));
}

TEST_F(Passes, AnActivationIsMadeAgainLongAfterIfItsInputIsKeptAnyway) {
  const Value x = kernel("in", external(1 << 16)), y = loop("relu", Expr(Op::Relu, {x}));
  const Value later = kernel("far", kernel("near", y));
  store("end", external(1 << 16), kernel("weight gradient", y) * later * x);
  rematerialize(graph);
  EXPECT_THAT(nodes(),
              ElementsAre("in", "relu 2", "near", "far", "relu again 2", "weight gradient", "end 4"));
}

TEST_F(Passes, AChainRunsInSlicesUpToASumThatItNeedsWhole) {
  const Value inner = kernel("first", external()),
              y = kernel("second", loop("relu", Expr(Op::Relu, {inner})));
  store("centre", external(), y - sum(y, {0}));
  const Schedule plan = planned();
  ASSERT_EQ(plan.stages.size(), 2);
  EXPECT_EQ(plan.stages[0].end, 4);
  EXPECT_LT(plan.graph.buffers[inner.buffer].bytes(), 512 << 10);
  EXPECT_EQ(plan.graph.buffers[y.buffer].size, 4096 * 256);
}

TEST_F(Passes, TheSlicesOfALongChainTakeTurnsInTheMemoryOfAShortOne) {
  Value value = external();
  for (int i = 0; i < 20; ++i) value = kernel("link", value);
  store("end", external(), value + 1);
  const Schedule plan = planned();
  ASSERT_EQ(plan.stages.size(), 1);
  EXPECT_LT(plan.arena_bytes, 3 * plan.graph.buffers[value.buffer].bytes());
}

TEST_F(Passes, ThreadsDivideAChainAndAddUpTheirSums) {
  graph.threads = 3;
  const int64_t rows = 4001, columns = 256;
  const Value x = external(rows), total = external(1), y = loop("add", x + x.narrowed(0, 0, 1));
  store("total", total, sum(y - y.narrowed(0, 0, 1), {0}));
  const Schedule plan = planned();
  EXPECT_EQ(plan.stages[0].threads, 3);

  std::vector<float> inputs(rows * columns), arena(plan.arena_bytes / sizeof(float), NAN), sums(columns);
  for (int64_t row = 0; row < rows; ++row)
    std::fill_n(&inputs[row * columns], columns, static_cast<float>(1 + row));
  std::vector<std::byte*> addresses;
  addresses.reserve(plan.offsets.size());
  for (const size_t offset : plan.offsets)
    addresses.push_back(reinterpret_cast<std::byte*>(arena.data()) + offset);
  addresses[x.buffer] = reinterpret_cast<std::byte*>(inputs.data());
  addresses[total.buffer] = reinterpret_cast<std::byte*>(sums.data());
  for (const Stage& stage : plan.stages) run_slices(plan.graph, stage, addresses, {});
  EXPECT_THAT(sums, ::testing::Each(0.5F * rows * (rows - 1)));
}

TEST_F(Passes, TemporariesShareTheArenaUnlessTheirLivesOverlap) {
  std::vector<Value> chain = {external(64)};
  for (int i = 0; i < 20; ++i) chain.push_back(kernel("link", chain.back()));
  store("end", external(64), chain[1] + chain.back());
  const Schedule plan = planned();
  const size_t bytes = graph.buffers[chain[1].buffer].bytes();
  EXPECT_LT(plan.arena_bytes, 4 * bytes);
  const auto apart = [&](const Value& a, const Value& b) {
    const auto [low, high] = std::minmax(plan.offsets[a.buffer], plan.offsets[b.buffer]);
    return low + bytes <= high;
  };
  for (size_t i = 2; i < chain.size(); ++i)
    EXPECT_TRUE(apart(chain[i], chain[i - 1]) && apart(chain[i], chain[1])) << i;
}

TEST_F(Passes, OnAGpuWeightGradientsGoAsideAndTheirInputsAreNotReusedMeanwhile) {
  graph.on_gpu = true;
  std::vector<Value> chain = {kernel("input", external(64))};
  for (int i = 0; i < 12; ++i) {
    store("copy", external(64), kernel("weight", chain.back()));
    chain.push_back(kernel("input", chain.back()));
  }
  const Schedule plan = planned();
  std::vector<size_t> running;
  for (const Stage& stage : plan.stages) {
    const Node& node = plan.graph.nodes[stage.begin];
    EXPECT_TRUE(stage.is_aside == (node.label != "input") || stage.begin >= 30);
    for (const size_t other : stage.is_aside ? std::vector<size_t>() : running) {
      for (const Operand& theirs : plan.graph.nodes[other].operands) {
        if (!graph.is_temporary(theirs.buffer)) continue;
        EXPECT_NE(plan.offsets[theirs.buffer], plan.offsets[node.operands[1].buffer]);
      }
    }
    if (stage.is_aside) running.push_back(stage.begin);
    for (const size_t other : stage.joined) std::erase(running, other);
  }
  EXPECT_THAT(running, ElementsAre());
}

}  // namespace
}  // namespace lockstep::replay
