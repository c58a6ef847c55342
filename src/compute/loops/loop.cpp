#include "compute/loops/loop.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "compute/loops/assembler.h"
#include "compute/loops/tiling.h"
#include "compute/threads.h"
#include "support/arithmetic.h"

namespace lockstep::compute {
namespace {

using kernels::DType;

// Fewer points than this are done before another thread has started.
constexpr int64_t kPointsPerThread = 16 << 10;

class LoopKernel final : public Kernel {
 public:
  LoopKernel(const Loop& loop, int threads)
      : tiling_(tiled(loop)), threads_(threads), points_in_unit_(loop.points() / loop.sizes[0]) {
    for (size_t i = 0; i < loop.code.size(); ++i) {
      if (!loop.code[i].touches_memory()) continue;
      const Access& access = loop.code[i].access;
      operands_.push_back({.step = i, .elements = loop.elements(access)});
      if (!is_reduction(loop.code[i].op) || loop.has_axis(loop.code[i])) continue;
      tiling_.steps[i].partial = partials_;
      partials_ += round_up(loop.elements(access), kTileUnit);
    }
    threads_ = std::clamp<int64_t>(loop.points() / kPointsPerThread, 1, threads);
  }

  size_t scratch_bytes() const override { return threads_ * partials_ * sizeof(float); }
  int64_t grain() const override { return divide_up(threads_ * kPointsPerThread / 4, points_in_unit_); }

  void prepare(Operands /*operands*/, std::byte* scratch) const override {
    for (const auto& [index, elements] : operands_) {
      const TileStep& step = tiling_.steps[index];
      for (int part = 0; part < threads_ && step.partial >= 0; ++part)
        std::fill_n(partial(scratch, part, step), elements, neutral(step));
    }
  }

  void run(Operands operands, std::byte* scratch, int64_t first, int64_t count) const override {
    in_parallel(threads_, count, [&](int part, int64_t begin, int64_t end) {
      std::array<std::byte*, kMostInstructions> origins;
      for (size_t i = 0; i < operands.size(); ++i) {
        const TileStep& step = tiling_.steps[operands_[i].step];
        const Access& access = step.instruction.access;
        std::byte*& origin = origins[operands_[i].step];
        if (step.partial >= 0) {
          origin = reinterpret_cast<std::byte*>(partial(scratch, part, step));
          continue;
        }
        origin = operands[i] - first * access.strides[0] * size_of(access.dtype);
        if (!is_reduction(step.instruction.op)) continue;
        auto* results = reinterpret_cast<float*>(operands[i]);
        std::fill(results + begin * access.strides[0], results + end * access.strides[0], neutral(step));
      }
      interpret(tiling_, origins.data(), first + begin, first + end);
    });
  }

  void finish(Operands operands, std::byte* scratch) const override {
    for (size_t i = 0; i < operands.size(); ++i) {
      const TileStep& step = tiling_.steps[operands_[i].step];
      if (step.partial < 0) continue;
      auto* results = reinterpret_cast<float*>(operands[i]);
      const int64_t count = operands_[i].elements;
      std::copy_n(partial(scratch, 0, step), count, results);
      for (int part = 1; part < threads_; ++part) {
        std::transform(
            results, results + count, partial(scratch, part, step), results,
            [&](float a, float b) { return step.instruction.op == Op::StoreSum ? a + b : std::max(a, b); });
      }
    }
  }

 private:
  struct Operand {
    size_t step;
    int64_t elements;
  };

  static float neutral(const TileStep& step) { return step.instruction.op == Op::StoreSum ? 0 : -INFINITY; }
  float* partial(std::byte* scratch, int part, const TileStep& step) const {
    return reinterpret_cast<float*>(scratch) + part * partials_ + step.partial;
  }

  Tiling tiling_;
  int threads_;
  int64_t points_in_unit_;
  std::vector<Operand> operands_;
  int64_t partials_ = 0;
};

}  // namespace

int64_t Loop::points() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

int64_t Loop::elements(const Access& access) const {
  int64_t count = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim) count *= access.strides[dim] == 0 ? 1 : sizes[dim];
  return count;
}

bool is_loop_dtype(DType dtype) {
  return dtype == DType::Float32 || dtype == DType::BFloat16 || dtype == DType::Bool;
}

double cost_of(Op op) {
  if (op <= Op::Constant || is_store(op)) return 0;
  if (!is_simple(op)) return op == Op::Exp || op == Op::Log ? 10 : 18;
  return op == Op::Sqrt || op == Op::Divide ? 4 : op == Op::RoundToBFloat16 ? 2 : 0.6;
}

int64_t Loop::unit_extent(const Access& access) const {
  int64_t extent = 1;
  for (size_t dim = 1; dim < sizes.size(); ++dim) extent += (sizes[dim] - 1) * access.strides[dim];
  return extent;
}

bool Loop::overlaps_itself(const Access& access) const {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const int64_t stride = access.strides[dim];
    int64_t inner_reach = 0;
    for (size_t other = 0; other < sizes.size(); ++other) {
      if (other != dim && access.strides[other] <= stride)
        inner_reach += (sizes[other] - 1) * access.strides[other];
    }
    if (sizes[dim] > 1 && stride > 0 && inner_reach >= stride) return true;
  }
  return false;
}

bool Loop::has_axis(const Instruction& instruction) const {
  const Access& access = instruction.access;
  return access.strides[0] >= (is_reduction(instruction.op) ? unit_extent(access) : 1);
}

std::unique_ptr<Kernel> plan(const Loop& loop, int threads) {
  return std::make_unique<LoopKernel>(loop, threads);
}

}  // namespace lockstep::compute
