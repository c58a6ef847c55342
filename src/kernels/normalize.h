#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep::kernels {

/// Writes pixel * scale + shift. `scale` and `shift` have one length and repeat along the pixels, so they
/// hold the channels' values, many times over for speed.
void normalize(const uint8_t* pixels, float* out, size_t count, std::span<const float> scale,
               std::span<const float> shift);

}  // namespace lockstep::kernels
