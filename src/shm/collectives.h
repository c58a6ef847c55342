#pragma once

#include <span>

#include "kernels/buffer.h"
#include "kernels/reduce.h"
#include "shm/call.h"

namespace lockstep::shm {

using kernels::Buffer;
using kernels::Reduction;
using Buffers = std::span<const Buffer>;

/// Collective operations on bytes, within a host or across hosts. Each checks that all ranks made the same
/// `call` before it writes anything. A list has one buffer a rank, and any of them may be empty.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual void barrier(const Call& call) = 0;
  virtual void broadcast(const Call& call, const Buffer& data, int root) = 0;
  /// In place, on `root` alone or on kEveryone.
  virtual void reduce(const Call& call, Reduction reduction, const Buffer& data, int root) = 0;
  virtual void reduce_scatter(const Call& call, Reduction reduction, const Buffer& output,
                              Buffers inputs) = 0;
  virtual void all_gather(const Call& call, Buffers outputs, const Buffer& input) = 0;
  virtual void all_to_all(const Call& call, Buffers outputs, Buffers inputs) = 0;
};

/// Reduces `sources` into `output`, by way of `scratch` if that is strided.
inline void reduce_into(const Buffer& output, Reduction reduction, std::span<const std::byte* const> sources,
                        std::byte* scratch) {
  if (output.empty()) return;
  std::byte* target = output.is_contiguous() ? output.data() : scratch;
  kernels::reduce(reduction, sources, {&target, 1}, output.size());
  output.write(target);
}

}  // namespace lockstep::shm
