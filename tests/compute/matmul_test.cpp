#include "compute/matmul.h"

#include <fmt/format.h>

#include "compute/harness.h"

namespace lockstep::compute {
namespace {

using Axis = Matmul::Axis;
using kernels::DType;

/// By rows or by columns, perhaps with gaps. An input may also be broadcast, or have no dense dimension.
Tensor some_matrices(int64_t batch, int64_t rows, int64_t columns, DType dtype, bool is_input) {
  const bool by_columns = one_in(2);
  if (by_columns) std::swap(rows, columns);
  const int64_t step = is_input && one_in(10) ? 2 : 1;
  Tensor matrices = torch::randn({batch, rows, columns * step + one_of({0, 0, 3, 70})}).to(torch_type(dtype));
  matrices = matrices.slice(2, 0, columns * step, step);
  if (is_input && one_in(4)) poison(matrices);
  if (is_input && one_in(8)) matrices = matrices.narrow(between(0, 2), 0, 1).expand({batch, rows, columns});
  return by_columns ? matrices.mT() : matrices;
}

MatrixStrides matrix_strides(const Tensor& tensor) {
  return {tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

/// False if it was left to ATen, as bfloat16 may be.
bool check(DType dtype, int64_t batch, int64_t m, int64_t n, int64_t k) {
  const Tensor a = some_matrices(batch, m, k, dtype, true), b = some_matrices(batch, k, n, dtype, true);
  const Tensor c = some_matrices(batch, m, n, dtype, false), bias = torch::randn({n}).to(c.dtype());
  const Axis axis = batch > 1 ? Axis::Batch : one_in(2) ? Axis::M : Axis::K;
  const Matmul matmul = {
      dtype,     batch, m,        n, k, matrix_strides(a), matrix_strides(b), matrix_strides(c),
      one_in(2), axis,  one_in(4)};
  SCOPED_TRACE(fmt::format("{} of {} x {} x {}", batch, m, n, k));
  std::vector<Operand> operands = {{a, 0}, {b, 0}, {c, 0, true}};
  if (axis == Axis::M) operands = {{a, 1}, {b}, {c, 1, true}};
  if (axis == Axis::K) operands = {{a, 2}, {b, 1}, {c, {}, true}};
  if (matmul.has_bias) operands.push_back({bias});

  const auto kernel = plan(matmul, some_threads());
  EXPECT_TRUE(kernel || dtype == DType::BFloat16);
  if (!kernel) return false;
  run_in_slices(*kernel, operands, axis == Axis::Batch ? batch : axis == Axis::M ? m : k);
  const Tensor product = a.to(torch::kDouble).bmm(b.to(torch::kDouble));
  expect_close(c, matmul.has_bias ? product + bias : product, dtype == DType::Float32 ? 2e-5 : 4e-3);
  return true;
}

bool check_small(DType dtype) {
  const auto side = [] { return between(1, one_of({3, 20, 150})); };
  return check(dtype, one_of({1, 1, 1, 2, 5}), side(), side(), side());
}

void check_large(DType dtype) {
  std::array<int64_t, 3> sides = {between(1, 30), between(1, one_of({20, 300})), between(500, 9000)};
  if (one_in(2)) sides = {between(100, 300), between(200, 700), between(200, 1100)};
  std::swap(sides[2], sides[between(0, 2)]);
  std::swap(sides[1], sides[between(0, 1)]);
  check(dtype, one_of({1, 1, 1, 1, 3}), sides[0], sides[1], sides[2]);
}

TEST(Matmul, MatchesATenInEveryLayout) {
  for_random_cases(300, [] { check_small(DType::Float32); });
}

TEST(Matmul, MatchesATenAcrossBlocks) {
  for_random_cases(30, [] { check_large(DType::Float32); });
}

TEST(Matmul, MatchesATenInBFloat16) {
  int planned = 0;
  for_random_cases(300, [&] { planned += check_small(DType::BFloat16); });
  EXPECT_GT(planned, 10);
}

TEST(Matmul, LeavesEmptyProductsAndOtherTypesToATen) {
  EXPECT_FALSE(plan(Matmul{.m = 3, .n = 3, .k = 0}, 1));
  EXPECT_FALSE(plan(Matmul{.dtype = DType::Float64, .m = 3, .n = 3, .k = 3}, 1));
}

}  // namespace
}  // namespace lockstep::compute
