#pragma once

#include <cstdint>

namespace lockstep::compute {

/// How a convolution or pooling slides along one side of an image. Output o sees inputs
/// o * stride - padding + tap * dilation, of which those outside the image are padding.
struct Window {
  int64_t in = 1, out = 1;
  int64_t taps = 1, stride = 1, padding = 0, dilation = 1;
};

}  // namespace lockstep::compute
