// The one inner loop of matrix products, convolutions and attention. A tile of sums stays in registers, while
// each step loads a few vectors of `b` and broadcasts one value from each row of `a`.

#include "compute/microkernel.h"

#include <array>
#include <utility>

#include "compute/lookahead.h"
#include "compute/narrow.h"
#include "support/arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/microkernel.cpp"
#include <hwy/foreach_target.h>

#include "compute/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {
namespace {

using Form = Block::Form;

constexpr int kMostVectors = kLanes == 16 ? 4 : 2, kPanel = kMostVectors * kLanes;
// Each row's address takes an integer register.
constexpr int kMostRows = 10;
constexpr int most_rows(int vectors) { return std::min(kMostRows, 6 * kMostVectors / vectors); }

/// The sums of `kRows` rows and `kVectors` vectors, of which the last is partial if `kRagged`.
template <Form kForm, int kRows, int kVectors, bool kRagged>
struct Tile {
  static constexpr int kWhole = kVectors - kRagged;

  Floats sums[kRows][kVectors];
  Lanes last;

  HWY_INLINE Floats get(const float* from, int vector) const {
    return vector < kWhole ? load(from + vector * kLanes) : load(from + vector * kLanes, last);
  }

  HWY_INLINE void start(const float* bias) {
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats first = bias ? get(bias, v) : Floats{};
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = first;
    }
  }

  HWY_INLINE void step(const float* const* a, int64_t at, const float* b) {
    Floats right[kVectors];
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = get(b, v);
    LOCKSTEP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] =
            mul_add(kForm == Form::Plain ? splat(a[r][at]) : get(a[r] + at, v), right[v], sums[r][v]);
    }
  }

  HWY_INLINE void take(const float* const* a, int64_t& at, int64_t a_step, const float*& b, int64_t b_step,
                       int64_t steps) {
    const float* const end = b + steps * b_step;
    do {
      // Such empty statements keep the compiler from giving each row a counter of its own.
      asm("" : "+r"(at), "+r"(b));
      step(a, at, b);
      at += a_step;
      b += b_step;
    } while (b != end);
  }

  /// `next_row(r)` gives the address of each row in turn.
  template <bool kAccumulate, class NextRow>
  HWY_INLINE void write(NextRow next_row) {
    LOCKSTEP_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* const c = next_row(r);
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats sum = kAccumulate ? sums[r][v] + get(c, v) : sums[r][v];
        v < kWhole ? store(sum, c + v * kLanes) : store(sum, c + v * kLanes, last);
      }
    }
  }
};

/// A tile of few steps has no time for what it does not need: `Short` knows no tables and does not
/// accumulate.
enum class Loop { Short, General, Prefetching };

/// Does rows `begin` to `end` of the panel that starts at `column`.
template <Form kForm, Loop kLoop, int kRows, int kVectors, bool kRagged>
HWY_FLATTEN void multiply_tiles(const Block& block, int64_t begin, int64_t end, int64_t column) {
  const Stretch whole = {0, 0, block.k};
  const std::span<const Stretch> stretches =
      block.stretches.empty() ? std::span(&whole, block.k > 0) : block.stretches;
  const Row* const rows = kLoop == Loop::Short ? nullptr : block.rows;
  const float* const first_row = block.a + (kForm == Form::Columnwise ? column : 0);
  const float* const panel = block.b + (block.b_panel ? column / kPanel * block.b_panel : column);
  const float* const bias = block.bias ? block.bias + column : nullptr;
  float* const c = block.c + (block.c_panel ? column / kPanel * block.c_panel : column);
  const int64_t a_row = block.a_row, a_step = block.a_step, b_step = block.b_step, c_row = block.c_row;
  Tile<kForm, kRows, kVectors, kRagged> tile;
  tile.last = first_lanes(block.n - column - (kVectors - 1) * kLanes);
  const float* a[kRows];
  LOCKSTEP_UNROLL
  for (int r = 0; r < kRows; ++r) {
    a[r] = first_row + r * a_row;
    asm("" : "+r"(a[r]));
  }

  for (int64_t row = begin; row < end; row += kRows) {
    if (rows) {
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        a[r] = first_row + rows[row + r].a;
        asm("" : "+r"(a[r]));
      }
    }
    const auto from_table = [&](int r) { return c + rows[row + r].c; };
    const auto from_stride = [c_row, next = c + row * c_row](int) mutable {
      asm("" : "+r"(next));
      return std::exchange(next, next + c_row);
    };
    if (kLoop != Loop::Short && block.accumulate) {
      for (int r = 0; r < kRows; ++r) {
        LOCKSTEP_UNROLL
        for (int at = 0; at < kVectors * kLanes; at += 16)
          __builtin_prefetch((rows ? from_table(r) : c + (row + r) * c_row) + at);
      }
    }

    tile.start(bias);
    for (const Stretch& stretch : kLoop == Loop::Short ? std::span(&whole, 1) : stretches) {
      int64_t at = stretch.a + (rows ? 0 : row * a_row);
      const float* b = panel + stretch.b;
      if constexpr (kLoop == Loop::Prefetching) {
        for (int64_t left = stretch.steps; left > 0; left -= Prefetch::kSteps) {
          const int64_t steps = std::min(left, Prefetch::kSteps);
          block.prefetch->advance(steps * kRows * kVectors);
          tile.take(a, at, a_step, b, b_step, steps);
        }
      } else {
        tile.take(a, at, a_step, b, b_step, stretch.steps);
      }
    }

    if (kLoop != Loop::Short && block.accumulate) {
      rows ? tile.template write<true>(from_table) : tile.template write<true>(from_stride);
    } else {
      rows ? tile.template write<false>(from_table) : tile.template write<false>(from_stride);
    }
  }
}

using Tiles = void (*)(const Block&, int64_t, int64_t, int64_t);

/// By vectors and then by rows, each from 1.
template <Form kForm, Loop kLoop, bool kRagged, int... kShape>
constexpr std::array<Tiles, sizeof...(kShape)> table_of(std::integer_sequence<int, kShape...> /*shapes*/) {
  return {multiply_tiles<kForm, kLoop, std::min(kShape % kMostRows + 1, most_rows(kShape / kMostRows + 1)),
                         kShape / kMostRows + 1, kRagged>...};
}
template <Form kForm, Loop kLoop, bool kRagged>
constexpr auto kTable =
    table_of<kForm, kLoop, kRagged>(std::make_integer_sequence<int, kMostVectors * kMostRows>());

template <Form kForm, Loop kLoop>
void multiply_panels(const Block& block) {
  int64_t tiles = 0, rows = 0;
  for (int64_t column = 0; column < block.n; column += kPanel) {
    const int width = std::min<int64_t>(kPanel, block.n - column), vectors = divide_up(width, kLanes);
    // Tiles differ by one row at most, as a small one would wait for its own sums.
    if (column == 0 || width < kPanel) {
      tiles = divide_up(block.m, most_rows(vectors));
      rows = block.m / tiles;
    }
    const Tiles* by_rows = &(width % kLanes ? kTable<kForm, kLoop, true>
                                            : kTable<kForm, kLoop, false>)[(vectors - 1) * kMostRows];
    const int64_t in_taller = (block.m - tiles * rows) * (rows + 1);
    if (in_taller > 0) by_rows[rows](block, 0, in_taller, column);
    by_rows[rows - 1](block, in_taller, block.m, column);
  }
}

void multiply_plain(const Block& block, int64_t multiply_adds) {
  // Folding a sum's lanes pays only after a few steps.
  if (2 * block.n <= kLanes && multiply_adds >= 12 * block.m && multiply_narrow(block)) return;
  const bool tables = block.rows || !block.stretches.empty() || block.k == 0;
  if (block.prefetch) {
    if (tables || block.k > Prefetch::kSteps || multiply_adds > 4096)
      return multiply_panels<Form::Plain, Loop::Prefetching>(block);
    block.prefetch->advance(multiply_adds);
  }
  if (tables || block.accumulate) return multiply_panels<Form::Plain, Loop::General>(block);
  multiply_panels<Form::Plain, Loop::Short>(block);
}

void multiply_block(const Block& block) {
  if (block.m == 0) return;
  if (block.form == Form::Columnwise) return multiply_panels<Form::Columnwise, Loop::General>(block);
  int64_t steps = block.stretches.empty() ? block.k : 0;
  for (const Stretch& stretch : block.stretches) steps += stretch.steps;
  const int64_t for_a_row = steps * divide_up<int64_t>(block.n, kLanes), multiply_adds = block.m * for_a_row;
  // The shortest tiles would spend longer on prefetching than it saves. Otherwise the chain knows best what
  // it needs.
  Prefetch* const for_chain = for_a_row < 16 ? nullptr : Lookahead::during(multiply_adds * kLanes);
  if (!for_chain) return multiply_plain(block, multiply_adds);
  Block fetching = block;
  fetching.prefetch = for_chain;
  multiply_plain(fetching, multiply_adds);
}

Tiling own_tiling() { return {kLanes, kPanel}; }

}  // namespace
}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(multiply_block);
HWY_EXPORT(own_tiling);

void multiply(const Block& block) { HWY_DYNAMIC_DISPATCH(multiply_block)(block); }
Tiling tiling() { return HWY_DYNAMIC_DISPATCH(own_tiling)(); }

}  // namespace lockstep::compute
#endif
