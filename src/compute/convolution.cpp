#include "compute/convolution.h"

#include "compute/direct.h"
#include "compute/matmul.h"
#include "compute/planning.h"
#include "compute/winograd.h"

namespace lockstep::compute {
namespace {

using Product = Convolution::Product;

/// A convolution with one tap and no stride, as the matrix product of all pixels.
class Pointwise final : public Kernel {
 public:
  Pointwise(std::unique_ptr<Kernel> matmul, int64_t pixels) : matmul_(std::move(matmul)), pixels_(pixels) {}

  size_t scratch_bytes() const override { return matmul_->scratch_bytes(); }
  int64_t grain() const override { return divide_up(matmul_->grain(), pixels_); }
  void prepare(Operands operands, std::byte* scratch) const override { matmul_->prepare(operands, scratch); }
  void run(Operands operands, std::byte* scratch, int64_t first, int64_t count) const override {
    matmul_->run(operands, scratch, first * pixels_, count * pixels_);
  }
  void finish(Operands operands, std::byte* scratch) const override { matmul_->finish(operands, scratch); }

 private:
  std::unique_ptr<Kernel> matmul_;
  int64_t pixels_;
};

std::unique_ptr<Kernel> plan_pointwise(const Convolution& convolution, int threads) {
  const int64_t pixels = convolution.rows.in * convolution.columns.in, all = convolution.batch * pixels;
  const int64_t in = convolution.in_channels, out = convolution.out_channels;
  Matmul matmul = {convolution.dtype,   1, all, out, in, {0, in, 1}, {0, 1, in}, {0, out, 1},
                   convolution.has_bias};
  if (convolution.product == Product::InputGradient)
    matmul = {convolution.dtype, 1, all, in, out, {0, out, 1}, {0, in, 1}, {0, in, 1}};
  if (convolution.product == Product::WeightGradient)
    matmul = {convolution.dtype, 1,          out,        in,    all,
              {0, 1, out},       {0, in, 1}, {0, in, 1}, false, Matmul::Axis::K};
  std::unique_ptr<Kernel> kernel = plan(matmul, threads);
  return kernel ? std::make_unique<Pointwise>(std::move(kernel), pixels) : nullptr;
}

bool is_pointwise(const Window& window) {
  return window.taps == 1 && window.stride == 1 && window.padding == 0;
}

}  // namespace

std::unique_ptr<Kernel> plan(const Convolution& convolution, int threads) {
  const Window &rows = convolution.rows, &columns = convolution.columns;
  // The tables of regions can grow with the square of the taps.
  constexpr int64_t kMostTaps = 1024;
  if (std::min({convolution.batch, convolution.in_channels, convolution.out_channels, rows.in, rows.out,
                columns.in, columns.out}) < 1 ||
      rows.taps * columns.taps > kMostTaps)
    return nullptr;
  if (convolution.groups == 1 && is_pointwise(rows) && is_pointwise(columns))
    return plan_pointwise(convolution, threads);
  if (convolution.dtype != kernels::DType::Float32) return nullptr;
  if (auto kernel = plan_winograd(convolution, threads, direct_cycles(convolution))) return kernel;
  return plan_direct(convolution, threads);
}

}  // namespace lockstep::compute
