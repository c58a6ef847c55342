#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep::kernels {

inline constexpr size_t kTwisterWords = 624;

/// Draws `count` values that are true with probability `p`, as ATen's bernoulli_ does: each from two words of
/// a Mersenne Twister, of whose `state` the first `used` words are spent. Returns how many are spent then.
size_t draw_bernoulli(std::span<uint32_t, kTwisterWords> state, size_t used, double p, bool* out,
                      size_t count);

}  // namespace lockstep::kernels
