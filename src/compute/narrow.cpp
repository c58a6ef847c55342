// Where the microkernel broadcasts one value of `a`, this broadcasts two or four that lie side by side, and
// gives each column as many lanes. If they are consecutive steps of one row, a column's lanes are added in
// the end. If they are one step of consecutive rows, its lanes belong to those rows.

#include "compute/narrow.h"

#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/narrow.cpp"
#include <hwy/foreach_target.h>

#include "compute/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE {
namespace {

enum class Along { Steps, Rows };

// Enough sums to keep two units of multiply-adds busy.
constexpr int kSums = 9;

template <Along kAlong, int kFold, class = std::make_integer_sequence<int, kLanes>>
struct Folded;

template <Along kAlong, int kFold, int... kLane>
struct Folded<kAlong, kFold, std::integer_sequence<int, kLane...>> {
  static constexpr int kRowsInSum = kAlong == Along::Rows ? kFold : 1, kStepsAtOnce = kFold / kRowsInSum;

  static HWY_INLINE Floats left(const float* a) {
    if constexpr (kFold == 2) {
      using Doubles [[gnu::vector_size(sizeof(Floats))]] = uint64_t;
      uint64_t pair = 0;
      std::memcpy(&pair, a, sizeof pair);
      return (Floats)(pair + Doubles{});
    } else {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
      return hwy::HWY_NAMESPACE::LoadDup128(hwy::HWY_NAMESPACE::ScalableTag<float>(), a).raw;
#else
      return load(a);
#endif
    }
  }

  static HWY_INLINE Floats interleaved(Floats even, Floats odd) {
    return __builtin_shufflevector(even, odd, (kLane / 2 + kLane % 2 * kLanes)...);
  }

  static HWY_INLINE Floats right(const float* b, int64_t b_step, Lanes columns) {
    const Floats first = load(b, columns);
    if constexpr (kAlong == Along::Rows) return __builtin_shufflevector(first, first, (kLane / kFold)...);
    if constexpr (kFold == 2) return interleaved(first, load(b + b_step, columns));
    return interleaved(interleaved(first, load(b + 2 * b_step, columns)),
                       interleaved(load(b + b_step, columns), load(b + 3 * b_step, columns)));
  }

  static HWY_INLINE Floats row_of(Floats sum, int row) {
    if constexpr (kAlong == Along::Steps) {
      sum += __builtin_shufflevector(sum, sum, (kLane ^ 1)...);
      if constexpr (kFold == 4) sum += __builtin_shufflevector(sum, sum, (kLane ^ 2)...);
    }
    return Floats{sum[(kLane * kFold + row) % kLanes]...};
  }

  static bool fits(const Block& block, std::span<const Stretch> stretches) {
    if (block.n * kFold > kLanes) return false;
    if constexpr (kAlong == Along::Steps) {
      return block.a_step == 1 && std::ranges::all_of(stretches, [](const Stretch& stretch) {
               return stretch.steps % kFold == 0;
             });
    }
    if (block.m % kFold != 0 || !block.rows) return block.m % kFold == 0 && block.a_row == 1;
    for (int64_t row = 0; row < block.m; ++row)
      if (row % kFold != 0 && block.rows[row].a != block.rows[row - 1].a + 1) return false;
    return true;
  }

  static HWY_FLATTEN bool try_to_multiply(const Block& given, std::span<const Stretch> stretches) {
    if (!fits(given, stretches)) return false;
    const Block block = given;
    const Lanes columns = first_lanes(block.n);
    const Floats bias = block.bias ? load(block.bias, columns) : Floats{};
    for (int64_t first = 0; first < block.m; first += kSums * kRowsInSum) {
      // The last tile repeats a row in the place of those that it lacks.
      const float* a[kSums];
      Floats sums[kSums];
      LOCKSTEP_UNROLL
      for (int s = 0; s < kSums; ++s) {
        const int64_t row = std::min(first + s * kRowsInSum, block.m - kRowsInSum);
        a[s] = block.a + (block.rows ? block.rows[row].a : row * block.a_row);
        asm("" : "+r"(a[s]));
        sums[s] = Floats{};
      }
      for (const Stretch& stretch : stretches) {
        if (block.prefetch) block.prefetch->advance(stretch.steps * kSums * kRowsInSum);
        int64_t at = stretch.a;
        for (const float *b = block.b + stretch.b, *end = b + stretch.steps * block.b_step; b != end;
             b += kStepsAtOnce * block.b_step, at += kStepsAtOnce * block.a_step) {
          asm("" : "+r"(at), "+r"(b));
          const Floats factors = right(b, block.b_step, columns);
          LOCKSTEP_UNROLL
          for (int s = 0; s < kSums; ++s) sums[s] = mul_add(left(a[s] + at), factors, sums[s]);
        }
      }
      LOCKSTEP_UNROLL
      for (int r = 0; r < kSums * kRowsInSum; ++r) {
        if (first + r >= block.m) break;
        float* const c = block.c + (block.rows ? block.rows[first + r].c : (first + r) * block.c_row);
        const Floats sum = row_of(sums[r / kRowsInSum], r % kRowsInSum) + bias;
        store(block.accumulate ? sum + load(c, columns) : sum, c, columns);
      }
    }
    return true;
  }
};

bool multiply_folded(const Block& block) {
  const Stretch whole = {0, 0, block.k};
  const std::span<const Stretch> stretches = block.stretches.empty() ? std::span(&whole, 1) : block.stretches;
  return Folded<Along::Steps, 4>::try_to_multiply(block, stretches) ||
         Folded<Along::Rows, 4>::try_to_multiply(block, stretches) ||
         Folded<Along::Steps, 2>::try_to_multiply(block, stretches) ||
         Folded<Along::Rows, 2>::try_to_multiply(block, stretches);
}

}  // namespace
}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(multiply_folded);

bool multiply_narrow(const Block& block) { return HWY_DYNAMIC_DISPATCH(multiply_folded)(block); }

}  // namespace lockstep::compute
#endif
