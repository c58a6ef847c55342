// Each target pixel gathers from the sources that its taps reach, so a gradient too is written once and in
// order.

#include "compute/pooling.h"

#include <cmath>
#include <vector>

#include "compute/planning.h"
#include "compute/regions.h"
#include "compute/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/pooling.cpp"
#include <hwy/foreach_target.h>

#include "compute/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {
namespace {

using Kind = Pooling::Kind;

/// One side of the images.
struct Side {
  Side(const Window& window, bool backward, bool count_include_pad)
      : zones(zones_of(window, backward)),
        sources(backward ? window.out : window.in),
        zone_of(backward ? window.in : window.out) {
    for (size_t index = 0; index < zones.size(); ++index)
      for (int64_t i = 0; i < zones[index].count; ++i)
        zone_of[zones[index].target + i * zones[index].target_step] = index;
    for (int64_t out = 0; out < window.out; ++out) {
      const int64_t start = out * window.stride - window.padding,
                    margin = count_include_pad ? window.padding : 0;
      divisors.push_back(std::min(start + window.taps, window.in + margin) - std::max(start, -margin));
    }
  }

  int64_t targets() const { return std::ssize(zone_of); }

  std::vector<Zone> zones;
  int64_t sources;
  std::vector<uint32_t> zone_of;
  /// What each output's average counts along this side.
  std::vector<float> divisors;
};

/// A winner is the number of its tap.
template <Kind kKind, class T>
class Pool final : public Kernel {
 public:
  Pool(const Pooling& pooling, int threads)
      : rows_(pooling.rows, kBackward, pooling.count_include_pad),
        columns_(pooling.columns, kBackward, pooling.count_include_pad),
        channels_(pooling.channels),
        threads_(threads) {
    for (const Zone& down : rows_.zones) {
      for (const Zone& across : columns_.zones) {
        std::vector<Tap>& taps = taps_.emplace_back();
        for (const Contact& i : down.contacts) {
          for (const Contact& j : across.contacts) {
            taps.push_back({static_cast<int32_t>(i.tap * pooling.columns.taps + j.tap), i.source, j.source,
                            (i.source * columns_.sources + j.source) * channels_});
          }
        }
      }
    }
  }

  void run(Operands operands, std::byte* /*scratch*/, int64_t /*first*/, int64_t count) const override {
    const int64_t rows = count * rows_.targets();
    const int64_t pixels =
        count * std::max(rows_.targets() * columns_.targets(), rows_.sources * columns_.sources);
    const int parts = parts_for(pixels * channels_ * kLine, threads_);
    in_parts(threads_, parts, [&](int part) {
      for (int64_t row = boundary(rows, part, parts); row < boundary(rows, part + 1, parts); ++row)
        pool_row(operands, row);
    });
  }

 private:
  static constexpr bool kIsMax = kKind == Kind::Max || kKind == Kind::MaxGradient;
  static constexpr bool kBackward = kKind == Kind::MaxGradient || kKind == Kind::AverageGradient;

  /// A contact in both directions. Its source lies `rows` and `columns`, or `elements`, after the first
  /// one's.
  struct Tap {
    int32_t number;
    int64_t rows, columns, elements;
  };

  /// What stays the same along a row of targets in one zone.
  struct Run {
    const T* sources;
    T* targets;
    uint8_t* winners;
    std::span<const Tap> taps;
  };

  HWY_FLATTEN void pool_row(Operands operands, int64_t row) const {
    const int64_t y = row % rows_.targets(), channels = channels_;
    const Zone& down = rows_.zones[rows_.zone_of[y]];
    const int64_t source_y = down.source + (y - down.target) / down.target_step * down.source_step;
    const int64_t source_row =
        (row / rows_.targets() * rows_.sources + source_y) * columns_.sources * channels;
    const int64_t target_row = row * columns_.targets() * channels;
    const std::vector<Tap>* taps = &taps_[rows_.zone_of[y] * columns_.zones.size()];
    for (const Zone& across : columns_.zones) {
      const int64_t source = source_row + across.source * channels,
                    target = target_row + across.target * channels;
      Run run = {as<T>(operands[0]) + source, as<T>(operands[kKind == Kind::MaxGradient ? 2 : 1]) + target,
                 nullptr, *taps++};
      if (kKind == Kind::Max) run.winners = as<uint8_t>(operands[2]) + target;
      if (kKind == Kind::MaxGradient) run.winners = as<uint8_t>(operands[1]) + source;
      const int64_t count = across.count, source_step = across.source_step * channels,
                    target_step = across.target_step * channels;
      for (int64_t i = 0; i < count; ++i) {
        // An average's divisor belongs to its output.
        const float* row_divisor = rows_.divisors.data() + (kBackward ? source_y : y);
        const float* column_divisor =
            columns_.divisors.data() + (kBackward ? across.source : across.target) + i;
        int64_t done = 0;
        for (; done + 2 * kLanes <= channels; done += 2 * kLanes)
          pool<2>(run, done, AllLanes{}, row_divisor, column_divisor);
        for_each_vector(channels - done, [&](int64_t at, auto lanes) {
          pool<1>(run, done + at, lanes, row_divisor, column_divisor);
        });
        run.sources += source_step;
        run.targets += target_step;
        if (kIsMax) run.winners += kBackward ? source_step : target_step;
      }
    }
  }

  template <int kVectors, class Mask>
  static HWY_INLINE void pool(const Run& run, int64_t channel, Mask lanes, const float* row_divisor,
                              const float* column_divisor) {
    Floats results[kVectors];
    Ints winners[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      results[v] = splat(kKind == Kind::Max ? -INFINITY : 0);
      winners[v] = Ints{} + (kKind == Kind::Max ? run.taps[0].number : 0);
    }
    for (const Tap& tap : run.taps) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = tap.elements + channel + v * kLanes;
        const Floats value = load(run.sources + at, lanes);
        if constexpr (kKind == Kind::Max) {
          // The first of equal values wins, and the last NaN.
          const Ints wins = (value > results[v]) | (value != value);  // NOLINT(misc-redundant-expression)
          winners[v] = wins ? tap.number : winners[v];
          results[v] = wins ? value : results[v];
        } else if constexpr (kKind == Kind::MaxGradient) {
          results[v] += load_narrow(run.winners + at, lanes) == tap.number ? value : 0;
        } else {
          results[v] +=
              kBackward ? value * (1 / (row_divisor[tap.rows] * column_divisor[tap.columns])) : value;
        }
      }
    }
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (kKind == Kind::Average) results[v] /= *row_divisor * *column_divisor;
      store(results[v], run.targets + channel + v * kLanes, lanes);
      if (kKind == Kind::Max) store_narrow(winners[v], run.winners + channel + v * kLanes, lanes);
    }
  }

  Side rows_, columns_;
  int64_t channels_;
  int threads_;
  // For each zone of rows, and then of columns.
  std::vector<std::vector<Tap>> taps_;
};

template <class T>
std::unique_ptr<Kernel> plan_of_type(const Pooling& pooling, int threads) {
  if (pooling.kind == Kind::Max) return std::make_unique<Pool<Kind::Max, T>>(pooling, threads);
  if (pooling.kind == Kind::MaxGradient)
    return std::make_unique<Pool<Kind::MaxGradient, T>>(pooling, threads);
  if (pooling.kind == Kind::Average) return std::make_unique<Pool<Kind::Average, T>>(pooling, threads);
  return std::make_unique<Pool<Kind::AverageGradient, T>>(pooling, threads);
}

std::unique_ptr<Kernel> plan_pooling(const Pooling& pooling, int threads) {
  if (pooling.dtype == kernels::DType::Float32) return plan_of_type<float>(pooling, threads);
  return pooling.dtype == kernels::DType::BFloat16 ? plan_of_type<BFloat16>(pooling, threads) : nullptr;
}

}  // namespace
}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(plan_pooling);

std::unique_ptr<Kernel> plan(const Pooling& pooling, int threads) {
  const Window &rows = pooling.rows, &columns = pooling.columns;
  if (std::min({pooling.batch, pooling.channels, rows.out, columns.out}) < 1) return nullptr;
  const bool is_max = pooling.kind == Pooling::Kind::Max || pooling.kind == Pooling::Kind::MaxGradient;
  // A winner must fit a byte. The tables for a wide average can grow with the square of its taps, unless it
  // has one output.
  const bool is_global = rows.out * columns.out == 1;
  if (rows.taps * columns.taps > (is_max      ? 256
                                  : is_global ? 16384
                                              : 1024) ||
      std::max(rows.taps, columns.taps) > 1024)
    return nullptr;
  for (const Window& window : {rows, columns}) {
    const auto sees_only_padding = [](const Zone& zone) { return zone.contacts.empty(); };
    if (std::ranges::any_of(zones_of(window, false), sees_only_padding)) return nullptr;
  }
  return HWY_DYNAMIC_DISPATCH(plan_pooling)(pooling, threads);
}

}  // namespace lockstep::compute
#endif
