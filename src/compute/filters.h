#pragma once

#include <vector>

#include "compute/convolution.h"
#include "compute/prefetch.h"

namespace lockstep::compute {

/// A convolution's channels, as those of the matrix products that compute it. A weight's gradient counts as
/// the output does: its `k` are the input's channels, though pixels are what it sums over.
struct Channels {
  explicit Channels(const Convolution& convolution);

  /// Of whole pixels.
  int64_t source, target;
  /// A depthwise convolution is taken as one group with a `k` of 1, in which each column has its own source.
  bool depthwise;
  int64_t groups, k, n;
  /// Of a panel.
  int64_t width;
};

/// Some of the channels of one group.
struct Patch {
  int64_t group, first_k, k, first_n, n;
};

/// Moves patches of weights between the user's layout and the microkernel's: [panel][tap][k_block][width].
class Filters {
 public:
  /// Only `taps` are packed, in that order.
  Filters(const Convolution& convolution, const std::vector<int64_t>& taps, int64_t k_block);

  int64_t tap_stride() const { return k_block_ * channels_.width; }
  int64_t panel_stride() const { return used_taps_ * tap_stride(); }
  /// For a patch of `n` columns.
  int64_t floats(int64_t n) const;

  /// Adds the weights of `patch`.
  void foresee(Prefetch& prefetch, const float* weights, const Patch& patch) const;
  void pack(float* packed, const float* weights, const Patch& patch) const;
  /// For a weight's gradient. That of the other taps is 0.
  void unpack(float* weights, const float* packed, const Patch& patch, bool accumulate) const;

 private:
  int64_t offset_of(const Patch& patch) const;

  Channels channels_;
  bool backward_;
  int64_t k_block_, taps_, used_taps_;
  // The distances between the weights of neighbouring output and input channels.
  int64_t output_stride_, input_stride_;
  // Whether to move a tap at a time, as suits channels-last weights.
  bool by_taps_;
  // Where each tap starts in a panel. Unless by taps, or backward: where each weight of an output channel
  // goes.
  std::vector<int32_t> places_;
};

}  // namespace lockstep::compute
