#pragma once

#include <cstdint>
#include <span>

#include "compute/prefetch.h"

namespace lockstep::compute {

/// How the instruction set in use divides the columns of a product.
struct Tiling {
  int64_t lanes;  // of a vector
  int64_t panel;  // the columns that one pass over k takes
};
Tiling tiling();

/// A number of rows that makes whole tiles, or nearly, on every instruction set.
inline constexpr int64_t kRowChunk = 48;

/// Where one row of a product starts in `a` and in `c`.
struct Row {
  int64_t a, c;
};

/// Consecutive steps of a product's sum, and where they start in each row of `a` and each panel of `b`.
struct Stretch {
  int64_t a, b, steps;
};

/// c[m, n] = a[m, k] x b[k, n], on operands that should be in the cache. Distances are in 32-bit words.
///
/// Tables of rows and of stretches let a convolution read its images where they lie: its rows are pixels, and
/// its stretches are the taps that meet no padding.
struct Block {
  enum class Form {
    Plain,
    /// Column j of `b` meets a[.., k][j], which lies j words after a[.., k], as in a depthwise convolution.
    Columnwise
  };

  Form form = Form::Plain;
  int64_t m = 0, n = 0, k = 0;
  const float* a = nullptr;
  int64_t a_row = 0, a_step = 1;
  const float* b = nullptr;
  /// A panel's columns are dense. A `b_panel` of 0 says that all of a row's are. `b_step` is not 0.
  int64_t b_step = 0, b_panel = 0;
  float* c = nullptr;
  /// `c_panel` is as `b_panel`.
  int64_t c_row = 0, c_panel = 0;
  /// If given, `m` of them take the place of `a_row` and `c_row`.
  const Row* rows = nullptr;
  /// If there are any, they take the place of `k`.
  std::span<const Stretch> stretches;
  /// Added to each row.
  const float* bias = nullptr;
  /// Whether to add to what `c` holds.
  bool accumulate = false;
  Prefetch* prefetch = nullptr;
};

void multiply(const Block& block);

}  // namespace lockstep::compute
