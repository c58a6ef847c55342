#pragma once

#include <cmath>
#include <memory>

#include "replay/graph.h"
#include "replay/indexing.h"

namespace lockstep::replay {

/// An array in a buffer of the graph.
struct Value {
  /// -1 for an array of its own positions.
  int buffer = -1;
  int64_t offset = 0;
  std::vector<Axes> dims;

  static Value of(int buffer, const View& view);

  Dims sizes() const;
  /// How many different elements it has.
  int64_t count() const;
  /// Whether each dimension has one stride, and those, with 0 for a dimension of size 1.
  bool is_strided() const;
  Dims strides() const;
  /// Whether it is dense with its dimensions in this order, outermost first.
  bool lies_in(const std::vector<int>& order) const;

  /// Of a strided one.
  Value narrowed(size_t dim, int64_t start, int64_t length) const;

  bool operator==(const Value&) const = default;
};

/// Element-wise arithmetic on arrays, which broadcast as tensors do.
class Expr {
 public:
  struct Term {
    Op op = Op::Constant;
    std::vector<Expr> inputs;
    float constant = 0;
    Value value;
    Dims sizes;
  };

  // NOLINTBEGIN(google-explicit-constructor)
  Expr(double constant);
  Expr(const Value& value);
  // NOLINTEND(google-explicit-constructor)
  Expr(Op op, std::vector<Expr> inputs);

  const Term* operator->() const { return term_.get(); }
  const Term* get() const { return term_.get(); }

 private:
  std::shared_ptr<const Term> term_;
};

inline Expr operator-(const Expr& a) { return {Op::Negate, {a}}; }
inline Expr operator+(const Expr& a, const Expr& b) { return {Op::Add, {a, b}}; }
inline Expr operator-(const Expr& a, const Expr& b) { return {Op::Subtract, {a, b}}; }
inline Expr operator*(const Expr& a, const Expr& b) { return {Op::Multiply, {a, b}}; }
inline Expr operator/(const Expr& a, const Expr& b) {
  return b->op == Op::Constant && std::isnormal(1 / b->constant) ? a * (1.0 / b->constant)
                                                                 : Expr(Op::Divide, {a, b});
}
inline Expr operator<(const Expr& a, const Expr& b) { return {Op::Less, {a, b}}; }
inline Expr operator<=(const Expr& a, const Expr& b) { return {Op::LessOrEqual, {a, b}}; }
inline Expr equal(const Expr& a, const Expr& b) { return {Op::Equal, {a, b}}; }
inline Expr select(const Expr& condition, const Expr& yes, const Expr& no) {
  return {Op::Select, {condition, yes, no}};
}
inline Expr multiply_add(const Expr& a, const Expr& b, const Expr& c) { return {Op::MultiplyAdd, {a, b, c}}; }
inline Expr maximum(const Expr& a, const Expr& b) { return {Op::Max, {a, b}}; }
inline Expr minimum(const Expr& a, const Expr& b) { return {Op::Min, {a, b}}; }
inline Expr exp(const Expr& a) { return {Op::Exp, {a}}; }
inline Expr log(const Expr& a) { return {Op::Log, {a}}; }
inline Expr sqrt(const Expr& a) { return {Op::Sqrt, {a}}; }
inline Expr tanh(const Expr& a) { return {Op::Tanh, {a}}; }
inline Expr sigmoid(const Expr& a) { return {Op::Sigmoid, {a}}; }

}  // namespace lockstep::replay
