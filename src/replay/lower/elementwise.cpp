// Operations whose result at each point comes from the arguments at that point.

#include <numbers>

#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

// Gives each argument as an expression.
struct Arguments {
  Expr operator[](size_t argument) const { return lowering.expr(call, argument); }
  bool is_tanh(size_t argument) const { return call[argument].toStringRef() == "tanh"; }

  Lowering& lowering;
  const Call& call;
};

using Formula = std::optional<Expr> (*)(Arguments x);

Expr scaled(const Expr& value, const Expr& factor) {
  return factor->op == Op::Constant && factor->constant == 1 ? value : value * factor;
}

Expr clamped(const Expr& x, const Expr& least, const Expr& most) { return {Op::Clamp, {x, least, most}}; }

std::optional<Expr> power(const Expr& x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5) return 1 / sqrt(x);
  if (exponent == -1) return 1 / x;
  return std::nullopt;
}

// GELU's approximation is x / 2 * (1 + tanh(u)), which is x * sigmoid(2u), with 2u = x * (kLinear + kCubic
// x^2).
constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = 0.044715 * kLinear;

Expr gelu_gate(const Expr& x) { return sigmoid(x * multiply_add(x * x, kCubic, kLinear)); }

Expr gelu_slope(const Expr& x, bool is_tanh) {
  if (!is_tanh) return {Op::GeluSlope, {x}};
  const Expr gate = gelu_gate(x);
  return multiply_add(x * gate * (1 - gate), multiply_add(x * x, 3 * kCubic, kLinear), gate);
}

// log(1 + e^x). The quotient makes up for what adding 1 has rounded away.
Expr softplus(const Expr& x) {
  const Expr small = exp(-Expr(Op::Abs, {x})), sum = small + 1;
  return maximum(x, 0) + select(equal(sum, 1), small, log(sum) * small / (sum - 1));
}

// tanh(softplus(x)), which is 1 in float32 well before x is 20.
Expr mish_gate(const Expr& x) {
  const Expr power = exp(minimum(x, 20)), odds = power * (power + 2);
  return odds / (odds + 2);
}

Expr mish_slope(const Expr& x) {
  const Expr gate = mish_gate(x);
  return multiply_add(x * sigmoid(x), 1 - gate * gate, gate);
}

#define LOCKSTEP_FORMULA(...) [](Arguments x) -> std::optional<Expr> { return __VA_ARGS__; }

// Arithmetic, whose result must not be bool.
const std::pair<std::string_view, Formula> kArithmetic[] = {
    {"add.Tensor add.Scalar", LOCKSTEP_FORMULA(x[0] + scaled(x[1], x[2]))},
    {"sub.Tensor sub.Scalar", LOCKSTEP_FORMULA(x[0] - scaled(x[1], x[2]))},
    {"rsub.Tensor rsub.Scalar", LOCKSTEP_FORMULA(x[1] - scaled(x[0], x[2]))},
    {"mul.Tensor mul.Scalar", LOCKSTEP_FORMULA(x[0] * x[1])},
    {"div.Tensor div.Scalar", LOCKSTEP_FORMULA(x[0] / x[1])},
    {"addcmul", LOCKSTEP_FORMULA(multiply_add(scaled(x[1], x[3]), x[2], x[0]))},
    {"addcdiv", LOCKSTEP_FORMULA(x[0] + scaled(x[1], x[3]) / x[2])},
    {"neg", LOCKSTEP_FORMULA(-x[0])},
    {"abs", LOCKSTEP_FORMULA(Expr(Op::Abs, {x[0]}))},
    {"sgn sign", LOCKSTEP_FORMULA((0 < x[0]) - (x[0] < 0))},
    {"reciprocal", LOCKSTEP_FORMULA(1 / x[0])},
    {"sqrt", LOCKSTEP_FORMULA(sqrt(x[0]))},
    {"rsqrt", LOCKSTEP_FORMULA(1 / sqrt(x[0]))},
    {"exp", LOCKSTEP_FORMULA(exp(x[0]))},
    {"log", LOCKSTEP_FORMULA(log(x[0]))},
    {"pow.Tensor_Scalar pow.Scalar",
     LOCKSTEP_FORMULA(x.call[1].isScalar() ? power(x[0], x.call.number(1)) : std::nullopt)},
    {"maximum", LOCKSTEP_FORMULA(maximum(x[0], x[1]))},
    {"minimum", LOCKSTEP_FORMULA(minimum(x[0], x[1]))},
    {"clamp_min", LOCKSTEP_FORMULA(maximum(x[0], x[1]))},
    {"clamp_max", LOCKSTEP_FORMULA(minimum(x[0], x[1]))},
    {"clamp hardtanh", LOCKSTEP_FORMULA(clamped(x[0], x.lowering.expr(x.call, 1, -INFINITY),
                                                x.lowering.expr(x.call, 2, INFINITY)))},
    {"hardtanh_backward", LOCKSTEP_FORMULA(select(Expr(Op::IsInside, {x[1], x[2], x[3]}), x[0], 0))},
    {"relu", LOCKSTEP_FORMULA(Expr(Op::Relu, {x[0]}))},
    {"threshold_backward", LOCKSTEP_FORMULA(x.call.number(2) == 0 ? Expr(Op::ZeroUnlessPositive, {x[1], x[0]})
                                                                  : select(x[1] <= x[2], 0, x[0]))},
    {"leaky_relu", LOCKSTEP_FORMULA(select(0 < x[0], x[0], x[0] * x[1]))},
    {"leaky_relu_backward", LOCKSTEP_FORMULA(select(0 < x[1], x[0], x[0] * x[2]))},
    {"elu", LOCKSTEP_FORMULA(select(0 < x[0], x[0], (exp(x[0] * x[3]) - 1) * x[1]) * x[2])},
    {"elu_backward",
     LOCKSTEP_FORMULA(
         x[0] * select(x[5] <= 0,
                       x[3] * (x.call[4].toBool() ? x[5] + x[1] * x[2] : exp(x[5] * x[3]) * x[1] * x[2]),
                       x[2]))},
    {"tanh", LOCKSTEP_FORMULA(tanh(x[0]))},
    {"tanh_backward", LOCKSTEP_FORMULA(x[0] * (1 - x[1] * x[1]))},
    {"sigmoid", LOCKSTEP_FORMULA(sigmoid(x[0]))},
    {"sigmoid_backward", LOCKSTEP_FORMULA(x[0] * (1 - x[1]) * x[1])},
    {"silu", LOCKSTEP_FORMULA(x[0] * sigmoid(x[0]))},
    {"silu_backward", LOCKSTEP_FORMULA(x[0] * sigmoid(x[1]) * multiply_add(x[1], 1 - sigmoid(x[1]), 1))},
    {"gelu", LOCKSTEP_FORMULA(x.is_tanh(1) ? x[0] * gelu_gate(x[0]) : Expr(Op::Gelu, {x[0]}))},
    {"gelu_backward", LOCKSTEP_FORMULA(x[0] * gelu_slope(x[1], x.is_tanh(2)))},
    {"softplus", LOCKSTEP_FORMULA(select(x[2] < x[0] * x[1], x[0], softplus(x[0] * x[1]) / x[1]))},
    {"softplus_backward", LOCKSTEP_FORMULA(select(x[3] < x[1] * x[2], x[0], x[0] * sigmoid(x[1] * x[2])))},
    {"mish", LOCKSTEP_FORMULA(x[0] * mish_gate(x[0]))},
    {"mish_backward", LOCKSTEP_FORMULA(x[0] * mish_slope(x[1]))},
    {"_prelu_kernel", LOCKSTEP_FORMULA(select(0 < x[0], x[0], x[0] * x[1]))},
    {"hardsigmoid", LOCKSTEP_FORMULA(clamped(x[0] + 3, 0, 6) / 6)},
    {"hardsigmoid_backward", LOCKSTEP_FORMULA(select(Expr(Op::IsInside, {x[1], -3, 3}), x[0] / 6, 0))},
    {"hardswish", LOCKSTEP_FORMULA(x[0] * clamped(x[0] + 3, 0, 6) / 6)},
    {"hardswish_backward",
     LOCKSTEP_FORMULA(
         select(x[1] <= -3, 0, select(x[1] < 3, x[0] * multiply_add(x[1], 1.0 / 3, 0.5), x[0])))},
};

// These pass values on, and so suit any dtype.
const std::pair<std::string_view, Formula> kMoves[] = {
    {"clone _to_copy", LOCKSTEP_FORMULA(x[0])},
    {"copy fill.Scalar fill.Tensor full full_like", LOCKSTEP_FORMULA(x[1])},
    {"new_full", LOCKSTEP_FORMULA(x[2])},
    {"scalar_tensor", LOCKSTEP_FORMULA(x[0])},
    {"where.self", LOCKSTEP_FORMULA(select(x[0], x[1], x[2]))},
    {"masked_fill.Scalar masked_fill.Tensor", LOCKSTEP_FORMULA(select(x[1], x[2], x[0]))},
    {"logical_not", LOCKSTEP_FORMULA(equal(x[0], 0))},
};

const std::pair<std::string_view, Formula> kComparisons[] = {
    {"lt.Scalar lt.Tensor", LOCKSTEP_FORMULA(x[0] < x[1])},
    {"le.Scalar le.Tensor", LOCKSTEP_FORMULA(x[0] <= x[1])},
    {"gt.Scalar gt.Tensor", LOCKSTEP_FORMULA(x[1] < x[0])},
    {"ge.Scalar ge.Tensor", LOCKSTEP_FORMULA(x[1] <= x[0])},
    {"eq.Scalar eq.Tensor", LOCKSTEP_FORMULA(equal(x[0], x[1]))},
    {"ne.Scalar ne.Tensor", LOCKSTEP_FORMULA(equal(equal(x[0], x[1]), 0))},
};

#undef LOCKSTEP_FORMULA

Rule rule_for(Formula formula, bool (*applies)(const Call&)) {
  return [=](Lowering& lowering, const Call& call) {
    const std::optional<Expr> result = applies(call) ? formula({lowering, call}) : std::nullopt;
    if (result) lowering.write(call.out(), *result);
    return result.has_value();
  };
}

bool prelu_backward(Lowering& lowering, const Call& call) {
  const Arguments x{lowering, call};
  lowering.write(call.out(0), select(0 < x[1], x[0], x[0] * x[2]));
  lowering.write(call.out(1), select(0 < x[1], 0, x[0] * x[1]));
  return true;
}

Rule fill_with(double value) {
  return [=](Lowering& lowering, const Call& call) { return lowering.write(call.out(), value), true; };
}

}  // namespace

void add_elementwise_rules(Rules& rules) {
  for (const auto& [names, formula] : kArithmetic)
    rules.add(names, rule_for(formula, [](const Call& call) { return call.out().dtype != DType::Bool; }));
  for (const auto& [names, formula] : kMoves)
    rules.add(names, rule_for(formula, [](const Call&) { return true; }));
  // ATen would round the other side to bfloat16 first.
  const auto is_float32 = [](const Call& call) {
    return std::ranges::all_of(call.inputs,
                               [](const Recorded& input) { return input.dtype == DType::Float32; });
  };
  for (const auto& [names, formula] : kComparisons) rules.add(names, rule_for(formula, is_float32));
  rules.add("_prelu_kernel_backward", prelu_backward);
  rules.add("zero zeros zeros_like new_zeros", fill_with(0));
  rules.add("ones ones_like new_ones", fill_with(1));
  rules.add("empty_like empty_strided new_empty new_empty_strided",
            [](Lowering&, const Call&) { return true; });
}

}  // namespace lockstep::replay
