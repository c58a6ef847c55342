// Functions on the exponential, within about 2e-7 of the larger of 1 and their value. Included once for each
// instruction set.

#if defined(LOCKSTEP_COMPUTE_FUNCTIONS) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_COMPUTE_FUNCTIONS
#undef LOCKSTEP_COMPUTE_FUNCTIONS
#else
#define LOCKSTEP_COMPUTE_FUNCTIONS
#endif

#include <numbers>

#include "compute/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {

HWY_INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & INT32_MAX); }

/// With the highest power's coefficient first.
template <class... Lower>
HWY_INLINE Floats polynomial(Floats x, float highest, Lower... lower) {
  Floats sum = splat(highest);
  ((sum = mul_add(sum, x, splat(lower))), ...);
  return sum;
}

/// Takes a smaller argument as `least`, which by default gives 0.
HWY_INLINE Floats exponential(Floats x, float least = -104) {
  x = x < least ? least : x;
  x = x > 89 ? 89 : x;
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Floats shifted = mul_add(x, splat(std::numbers::log2e_v<float>), splat(kRounder)),
               twos = shifted - kRounder;
  const Floats rest = mul_add(twos, splat(2.12194440e-4F), mul_add(twos, splat(-0.693359375F), x));
  // The coefficients with the least relative error up to log(2) / 2.
  const Floats series =
      polynomial(rest, 0.00138436621F, 0.00837415747F, 0.041668002F, 0.166664312F, 0.499999942F, 1.0F, 1.0F);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return _mm512_maskz_scalef_ps(0xffff, series, twos);
#else
  // In two factors, as the power itself may be out of range.
  const Ints power = (Ints)shifted - (Ints)splat(kRounder), half = power >> 1;
  return series * (Floats)((half + 127) << 23) * (Floats)((power - half + 127) << 23);
#endif
}

HWY_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

HWY_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats size = magnitude(x), power = exponential(-2 * size, -40);
  // Near 0 that difference would lose its digits, and Taylor's series keeps them.
  const Floats near = size * polynomial(x * x, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F);
  return (Floats)((Ints)(size < 0.3F ? near : (1 - power) / (1 + power)) | ((Ints)x & INT32_MIN));
}

/// The standard normal distribution's density at a point, and its share below.
struct Normal {
  Floats density, below;
};

/// By formula 7.1.26 of Abramowitz and Stegun.
HWY_INLINE Normal normal_at(Floats x) {
  constexpr float kRoot = std::numbers::sqrt2_v<float> / 2;
  const Floats t = 1 / mul_add(magnitude(x), splat(0.3275911F * kRoot), splat(1)),
               height = exponential(x * x * -0.5F);
  const Floats tail = polynomial(t, 1.061405429F / 2, -1.453152027F / 2, 1.421413741F / 2, -0.284496736F / 2,
                                 0.254829592F / 2) *
                      t * height;
  return {height * (std::numbers::inv_sqrtpi_v<float> * kRoot), x < 0 ? tail : 1 - tail};
}

}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
