// Reductions for every element type, compiled once for each instruction set that Highway knows. They use the
// compiler's vector types, since Highway's own lack several operations on 8-bit and 64-bit integers. A
// block's sums stay in registers while the sources stream past, and a vector of one lane does the tail.

#include "kernels/reduce.h"

#include <algorithm>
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

constexpr size_t kVectorBytes = HWY_ARCH_X86 ? std::max(HWY_MAX_BYTES, 16) : 16;

template <class T, size_t kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};
template <class T, size_t kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

// A format says how an element is stored, and in what type it accumulates.
template <class T>
struct Plain {
  using Stored = T;
  using Sum = T;
  template <size_t N>
  static HWY_INLINE Vector<T, N> widen(Vector<T, N> values) {
    return values;
  }
  template <size_t N>
  static HWY_INLINE Vector<T, N> narrow(Vector<T, N> values) {
    return values;
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Sum = float;
  template <size_t N>
  static HWY_INLINE Vector<float, N> widen(Vector<uint16_t, N> halves) {
    return (Vector<float, N>)(__builtin_convertvector(halves, Vector<uint32_t, N>) << 16);
  }
  template <size_t N>
  static HWY_INLINE Vector<uint16_t, N> narrow(Vector<float, N> values) {
    const auto bits = (Vector<uint32_t, N>)values;
    const auto rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0U : rounded, Vector<uint16_t, N>);
  }
};

// Both directions let float arithmetic line up a subnormal's digits, and round them.
struct Float16 {
  using Stored = uint16_t;
  using Sum = float;
  template <size_t N>
  static HWY_INLINE Vector<float, N> widen(Vector<uint16_t, N> halves) {
    using Bits = Vector<uint32_t, N>;
    using Floats = Vector<float, N>;
    const Bits bits = __builtin_convertvector(halves, Bits), magnitude = bits & 0x7fff;
    const Bits subnormal = (Bits)((Floats)(magnitude | 0x3f000000) - 0.5F);
    const Bits normal = (magnitude << 13) + (112U << 23);
    const Bits finite = magnitude < 0x400 ? subnormal : normal;
    return (Floats)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
  }
  template <size_t N>
  static HWY_INLINE Vector<uint16_t, N> narrow(Vector<float, N> values) {
    using Bits = Vector<uint32_t, N>;
    const Bits bits = (Bits)values, magnitude = bits & 0x7fffffff;
    const Bits subnormal = (Bits)((Vector<float, N>)magnitude + 0.5F) - 0x3f000000;
    const Bits normal = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const Bits finite = magnitude < (113U << 23) ? subnormal : normal < 0x7c00 ? normal : 0x7c00U;
    const Bits half = magnitude > 0x7f800000 ? 0x7e00U : finite;
    return __builtin_convertvector(half | ((bits >> 16) & 0x8000), Vector<uint16_t, N>);
  }
};

template <class Format, size_t N>
HWY_INLINE Vector<typename Format::Sum, N> load(const std::byte* from) {
  Vector<typename Format::Stored, N> stored;
  __builtin_memcpy(&stored, from, sizeof stored);
  return Format::template widen<N>(stored);
}

template <class Format, size_t N>
HWY_INLINE void store(std::byte* to, Vector<typename Format::Sum, N> values) {
  const auto stored = Format::template narrow<N>(values);
  __builtin_memcpy(to, &stored, sizeof stored);
}

/// Signed integers are added as unsigned ones, which wrap on overflow as PyTorch's do.
template <class Format, ReduceOp op, size_t N, class V>
HWY_INLINE V combine(V a, V b) {
  using Sum = typename Format::Sum;
  if constexpr (op == ReduceOp::Min || op == ReduceOp::Max) {
    const V chosen = op == ReduceOp::Min ? (b < a ? b : a) : (b > a ? b : a);
    return b != b ? b : chosen;  // NOLINT(misc-redundant-expression): true for NaN
  } else if constexpr (std::is_floating_point_v<Sum>) {
    return op == ReduceOp::Product ? a * b : a + b;
  } else {
    using Bits = Vector<std::make_unsigned_t<Sum>, N>;
    if constexpr (op == ReduceOp::BitAnd) return a & b;
    if constexpr (op == ReduceOp::BitOr) return a | b;
    if constexpr (op == ReduceOp::BitXor) return a ^ b;
    return (V)(op == ReduceOp::Product ? (Bits)a * (Bits)b : (Bits)a + (Bits)b);
  }
}

/// Does whole blocks of `kVectors` vectors from `offset` on, and returns where it stopped.
template <class Format, ReduceOp op, size_t N, size_t kVectors>
HWY_INLINE size_t reduce_blocks(Sources sources, Targets targets, size_t offset, size_t bytes, int divisor) {
  using Sum = typename Format::Sum;
  constexpr size_t kStep = N * sizeof(typename Format::Stored);
  for (; offset + kVectors * kStep <= bytes; offset += kVectors * kStep) {
    Vector<Sum, N> sums[kVectors];
    for (size_t i = 0; i < kVectors; ++i) sums[i] = load<Format, N>(sources[0] + offset + i * kStep);
    for (const std::byte* source : sources.subspan(1)) {
      for (size_t i = 0; i < kVectors; ++i) {
        sums[i] = combine<Format, op, N>(sums[i], load<Format, N>(source + offset + i * kStep));
      }
    }
    for (size_t i = 0; i < kVectors && op == ReduceOp::Avg; ++i) {
      if constexpr (std::is_floating_point_v<Sum>) {
        sums[i] /= static_cast<Sum>(divisor);
      } else {
        sums[i][0] = sums[i][0] / divisor;
      }
    }
    for (std::byte* target : targets) {
      for (size_t i = 0; i < kVectors; ++i) store<Format, N>(target + offset + i * kStep, sums[i]);
    }
  }
  return offset;
}

template <class Format, ReduceOp op>
HWY_NOINLINE void reduce_all(Sources sources, Targets targets, size_t bytes, int divisor) {
  using Sum = typename Format::Sum;
  size_t done = 0;
  // Processors divide integers one at a time.
  if constexpr (op != ReduceOp::Avg || std::is_floating_point_v<Sum>) {
    done = reduce_blocks<Format, op, kVectorBytes / sizeof(Sum), 4>(sources, targets, done, bytes, divisor);
  }
  reduce_blocks<Format, op, 1, 1>(sources, targets, done, bytes, divisor);
}

template <class From, class To>
void convert(const std::byte* from, std::byte* to, size_t count) {
  constexpr size_t N = kVectorBytes / sizeof(float);
  constexpr size_t kFrom = sizeof(typename From::Stored), kTo = sizeof(typename To::Stored);
  size_t i = 0;
  for (; i + N <= count; i += N) store<To, N>(to + i * kTo, load<From, N>(from + i * kFrom));
  for (; i < count; ++i) store<To, 1>(to + i * kTo, load<From, 1>(from + i * kFrom));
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

void widen_simd(DType half, const std::byte* from, std::byte* to, size_t count) {
  (half == DType::BFloat16 ? convert<BFloat16, Plain<float>> : convert<Float16, Plain<float>>)(from, to,
                                                                                               count);
}

void narrow_simd(DType half, const std::byte* from, std::byte* to, size_t count) {
  (half == DType::BFloat16 ? convert<Plain<float>, BFloat16> : convert<Plain<float>, Float16>)(from, to,
                                                                                               count);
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
  HWY_DYNAMIC_DISPATCH(widen_simd)(half, from, reinterpret_cast<std::byte*>(to), count);
}

void narrow(DType half, const float* from, std::byte* to, size_t count) {
  HWY_DYNAMIC_DISPATCH(narrow_simd)(half, reinterpret_cast<const std::byte*>(from), to, count);
}

}  // namespace lockstep::kernels
#endif
