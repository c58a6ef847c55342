#pragma once

#include "compute/filters.h"
#include "compute/winograd_transforms.h"

namespace lockstep::compute {

/// The sizes of a convolution's work under one scheme.
struct WinogradLayout {
  WinogradLayout(const Convolution& convolution, const WinogradScheme& scheme, int threads);

  Channels channels;
  /// The input's gradient is the same convolution with the taps reversed, unless its output's gradient makes
  /// fewer tiles. Those are then spread over overlapping tiles of the input, and a thread takes whole
  /// samples.
  bool spreads = false;
  TiledImages source, target;
  int64_t tiles_per_sample;
  /// Whether all transformed weights, or the sums of their gradient, stay in scratch from prepare() to
  /// finish().
  bool resident;
  /// How many tiles, and how many channels of each side, are taken at a time.
  int64_t chunk, k_block, n_block;
  /// An estimate of the time on one core.
  double cycles;
};

}  // namespace lockstep::compute
