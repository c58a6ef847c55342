#pragma once

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <functional>
#include <vector>

#include "compute/kernel.h"
#include "kernels/dtype.h"

namespace lockstep::compute {

using torch::Tensor;

/// Runs `cases` seeded cases on each instruction set, until one fails.
void for_random_cases(int cases, const std::function<void()>& test);

/// From `low` to `high`, both included.
int64_t between(int64_t low, int64_t high);
inline bool one_in(int64_t count) { return between(1, count) == 1; }
inline int64_t one_of(const std::vector<int64_t>& values) {
  return values[between(0, std::ssize(values) - 1)];
}
inline int some_threads() { return one_in(2) ? 1 : static_cast<int>(between(2, 6)); }

torch::Dtype torch_type(kernels::DType dtype);

/// Puts a NaN or an infinity at a random place.
void poison(const Tensor& tensor);

struct Operand {
  Tensor tensor;
  /// The dimension that slices divide, if it has one.
  std::optional<int64_t> axis;
  bool written = false;
};

/// Runs the kernel in random slices, on copies of the operands that end at an inaccessible page. Checks that
/// it writes nothing but its outputs and scratch, and that a second run gives the same bits.
void run_in_slices(const Kernel& kernel, const std::vector<Operand>& operands, int64_t units);

/// Every number that `expected` lacks must be missing from `actual` too, and no other unless `may_spread`.
/// The tolerance is a share of the largest expected value, or of 1.
void expect_close(const Tensor& actual, const Tensor& expected, double tolerance, bool may_spread = false);

}  // namespace lockstep::compute
