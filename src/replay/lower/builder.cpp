#include "replay/lower/builder.h"

#include <algorithm>
#include <numeric>

namespace lockstep::replay {

// A loop but for its store. Each dimension is cut into factors so that every array has a stride for each.
class Builder::Draft {
 public:
  Draft(Builder& builder, const Expr& expr, const Dims& sizes, const Value* target = nullptr)
      : builder_(builder) {
    for (const int64_t size : sizes) factors_.push_back(factors_of(coalesced({{size, 1}})));
    if (target != nullptr) try_to_cut_for(*target);
    result_ = add(expr);
    for (const Dims& factors : factors_)
      loop_.sizes.insert(loop_.sizes.end(), factors.begin(), factors.end());
    for (const auto& [index, value] : arrays_) loop_.code[index].access = access_to(value);
  }

  // An array with the loop's points but for those along `reduced`.
  Value allocate(const Dims& usual_strides, DType dtype, const std::vector<int>& reduced) {
    const Value* leader = nullptr;
    for (const auto& [index, value] : arrays_) {
      if (value.buffer < 0 || value.count() != loop_.points()) continue;
      if (leader == nullptr || builder_.pull_of(value) > builder_.pull_of(*leader)) leader = &value;
    }
    Dims sizes, kept;
    for (int dim = 0; dim < std::ssize(factors_); ++dim) {
      sizes.push_back(std::reduce(factors_[dim].begin(), factors_[dim].end(), int64_t{1}, std::multiplies()));
      for (const int64_t factor : factors_[dim])
        kept.push_back(std::ranges::count(reduced, dim) > 0 ? 1 : factor);
    }
    const View usual{sizes,
                     usual_strides.empty() ? dense_strides(sizes, row_major(sizes.size())) : usual_strides};
    const Value flat = builder_.allocate(
        kept, outermost_first(access_to(leader != nullptr ? *leader : Value::of(-1, usual)).strides), dtype,
        leader != nullptr ? builder_.pull_of(*leader) : Pull::None);
    Value result{flat.buffer};
    auto next = flat.dims.begin();
    for (const Dims& factors : factors_) {
      Axes axes;
      for (size_t i = 0; i < factors.size(); ++i, ++next) axes.insert(axes.end(), next->begin(), next->end());
      result.dims.push_back(coalesced(axes));
    }
    return result;
  }

  void finish(Op store, const Value& target) {
    const Access access = access_to(target);
    int value = result_;
    if (access.dtype == DType::Bool && !is_truth(loop_.code[value])) {
      const int zero = push({Op::Constant});
      value = push({Op::Equal, {push({Op::Equal, {value, zero, -1}}), zero, -1}});
    }
    push({store, {value, -1, -1}, 0, access});
    builder_.will_write(target.buffer);
    builder_.graph.nodes.emplace_back(Node{builder_.label}).set_loop(std::move(loop_));
  }

 private:
  static bool is_truth(const Instruction& instruction) {
    return (instruction.op >= Op::Less && instruction.op <= Op::Equal) ||
           (instruction.op == Op::Load && instruction.access.dtype == DType::Bool);
  }

  int push(Instruction instruction) {
    loop_.code.push_back(std::move(instruction));
    return static_cast<int>(loop_.code.size()) - 1;
  }

  int add(const Expr& expr) {
    if (const auto known = places_.find(expr.get()); known != places_.end()) return known->second;
    Instruction instruction{.op = expr->op, .constant = expr->constant};
    for (size_t i = 0; i < expr->inputs.size(); ++i) instruction.inputs[i] = add(expr->inputs[i]);
    if (expr->op == Op::Load || expr->op == Op::Index) {
      const Value& value = expr->value;
      arrays_.emplace_back(loop_.code.size(), try_to_cut_for(value) ? value : builder_.strided(value));
    }
    return places_[expr.get()] = push(std::move(instruction));
  }

  bool try_to_cut_for(const Value& value) {
    std::vector<Dims> factors = factors_;
    auto theirs = factors.end() - std::ssize(value.dims);
    for (const Axes& axes : value.dims) {
      const std::optional<Dims> common = common_factors(*theirs, factors_of(axes));
      if (!common) return false;
      *theirs++ = *common;
    }
    factors_ = std::move(factors);
    return true;
  }

  Access access_to(const Value& value) const {
    Access access{
        value.buffer, value.offset, {}, value.buffer < 0 ? DType::Float32 : builder_.dtype_of(value)};
    const size_t missing = factors_.size() - value.dims.size();
    for (size_t dim = 0; dim < factors_.size(); ++dim)
      std::ranges::copy(strides_of(dim < missing ? Axes() : value.dims[dim - missing], factors_[dim]),
                        std::back_inserter(access.strides));
    return access;
  }

  Builder& builder_;
  std::vector<Dims> factors_;
  Loop loop_;
  int result_ = 0;
  std::vector<std::pair<size_t, Value>> arrays_;
  std::map<const Expr::Term*, int> places_;
};

Value Builder::keep(const Expr& expr, const View& like, DType dtype) {
  Draft draft(*this, expr, like.sizes);
  const Value result = draft.allocate(like.strides, dtype, {});
  draft.finish(Op::Store, result);
  return result;
}

Value Builder::reduce(Op op, const Expr& expr, const std::vector<int>& dims) {
  Draft draft(*this, expr, expr->sizes);
  const Value result = draft.allocate({}, DType::Float32, dims);
  draft.finish(op, result);
  return result;
}

void Builder::assign(const Value& target, const Expr& expr) {
  Draft(*this, expr, target.sizes(), &target).finish(Op::Store, target);
}

Value Builder::allocate(const Dims& sizes, const std::vector<int>& order, DType dtype, Pull pull) {
  const int buffer =
      graph.add_temporary(dtype, std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies()));
  pulls_[buffer] = pull;
  return Value::of(buffer, {sizes, dense_strides(sizes, order)});
}

Value Builder::in_order(const Value& value, const std::vector<int>& order) {
  if (value.lies_in(order)) return value;
  for (const auto& [source, copy] : copies_[value.buffer]) {
    if (source == value && copy.lies_in(order)) return copy;
  }
  const Value copy = allocate(value.sizes(), order, dtype_of(value), pull_of(value));
  assign(copy, value);
  copies_[value.buffer].emplace_back(value, copy);
  return copy;
}

Value Builder::strided(const Value& value) {
  if (value.is_strided()) return value;
  Dims least;
  for (const Axes& axes : value.dims)
    least.push_back(axes.empty() ? 0 : std::ranges::min(axes, {}, &Axis::stride).stride);
  return in_order(value, outermost_first(least));
}

void Builder::add(Kernels kernels, int64_t units, const std::vector<Use>& uses, const std::string& detail) {
  Node node{
      .label = detail.empty() ? label : label + ' ' + detail, .kernels = std::move(kernels), .units = units};
  for (const auto& [value, axis, written] : uses) {
    Operand operand{value.buffer, value.offset, written, axis < 0 ? 0 : value.strides()[axis], 1};
    for (int dim = 0; dim < std::ssize(value.dims); ++dim) {
      for (const Axis& part : value.dims[dim])
        operand.extent += dim == axis ? 0 : (part.size - 1) * part.stride;
    }
    node.operands.push_back(operand);
  }
  graph.nodes.push_back(std::move(node));
}

Builder::Pull Builder::pull_of(const Value& value) const {
  const auto found = pulls_.find(value.buffer);
  return found == pulls_.end() ? Pull::None : found->second;
}

std::vector<int> row_major(size_t dims) {
  std::vector<int> order(dims);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<int> channels_last(size_t dims) {
  std::vector<int> order = row_major(dims);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

}  // namespace lockstep::replay
