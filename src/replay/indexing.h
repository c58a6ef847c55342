#pragma once

// Arithmetic on strided views.

#include <optional>

#include "compute/loops/loop.h"

namespace lockstep::replay {

using compute::Dims;

struct Axis {
  int64_t size = 1, stride = 0;

  bool operator==(const Axis&) const = default;
};

/// One dimension, as the axes that it runs through in memory, outermost first. A flattened channels-last
/// image has two, and a dimension of size 1 has none.
using Axes = std::vector<Axis>;

int64_t size_of(const Axes& axes);
/// The same elements in the same order, in the fewest axes.
Axes coalesced(const Axes& axes);

/// The coarsest factors of which each of `a` and each of `b` is the product of a run, if there are any.
std::optional<Dims> common_factors(const Dims& a, const Dims& b);
Dims factors_of(const Axes& axes);
/// The stride of each of `factors`, which must be as fine as the axes.
Dims strides_of(const Axes& axes, const Dims& factors);

/// Dimensions by falling stride, with those of stride 0 first.
std::vector<int> outermost_first(const Dims& strides);
/// The strides of a dense array whose dimensions lie in that order.
Dims dense_strides(const Dims& sizes, const std::vector<int>& order);

struct View {
  Dims sizes, strides;
  int64_t offset = 0;
};

/// A view in the coordinates of another view of its buffer, the frame. Whatever else is indexed by the
/// frame's coordinates can then be indexed by the view's.
class Placement {
 public:
  /// Nothing if the view leaves the frame, or cannot be cut into runs along its dimensions.
  static std::optional<Placement> of(const View& view, const View& frame);

  /// For an array with these strides over the frame: the axes of a dimension of the view, and where it
  /// starts.
  Axes axes(size_t dim, const Dims& frame_strides) const;
  int64_t offset(const Dims& frame_strides) const;

 private:
  struct Run {
    int64_t size;
    /// Each step moves `step` along this dimension of the frame.
    int dim;
    int64_t step;
  };

  std::vector<std::vector<Run>> runs_;
  Dims origin_;
};

}  // namespace lockstep::replay
