#pragma once

#include <string>

#include "compute/loops/loop.h"

namespace lockstep::device {

/// A loop as CUDA C++ that needs no header: the function `run`, with a pointer for each operand and then one
/// to its scratch. Each sum is taken in a fixed order.
struct LoopSource {
  static constexpr int kThreads = 256;

  explicit LoopSource(const compute::Loop& loop);

  std::string text;
  /// The grid of a launch. With more than one part, each reduces its share into the scratch, and then the
  /// function `fold`, with the same arguments and a grid of `fold_blocks`, joins them.
  int64_t blocks = 1, parts = 1, fold_blocks = 0;
  size_t scratch_bytes = 0;
};

}  // namespace lockstep::device
