#include "compute/copy.h"

#include <hwy/cache_control.h>

#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/copy.cpp"
#include <hwy/foreach_target.h>

#include "compute/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {
namespace {

// The processor's own prefetching starts too late for short rows that lie far apart.
constexpr int64_t kRowsAhead = 8;

/// Trades the off-diagonal squares of side `kSide`, and then all smaller ones.
template <int kSide, int... kLane>
HWY_INLINE void transpose_square(Floats* rows, std::integer_sequence<int, kLane...> lanes) {
  LOCKSTEP_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kSide) continue;
    const Floats upper = rows[i], lower = rows[i + kSide];
    rows[i] = __builtin_shufflevector(upper, lower, (kLane & kSide ? kLanes + kLane - kSide : kLane)...);
    rows[i + kSide] =
        __builtin_shufflevector(upper, lower, (kLane & kSide ? kLanes + kLane : kLane + kSide)...);
  }
  if constexpr (kSide > 1) transpose_square<kSide / 2>(rows, lanes);
}

template <class To, class Mask>
HWY_INLINE void put(Floats values, To* to, Mask lanes, bool accumulate) {
  store(accumulate ? values + load(to, lanes) : values, to, lanes);
}

/// Transposes the square at (i, j), with read(i, j, lanes) and write(values, j, i, lanes).
template <class Read, class Write>
HWY_INLINE void transpose_at(int64_t i, int64_t j, int64_t rows, int64_t columns, const Read& read,
                             const Write& write) {
  Floats square[kLanes];
  const bool all_rows = i + kLanes <= rows, all_columns = j + kLanes <= columns;
  if (all_rows && all_columns) {
    LOCKSTEP_UNROLL
    for (int r = 0; r < kLanes; ++r) square[r] = read(i + r, j, AllLanes{});
  } else {
    const Lanes lanes = first_lanes(columns - j);
    LOCKSTEP_UNROLL
    for (int r = 0; r < kLanes; ++r) square[r] = i + r < rows ? read(i + r, j, lanes) : Floats{};
  }
  transpose_square<kLanes / 2>(square, std::make_integer_sequence<int, kLanes>());
  if (all_rows) {
    LOCKSTEP_UNROLL
    for (int r = 0; r < kLanes; ++r)
      if (j + r < columns) write(square[r], j + r, i, AllLanes{});
  } else {
    const Lanes lanes = first_lanes(rows - i);
    LOCKSTEP_UNROLL
    for (int r = 0; r < kLanes; ++r)
      if (j + r < columns) write(square[r], j + r, i, lanes);
  }
}

/// Reads a band of rows at a time, and meanwhile fetches the next.
template <class From, class Write>
HWY_INLINE void transpose_rows(const From* from, int64_t from_row, int64_t rows, int64_t columns,
                               const Write& write) {
  const auto read = [=](int64_t i, int64_t j, auto lanes) {
    __builtin_prefetch(from + (i + kLanes) * from_row + j, 0, 2);
    return load(from + i * from_row + j, lanes);
  };
  for (int64_t i = 0; i < rows; i += kLanes)
    for (int64_t j = 0; j < columns; j += kLanes) transpose_at(i, j, rows, columns, read, write);
}

HWY_FLATTEN void scatter(float* to, const int32_t* places, const float* from, int64_t from_row, int64_t rows,
                         int64_t columns) {
  transpose_rows(from, from_row, rows, columns, [=](Floats values, int64_t j, int64_t i, auto lanes) {
    if (places[j] != kNowhere) store(values, to + places[j] + i, lanes);
  });
}

HWY_FLATTEN void gather(float* to, int64_t to_row, const float* from, const int32_t* places, int64_t rows,
                        int64_t columns, bool accumulate) {
  const auto read = [=](int64_t j, int64_t i, auto lanes) {
    return places[j] == kNowhere ? Floats{} : load(from + places[j] + i, lanes);
  };
  const auto write = [=](Floats values, int64_t i, int64_t j, auto lanes) {
    put(values, to + i * to_row + j, lanes, accumulate);
  };
  for (int64_t i = 0; i < rows; i += kLanes)
    for (int64_t j = 0; j < columns; j += kLanes) transpose_at(j, i, columns, rows, read, write);
}

template <class To, class From>
HWY_FLATTEN void copy_view(View<To> to, View<const From> from, int64_t rows, int64_t columns,
                           bool accumulate) {
  if (from.column != 1 && from.row == 1) {
    to = to.transposed();
    from = from.transposed();
    std::swap(rows, columns);
  }
  if (from.column == 1 && to.column == 1) {
    for (int64_t i = 0; i < rows; ++i, to.data += to.row, from.data += from.row) {
      for_each_vector(columns, [&](int64_t j, auto lanes) {
        __builtin_prefetch(from.data + kRowsAhead * from.row + j);
        put(load(from.data + j, lanes), to.data + j, lanes, accumulate);
      });
    }
  } else if (from.column == 1 && to.row == 1) {
    transpose_rows(from.data, from.row, rows, columns, [=](Floats values, int64_t j, int64_t i, auto lanes) {
      put(values, to.data + j * to.column + i, lanes, accumulate);
    });
  } else {
    const Lanes one = first_lanes(1);
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < columns; ++j)
        put(load(from.from(i, j).data, one), to.from(i, j).data, one, accumulate);
  }
}

template <class From>
void pack(float* to, int64_t width, int64_t panel_stride, View<const From> from, int64_t rows,
          int64_t columns) {
  // Dense rows are read a few at a time from end to end, which memory serves best.
  const int64_t band = from.column == 1 && columns > width ? kRowsAhead : rows;
  for (int64_t i = 0; i < rows; i += band) {
    float* panel = to + i * width;
    for (int64_t j = 0; j < columns; j += width, panel += panel_stride)
      copy_view(View<float>{panel, width}, from.from(i, j), std::min(band, rows - i),
                std::min(width, columns - j), false);
  }
}

void stream_zeros(View<float> to, int64_t rows, int64_t columns) {
  const hwy::HWY_NAMESPACE::ScalableTag<float> tag;
  for (int64_t i = 0; i < rows; ++i) {
    float *at = to.from(i, 0).data, *const end = at + columns;
    for (; at < end && reinterpret_cast<uintptr_t>(at) % sizeof(Floats) != 0; ++at) *at = 0;
    for (; end - at >= kLanes; at += hwy::HWY_NAMESPACE::Lanes(tag)) Stream(Zero(tag), tag, at);
    std::fill(at, end, 0.0F);
  }
  hwy::FlushStream();
}

// Highway exports no templates.
constexpr auto& copy_floats = copy_view<float, float>;
constexpr auto& copy_wider = copy_view<float, BFloat16>;
constexpr auto& copy_narrower = copy_view<BFloat16, float>;
constexpr auto& pack_floats = pack<float>;
constexpr auto& pack_wider = pack<BFloat16>;

}  // namespace
}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(copy_floats);
HWY_EXPORT(copy_wider);
HWY_EXPORT(copy_narrower);
HWY_EXPORT(pack_floats);
HWY_EXPORT(pack_wider);
HWY_EXPORT(stream_zeros);
HWY_EXPORT(scatter);
HWY_EXPORT(gather);

void copy(View<float> to, View<const float> from, int64_t rows, int64_t columns, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(copy_floats)(to, from, rows, columns, accumulate);
}

void copy(View<float> to, View<const BFloat16> from, int64_t rows, int64_t columns, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(copy_wider)(to, from, rows, columns, accumulate);
}

void copy(View<BFloat16> to, View<const float> from, int64_t rows, int64_t columns, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(copy_narrower)(to, from, rows, columns, accumulate);
}

void pack_panels(float* to, int64_t width, int64_t panel_stride, View<const float> from, int64_t rows,
                 int64_t columns) {
  HWY_DYNAMIC_DISPATCH(pack_floats)(to, width, panel_stride, from, rows, columns);
}

void pack_panels(float* to, int64_t width, int64_t panel_stride, View<const BFloat16> from, int64_t rows,
                 int64_t columns) {
  HWY_DYNAMIC_DISPATCH(pack_wider)(to, width, panel_stride, from, rows, columns);
}

void zero_uncached(View<float> to, int64_t rows, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(stream_zeros)(to, rows, columns);
}

void scatter_columns(float* to, const int32_t* places, const float* from, int64_t from_row, int64_t rows,
                     int64_t columns) {
  HWY_DYNAMIC_DISPATCH(scatter)(to, places, from, from_row, rows, columns);
}

void gather_columns(float* to, int64_t to_row, const float* from, const int32_t* places, int64_t rows,
                    int64_t columns, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(gather)(to, to_row, from, places, rows, columns, accumulate);
}

}  // namespace lockstep::compute
#endif
