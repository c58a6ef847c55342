#include "replay/lower/expression.h"

#include <algorithm>

namespace lockstep::replay {

Value Value::of(int buffer, const View& view) {
  Value value{buffer, view.offset};
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    value.dims.push_back(coalesced({{view.sizes[dim], view.strides[dim]}}));
  return value;
}

Dims Value::sizes() const {
  Dims result;
  for (const Axes& axes : dims) result.push_back(size_of(axes));
  return result;
}

int64_t Value::count() const {
  int64_t result = 1;
  for (const Axes& axes : dims) {
    for (const Axis& axis : axes) result *= axis.stride == 0 ? 1 : axis.size;
  }
  return result;
}

bool Value::is_strided() const {
  return std::ranges::all_of(dims, [](const Axes& axes) { return axes.size() <= 1; });
}

Dims Value::strides() const {
  Dims result;
  for (const Axes& axes : dims) result.push_back(axes.empty() ? 0 : axes.back().stride);
  return result;
}

bool Value::lies_in(const std::vector<int>& order) const {
  return *this == of(buffer, {sizes(), dense_strides(sizes(), order), offset});
}

Value Value::narrowed(size_t dim, int64_t start, int64_t length) const {
  View view{sizes(), strides(), offset};
  view.offset += start * view.strides[dim];
  view.sizes[dim] = length;
  return of(buffer, view);
}

Expr::Expr(double constant) : term_(std::make_shared<Term>(Term{.constant = static_cast<float>(constant)})) {}

Expr::Expr(const Value& value)
    : term_(std::make_shared<Term>(
          Term{.op = value.buffer < 0 ? Op::Index : Op::Load, .value = value, .sizes = value.sizes()})) {}

Expr::Expr(Op op, std::vector<Expr> inputs) {
  Dims sizes;
  for (const Expr& input : inputs) {
    const Dims& more = input->sizes;
    if (more.size() > sizes.size()) sizes.insert(sizes.begin(), more.size() - sizes.size(), 1);
    std::transform(more.rbegin(), more.rend(), sizes.rbegin(), sizes.rbegin(),
                   [](int64_t a, int64_t b) { return std::max(a, b); });
  }
  term_ = std::make_shared<Term>(Term{.op = op, .inputs = std::move(inputs), .sizes = std::move(sizes)});
}

}  // namespace lockstep::replay
