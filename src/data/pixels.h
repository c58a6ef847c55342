#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::data {

inline constexpr int kRgb = 3;

struct Size {
  int width = 0, height = 0;

  size_t area() const { return static_cast<size_t>(width) * height; }
  bool operator==(const Size&) const = default;
};

struct Rect {
  int x = 0, y = 0, width = 0, height = 0;
};

/// A view of interleaved bytes, from its top left pixel on.
struct Pixels {
  const uint8_t* data;
  ptrdiff_t stride;
  int channels = kRgb;

  Pixels from(int x, int y) const { return {data + y * stride + ptrdiff_t{x} * channels, stride, channels}; }
};

}  // namespace lockstep::data
