// The arithmetic of loops, on one vector. Included once for each instruction set.

#if defined(LOCKSTEP_LOOPS_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_LOOPS_FUNCTIONS_INL_H
#undef LOCKSTEP_LOOPS_FUNCTIONS_INL_H
#else
#define LOCKSTEP_LOOPS_FUNCTIONS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cmath>
#include <numbers>

#include "compute/loops/tiling.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE::loops {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kTileUnit>;
using Vector = hn::Vec<Tag>;

HWY_INLINE Vector all(float value) { return hn::Set(Tag(), value); }
HWY_INLINE Vector keep_nan(Vector x, Vector result) { return hn::IfThenElse(hn::IsNaN(x), x, result); }

// Highway's functions are for finite arguments in their ranges, so the edges are added here.
HWY_INLINE Vector exp(Vector x) { return keep_nan(x, hn::Exp(Tag(), hn::Min(x, all(100)))); }

HWY_INLINE Vector log(Vector x) {
  const Vector beyond = hn::IfThenElse(hn::Lt(x, all(0)), all(NAN), x);
  const Vector edge = hn::IfThenElse(hn::Eq(x, all(0)), all(-INFINITY), beyond);
  return hn::IfThenElse(hn::And(hn::Gt(x, all(0)), hn::Lt(x, all(INFINITY))), hn::Log(Tag(), x), edge);
}

// To the nearest, and a tie to the even one.
HWY_INLINE Vector round_to_bfloat16(Vector x) {
  constexpr hn::RebindToUnsigned<Tag> kBits;
  const auto bits = hn::BitCast(kBits, x);
  const auto half = hn::Add(hn::Set(kBits, 0x7fff), hn::And(hn::ShiftRight<16>(bits), hn::Set(kBits, 1)));
  return keep_nan(x, hn::BitCast(Tag(), hn::And(hn::Add(bits, half), hn::Set(kBits, 0xffff0000))));
}

// e^(-x^2) and erfc(|x|), the second by formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7.
struct Bell {
  Vector height, tail;
};

HWY_INLINE Bell bell(Vector x) {
  const Vector t = hn::Div(all(1), hn::MulAdd(hn::Abs(x), all(0.3275911F), all(1)));
  Vector sum = all(1.061405429F);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
    sum = hn::MulAdd(sum, t, all(term));
  const Vector height = hn::Exp(Tag(), hn::Neg(hn::Mul(x, x)));
  return {height, hn::Mul(hn::Mul(sum, t), height)};
}

template <Op op>
HWY_INLINE Vector gelu(Vector x) {
  const auto [height, tail] = bell(hn::Mul(x, all(std::numbers::sqrt2_v<float> / 2)));
  const Vector half = hn::Mul(tail, all(0.5F));
  const Vector below = hn::IfThenElse(hn::Lt(x, all(0)), half, hn::Sub(all(1), half));
  if constexpr (op == Op::Gelu) return hn::Mul(x, below);
  constexpr float kPeak = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
  return hn::MulAdd(hn::Mul(x, all(kPeak)), height, below);
}

template <Op op>
HWY_INLINE Vector apply(Vector a, [[maybe_unused]] Vector b, [[maybe_unused]] Vector c) {
  if constexpr (op == Op::Negate) return hn::Neg(a);
  if constexpr (op == Op::Abs) return hn::Abs(a);
  if constexpr (op == Op::Sqrt) return hn::Sqrt(a);
  if constexpr (op == Op::Exp) return exp(a);
  if constexpr (op == Op::Log) return log(a);
  if constexpr (op == Op::Tanh) return keep_nan(a, hn::Tanh(Tag(), a));
  if constexpr (op == Op::Sigmoid) return hn::Div(all(1), hn::Add(all(1), exp(hn::Neg(a))));
  if constexpr (op == Op::Relu) return hn::IfThenZeroElse(hn::Lt(a, all(0)), a);
  if constexpr (op == Op::Gelu || op == Op::GeluSlope) return gelu<op>(a);
  if constexpr (op == Op::RoundToBFloat16) return round_to_bfloat16(a);
  if constexpr (op == Op::Add) return hn::Add(a, b);
  if constexpr (op == Op::Subtract) return hn::Sub(a, b);
  if constexpr (op == Op::Multiply) return hn::Mul(a, b);
  if constexpr (op == Op::Divide) return hn::Div(a, b);
  if constexpr (op == Op::Max) return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
  if constexpr (op == Op::Min) return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
  if constexpr (op == Op::Less) return hn::IfThenElseZero(hn::Lt(a, b), all(1));
  if constexpr (op == Op::LessOrEqual) return hn::IfThenElseZero(hn::Le(a, b), all(1));
  if constexpr (op == Op::Equal) return hn::IfThenElseZero(hn::Eq(a, b), all(1));
  if constexpr (op == Op::ZeroUnlessPositive) return hn::IfThenZeroElse(hn::Le(a, all(0)), b);
  if constexpr (op == Op::MultiplyAdd) return hn::MulAdd(a, b, c);
  if constexpr (op == Op::Select) return hn::IfThenElse(hn::Eq(a, all(0)), c, b);
  if constexpr (op == Op::Clamp) {
    const Vector raised = hn::IfThenElse(hn::Lt(a, b), b, a);
    return hn::IfThenElse(hn::Gt(raised, c), c, raised);
  }
  if constexpr (op == Op::IsInside) return hn::IfThenElseZero(hn::And(hn::Gt(a, b), hn::Lt(a, c)), all(1));
  return a;
}

}  // namespace lockstep::compute::HWY_NAMESPACE::loops
HWY_AFTER_NAMESPACE();

#endif
