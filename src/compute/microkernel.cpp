// The one inner loop of matrix products, convolutions and attention. A tile of sums stays in registers, while
// each step loads a few vectors of `b` and broadcasts one value from each row of `a`.

#include "compute/microkernel.h"

#include <array>
#include <utility>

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
  Floats sums[kRows][kVectors];
  Lanes last;

  HWY_INLINE Floats get(const float* from, int vector) const {
    return kRagged && vector == kVectors - 1 ? load(from + vector * kLanes, last)
                                             : load(from + vector * kLanes);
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

  HWY_INLINE void write(int r, float* c, bool accumulate) {
    if (accumulate) {
      LOCKSTEP_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += get(c, v);
    }
    LOCKSTEP_UNROLL
    for (int v = 0; v < kVectors - kRagged; ++v) store(sums[r][v], c + v * kLanes);
    if (kRagged) store(sums[r][kVectors - 1], c + (kVectors - 1) * kLanes, last);
  }
};

/// Does rows `begin` to `end` of the panel that starts at `column`.
template <Form kForm, int kRows, int kVectors, bool kRagged>
void multiply_tiles(const Block& block, int64_t begin, int64_t end, int64_t column) {
  const Stretch whole = {0, 0, block.k};
  const std::span<const Stretch> stretches = block.stretches.empty() ? std::span(&whole, 1) : block.stretches;
  const float* const left = block.a + (kForm == Form::Columnwise ? column : 0);
  const float* const panel = block.b + (block.b_panel ? column / kPanel * block.b_panel : column);
  const float* const bias = block.bias ? block.bias + column : nullptr;
  float* const c = block.c + (block.c_panel ? column / kPanel * block.c_panel : column);
  const int64_t a_step = block.a_step, b_step = block.b_step;
  Tile<kForm, kRows, kVectors, kRagged> tile;
  tile.last = first_lanes(block.n - column - (kVectors - 1) * kLanes);

  for (int64_t row = begin; row < end; row += kRows) {
    const float* a[kRows];
    if (block.rows) {
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) a[r] = left + block.rows[row + r].a;
    } else {
      a[0] = left + row * block.a_row;
      LOCKSTEP_UNROLL
      for (int r = 1; r < kRows; ++r) a[r] = a[r - 1] + block.a_row;
    }
    // The empty statements keep the compiler from giving each row a counter of its own.
    LOCKSTEP_UNROLL
    for (int r = 0; r < kRows; ++r) asm("" : "+r"(a[r]));
    if (block.accumulate) {
      for (int64_t r = row; r < row + kRows; ++r) {
        const float* sums = c + (block.rows ? block.rows[r].c : r * block.c_row);
        LOCKSTEP_UNROLL
        for (int at = 0; at < kVectors * kLanes; at += 16) __builtin_prefetch(sums + at);
      }
    }

    tile.start(bias);
    for (const Stretch& stretch : stretches) {
      int64_t at = stretch.a;
      const float* b = panel + stretch.b;
      for (int64_t steps = stretch.steps; steps > 0; --steps, at += a_step, b += b_step) {
        asm("" : "+r"(at));
        tile.step(a, at, b);
      }
    }

    const bool accumulate = block.accumulate;
    if (const Row* rows = block.rows) {
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) tile.write(r, c + rows[row + r].c, accumulate);
    } else {
      const int64_t c_row = block.c_row;
      float* to = c + row * c_row;
      asm("" : "+r"(to));
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r, to += c_row) tile.write(r, to, accumulate);
    }
  }
}

using Tiles = void (*)(const Block&, int64_t, int64_t, int64_t);

/// By vectors and then by rows, each from 1.
template <Form kForm, bool kRagged, int... kShape>
constexpr std::array<Tiles, sizeof...(kShape)> table_of(std::integer_sequence<int, kShape...> /*shapes*/) {
  return {multiply_tiles<kForm, std::min(kShape % kMostRows + 1, most_rows(kShape / kMostRows + 1)),
                         kShape / kMostRows + 1, kRagged>...};
}
template <Form kForm, bool kRagged>
constexpr auto kTable = table_of<kForm, kRagged>(std::make_integer_sequence<int, kMostVectors * kMostRows>());

template <Form kForm>
void multiply_panels(const Block& block) {
  int64_t tiles = 0, rows = 0;
  for (int64_t column = 0; column < block.n; column += kPanel) {
    const int width = std::min<int64_t>(kPanel, block.n - column), vectors = divide_up(width, kLanes);
    // Tiles differ by one row at most, as a small one would wait for its own sums.
    if (column == 0 || width < kPanel) {
      tiles = divide_up(block.m, most_rows(vectors));
      rows = block.m / tiles;
    }
    const Tiles* by_rows =
        &(width % kLanes ? kTable<kForm, true> : kTable<kForm, false>)[(vectors - 1) * kMostRows];
    const int64_t in_taller = (block.m - tiles * rows) * (rows + 1);
    if (in_taller > 0) by_rows[rows](block, 0, in_taller, column);
    by_rows[rows - 1](block, in_taller, block.m, column);
  }
}

void multiply_block(const Block& block) {
  if (block.m == 0) return;
  if (block.form == Form::Plain) return multiply_panels<Form::Plain>(block);
  multiply_panels<Form::Columnwise>(block);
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
