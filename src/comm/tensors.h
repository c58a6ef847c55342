#pragma once

// Tensors as the byte layers see them, and the checks that they must pass on the way.

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "replay/pause.h"
#include "shm/collectives.h"

namespace lockstep::comm {

/// Has room for a usual group's list without allocating.
using BufferList = c10::SmallVector<kernels::Buffer, 8>;

enum class Use { Read, Write };

/// Turns the tensors of one call into buffers, and refuses those that the call cannot take. It notes their
/// dtype, which must be the same for all, in the call.
class Arguments {
 public:
  Arguments(shm::Call& call, int group_size) : call_(call), size_(group_size) {}

  /// Where the buffers must be. A tensor that is elsewhere, or is strided on a GPU, is copied there.
  at::Device place = at::kCPU;
  /// What takes the copies that the call has written back to their tensors. It may be empty.
  std::function<void()> take_deliveries();
  /// The memory of the last buffer, which is that of `tensor` unless it was copied.
  const c10::Storage& storage_of(const at::Tensor& tensor) const {
    return (copies_.empty() ? tensor : copies_.back()).storage();
  }

  kernels::Buffer one(const at::Tensor& tensor, Use use);
  /// One buffer a rank.
  BufferList list(const std::vector<at::Tensor>& tensors, Use use);
  BufferList equal_parts(const at::Tensor& tensor, Use use);

  int rank(int rank, std::string_view role) const;
  /// Notes `op` in the call too.
  kernels::Reduction reduction(ReduceOp op);
  size_t count(const kernels::Buffer& buffer) const { return buffer.size() / size_of(call_.dtype); }

  /// Replaces the inputs by copies if one overlaps an output, except for this rank's own part lying on
  /// itself.
  void separate(std::span<kernels::Buffer> inputs, shm::Buffers outputs, int rank);

 private:
  kernels::Buffer copy_of(const at::Tensor& tensor, Use use);
  [[noreturn]] void refuse(std::string_view why) const;

  replay::Pause pause_;
  shm::Call& call_;
  const int size_;
  bool has_dtype_ = false;
  std::optional<at::Device> device_;
  std::vector<at::Tensor> copies_;
  std::vector<std::pair<at::Tensor, at::Tensor>> deliveries_;
};

}  // namespace lockstep::comm
