// Along one side, A and G evaluate a polynomial at 0, at pairs of opposite points, and at infinity, and B
// holds the polynomials that vanish at all of those points but one. G also divides by each one's value at its
// own point.

#include "compute/winograd_transforms.h"

#include <array>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/winograd_transforms.cpp"
#include <hwy/foreach_target.h>

#include "compute/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {
namespace {

// Points on both sides of 1 give a few times less error than the usual 1 and 2.
constexpr float kNear = 0.625F, kFar = 1.5F, kNear2 = kNear * kNear, kFar2 = kFar * kFar;

template <int kPoints>
constexpr float point(int pair) {
  return kPoints == 4 ? 1 : pair == 0 ? kNear : kFar;
}

/// G's factor at 0 if `pair` is -1, and else at a pair. Without `kScaled` it is A's.
template <int kPoints, bool kScaled>
constexpr float factor(int pair) {
  if (!kScaled || kPoints == 1) return 1;
  if (kPoints == 4) return pair < 0 ? -1 : 0.5F;
  return 1 / (pair < 0    ? kNear2 * kFar2
              : pair == 0 ? 2 * kNear2 * (kNear2 - kFar2)
                          : 2 * kFar2 * (kFar2 - kNear2));
}

/// A or G.
template <int kTerms, int kPoints, bool kScaled>
struct Evaluate {
  static constexpr int kFrom = kTerms, kTo = kPoints;

  static HWY_INLINE void apply(const Floats* terms, Floats* values) {
    values[0] = terms[0] * factor<kPoints, kScaled>(-1);
    if constexpr (kPoints > 1) {
      values[kPoints - 1] = terms[kTerms - 1];
      LOCKSTEP_UNROLL
      for (int pair = 0; pair < kPoints / 2 - 1; ++pair) {
        const float x = point<kPoints>(pair), scale = factor<kPoints, kScaled>(pair);
        Floats even = terms[0] * scale, odd = terms[1];
        if constexpr (kTerms > 2) even += terms[2] * (scale * x * x);
        if constexpr (kTerms > 3) odd += terms[3] * (x * x);
        if constexpr (kTerms > 4) even += terms[4] * (scale * x * x * x * x);
        values[2 * pair + 1] = even + odd * (scale * x);
        values[2 * pair + 2] = even - odd * (scale * x);
      }
    }
  }
};

/// A' or G'.
template <int kTerms, int kPoints, bool kScaled>
struct Collect {
  static constexpr int kFrom = kPoints, kTo = kTerms;

  static HWY_INLINE void apply(const Floats* values, Floats* terms) {
    // Adding to a negative zero is no work.
    LOCKSTEP_UNROLL
    for (int term = 1; term < kTerms; ++term)
      terms[term] = term == kTerms - 1 ? values[kPoints - 1] : -Floats{};
    terms[0] = values[0] * factor<kPoints, kScaled>(-1);
    LOCKSTEP_UNROLL
    for (int pair = 0; pair < kPoints / 2 - 1; ++pair) {
      const Floats plus = values[2 * pair + 1], minus = values[2 * pair + 2];
      float power = factor<kPoints, kScaled>(pair);
      LOCKSTEP_UNROLL
      for (int term = 0; term < kTerms; ++term, power *= point<kPoints>(pair))
        terms[term] += (term % 2 ? plus - minus : plus + minus) * power;
    }
  }
};

/// B'.
template <int kPoints>
struct Interpolate {
  static constexpr int kFrom = kPoints, kTo = kPoints;

  static HWY_INLINE void apply(const Floats* in, Floats* values) {
    if constexpr (kPoints == 1) {
      values[0] = in[0];
    } else if constexpr (kPoints == 4) {
      values[0] = in[2] - in[0];
      values[1] = in[2] + in[1];
      values[2] = in[2] - in[1];
      values[3] = in[3] - in[1];
    } else {
      values[0] = in[4] - in[2] * (kNear2 + kFar2) + in[0] * (kNear2 * kFar2);
      values[5] = in[5] - in[3] * (kNear2 + kFar2) + in[1] * (kNear2 * kFar2);
      LOCKSTEP_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        const float other = pair == 0 ? kFar2 : kNear2;
        const Floats even = in[4] - in[2] * other, odd = in[3] - in[1] * other;
        values[2 * pair + 1] = even + odd * point<kPoints>(pair);
        values[2 * pair + 2] = even - odd * point<kPoints>(pair);
      }
    }
  }
};

/// B, for 6 points.
struct Spread {
  static constexpr int kFrom = 6, kTo = 6;

  static HWY_INLINE void apply(const Floats* values, Floats* out) {
    const Floats near_even = values[1] + values[2], near_odd = (values[1] - values[2]) * kNear;
    const Floats far_even = values[3] + values[4], far_odd = (values[3] - values[4]) * kFar;
    out[0] = values[0] * (kNear2 * kFar2);
    out[1] = values[5] * (kNear2 * kFar2) - near_odd * kFar2 - far_odd * kNear2;
    out[2] = values[0] * -(kNear2 + kFar2) - near_even * kFar2 - far_even * kNear2;
    out[3] = near_odd + far_odd - values[5] * (kNear2 + kFar2);
    out[4] = values[0] + near_even + far_even;
    out[5] = values[5];
  }
};

/// The transforms along one side that make `kOutputs` outputs from `kTapCount` taps.
template <int kTapCount, int kOutputs>
struct Minimal {
  static constexpr int kTaps = kTapCount, kTile = kOutputs, kPoints = kTile + kTaps - 1;
  using FromInput = Interpolate<kPoints>;
  using FromGradient = Evaluate<kTile, kPoints, false>;
  using ToOutput = Collect<kTile, kPoints, false>;
  using FromWeights = Evaluate<kTaps, kPoints, true>;
  using ToWeights = Collect<kTaps, kPoints, true>;
};

/// A matrix of ones, zeros and minus ones, by rows.
template <int kRows, int... kEntries>
struct Signs {
  static constexpr int kTo = kRows, kFrom = sizeof...(kEntries) / kRows;

  static HWY_INLINE void apply(const Floats* in, Floats* out) {
    constexpr int kSigns[] = {kEntries...};
    LOCKSTEP_UNROLL
    for (int i = 0; i < kTo; ++i) {
      out[i] = -Floats{};
      LOCKSTEP_UNROLL
      for (int j = 0; j < kFrom; ++j)
        if (const int sign = kSigns[i * kFrom + j]) out[i] += sign > 0 ? in[j] : -in[j];
    }
  }
};

/// Between two pixels and their padding, three taps are a Toeplitz matrix, which needs three products and not
/// four.
struct TwoPixels {
  static constexpr int kTaps = 3, kTile = 2, kPoints = 3;
  using FromInput = Signs<3, /**/ 0, 1, 1, /**/ 0, 0, 1, /**/ 0, 1, 0>;
  using FromGradient = Signs<3, /**/ 1, 1, /**/ 1, 0, /**/ 0, 1>;
  using ToOutput = Signs<2, /**/ 1, 1, 0, /**/ 1, 0, 1>;
  using FromWeights = Signs<3, /**/ 0, 1, 0, /**/ 0, -1, 1, /**/ 1, -1, 0>;
  using ToWeights = Signs<3, /**/ 0, 0, 1, /**/ 1, -1, -1, /**/ 0, 1, 0>;
};

/// Applies `Across` to each row of read(i, j), then `Down` to each column, and calls write(i, j, result).
template <class Down, class Across, class Read, class Write>
HWY_INLINE void transform(const Read& read, const Write& write) {
  Floats half[Down::kFrom][Across::kTo];
  LOCKSTEP_UNROLL
  for (int i = 0; i < Down::kFrom; ++i) {
    Floats row[Across::kFrom];
    LOCKSTEP_UNROLL
    for (int j = 0; j < Across::kFrom; ++j) row[j] = read(i, j);
    Across::apply(row, half[i]);
  }
  LOCKSTEP_UNROLL
  for (int j = 0; j < Across::kTo; ++j) {
    Floats column[Down::kFrom], results[Down::kTo];
    LOCKSTEP_UNROLL
    for (int i = 0; i < Down::kFrom; ++i) column[i] = half[i][j];
    Down::apply(column, results);
    LOCKSTEP_UNROLL
    for (int i = 0; i < Down::kTo; ++i) write(i, j, results[i]);
  }
}

/// Gives addresses a fixed distance apart, without the compiler's working them all out and spilling them.
struct Cursor {
  float* at;
  int64_t stride;

  HWY_INLINE float* next() {
    float* result = at;
    at += stride;
    asm("" : "+r"(at));
    return result;
  }
};

/// A tile's first pixel, and a bit for each of its pixels that is in the image, and that an earlier tile
/// covers.
struct TilePixels {
  float* first;
  int64_t row_stride, pixel_stride;
  uint64_t inside, covered;

  HWY_INLINE bool has(int i, int j) const { return inside >> (i * 8 + j) & 1; }
  HWY_INLINE bool shares(int i, int j) const { return covered >> (i * 8 + j) & 1; }
  HWY_INLINE float* at(int i, int j) const { return first + i * row_stride + j * pixel_stride; }
};

/// Calls body(tile's row in the planes, its pixels, first channel, lanes).
template <int kRows, int kColumns, int kRowStep, int kColumnStep, class Body>
HWY_INLINE void for_each_tile(const TiledImages& images, int64_t first, int64_t count, int64_t channels,
                              const Body& body) {
  int64_t across = first % images.tiles_across, down = first / images.tiles_across % images.tiles_down;
  int64_t sample = first / images.tiles_across / images.tiles_down;
  for (int64_t tile = 0; tile < count; ++tile) {
    const int64_t y = down * kRowStep - images.top, x = across * kColumnStep - images.left;
    const auto bits = [](int64_t begin, int64_t end, int most, int each) {
      const auto below = [&](int64_t limit) {
        return (uint64_t{1} << std::clamp<int64_t>(limit, 0, most) * each) - 1;
      };
      return below(end) & ~below(begin);
    };
    constexpr uint64_t kEachRow = 0x0101010101010101;
    TilePixels pixels = {
        images.data + ((sample * images.rows + y) * images.columns + x) * images.pixel_stride,
        images.columns * images.pixel_stride, images.pixel_stride,
        bits(-y, images.rows - y, kRows, 8) & bits(-x, images.columns - x, kColumns, 1) * kEachRow,
        bits(0, down ? kRows - kRowStep : 0, kRows, 8) |
            bits(0, across ? kColumns - kColumnStep : 0, kColumns, 1) * kEachRow};
    for_each_vector(channels, [&](int64_t channel, auto lanes) {
      asm("" : "+r"(pixels.first), "+r"(pixels.inside), "+r"(pixels.row_stride), "+r"(pixels.pixel_stride));
      body(tile, pixels, channel, lanes);
      pixels.first += kLanes;
    });
    if (++across < images.tiles_across) continue;
    across = 0;
    if (++down == images.tiles_down) down = 0, ++sample;
  }
}

/// Planes are numbered in the order that `transform` writes them, by columns. So they are read with the sides
/// exchanged.
template <class Down, class Across, int kRowStep, int kColumnStep>
HWY_FLATTEN void from_images(Planes to, const TiledImages& from, int64_t first, int64_t count,
                             int64_t channels) {
  for_each_tile<Down::kFrom, Across::kFrom, kRowStep, kColumnStep>(
      from, first, count, channels, [&](int64_t tile, const TilePixels& pixels, int64_t channel, auto lanes) {
        Cursor planes = {to.data + tile * to.row_stride + channel, to.plane_stride};
        transform<Down, Across>(
            [&](int i, int j) { return pixels.has(i, j) ? load(pixels.at(i, j), lanes) : Floats{}; },
            [&](int, int, Floats value) { store(value, planes.next()); });
      });
}

template <class Down, class Across, int kRowStep, int kColumnStep>
HWY_FLATTEN void to_images(const TiledImages& to, Planes from, int64_t first, int64_t count, int64_t channels,
                           const float* bias) {
  for_each_tile<Down::kTo, Across::kTo, kRowStep, kColumnStep>(
      to, first, count, channels, [&](int64_t tile, const TilePixels& pixels, int64_t channel, auto lanes) {
        Cursor planes = {from.data + tile * from.row_stride + channel, from.plane_stride};
        const Floats shift = bias ? load(bias + channel, lanes) : Floats{};
        transform<Across, Down>(
            [&](int, int) { return load(planes.next(), lanes); },
            [&](int j, int i, Floats value) {
              if (!pixels.has(i, j)) return;
              const bool may_share = i < Down::kTo - kRowStep || j < Across::kTo - kColumnStep;
              store(value + (may_share && pixels.shares(i, j) ? load(pixels.at(i, j), lanes) : shift),
                    pixels.at(i, j), lanes);
            });
      });
}

template <class First, class Second>
HWY_FLATTEN void between_planes(Planes to, Planes from, int64_t floats) {
  for (int64_t at = 0; at < floats; at += kLanes) {
    Cursor source = {from.data + at, from.plane_stride}, target = {to.data + at, to.plane_stride};
    transform<First, Second>([&](int, int) { return load(source.next()); },
                             [&](int, int, Floats value) { store(value, target.next()); });
  }
}

template <class Down, class Across = Down>
constexpr WinogradScheme scheme_of() {
  constexpr int kRows = Down::kTile, kColumns = Across::kTile;
  WinogradScheme scheme = {
      Down::kTaps,
      Across::kTaps,
      kRows,
      kColumns,
      Down::kPoints * Across::kPoints,
      std::is_same_v<Down, TwoPixels>,
      from_images<typename Down::FromInput, typename Across::FromInput, kRows, kColumns>,
      from_images<typename Down::FromGradient, typename Across::FromGradient, kRows, kColumns>,
      to_images<typename Down::ToOutput, typename Across::ToOutput, kRows, kColumns>,
      nullptr,
      between_planes<typename Down::FromWeights, typename Across::FromWeights>,
      between_planes<typename Across::ToWeights, typename Down::ToWeights>};
  if constexpr (Down::kPoints == 6) scheme.add_to_input = to_images<Spread, Spread, kRows, kColumns>;
  return scheme;
}

WinogradScheme scheme_at(int index) {
  constexpr std::array<WinogradScheme, kWinogradSchemes> kSchemes = {
      scheme_of<Minimal<3, 4>>(),
      scheme_of<Minimal<3, 2>>(),
      scheme_of<Minimal<5, 2>>(),
      scheme_of<TwoPixels>(),
      scheme_of<Minimal<1, 1>, Minimal<3, 4>>(),
      scheme_of<Minimal<1, 1>, Minimal<5, 2>>()};
  return kSchemes[index];
}

}  // namespace
}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(scheme_at);

WinogradScheme winograd_scheme(int index) { return HWY_DYNAMIC_DISPATCH(scheme_at)(index); }

}  // namespace lockstep::compute
#endif
