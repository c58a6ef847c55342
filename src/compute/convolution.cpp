#include "compute/convolution.h"

#include <cmath>

#include "compute/direct.h"
#include "compute/filters.h"
#include "compute/matmul.h"
#include "compute/microkernel.h"
#include "compute/planning.h"
#include "compute/widened.h"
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
  return window.taps == 1 && window.stride == 1 && window.padding == 0 && window.in == window.out;
}

/// Null if it would not take under `cycles_to_beat`.
std::unique_ptr<Kernel> plan_float32(const Convolution& convolution, int threads, double cycles_to_beat) {
  const double direct = direct_cycles(convolution);
  if (auto kernel = plan_winograd(convolution, threads, std::min(direct, cycles_to_beat))) return kernel;
  if (direct >= cycles_to_beat) return nullptr;
  if (convolution.groups == 1 && is_pointwise(convolution.rows) && is_pointwise(convolution.columns))
    return plan_pointwise(convolution, threads);
  return plan_direct(convolution, threads);
}

/// Float32 wins where memory sets the pace, and where Winograd's filters or the skipping of padding save over
/// half of the arithmetic.
std::unique_ptr<Kernel> plan_bfloat16(Convolution convolution, int threads) {
  const Window &rows = convolution.rows, &columns = convolution.columns;
  const DenseOperand input = {rows.in * columns.in * convolution.in_channels, true};
  const DenseOperand output = {rows.out * columns.out * convolution.out_channels, true};
  const DenseOperand weight = {rows.taps * columns.taps * convolution.in_channels / convolution.groups *
                               convolution.out_channels};
  std::vector<DenseOperand> operands = {input, weight, output};
  if (convolution.product == Product::InputGradient) operands = {output, weight, input};
  if (convolution.product == Product::WeightGradient) operands = {output, input, weight};
  operands[2].written = true;
  if (convolution.product == Product::Output && convolution.has_bias)
    operands.push_back({convolution.out_channels});

  convolution.dtype = kernels::DType::Float32;
  const Channels channels(convolution);
  const double multiply_adds =
      static_cast<double>(convolution.batch * rows.out * columns.out * rows.taps * columns.taps) *
      channels.k * channels.groups * divide_up(channels.n, tiling().lanes);
  // ATen is slower at gradients, and has no fast code for some depthwise ones.
  std::unique_ptr<Kernel> kernel = plan_float32(
      convolution, threads,
      channels.depthwise
          ? INFINITY
          : cycles_to_beat_aten(operands, convolution.batch,
                                multiply_adds * (convolution.product == Product::Output ? 1 : 1.4)));
  return kernel ? widened(std::move(kernel), operands, threads) : nullptr;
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
  if (convolution.dtype == kernels::DType::BFloat16) return plan_bfloat16(convolution, threads);
  return convolution.dtype == kernels::DType::Float32 ? plan_float32(convolution, threads, INFINITY)
                                                      : nullptr;
}

}  // namespace lockstep::compute
