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
        column_taps_(pooling.columns.taps),
        threads_(threads) {}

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
  static constexpr bool kBackward = kKind == Kind::MaxGradient || kKind == Kind::AverageGradient;

  HWY_FLATTEN void pool_row(Operands operands, int64_t row) const {
    const int64_t y = row % rows_.targets(), channels = channels_, source_row = columns_.sources * channels;
    const Zone& down = rows_.zones[rows_.zone_of[y]];
    const int64_t source_y = down.source + (y - down.target) / down.target_step * down.source_step;
    const T* const sources = as<T>(operands[0]);
    T* const targets = as<T>(operands[kKind == Kind::MaxGradient ? 2 : 1]);
    uint8_t* const winners = kKind == Kind::Max ? as<uint8_t>(operands[2]) : as<uint8_t>(operands[1]);

    for (const Zone& across : columns_.zones) {
      const auto for_each_contact = [&, column_taps = column_taps_, ys = std::span(down.contacts),
                                     xs = std::span(across.contacts)](const auto& body) {
        for (const Contact& i : ys)
          for (const Contact& j : xs)
            body(static_cast<int32_t>(i.tap * column_taps + j.tap), i.source, j.source);
      };
      for (int64_t i = 0; i < across.count; ++i) {
        const int64_t x = across.target + i * across.target_step,
                      source_x = across.source + i * across.source_step;
        const int64_t source =
            (row / rows_.targets() * rows_.sources + source_y) * source_row + source_x * channels;
        const int64_t target = (row * columns_.targets() + x) * channels;
        for_each_vector(channels, [&](int64_t channel, auto lanes) {
          Floats result = kKind == Kind::Max ? splat(-INFINITY) : Floats{};
          Ints winner = {};
          if (kKind == Kind::Max)
            winner += static_cast<int32_t>(down.contacts[0].tap * column_taps_ + across.contacts[0].tap);
          for_each_contact([&](int32_t tap, int64_t dy, int64_t dx) {
            const int64_t at = source + dy * source_row + dx * channels + channel;
            const Floats value = load(sources + at, lanes);
            if constexpr (kKind == Kind::Max) {
              // The first of equal values wins, and the last NaN.
              winner = value > result ? tap : winner;
              winner = value != value ? tap : winner;  // NOLINT(misc-redundant-expression)
              result = value > result ? value : result;
              result = value != value ? value : result;  // NOLINT(misc-redundant-expression)
            } else if constexpr (kKind == Kind::MaxGradient) {
              result += load_narrow(winners + at, lanes) == tap ? value : 0;
            } else if constexpr (kKind == Kind::Average) {
              result += value;
            } else {
              result += value * (1 / (rows_.divisors[source_y + dy] * columns_.divisors[source_x + dx]));
            }
          });
          if (kKind == Kind::Average) result /= rows_.divisors[y] * columns_.divisors[x];
          store(result, targets + target + channel, lanes);
          if (kKind == Kind::Max) store_narrow(winner, winners + target + channel, lanes);
        });
      }
    }
  }

  Side rows_, columns_;
  int64_t channels_, column_taps_;
  int threads_;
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
  if (is_max && rows.taps * columns.taps > 256) return nullptr;
  for (const Window& window : {rows, columns}) {
    const auto sees_only_padding = [](const Zone& zone) { return zone.contacts.empty(); };
    if (std::ranges::any_of(zones_of(window, false), sees_only_padding)) return nullptr;
  }
  return HWY_DYNAMIC_DISPATCH(plan_pooling)(pooling, threads);
}

}  // namespace lockstep::compute
#endif
