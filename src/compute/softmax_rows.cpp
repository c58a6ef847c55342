#include "compute/softmax_rows.h"

#include <array>
#include <cmath>
#include <utility>

#include "compute/microkernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/softmax_rows.cpp"
#include <hwy/foreach_target.h>

#include "compute/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {
namespace {

/// 0 where it would be subnormal, which some processors multiply slowly.
HWY_INLINE Floats weight_of(Floats score) { return score < -87 ? 0 : exponential(score, -87); }

template <int kDistance = kLanes / 2, class Combine, int... kLane>
HWY_INLINE float fold(Floats values, const Combine& combine, std::integer_sequence<int, kLane...> lanes) {
  values = combine(values, __builtin_shufflevector(values, values, (kLane ^ kDistance)...));
  if constexpr (kDistance > 1) return fold<kDistance / 2>(values, combine, lanes);
  return values[0];
}

HWY_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

HWY_INLINE float sum_of(Floats values) {
  return fold(values, [](Floats a, Floats b) { return a + b; }, std::make_integer_sequence<int, kLanes>());
}
HWY_INLINE float largest_of(Floats values) {
  return fold(values, larger, std::make_integer_sequence<int, kLanes>());
}

/// Positive in the lanes from `column` on that the row sees.
HWY_INLINE Ints places_left(const Scores& scores, int64_t row, int64_t column) {
  return static_cast<int32_t>(std::min(scores.columns, scores.seen_by_first + row) - column) - lane_numbers();
}

HWY_INLINE Floats score_at(const Scores& scores, int64_t row, int64_t column) {
  const int64_t at = row * scores.stride + column;
  const Floats scaled = load(scores.data + at) * scores.scale;
  return places_left(scores, row, column) > 0 ? scores.mask ? scaled + load(scores.mask + at) : scaled
                                              : -INFINITY;
}

// Each pass goes through all rows, so that they overlap while each waits for its own result.
HWY_FLATTEN void softmax(const Scores& block, View<float> logsumexp) {
  const Scores scores = block;
  std::array<float, kRowChunk> peaks, sums;
  for (int64_t row = 0; row < scores.rows; ++row) {
    Floats largest = splat(-INFINITY);
    for (int64_t column = 0; column < scores.columns; column += kLanes) {
      const Floats score = score_at(scores, row, column);
      store(score, scores.data + row * scores.stride + column);
      largest = larger(score, largest);
    }
    const float peak = largest_of(largest);
    peaks[row] = peak == -INFINITY ? 0 : peak;
  }
  for (int64_t row = 0; row < scores.rows; ++row) {
    float* const data = scores.data + row * scores.stride;
    const float peak = peaks[row];
    Floats sum = {};
    for (int64_t column = 0; column < scores.columns; column += kLanes) {
      const Floats weight = weight_of(load(data + column) - peak);
      store(weight, data + column);
      sum += weight;
    }
    sums[row] = sum_of(sum);
  }
  for (int64_t row = 0; row < scores.rows; ++row) {
    float* const data = scores.data + row * scores.stride;
    const float sum = sums[row] == 0 ? 1 : sums[row], share = 1 / sum;
    for (int64_t column = 0; column < scores.columns; column += kLanes)
      store(load(data + column) * share, data + column);
    *logsumexp.from(row, 0).data = peaks[row] + std::log(sum);
  }
}

HWY_FLATTEN void softmax_gradient(const Scores& block, float* changes, View<const float> logsumexp,
                                  const float* dots) {
  const Scores scores = block;
  for (int64_t row = 0; row < scores.rows; ++row) {
    const float shift = *logsumexp.from(row, 0).data, dot = dots[row];
    for (int64_t column = 0, at = row * scores.stride; column < scores.columns;
         column += kLanes, at += kLanes) {
      const Floats probability = weight_of(score_at(scores, row, column) - shift);
      store(probability, scores.data + at);
      store(probability * scores.scale * (load(changes + at) - dot), changes + at);
    }
  }
}

HWY_FLATTEN void dot_products(float* dots, const float* a, const float* b, int64_t stride, int64_t rows,
                              int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, a += stride, b += stride) {
    Floats sum = {};
    for_each_vector(columns,
                    [&](int64_t at, auto lanes) { sum += load(a + at, lanes) * load(b + at, lanes); });
    dots[row] = sum_of(sum);
  }
}

}  // namespace
}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(softmax);
HWY_EXPORT(softmax_gradient);
HWY_EXPORT(dot_products);

void softmax_rows(const Scores& scores, View<float> logsumexp) {
  HWY_DYNAMIC_DISPATCH(softmax)(scores, logsumexp);
}

void softmax_gradient_rows(const Scores& scores, float* changes, View<const float> logsumexp,
                           const float* dots) {
  HWY_DYNAMIC_DISPATCH(softmax_gradient)(scores, changes, logsumexp, dots);
}

void dot_rows(float* dots, const float* a, const float* b, int64_t stride, int64_t rows, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(dot_products)(dots, a, b, stride, rows, columns);
}

}  // namespace lockstep::compute
#endif
