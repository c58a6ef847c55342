#pragma once

// A loop nest over strided arrays, with float32 arithmetic and reductions. Every element-wise operation,
// normalisation and loss is written as such loops, so that fusing any two is joining their code.

#include <array>
#include <memory>
#include <vector>

#include "compute/kernel.h"
#include "kernels/dtype.h"

namespace lockstep::compute {

using Dims = std::vector<int64_t>;

enum class Op : uint8_t {
  // With no inputs. Index gives the position that a Load with its access would read.
  Load,
  Index,
  Constant,
  // With one.
  Negate,
  Abs,
  Sqrt,
  Relu,
  RoundToBFloat16,
  Exp,
  Log,
  Tanh,
  Sigmoid,
  Gelu,
  GeluSlope,
  // With two. Max and Min pass on a NaN, and a comparison gives 1 or 0.
  Add,
  Subtract,
  Multiply,
  Divide,
  Max,
  Min,
  Less,
  LessOrEqual,
  Equal,
  ZeroUnlessPositive,  // 0 if the first is 0 or less, and else the second
  // With three.
  MultiplyAdd,
  Select,
  Clamp,     // the first, to the range of the others, with a NaN passed on
  IsInside,  // whether the first lies strictly between the others
  // With an effect. A reduction's access has stride 0 along what it reduces, and is dense and float32.
  Store,
  StoreSum,  // of its input, or of the product of two
  StoreMax,  // which may drop a NaN
};

constexpr bool is_store(Op op) { return op >= Op::Store; }
constexpr bool is_reduction(Op op) { return op > Op::Store; }

/// Where an instruction reads or writes at each point of the loop. In elements.
struct Access {
  int buffer = -1;
  int64_t offset = 0;
  Dims strides;
  kernels::DType dtype = kernels::DType::Float32;

  bool operator==(const Access&) const = default;
};

struct Instruction {
  Op op = Op::Constant;
  /// Earlier instructions, and then -1.
  std::array<int, 3> inputs = {-1, -1, -1};
  float constant = 0;
  Access access;

  bool touches_memory() const { return access.buffer >= 0; }
  bool has_strides() const { return touches_memory() || op == Op::Index; }
};

/// At each point, all loads come before all stores. Two accesses to a buffer that is written are equal or
/// disjoint.
struct Loop {
  /// Outermost first. The kernel's axis is the first.
  Dims sizes;
  std::vector<Instruction> code;

  int64_t points() const;
  /// How many different elements an access reaches.
  int64_t elements(const Access& access) const;
  /// How far it reaches, from its first element, within one unit of the axis.
  int64_t unit_extent(const Access& access) const;
  /// Whether it may reach one element from two points, apart from where it has stride 0.
  bool overlaps_itself(const Access& access) const;
  /// Whether an instruction's operand has the axis. A reduction that has not is whole only after finish().
  bool has_axis(const Instruction& instruction) const;
};

/// Each instruction may need a tile of the first-level cache.
inline constexpr size_t kMostInstructions = 64;

/// Whether a loop can read and write this type. It can also read Int64, exactly up to 2^24.
bool is_loop_dtype(kernels::DType dtype);

/// Roughly the cycles that an operation takes on 16 elements.
double cost_of(Op op);

/// Operands: the first element of each instruction that touches memory, in order.
std::unique_ptr<Kernel> plan(const Loop& loop, int threads);

}  // namespace lockstep::compute
