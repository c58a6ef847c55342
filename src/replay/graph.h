#pragma once

// What a tape is lowered to, and what the passes rewrite: nodes that read and write buffers, in an order in
// which they can run. Nothing here knows tensors.

#include <string>

#include "compute/loops/loop.h"
#include "replay/tape.h"

namespace lockstep::replay {

using compute::Access;
using compute::Dims;
using compute::Instruction;
using compute::Loop;
using compute::Op;
using kernels::DType;

struct Block : Buffer {
  /// The tape's buffer that an external or an output is.
  int port = -1;
  /// Whether its memory is that of a tensor that ATen returns.
  bool adopted = false;
  /// Whether it holds one slice at a time, in its stage's room.
  bool one_slice = false;
};

/// A node's use of a buffer. In elements.
struct Operand {
  int buffer = 0;
  int64_t offset = 0;
  bool written = false;
  /// From one unit of the kernel's axis to the next, or 0 if the operand has not the axis.
  int64_t unit_stride = 0;
  /// How far one unit reaches, or the whole if it has not the axis.
  int64_t extent = 0;

  /// Whether all units have a part in what is written.
  bool is_sum() const { return written && unit_stride == 0; }
};

/// An operation's kernel for all of a graph's threads and, if those are several, for each of them alone.
struct Kernels {
  std::shared_ptr<const compute::Kernel> together, alone;

  explicit operator bool() const { return together != nullptr; }
};

/// A loop, a planned kernel, or an operation that is left to ATen. One with no operands has been removed.
struct Node {
  std::string label;
  std::vector<Operand> operands;
  Loop loop;
  Kernels kernels;
  int64_t units = 1;
  /// Its operands are the inputs, and then the new outputs.
  std::shared_ptr<const Signature> foreign;
  int scratch = -1;

  bool is_loop() const { return !loop.code.empty(); }
  bool writes(int buffer) const;
  /// Whether the order of the two matters.
  bool conflicts_with(const Node& other) const;
  /// Has it use `place` where it used `buffer`.
  void redirect(int buffer, Place place);
  /// Takes a loop in its simplest form, with its operands and units.
  void set_loop(Loop code);
};

struct Graph {
  std::vector<Block> buffers;
  std::vector<Node> nodes;
  int threads = 1;
  bool on_gpu = false;

  template <class Operation>
  Kernels kernels_for(const Operation& operation) const {
    return {plan(operation, threads), threads > 1 ? plan(operation, 1) : nullptr};
  }
  int add_temporary(DType dtype, int64_t size);
  bool is_temporary(int buffer) const { return buffers[buffer].role == Buffer::Role::Temporary; }
  /// For each buffer, the nodes that use it, in order.
  std::vector<std::vector<int>> users() const;
};

/// Whether unit u of the operand lies in the u-th equal part of its buffer.
inline bool is_aligned(const Graph& graph, const Node& node, const Operand& operand) {
  return operand.unit_stride * node.units == graph.buffers[operand.buffer].size &&
         operand.offset + operand.extent <= operand.unit_stride;
}

}  // namespace lockstep::replay
