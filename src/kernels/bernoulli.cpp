// MT19937 (Matsumoto and Nishimura), a whole state at a time. No word of the recurrence depends on any of the
// 226 before it, so the compiler can vectorise it.

#include "kernels/bernoulli.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/bernoulli.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::kernels::HWY_NAMESPACE {
namespace {

constexpr size_t kFar = 397, kNear = kTwisterWords - kFar;

HWY_INLINE uint32_t successor(uint32_t word, uint32_t next, uint32_t far) {
  return far ^ ((word & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

HWY_INLINE void advance(uint32_t* state) {
  for (size_t i = 0; i < kNear; ++i) state[i] = successor(state[i], state[i + 1], state[i + kFar]);
  for (size_t i = kNear; i < kTwisterWords - 1; ++i)
    state[i] = successor(state[i], state[i + 1], state[i - kNear]);
  state[kTwisterWords - 1] = successor(state[kTwisterWords - 1], state[0], state[kFar - 1]);
}

HWY_INLINE uint32_t temper(uint32_t word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9d2c5680;
  word ^= word << 15 & 0xefc60000;
  return word ^ word >> 18;
}

}  // namespace

size_t draw_bernoulli_simd(uint32_t* HWY_RESTRICT state, size_t used, double p, bool* HWY_RESTRICT out,
                           size_t count) {
  // A value is true if the low 53 bits of its two words, as a fraction, are below p.
  const auto limit = static_cast<uint64_t>(std::ceil(std::ldexp(p, 53)));
  const uint32_t high_limit = limit >> 32, low_limit = limit;
  constexpr size_t kBatch = 2048;
  uint32_t words[2 * kBatch];
  for (size_t done = 0; done < count; done += kBatch) {
    const size_t values = std::min(kBatch, count - done);
    for (size_t drawn = 0; drawn < 2 * values;) {
      if (used == kTwisterWords) advance(state), used = 0;
      const size_t run = std::min(kTwisterWords - used, 2 * values - drawn);
      for (size_t i = 0; i < run; ++i) words[drawn + i] = temper(state[used + i]);
      drawn += run, used += run;
    }
    for (size_t i = 0; i < values; ++i)
      out[done + i] = (words[2 * i] & 0x1fffff) < high_limit + (words[2 * i + 1] < low_limit);
  }
  return used;
}

}  // namespace lockstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::kernels {

HWY_EXPORT(draw_bernoulli_simd);

size_t draw_bernoulli(std::span<uint32_t, kTwisterWords> state, size_t used, double p, bool* out,
                      size_t count) {
  return HWY_DYNAMIC_DISPATCH(draw_bernoulli_simd)(state.data(), used, p, out, count);
}

}  // namespace lockstep::kernels
#endif
