#include "compute/widened.h"

#include <array>
#include <cmath>

#include "compute/copy.h"
#include "compute/planning.h"
#include "compute/threads.h"

namespace lockstep::compute {
namespace {

class Widened final : public Kernel {
 public:
  Widened(std::unique_ptr<Kernel> kernel, const std::vector<DenseOperand>& operands, int threads)
      : kernel_(std::move(kernel)), operands_(operands), threads_(threads) {
    bytes_ = round_up(kernel_->scratch_bytes(), kLine * sizeof(float));
    for (const DenseOperand& operand : operands_) {
      places_.push_back(bytes_);
      bytes_ += spread(operand.elements * (operand.has_axis ? grain() : 1)) * sizeof(float);
    }
  }

  size_t scratch_bytes() const override { return bytes_; }
  int64_t grain() const override { return kernel_->grain(); }

  void prepare(Operands operands, std::byte* scratch) const override {
    convert(operands, scratch, false, 0, 0);
    kernel_->prepare(copies(scratch), scratch);
  }

  void run(Operands operands, std::byte* scratch, int64_t first, int64_t count) const override {
    const int64_t most = even_block(count, grain());
    for (int64_t done = 0; done < count; done += most) {
      const int64_t units = std::min(most, count - done);
      convert(operands, scratch, false, done, units);
      kernel_->run(copies(scratch), scratch, first + done, units);
      convert(operands, scratch, true, done, units);
    }
  }

  void finish(Operands operands, std::byte* scratch) const override {
    kernel_->finish(copies(scratch), scratch);
    convert(operands, scratch, true, 0, 0);
  }

 private:
  std::array<std::byte*, 4> copies(std::byte* scratch) const {
    std::array<std::byte*, 4> addresses = {};
    for (size_t i = 0; i < places_.size(); ++i) addresses.at(i) = scratch + places_[i];
    return addresses;
  }

  /// Converts outputs or inputs: some units of those with the axis, or for 0 units all of the others.
  void convert(Operands operands, std::byte* scratch, bool outputs, int64_t first, int64_t units) const {
    for (size_t i = 0; i < operands_.size(); ++i) {
      const DenseOperand& operand = operands_[i];
      if (operand.written != outputs || operand.has_axis != (units > 0)) continue;
      const int64_t count = operand.elements * std::max<int64_t>(units, 1);
      const int parts = parts_for(count * kLine, threads_);
      in_parts(threads_, parts, [&](int part) {
        const int64_t begin = boundary(count, part, parts, kLine),
                      end = boundary(count, part + 1, parts, kLine);
        BFloat16* const narrow = as<BFloat16>(operands[i]) + first * operand.elements + begin;
        float* const wide = as(scratch + places_[i]) + begin;
        if (outputs) return copy(View{narrow}, View<const float>{wide}, 1, end - begin);
        copy(View{wide}, View<const BFloat16>{narrow}, 1, end - begin);
      });
    }
  }

  std::unique_ptr<Kernel> kernel_;
  std::vector<DenseOperand> operands_;
  int threads_;
  size_t bytes_;
  std::vector<size_t> places_;
};

/// For the work of one float32 multiply-add of whole vectors, which takes half a cycle.
double aten_cycles() {
#ifdef __x86_64__
  return __builtin_cpu_supports("amx-bf16") ? 0.06 : __builtin_cpu_supports("avx512bf16") ? 0.28 : INFINITY;
#else
  return 0.28;
#endif
}

}  // namespace

// For each element, converting costs about half of what ATen spends on packing it or on a trip to memory.
double cycles_to_beat_aten(const std::vector<DenseOperand>& operands, int64_t units, double multiply_adds) {
  double cycles = aten_cycles() * multiply_adds;
  for (const DenseOperand& operand : operands)
    cycles += 0.2 * operand.elements * (operand.has_axis ? units : 1);
  return cycles;
}

std::unique_ptr<Kernel> widened(std::unique_ptr<Kernel> kernel, const std::vector<DenseOperand>& operands,
                                int threads) {
  return std::make_unique<Widened>(std::move(kernel), operands, threads);
}

}  // namespace lockstep::compute
