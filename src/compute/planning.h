#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "support/arithmetic.h"

namespace lockstep::compute {

/// The floats in a cache line.
inline constexpr int64_t kLine = 16;

/// The floats of an operand that is used again and again. They stay in a second-level cache of 1 MiB while
/// the other operands stream past.
inline constexpr int64_t kCachedFloats = 96 << 10;

/// Into how many parts to divide a number of multiplications, so that each is worth waking a thread.
inline int parts_for(int64_t multiplications, int threads) {
  return static_cast<int>(std::clamp<int64_t>(multiplications >> 19, 1, threads));
}

/// The multiple of `unit` that covers `count` in the fewest and most even blocks of about `most` or less.
inline int64_t even_block(int64_t count, int64_t most, int64_t unit = 1) {
  const int64_t units = divide_up(count, unit);
  return divide_up(units, divide_up(units, std::max<int64_t>(most / unit, 1))) * unit;
}

/// Where part `part` of `parts` starts, if `count` is divided at multiples of `unit`.
inline int64_t boundary(int64_t count, int64_t part, int64_t parts, int64_t unit = 1) {
  return std::min(count, divide_up(count, unit) * part / parts * unit);
}

/// An odd number of whole lines, so that things this far apart spread over all of a cache's sets.
inline int64_t spread(int64_t floats) { return (divide_up(floats, kLine) | 1) * kLine; }

template <class T = float>
T* as(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

}  // namespace lockstep::compute
