#pragma once

#include <cstdint>

namespace lockstep::compute {

enum class BFloat16 : uint16_t {};

/// A matrix in memory, with strides in elements.
template <class T>
struct View {
  T* data = nullptr;
  int64_t row = 0, column = 1;

  View from(int64_t i, int64_t j) const { return {data + i * row + j * column, row, column}; }
  View transposed() const { return {data, column, row}; }
};

/// Copies between any two layouts, or adds. It is fast if each has a stride of 1.
void copy(View<float> to, View<const float> from, int64_t rows, int64_t columns, bool accumulate = false);
void copy(View<float> to, View<const BFloat16> from, int64_t rows, int64_t columns, bool accumulate = false);
void copy(View<BFloat16> to, View<const float> from, int64_t rows, int64_t columns, bool accumulate = false);

/// Copies into panels of `width` columns, each with dense rows, that lie `panel_stride` apart.
void pack_panels(float* to, int64_t width, int64_t panel_stride, View<const float> from, int64_t rows,
                 int64_t columns);
void pack_panels(float* to, int64_t width, int64_t panel_stride, View<const BFloat16> from, int64_t rows,
                 int64_t columns);

/// For memory that will not be read soon: where the processor can, it is written without being fetched first.
void zero_uncached(View<float> to, int64_t rows, int64_t columns);

/// Marks a line that a table of places leaves out.
inline constexpr int32_t kNowhere = -1;

/// to[places[j] + i] = from[i * from_row + j]
void scatter_columns(float* to, const int32_t* places, const float* from, int64_t from_row, int64_t rows,
                     int64_t columns);

/// to[i * to_row + j] = from[places[j] + i], or 0 if that is nowhere. It can add instead.
void gather_columns(float* to, int64_t to_row, const float* from, const int32_t* places, int64_t rows,
                    int64_t columns, bool accumulate);

}  // namespace lockstep::compute
