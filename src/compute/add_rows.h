#pragma once

#include <memory>
#include <vector>

#include "compute/kernel.h"

namespace lockstep::compute {

/// table[indices[i]] += rows[i], for each index but `skipped`, on dense float32. It has one unit, and unlike
/// other kernels it adds to its output.
struct AddRows {
  /// Of the array of indices.
  std::vector<int64_t> sizes, strides;
  int64_t table_rows = 0, width = 0, skipped = -1;
};

/// Operands: rows, indices as int64, and table.
std::unique_ptr<Kernel> plan(const AddRows& add_rows, int threads);

}  // namespace lockstep::compute
