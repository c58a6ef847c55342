#pragma once

#include <map>

#include "replay/lower/expression.h"

namespace lockstep::replay {

/// Adds nodes to a graph. Each expression becomes a loop of its own, which the passes later fuse.
///
/// A new array lies in memory as its largest input does. So a copy that only changes the layout is put off
/// until a kernel needs it, and the channels-last images that convolutions give stay so throughout.
class Builder {
 public:
  /// How strongly the arrays that come from one should keep its layout.
  enum class Pull { None, Matrix, Image };

  /// A new array. If nothing decides its layout, it is that of `strides`, or else row-major.
  Value keep(const Expr& expr) { return keep(expr, {expr->sizes}, DType::Float32); }
  Value keep(const Expr& expr, const View& like, DType dtype);
  /// With size 1 along `dims`, in float32.
  Value sum(const Expr& expr, const std::vector<int>& dims) { return reduce(Op::StoreSum, expr, dims); }
  Value max(const Expr& expr, const std::vector<int>& dims) { return reduce(Op::StoreMax, expr, dims); }
  void assign(const Value& target, const Expr& expr);

  /// A dense array with no contents, with its dimensions in this order, outermost first.
  Value allocate(const Dims& sizes, const std::vector<int>& order, DType dtype, Pull pull);
  /// `value` if it lies in that order, and else a copy that does.
  Value in_order(const Value& value, const std::vector<int>& order);
  /// `value` if it is strided, and else a copy that is.
  Value strided(const Value& value);

  /// Adds a kernel, whose axis is dimension `axis` of each operand, or -1 where an operand has it not.
  struct Use {
    Value value;
    int axis = -1;
    bool written = false;
  };
  void add(Kernels kernels, int64_t units, const std::vector<Use>& uses, const std::string& detail = "");

  /// Forgets the copies of a buffer whose contents are about to change.
  void will_write(int buffer) { copies_.erase(buffer); }
  DType dtype_of(const Value& value) const { return graph.buffers[value.buffer].dtype; }
  Pull pull_of(const Value& value) const;

  Graph graph;
  /// For the nodes that are added next.
  std::string label;

 private:
  class Draft;

  Value reduce(Op op, const Expr& expr, const std::vector<int>& dims);

  std::map<int, Pull> pulls_;
  std::map<int, std::vector<std::pair<Value, Value>>> copies_;
};

/// 0, 1, 2...
std::vector<int> row_major(size_t dims);
/// 0, 2, 3... 1
std::vector<int> channels_last(size_t dims);

}  // namespace lockstep::replay
