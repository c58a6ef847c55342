#pragma once

#include "replay/lower/builder.h"

namespace lockstep::replay {

/// A tensor as it was recorded.
struct Recorded : View {
  int buffer = 0;
  DType dtype = DType::Float32;

  int64_t count() const;
  /// With a dimension divided in two, of which the first has size `outer`.
  Recorded split(size_t dim, int64_t outer) const;
  /// With a dimension of size 1 put in.
  Recorded unsqueezed(size_t dim) const;
  Recorded narrowed(size_t dim, int64_t start, int64_t length, int64_t step = 1) const;
};

/// Knows where in the graph each of a tape's buffers is at present, and in which layout. An operation that
/// overwrites a whole temporary gets a new one, so most buffers of the graph are written once.
class Bindings : public Builder {
 public:
  explicit Bindings(const Tape& tape);

  Value read(const Recorded& tensor);
  /// Whether write() can take this. It cannot if ATen would find that it overlaps an input.
  bool can_write(const Recorded& tensor, const std::vector<Recorded>& inputs) const;
  void write(const Recorded& tensor, const Expr& expr);
  /// Makes a new array, which nothing else may stand for, the contents of a tensor that fills its buffer.
  void bind(const Recorded& tensor, const Value& value);
  bool fills_its_buffer(const Recorded& tensor) const;

  /// The graph's buffer for a tape's, in the layout that was recorded.
  int as_recorded(int buffer, bool will_be_written);
  /// Gives a tape's buffer a new one, which ATen is to make.
  int adopt(int buffer);
  /// Leaves each output where and how the host code expects it.
  Graph finish();

 private:
  struct Binding {
    int buffer = -1;
    /// If the layout is another, the buffer's axes with the strides that were recorded, and their strides
    /// now.
    View frame;
    Dims strides;
  };

  std::optional<Value> find(const Recorded& tensor);

  const Tape& tape_;
  std::vector<Binding> bindings_;
};

}  // namespace lockstep::replay
