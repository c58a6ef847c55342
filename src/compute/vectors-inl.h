// The vector type of the instruction set being compiled. As Highway's own headers are, this one is included
// once for each. It uses the compiler's vectors, as Highway 1.0's portable target has one lane under GCC 12.

#if defined(LOCKSTEP_COMPUTE_VECTORS) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_COMPUTE_VECTORS
#undef LOCKSTEP_COMPUTE_VECTORS
#else
#define LOCKSTEP_COMPUTE_VECTORS
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifndef LOCKSTEP_UNROLL
/// Before a loop over an array that is to live in registers.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 36")
#endif

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {

constexpr int kLanes = HWY_ARCH_X86 ? std::max(HWY_MAX_BYTES, 16) / 4 : 4;
using Floats [[gnu::vector_size(kLanes * 4)]] = float;
using Ints [[gnu::vector_size(kLanes * 4)]] = int32_t;
using LooseFloats [[gnu::vector_size(kLanes * 4), gnu::aligned(1)]] = float;

/// Stands for every lane of a vector, where `Lanes` stands for the first few.
struct AllLanes {};

HWY_INLINE Floats splat(float value) { return value - Floats{}; }
HWY_INLINE Floats load(const float* from, AllLanes /*all*/ = {}) {
  return *reinterpret_cast<const LooseFloats*>(from);
}
HWY_INLINE void store(Floats values, float* to, AllLanes /*all*/ = {}) {
  *reinterpret_cast<LooseFloats*>(to) = values;
}

HWY_INLINE Ints lane_numbers() {
  Ints numbers = {};
  LOCKSTEP_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Memory beyond the chosen lanes is not touched, and they load as 0.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
using Lanes = __mmask16;
HWY_INLINE Lanes first_lanes(int64_t count) { return _bzhi_u32(0xffff, std::min<int64_t>(count, kLanes)); }
HWY_INLINE Floats load(const float* from, Lanes lanes) { return _mm512_maskz_loadu_ps(lanes, from); }
HWY_INLINE void store(Floats values, float* to, Lanes lanes) { _mm512_mask_storeu_ps(to, lanes, values); }
HWY_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#elif HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
using Lanes = Ints;
HWY_INLINE Lanes first_lanes(int64_t count) {
  return lane_numbers() < static_cast<int32_t>(std::min<int64_t>(count, kLanes));
}
HWY_INLINE Floats load(const float* from, Lanes lanes) { return _mm256_maskload_ps(from, (__m256i)lanes); }
HWY_INLINE void store(Floats values, float* to, Lanes lanes) {
  _mm256_maskstore_ps(to, (__m256i)lanes, values);
}
HWY_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#else
using Lanes = int64_t;
HWY_INLINE Lanes first_lanes(int64_t count) { return std::min<int64_t>(count, kLanes); }
HWY_INLINE Floats load(const float* from, Lanes lanes) {
  Floats values = {};
  std::memcpy(&values, from, lanes * sizeof(float));
  return values;
}
HWY_INLINE void store(Floats values, float* to, Lanes lanes) {
  std::memcpy(to, &values, lanes * sizeof(float));
}
HWY_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

/// Calls body(first, lanes) for each vector of `count` elements.
template <class Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, AllLanes{});
  if (first < count) body(first, first_lanes(count - first));
}

}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
