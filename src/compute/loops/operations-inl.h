// The arithmetic of loops, on one vector. Included once for each instruction set.

#if defined(LOCKSTEP_LOOPS_OPERATIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_LOOPS_OPERATIONS_INL_H
#undef LOCKSTEP_LOOPS_OPERATIONS_INL_H
#else
#define LOCKSTEP_LOOPS_OPERATIONS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cmath>

#include "compute/functions-inl.h"
#include "compute/loops/tiling.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE::loops {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kTileUnit>;
using Vector = hn::Vec<Tag>;

HWY_INLINE Vector all(float value) { return hn::Set(Tag(), value); }
HWY_INLINE Vector keep_nan(Vector x, Vector result) { return hn::IfThenElse(hn::IsNaN(x), x, result); }

// Highway's is for finite arguments above 0, so the edges are added here.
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

constexpr bool is_on_the_exponential(Op op) {
  return op == Op::Exp || (op >= Op::Tanh && op <= Op::GeluSlope);
}

template <Op op>
HWY_INLINE Floats apply(Floats x) {
  if constexpr (op == Op::Exp) return exponential(x);
  if constexpr (op == Op::Tanh) return hyperbolic_tangent(x);
  if constexpr (op == Op::Sigmoid) return sigmoid(x);
  const auto [density, below] = normal_at(x);
  return op == Op::Gelu ? x * below : mul_add(x, density, below);
}

template <Op op>
HWY_INLINE Vector apply(Vector a, [[maybe_unused]] Vector b, [[maybe_unused]] Vector c) {
  if constexpr (op == Op::Negate) return hn::Neg(a);
  if constexpr (op == Op::Abs) return hn::Abs(a);
  if constexpr (op == Op::Sqrt) return hn::Sqrt(a);
  if constexpr (op == Op::Log) return log(a);
  if constexpr (op == Op::Relu) return hn::IfThenZeroElse(hn::Lt(a, all(0)), a);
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
