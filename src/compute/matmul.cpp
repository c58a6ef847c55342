#include "compute/matmul.h"

#include "compute/gemm.h"
#include "compute/planning.h"
#include "compute/threads.h"
#include "compute/widened.h"

namespace lockstep::compute {
namespace {

using Axis = Matmul::Axis;

Factors factors_of(const Matmul& matmul) {
  return {matmul.m,
          matmul.n,
          matmul.k,
          {nullptr, matmul.a.row, matmul.a.column},
          {nullptr, matmul.b.row, matmul.b.column},
          {nullptr, matmul.c.row, matmul.c.column},
          nullptr,
          false,
          matmul.is_cached};
}

bool is_better_transposed(const Matmul& matmul) {
  // Many rows can be taken in short slices only if they stay rows, which is worth some time.
  const double handicap = matmul.axis == Axis::M && matmul.m > 2 * kRowChunk ? 1.25 : 1;
  const Factors factors = factors_of(matmul);
  return handicap * Gemm(factors.transposed()).cycles() < Gemm(factors).cycles();
}

/// Chooses between the product and its transpose, packs a small `b` once for all slices, and divides the
/// work.
class MatmulKernel final : public Kernel {
 public:
  MatmulKernel(const Matmul& matmul, int threads)
      : matmul_(matmul),
        shape_(factors_of(matmul)),
        transposes_(is_better_transposed(matmul)),
        gemm_(transposes_ ? shape_.transposed() : shape_),
        threads_(threads),
        parts_(parts_for(matmul.batch * matmul.m * matmul.n * matmul.k, threads)) {
    if (matmul.batch > 1) matmul_.axis = Axis::Batch;
    if (matmul_.axis == Axis::M && !transposes_ && matmul.m > kRowChunk &&
        gemm_.packed_floats() <= (matmul.n <= kLine ? 8 : 2) * kCachedFloats)
      packed_floats_ = gemm_.packed_floats();
    if (matmul_.axis == Axis::K && parts_ > 1 && matmul.m * matmul.n <= kCachedFloats / 2 &&
        matmul.k > std::max(matmul.m, matmul.n))
      sum_floats_ = round_up(matmul.m * matmul.n, kLine);
  }

  size_t scratch_bytes() const override { return (packed_floats_ + parts_ * part_floats()) * sizeof(float); }

  int64_t grain() const override {
    const auto& [dtype, batch, m, n, k, a, b, c, has_bias, axis, is_cached] = matmul_;
    if (axis == Axis::Batch) return std::min<int64_t>(batch, parts_);
    // A slice should outweigh the cost of a call. It also passes over all of `c`, or all of `b`.
    const int64_t worth_a_call = (1 << 17) / (axis == Axis::K ? m : k) / round_up(n, kLine);
    const bool narrow = std::min(axis == Axis::K ? m : k, n) <= kLine;
    if (axis == Axis::K)
      return std::min(k, std::max<int64_t>(worth_a_call, m * n <= kCachedFloats ? 64 : narrow ? 16 : 256));
    const bool ready = !transposes_ && (packed_floats_ || !gemm_.packed_floats());
    const int64_t rows = !ready ? 512 : parts_ * (n * k <= kCachedFloats ? 24 : narrow ? 10 : 96);
    return std::min(m, std::max(worth_a_call, rows));
  }

  void prepare(Operands operands, std::byte* scratch) const override {
    if (packed_floats_) gemm_.pack(bound(operands).b, as(scratch));
    for (int part = 0; part < parts_; ++part) std::fill_n(sums(scratch, part), sum_floats_, 0.0F);
  }

  void run(Operands operands, std::byte* scratch, int64_t first, int64_t count) const override {
    Factors factors = bound(operands);
    if (matmul_.axis == Axis::Batch) return run_batch(factors, scratch, count);
    (matmul_.axis == Axis::M ? factors.m : factors.k) = count;
    if (matmul_.axis == Axis::K && first > 0) {
      factors.bias = nullptr;
      factors.accumulate = true;
    }
    const int parts = parts_for(factors.m * factors.n * factors.k, parts_);
    if (sum_floats_) return run_partial_sums(factors, scratch, parts);
    run_grid(factors, scratch, parts);
  }

  void finish(Operands operands, std::byte* scratch) const override {
    if (!sum_floats_) return;
    const Factors factors = bound(operands);
    if (factors.bias) copy(factors.c, View<const float>{factors.bias, 0}, factors.m, factors.n);
    for (int part = 0; part < parts_; ++part) {
      const View<float> partial = partial_sums(scratch, part);
      copy(factors.c, View<const float>{partial.data, partial.row, partial.column}, factors.m, factors.n,
           factors.bias || part > 0);
    }
  }

 private:
  int64_t part_floats() const { return gemm_.work_floats() + sum_floats_; }
  float* sums(std::byte* scratch, int part) const {
    return as(scratch) + packed_floats_ + part * part_floats();
  }

  /// Dense, and in the order of `c`.
  View<float> partial_sums(std::byte* scratch, int part) const {
    if (shape_.c.column == 1) return {sums(scratch, part), shape_.n, 1};
    return {sums(scratch, part), 1, shape_.m};
  }

  Factors bound(Operands operands) const {
    Factors factors = shape_;
    factors.a.data = as(operands[0]);
    factors.b.data = as(operands[1]);
    factors.c.data = as(operands[2]);
    if (matmul_.has_bias) factors.bias = as(operands[3]);
    return factors;
  }

  void run_part(Factors factors, std::byte* scratch, int part) const {
    if (transposes_ && factors.bias) {
      copy(factors.c, View<const float>{factors.bias, 0}, factors.m, factors.n);
      factors.accumulate = true;
    }
    gemm_.run(transposes_ ? factors.transposed() : factors, packed_floats_ ? as(scratch) : nullptr,
              sums(scratch, part) + sum_floats_);
  }

  void run_batch(const Factors& factors, std::byte* scratch, int64_t count) const {
    const auto item = [&](int64_t i) {
      Factors one = factors;
      one.a.data += i * matmul_.a.batch;
      one.b.data += i * matmul_.b.batch;
      one.c.data += i * matmul_.c.batch;
      return one;
    };
    // What does not divide among the parts is shared by them.
    const int64_t each = count / parts_;
    in_parts(threads_, each > 0 ? parts_ : 1, [&](int part) {
      for (int64_t i = part * each; i < (part + 1) * each; ++i) run_part(item(i), scratch, part);
    });
    for (int64_t i = each * parts_; i < count; ++i)
      run_grid(item(i), scratch, parts_for(factors.m * factors.n * factors.k, parts_));
  }

  void run_partial_sums(const Factors& factors, std::byte* scratch, int parts) const {
    in_parts(threads_, parts, [&](int part) {
      const int64_t step = boundary(factors.k, part, parts);
      run_part({factors.m, factors.n, boundary(factors.k, part + 1, parts) - step, factors.a.from(0, step),
                factors.b.from(step, 0), partial_sums(scratch, part), nullptr, true},
               scratch, part);
    });
  }

  /// Gives each part a rectangle of `c`, as nearly square as can be.
  void run_grid(const Factors& factors, std::byte* scratch, int parts) const {
    int across = 1;
    const auto edges = [&](int columns) { return factors.m * columns / parts + factors.n / columns; };
    for (int columns = 2; columns <= parts && !packed_floats_; ++columns)
      if (parts % columns == 0 && edges(columns) <= edges(across)) across = columns;
    const int down = parts / across;
    in_parts(threads_, parts, [&](int part) {
      const int64_t i = boundary(factors.m, part / across, down, transposes_ ? kLine : 1);
      const int64_t j = boundary(factors.n, part % across, across, kLine);
      run_part({boundary(factors.m, part / across + 1, down, transposes_ ? kLine : 1) - i,
                boundary(factors.n, part % across + 1, across, kLine) - j, factors.k, factors.a.from(i, 0),
                factors.b.from(0, j), factors.c.from(i, j), factors.bias ? factors.bias + j : nullptr,
                factors.accumulate},
               scratch, part);
    });
  }

  Matmul matmul_;
  Factors shape_;
  bool transposes_;
  Gemm gemm_;
  int threads_, parts_;
  int64_t packed_floats_ = 0;
  // If the parts divide k, the room for each one's sums.
  int64_t sum_floats_ = 0;
};

std::unique_ptr<Kernel> plan_bfloat16(Matmul matmul, int threads) {
  const auto& [dtype, batch, m, n, k, a, b, c, has_bias, wanted_axis, is_cached] = matmul;
  const Axis axis = batch > 1 ? Axis::Batch : wanted_axis;
  const int64_t units = axis == Axis::Batch ? batch : axis == Axis::M ? m : k;
  std::vector<DenseOperand> operands;
  // An operand must be dense, with the axis outermost if it has it.
  const auto add = [&](const MatrixStrides& strides, int64_t rows, int64_t columns, Axis of_rows,
                       Axis of_columns) {
    const bool by_rows = (strides.column == 1 || columns == 1) && (strides.row == columns || rows == 1);
    const bool by_columns = (strides.row == 1 || rows == 1) && (strides.column == rows || columns == 1);
    const bool has_axis = axis == Axis::Batch || axis == of_rows || axis == of_columns;
    operands.push_back({batch * rows * columns / (has_axis ? units : 1), has_axis, &strides == &matmul.c});
    if (axis == Axis::Batch)
      return (by_rows || by_columns) && (batch == 1 || strides.batch == rows * columns);
    return (by_rows && axis != of_columns) || (by_columns && axis != of_rows);
  };
  constexpr Axis kNever = Axis::Batch;
  if (!add(a, m, k, Axis::M, Axis::K) || !add(b, k, n, Axis::K, kNever) || !add(c, m, n, Axis::M, kNever))
    return nullptr;
  if (has_bias) operands.push_back({n});
  const double multiply_adds = static_cast<double>(batch * m * n) * k / tiling().lanes;
  if (0.55 * multiply_adds >= cycles_to_beat_aten(operands, units, multiply_adds)) return nullptr;
  matmul.dtype = kernels::DType::Float32;
  std::unique_ptr<Kernel> kernel = plan(matmul, threads);
  return kernel ? widened(std::move(kernel), operands, threads) : nullptr;
}

}  // namespace

std::unique_ptr<Kernel> plan(const Matmul& matmul, int threads) {
  if (std::min({matmul.batch, matmul.m, matmul.n, matmul.k}) < 1) return nullptr;
  if (matmul.dtype == kernels::DType::BFloat16) return plan_bfloat16(matmul, threads);
  if (matmul.dtype != kernels::DType::Float32) return nullptr;
  // With a single sample, large weights merely pass through, and ATen streams them faster.
  const int64_t units = matmul.axis == Axis::K ? matmul.k : matmul.m;
  if (matmul.batch == 1 && units == 1 && matmul.m * matmul.n * matmul.k >= 1 << 22) return nullptr;
  return std::make_unique<MatmulKernel>(matmul, threads);
}

}  // namespace lockstep::compute
