// The CUDA that is generated for loops: on a GPU if there is one, and else compiled for the host.

#include <dlfcn.h>

#include <fstream>

#include "device/accelerator.h"
#include "device/loop_source.h"
#include "emulator.h"
#include "replay/random_loops.h"
#include "support/simulated_gpu.h"
#include "train/fixtures.h"

namespace lockstep::testing {
namespace {

class Emulated : public compute::Kernel {
 public:
  explicit Emulated(const compute::Loop& loop) : source_(loop) {
    const std::string text = folder_.path / "loop.cpp", library = folder_.path / "loop.so";
    std::ofstream(text) << source_.text << "extern \"C\" void call_run() { call(run); }\n"
                        << (source_.parts > 1 ? "extern \"C\" void call_fold() { call(fold); }\n" : "");
    const std::string command =
        fmt::format("'{}' -w -shared -fPIC -include '{}' {} -o {}", COMPILER, EMULATOR, text, library);
    EXPECT_EQ(std::system(command.c_str()), 0) << source_.text;  // NOLINT(bugprone-command-processor)
    library_ = dlopen(library.c_str(), RTLD_NOW);
    in_parts += source_.parts > 1;
  }

  size_t scratch_bytes() const override { return source_.scratch_bytes; }

  void run(compute::Operands operands, std::byte* scratch, int64_t /*first*/,
           int64_t /*count*/) const override {
    std::vector<void*> arguments(operands.begin(), operands.end());
    arguments.push_back(scratch);
    *static_cast<void***>(dlsym(library_, "arguments")) = arguments.data();
    const auto launch = reinterpret_cast<void (*)(void*, unsigned, unsigned)>(dlsym(library_, "launch"));
    launch(dlsym(library_, "call_run"), source_.blocks, source_.parts);
    if (source_.parts > 1) launch(dlsym(library_, "call_fold"), source_.fold_blocks, 1);
  }

  static inline int in_parts = 0;

 private:
  TemporaryFolder folder_;
  device::LoopSource source_;
  void* library_;
};

class OnGpu : public compute::Kernel {
 public:
  explicit OnGpu(const compute::Loop& loop)
      : loop_(loop), kernel_(device::accelerator_for(gpu()).plan(loop)) {}

  void run(compute::Operands operands, std::byte* /*scratch*/, int64_t first, int64_t count) const override {
    std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
    std::vector<std::byte*> moved;
    for (const compute::Instruction& instruction : loop_.code) {
      if (!instruction.touches_memory()) continue;
      const compute::Access& access = instruction.access;
      const int64_t bytes =
          (loop_.unit_extent(access) + (count - 1) * access.strides[0]) * size_of(access.dtype);
      const at::Tensor own = at::from_blob(operands[moved.size()], {bytes}, at::kByte);
      moved.push_back(static_cast<std::byte*>(pairs.emplace_back(own, own.to(gpu())).second.data_ptr()));
    }
    const at::Tensor scratch = pairs[0].second.new_empty({static_cast<int64_t>(kernel_->scratch_bytes())});
    kernel_->run(moved, static_cast<std::byte*>(scratch.data_ptr()), first, count);
    for (const auto& [own, copy] : pairs) own.copy_(copy);
  }

 private:
  compute::Loop loop_;
  std::unique_ptr<compute::Kernel> kernel_;
};

std::unique_ptr<compute::Kernel> plan(const compute::Loop& loop) {
  if (gpu_is_simulated()) return std::make_unique<Emulated>(loop);
  return std::make_unique<OnGpu>(loop);
}

// A process that has used CUDA cannot fork ranks, so each test has one of its own.
TEST(GpuLoops, EachOperationIsRightAlsoAtNanAndInfinity) {
  run_ranks(1, [](const Group&) { replay::check_each_operation(plan); });
}

TEST(GpuLoops, AnyStridesAndDtypesGiveTheRightElements) {
  run_ranks(1, [](const Group&) {
    for (int seed = 0; seed < 50; ++seed) {
      SCOPED_TRACE(seed);
      replay::Random random(seed);
      replay::check_a_random_loop(random, plan, /*for_gpu=*/true);
    }
    EXPECT_TRUE(Emulated::in_parts > 0 || !gpu_is_simulated());
  });
}

}  // namespace
}  // namespace lockstep::testing
