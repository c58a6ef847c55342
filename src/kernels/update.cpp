// The update goes through memory in blocks small enough to stay in the first-level cache, so its three loops
// (sum, rule, publish) cost one pass. The compiler vectorises them for each instruction set.

#include "kernels/update.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/reduce.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::kernels::HWY_NAMESPACE {
namespace {

// Short enough for the streams of all ranks to be prefetched side by side.
constexpr size_t kBlock = 64;

// Elements from `offset` on as type T: in place, or widened into `spare` if they are of a half type.
template <class T>
HWY_INLINE const T* read(DType dtype, const std::byte* array, size_t offset, size_t count, T* spare) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype != DType::Float32) {
      widen(dtype, array + 2 * offset, spare, count);
      return spare;
    }
  }
  return reinterpret_cast<const T*>(array) + offset;
}

template <class T>
HWY_INLINE void write(DType dtype, std::byte* array, size_t offset, size_t count, const T* values) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype != DType::Float32) return narrow(dtype, values, array + 2 * offset, count);
  }
  T* out = reinterpret_cast<T*>(array) + offset;
  for (size_t i = 0; i < count; ++i) out[i] = values[i];
}

template <class T, Method method>
HWY_INLINE void update_block(const Update& job, const UpdateRule<T> rule, size_t offset, size_t count) {
  alignas(64) T values[kBlock] = {};
  alignas(64) T spare[kBlock];
  for (const std::byte* source : job.gradients) {
    const T* gradient = read(job.dtype, source, offset, count, spare);
    for (size_t i = 0; i < count; ++i) values[i] += gradient[i];
  }
  const T* weights = read(job.dtype, job.weights, offset, count, spare);
  T* first = static_cast<T*>(job.moments[0]);
  T* second = static_cast<T*>(job.moments[1]);
  T* peak = static_cast<T*>(job.moments[2]);
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) {
    values[i] = rule.template apply<method>(weights[i], values[i], first, second, peak, offset + i);
  }
  for (std::byte* target : job.targets) write(job.dtype, target, offset, count, values);
}

template <class T, Method method>
HWY_NOINLINE void update_range(const Update& job, size_t begin, size_t end) {
  const auto rule = job.rule.as<T>();
  for (; begin + kBlock <= end; begin += kBlock) update_block<T, method>(job, rule, begin, kBlock);
  for (; begin < end; ++begin) update_block<T, method>(job, rule, begin, 1);
}

template <class T>
void update_as(const Update& job, size_t begin, size_t end) {
  using enum Method;
  constexpr std::array kByMethod = {update_range<T, Sgd>, update_range<T, Momentum>, update_range<T, Adam>,
                                    update_range<T, AmsGrad>};
  kByMethod[static_cast<size_t>(job.method)](job, begin, end);
}

template <class T>
double sum_of_squares_as(DType dtype, const std::byte* array, size_t count) {
  alignas(64) double sums[kBlock] = {};
  alignas(64) T spare[kBlock];
  size_t offset = 0;
  for (; offset + kBlock <= count; offset += kBlock) {
    const T* values = read(dtype, array, offset, kBlock, spare);
    for (size_t i = 0; i < kBlock; ++i) sums[i] += double{values[i]} * values[i];
  }
  const T* tail = read(dtype, array, offset, count - offset, spare);
  for (size_t i = 0; i < count - offset; ++i) sums[i] += double{tail[i]} * tail[i];
  return std::accumulate(sums, sums + kBlock, 0.0);
}

}  // namespace

void update_simd(const Update& job, size_t begin, size_t end) {
  (job.dtype == DType::Float64 ? update_as<double> : update_as<float>)(job, begin, end);
}

double sum_of_squares_simd(DType dtype, const std::byte* values, size_t count) {
  return (dtype == DType::Float64 ? sum_of_squares_as<double> : sum_of_squares_as<float>)(dtype, values,
                                                                                          count);
}

}  // namespace lockstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::kernels {

HWY_EXPORT(update_simd);
HWY_EXPORT(sum_of_squares_simd);

void update(const Update& job, size_t begin, size_t end) {
  HWY_DYNAMIC_DISPATCH(update_simd)(job, begin, end);
}

double sum_of_squares(DType dtype, const std::byte* values, size_t count) {
  return HWY_DYNAMIC_DISPATCH(sum_of_squares_simd)(dtype, values, count);
}

}  // namespace lockstep::kernels
#endif
