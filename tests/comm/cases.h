#pragma once

// Seeded tensors and layouts that every rank can work out for every other.

#include <torch/torch.h>

#include <random>

#include "support/ranks.h"

namespace lockstep::testing {

/// Small chunks, so that small tensors cross every boundary.
inline RankOptions on(Path path, size_t chunk_bytes = 1024) {
  RankOptions options{.path = path};
  options.group.chunk_bytes = chunk_bytes;
  return options;
}

inline auto all_paths() { return ::testing::Values(Path::SharedMemory, Path::Gloo, Path::Mixed); }

/// Whole numbers, small enough that sums and products of seven are exact in float32, but not in a half type.
inline torch::Tensor values(uint64_t seed, int64_t count, torch::Dtype dtype) {
  const auto generator = at::detail::createCPUGenerator(seed);
  const bool is_signed = dtype != torch::kBool && c10::isSignedType(dtype);
  const torch::Tensor numbers =
      torch::randint(is_signed ? -9 : 0, dtype == torch::kBool ? 2 : 10, {count, 2}, generator);
  return (c10::isComplexType(dtype) ? torch::view_as_complex(numbers.to(torch::kFloat))
                                    : numbers.select(1, 0).contiguous())
      .to(dtype);
}

inline bool same_bits(const torch::Tensor& a, const torch::Tensor& b) {
  const torch::Tensor x = a.cpu().contiguous(), y = b.cpu().contiguous();
  return x.dtype() == y.dtype() && x.numel() == y.numel() &&
         (x.numel() == 0 || std::memcmp(x.data_ptr(), y.data_ptr(), x.nbytes()) == 0);
}

/// Values placed as a view into a larger tensor, whose other elements must not change.
class Placed {
 public:
  /// `memory`, if defined, is bytes to place them in.
  Placed(const torch::Tensor& values, std::mt19937& random, const torch::Tensor& memory = {}) {
    const int64_t count = values.numel();
    const int64_t room = 3 * count + 8;
    base_ = memory.defined() ? memory.slice(0, 0, room * values.itemsize()).view(values.scalar_type())
                             : torch::empty({room}, values.options());
    base_.view(torch::kByte).fill_(1);
    const int64_t rows = count % 3 == 0 ? 3 : count % 2 == 0 ? 2 : 1, columns = count / rows;
    const auto kind = random() % (memory.defined() ? 16 : 6);
    tensor = kind == 0   ? base_.as_strided({count}, {3}, base_.storage_offset() + 1)
             : kind == 1 ? base_.as_strided({rows, columns}, {1, rows}, base_.storage_offset() + 2)
             : kind == 2 ? base_.as_strided({rows, columns}, {columns + 1, 1}, base_.storage_offset() + 3)
                         : base_.slice(0, kind % 3, kind % 3 + count);
    if (count == 1 && kind == 3) tensor = tensor.squeeze();
    tensor.copy_(values.view(tensor.sizes()));
    before_ = base_.clone();
  }

  bool holds(const torch::Tensor& expected) const {
    const torch::Tensor whole = before_.clone();
    whole.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset() - base_.storage_offset())
        .copy_(expected.reshape(tensor.sizes()));
    return same_bits(base_, whole);
  }

  torch::Tensor tensor;

 private:
  torch::Tensor base_;
  torch::Tensor before_;
};

}  // namespace lockstep::testing
