// Each row of the result first blends whole source rows, which suits the widest vectors. Then each of its
// pixels blends columns of that one row, with a pixel's channels in one short vector.

#include "kernels/resample.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/resample.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::kernels::HWY_NAMESPACE {

constexpr int kLanes = 4;
using Pixel = float __attribute__((vector_size(kLanes * sizeof(float))));

void blend_rows(const uint8_t* HWY_RESTRICT source, ptrdiff_t stride, const float* weights, int taps,
                float* HWY_RESTRICT out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = source[i] * weights[0];
  for (int tap = 1; tap < taps; ++tap) {
    const float weight = weights[tap];
    if (weight == 0) continue;
    const uint8_t* row = source + tap * stride;
    for (size_t i = 0; i < count; ++i) out[i] += row[i] * weight;
  }
}

// Spare lanes spill into the next pixel, which then overwrites them. A `Width` of 0 stands for any.
template <int Width>
void blend_columns(const float* row, int channels, const Taps& taps, float* out) {
  const int width = Width > 0 ? Width : taps.width;
  const float* weights = taps.weights.data();
  for (const int start : taps.starts) {
    for (int channel = 0; channel < channels; channel += kLanes) {
      Pixel sum = {0.5, 0.5, 0.5, 0.5};  // so that truncation rounds
      for (int tap = 0; tap < width; ++tap) {
        Pixel pixel;
        std::memcpy(&pixel, row + (start + tap) * channels + channel, sizeof pixel);
        sum += pixel * weights[tap];
      }
      std::memcpy(out + channel, &sum, sizeof sum);
    }
    weights += width;
    out += channels;
  }
}

void truncate(const float* HWY_RESTRICT values, uint8_t* HWY_RESTRICT out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<int32_t>(values[i]);
}

void resample_rows(const uint8_t* source, ptrdiff_t source_stride, int channels, const Taps& columns,
                   const Taps& rows, uint8_t* out, ptrdiff_t out_stride) {
  const size_t wide = static_cast<size_t>(columns.length) * channels,
               narrow = columns.starts.size() * channels;
  std::vector<float> blended(wide + kLanes), result(narrow + kLanes);
  const auto across = columns.width == 2   ? blend_columns<2>
                      : columns.width == 3 ? blend_columns<3>
                      : columns.width == 4 ? blend_columns<4>
                                           : blend_columns<0>;
  for (size_t y = 0; y < rows.starts.size(); ++y) {
    blend_rows(source + rows.starts[y] * source_stride, source_stride, &rows.weights[y * rows.width],
               rows.width, blended.data(), wide);
    across(blended.data(), channels, columns, result.data());
    truncate(result.data(), out + y * out_stride, narrow);
  }
}

}  // namespace lockstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::kernels {

HWY_EXPORT(resample_rows);

Taps::Taps(int64_t from, int64_t to, int64_t first, int count) : starts(count) {
  const double scale = static_cast<double>(from) / to, reach = std::max(scale, 1.0);
  const auto center = [&](int i) { return (first + i + 0.5) * scale; };
  const auto edge = [&](double at) { return static_cast<int>(std::clamp<double>(at + 0.5, 0, from)); };
  begin = edge(center(0) - reach);
  length = edge(center(count - 1) + reach) - begin;
  for (int i = 0; i < count; ++i) width = std::max(width, edge(center(i) + reach) - edge(center(i) - reach));
  weights.resize(static_cast<size_t>(count) * width);
  for (int i = 0; i < count; ++i) {
    starts[i] = std::min(edge(center(i) - reach) - begin, length - width);
    float* own = &weights[static_cast<size_t>(i) * width];
    double sum = 0;
    for (int tap = 0; tap < width; ++tap)
      sum += own[tap] = std::max(0.0, reach - std::abs(begin + starts[i] + tap + 0.5 - center(i)));
    for (int tap = 0; tap < width; ++tap) own[tap] /= sum;
  }
}

void resample(const uint8_t* source, ptrdiff_t source_stride, int channels, const Taps& columns,
              const Taps& rows, uint8_t* out, ptrdiff_t out_stride) {
  HWY_DYNAMIC_DISPATCH(resample_rows)(source, source_stride, channels, columns, rows, out, out_stride);
}

}  // namespace lockstep::kernels
#endif
