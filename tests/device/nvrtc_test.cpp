// NVRTC needs no GPU.

#include "cuda/parts.h"
#include "device/loop_source.h"
#include "replay/random_loops.h"

namespace lockstep::replay {
namespace {

TEST(Nvrtc, TakesTheSourceOfEveryLoop) {
  const Planner compile_too = [](const Loop& loop) {
    EXPECT_THAT(cuda::compile_source(device::LoopSource(loop).text, 90), ::testing::StartsWith("\177ELF"));
    return compute::plan(loop, 1);
  };
  check_each_operation(compile_too);
  for (int seed = 0; seed < 20; ++seed) {
    Random random(seed);
    check_a_random_loop(random, compile_too, /*for_gpu=*/true);
  }
}

}  // namespace
}  // namespace lockstep::replay
