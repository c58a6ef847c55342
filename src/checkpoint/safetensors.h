#pragma once

#include <filesystem>

#include "lockstep/model.h"

namespace lockstep::checkpoint {

/// A tensor that need not be in memory, so that a file's tensors can pass through one at a time.
struct Lazy {
  /// Any tensor with its dtype and sizes.
  at::Tensor form;
  std::function<at::Tensor()> values;

  static Lazy of(const at::Tensor& tensor) {
    return {tensor, [tensor] { return tensor; }};
  }
};
using LazyTensors = std::map<std::string, Lazy>;

/// As write_safetensors.
void write_lazily(const std::filesystem::path& path, const LazyTensors& tensors,
                  const Metadata& metadata = {});

/// As read_safetensors. The file stays open while any of them lives.
LazyTensors read_lazily(const std::filesystem::path& path);

}  // namespace lockstep::checkpoint
