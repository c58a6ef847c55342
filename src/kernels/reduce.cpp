// Reductions are plain loops over blocks of a fixed length, which the compiler turns into vector code once
// for each instruction set that Highway knows. A block's sums stay in registers while the sources stream
// past.

#include "kernels/reduce.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lockstep::kernels::HWY_NAMESPACE {
namespace {

using Sources = std::span<const std::byte* const>;
using Targets = std::span<std::byte* const>;

// A format says how an element is stored, and in what type it accumulates.
template <class T>
struct Plain {
  using Stored = T;
  using Sum = T;
  static HWY_INLINE T load(T value) { return value; }
  static HWY_INLINE T store(T value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Sum = float;
  static HWY_INLINE float load(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static HWY_INLINE uint16_t store(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : rounded;
  }
};

// Both directions let the processor's float arithmetic move the exponent, which also handles subnormals.
struct Float16 {
  using Stored = uint16_t;
  using Sum = float;
  static HWY_INLINE float load(uint16_t bits) {
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    const auto scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
    const uint32_t not_finite = shifted >= (0x7c00U << 13) ? 0x7f800000 : 0;
    return std::bit_cast<float>(scaled | not_finite | (bits & 0x8000U) << 16);
  }
  static HWY_INLINE uint16_t store(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffff;
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000;
    const uint32_t normal = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const uint32_t is_small = 0U - (magnitude < (113U << 23));
    const uint32_t finite = std::min((subnormal & is_small) | (normal & ~is_small), 0x7c00U);
    return finite | (magnitude > 0x7f800000 ? 0x200 : 0) | ((bits >> 16) & 0x8000);
  }
};

template <ReduceOp op, class T>
HWY_INLINE T combine(T a, T b) {
  if constexpr (op == ReduceOp::Min) {
    return (b < a) | (b != b) ? b : a;  // NOLINT(misc-redundant-expression): true for NaN
  } else if constexpr (op == ReduceOp::Max) {
    return (b > a) | (b != b) ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (std::is_floating_point_v<T>) {
    return op == ReduceOp::Product ? a * b : a + b;
  } else {
    // Unsigned arithmetic wraps on overflow, as PyTorch's integers do.
    const std::make_unsigned_t<decltype(a + b)> x = a, y = b;  // NOLINT(bugprone-signed-char-misuse)
    if constexpr (op == ReduceOp::BitAnd) return x & y;
    if constexpr (op == ReduceOp::BitOr) return x | y;
    if constexpr (op == ReduceOp::BitXor) return x ^ y;
    return op == ReduceOp::Product ? x * y : x + y;
  }
}

template <class Format, ReduceOp op, size_t kLength>
HWY_INLINE void reduce_block(Sources sources, Targets targets, size_t offset, int divisor) {
  using Stored = typename Format::Stored;
  using Sum = typename Format::Sum;
  Sum sums[kLength];
  const auto* first = reinterpret_cast<const Stored*>(sources[0]) + offset;
  for (size_t i = 0; i < kLength; ++i) sums[i] = Format::load(first[i]);
  for (const std::byte* source : sources.subspan(1)) {
    const auto* next = reinterpret_cast<const Stored*>(source) + offset;
    for (size_t i = 0; i < kLength; ++i) sums[i] = combine<op>(sums[i], Format::load(next[i]));
  }
  if constexpr (op == ReduceOp::Avg) {
    for (size_t i = 0; i < kLength; ++i) sums[i] = sums[i] / divisor;
  }
  for (std::byte* target : targets) {
    auto* out = reinterpret_cast<Stored*>(target) + offset;
    for (size_t i = 0; i < kLength; ++i) out[i] = Format::store(sums[i]);
  }
}

template <class Format, ReduceOp op>
HWY_NOINLINE void reduce_all(Sources sources, Targets targets, size_t bytes, int divisor) {
  constexpr size_t kBlock = 256 / sizeof(typename Format::Sum);
  const size_t count = bytes / sizeof(typename Format::Stored);
  size_t i = 0;
  for (; i + kBlock <= count; i += kBlock) reduce_block<Format, op, kBlock>(sources, targets, i, divisor);
  for (; i < count; ++i) reduce_block<Format, op, 1>(sources, targets, i, divisor);
}

using Kernel = void (*)(Sources, Targets, size_t, int);

// Only comparison and division care about an integer's sign, so `Bits` serves the other operations.
template <class Format, class Bits = Format>
Kernel kernel_for(ReduceOp op) {
  using enum ReduceOp;
  if (op == Sum) return reduce_all<Bits, Sum>;
  if (op == Avg) return reduce_all<Format, Avg>;
  if (op == Product) return reduce_all<Bits, Product>;
  if (op == Min) return reduce_all<Format, Min>;
  if (op == Max) return reduce_all<Format, Max>;
  if (op == BitAnd) return reduce_all<Plain<uint8_t>, BitAnd>;
  return op == BitOr ? reduce_all<Plain<uint8_t>, BitOr> : reduce_all<Plain<uint8_t>, BitXor>;
}

template <class T>
Kernel integer_kernel(ReduceOp op) {
  return kernel_for<Plain<T>, Plain<std::make_unsigned_t<T>>>(op);
}

Kernel kernel_for(DType dtype, ReduceOp op) {
  switch (dtype) {
    case DType::Bool:
      return integer_kernel<uint8_t>(op == ReduceOp::Sum ? ReduceOp::BitOr : op);
    case DType::Int8:
      return integer_kernel<int8_t>(op);
    case DType::UInt16:
      return integer_kernel<uint16_t>(op);
    case DType::Int16:
      return integer_kernel<int16_t>(op);
    case DType::UInt32:
      return integer_kernel<uint32_t>(op);
    case DType::Int32:
      return integer_kernel<int32_t>(op);
    case DType::UInt64:
      return integer_kernel<uint64_t>(op);
    case DType::Int64:
      return integer_kernel<int64_t>(op);
    case DType::Float16:
    case DType::Complex32:
      return kernel_for<Float16>(op);
    case DType::BFloat16:
      return kernel_for<BFloat16>(op);
    case DType::Float32:
    case DType::Complex64:
      return kernel_for<Plain<float>>(op);
    case DType::Float64:
    case DType::Complex128:
      return kernel_for<Plain<double>>(op);
    default:
      return integer_kernel<uint8_t>(op);
  }
}

}  // namespace

void reduce_simd(Reduction reduction, Sources sources, Targets targets, size_t bytes) {
  kernel_for(reduction.dtype, reduction.op)(sources, targets, bytes, reduction.divisor);
}

void widen_simd(DType half, const uint16_t* from, float* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    to[i] = half == DType::BFloat16 ? BFloat16::load(from[i]) : Float16::load(from[i]);
  }
}

void narrow_simd(DType half, const float* from, uint16_t* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    to[i] = half == DType::BFloat16 ? BFloat16::store(from[i]) : Float16::store(from[i]);
  }
}

}  // namespace lockstep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::kernels {

HWY_EXPORT(reduce_simd);
HWY_EXPORT(widen_simd);
HWY_EXPORT(narrow_simd);

bool can_reduce(DType dtype, ReduceOp op) {
  if (dtype == DType::Bool) return op != ReduceOp::Avg;
  if (dtype <= DType::Int64) return true;
  if (dtype <= DType::Float64) return op <= ReduceOp::Max;
  return dtype <= DType::Complex128 && op <= ReduceOp::Avg;
}

void reduce(Reduction reduction, std::span<const std::byte* const> sources,
            std::span<std::byte* const> targets, size_t bytes) {
  HWY_DYNAMIC_DISPATCH(reduce_simd)(reduction, sources, targets, bytes);
}

void widen(DType half, const std::byte* from, float* to, size_t count) {
  HWY_DYNAMIC_DISPATCH(widen_simd)(half, reinterpret_cast<const uint16_t*>(from), to, count);
}

void narrow(DType half, const float* from, std::byte* to, size_t count) {
  HWY_DYNAMIC_DISPATCH(narrow_simd)(half, from, reinterpret_cast<uint16_t*>(to), count);
}

}  // namespace lockstep::kernels
#endif
