#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace lockstep::compute {

/// The address of each operand's first element, in the order that the kernel's plan function states.
using Operands = std::span<std::byte* const>;

/// One operation, planned once for fixed shapes and strides, and run at every step with no allocation.
///
/// The work is divided along one axis, such as the samples of a batch, so that a chain of kernels can take a
/// few units at a time and keep its temporaries in the cache. A run is prepare(), then run() for consecutive
/// slices that cover the axis, then finish(). In run(), an operand that has the axis points to the slice's
/// first unit; in the other two, such operands must not be touched. No output overlaps an input, and every
/// element of an output is written. Equal inputs, slices and thread counts give equal bits. A run may also
/// cover only a part of the axis, if it starts at 0 or the outputs that have not the axis hold zeros.
class Kernel {
 public:
  virtual ~Kernel() = default;

  /// Memory that lasts from prepare() to finish(), as for packed weights or partial sums. It comes aligned
  /// to 64 bytes, with any contents.
  virtual size_t scratch_bytes() const { return 0; }
  /// The fewest units in a slice for which the kernel is about as efficient as on the whole axis.
  virtual int64_t grain() const { return 1; }

  virtual void prepare(Operands /*operands*/, std::byte* /*scratch*/) const {}
  /// Does units `first` to `first + count`.
  virtual void run(Operands operands, std::byte* scratch, int64_t first, int64_t count) const = 0;
  virtual void finish(Operands /*operands*/, std::byte* /*scratch*/) const {}
};

}  // namespace lockstep::compute
