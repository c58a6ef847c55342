// The CPU's loops on each instruction set, and the arithmetic on views.

#include "replay/random_loops.h"
#include "support/instruction_sets.h"

namespace lockstep::replay {
namespace {

Planner with_threads(int threads) {
  return [=](const Loop& loop) { return compute::plan(loop, threads); };
}

TEST(Loops, EachOperationIsRightAlsoAtNanAndInfinity) {
  on_each_instruction_set([] { check_each_operation(with_threads(1)); });
}

TEST(Loops, AnyStridesDtypesSlicesAndThreadsGiveTheRightElements) {
  int seed = 0;
  on_each_instruction_set([&] {
    for (int count = 0; count < 100; ++count) {
      SCOPED_TRACE(seed);
      Random random(seed++);
      check_a_random_loop(random, with_threads(1 + seed % 3), /*for_gpu=*/false);
    }
  });
}

TEST(Placement, GivesTheElementsOfTheViewInAnyOtherLayout) {
  Random random(1);
  int placed = 0;
  for (int round = 0; round < 3000; ++round) {
    const Dims sizes = {2 + below(random, 3), 2 + below(random, 3), 2 + below(random, 5)};
    const Dims strides = dense_strides(sizes, {0, 1, 2}), other = dense_strides(sizes, {2, 0, 1});
    const View view{{1 + below(random, 12), 1 + below(random, 4)},
                    {below(random, 7), below(random, 13)},
                    below(random, 5)};
    const auto placement = Placement::of(view, {sizes, strides});
    if (!placement) continue;
    ++placed;
    for (int64_t i = 0; i < view.sizes[0] * view.sizes[1]; ++i) {
      const Dims index = {i / view.sizes[1], i % view.sizes[1]};
      const int64_t element = view.offset + index[0] * view.strides[0] + index[1] * view.strides[1];
      int64_t expected = 0, actual = placement->offset(other);
      for (size_t dim = 0; dim < 3; ++dim) expected += element / strides[dim] % sizes[dim] * other[dim];
      for (size_t dim = 0; dim < 2; ++dim) {
        int64_t inner = view.sizes[dim];
        for (const Axis& axis : placement->axes(dim, other))
          actual += index[dim] / (inner /= axis.size) % axis.size * axis.stride;
      }
      ASSERT_EQ(actual, expected);
      ASSERT_LT(element, sizes[0] * strides[0]);
    }
  }
  EXPECT_GT(placed, 300);
}

}  // namespace
}  // namespace lockstep::replay
