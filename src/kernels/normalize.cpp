#include "kernels/normalize.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/normalize.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::kernels::HWY_NAMESPACE {

void normalize_run(const uint8_t* HWY_RESTRICT pixels, float* HWY_RESTRICT out, size_t count,
                   const float* scale, const float* shift) {
  for (size_t i = 0; i < count; ++i) out[i] = pixels[i] * scale[i] + shift[i];
}

}  // namespace lockstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::kernels {

HWY_EXPORT(normalize_run);

void normalize(const uint8_t* pixels, float* out, size_t count, std::span<const float> scale,
               std::span<const float> shift) {
  for (size_t done = 0; done < count; done += scale.size()) {
    const size_t length = std::min(scale.size(), count - done);
    HWY_DYNAMIC_DISPATCH(normalize_run)(pixels + done, out + done, length, scale.data(), shift.data());
  }
}

}  // namespace lockstep::kernels
#endif
