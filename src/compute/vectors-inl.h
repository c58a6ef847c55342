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

#include "compute/copy.h"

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
HWY_INLINE int count_of(Lanes lanes) { return __builtin_popcount(_mm256_movemask_ps((__m256)lanes)); }
HWY_INLINE Floats load(const float* from, Lanes lanes) { return _mm256_maskload_ps(from, (__m256i)lanes); }
HWY_INLINE void store(Floats values, float* to, Lanes lanes) {
  _mm256_maskstore_ps(to, (__m256i)lanes, values);
}
HWY_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#else
using Lanes = int64_t;
HWY_INLINE Lanes first_lanes(int64_t count) { return std::min<int64_t>(count, kLanes); }
HWY_INLINE int count_of(Lanes lanes) { return static_cast<int>(lanes); }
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

// Elements narrower than a lane. Their loads take a mask only on AVX-512, and elsewhere go through a copy.
template <class T>
struct NarrowOf {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};

template <class T>
HWY_INLINE Ints load_narrow(const T* from, AllLanes /*all*/) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  const hwy::HWY_NAMESPACE::ScalableTag<uint32_t> wide;
  return (Ints)PromoteTo(wide, LoadU(hwy::HWY_NAMESPACE::Rebind<T, decltype(wide)>(), from)).raw;
#else
  typename NarrowOf<T>::Type narrow;
  std::memcpy(&narrow, from, sizeof(narrow));
  return __builtin_convertvector(narrow, Ints);
#endif
}

template <class T>
HWY_INLINE void store_narrow(Ints values, T* to, AllLanes /*all*/) {
#if HWY_ARCH_X86 && HWY_TARGET == HWY_AVX2
  const hwy::HWY_NAMESPACE::CappedTag<T, kLanes> narrow;
  StoreU(DemoteTo(narrow, hwy::HWY_NAMESPACE::Vec256<int32_t>{(__m256i)values}), narrow, to);
#else
  const auto narrow = __builtin_convertvector(values, typename NarrowOf<T>::Type);
  std::memcpy(to, &narrow, sizeof(narrow));
#endif
}

template <class T>
HWY_INLINE Ints load_narrow(const T* from, Lanes lanes) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (sizeof(T) == 1)
    return (Ints)_mm512_maskz_cvtepu8_epi32(lanes, _mm_maskz_loadu_epi8(lanes, from));
  return (Ints)_mm512_maskz_cvtepu16_epi32(lanes, _mm256_maskz_loadu_epi16(lanes, from));
#else
  T all[kLanes] = {};
  std::copy_n(from, count_of(lanes), all);
  return load_narrow(all, AllLanes{});
#endif
}

template <class T>
HWY_INLINE void store_narrow(Ints values, T* to, Lanes lanes) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (sizeof(T) == 1) return _mm512_mask_cvtepi32_storeu_epi8(to, lanes, (__m512i)values);
  _mm512_mask_cvtepi32_storeu_epi16(to, lanes, (__m512i)values);
#else
  T all[kLanes];
  store_narrow(values, all, AllLanes{});
  std::copy_n(all, count_of(lanes), to);
#endif
}

template <class Mask>
HWY_INLINE Floats load(const BFloat16* from, Mask lanes) {
  return (Floats)(load_narrow(reinterpret_cast<const uint16_t*>(from), lanes) << 16);
}

/// Rounds to the nearest, and ties to even.
template <class Mask>
HWY_INLINE void store(Floats values, BFloat16* to, Mask lanes) {
  using Bits [[gnu::vector_size(kLanes * 4)]] = uint32_t;
  const Bits bits = (Bits)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_narrow((Ints)(bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (Ints)rounded,
               reinterpret_cast<uint16_t*>(to), lanes);
}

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
