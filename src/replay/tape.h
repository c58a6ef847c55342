#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <vector>

#include "kernels/dtype.h"

namespace lockstep::replay {

struct Signature;

/// A block of memory.
struct Buffer {
  enum class Role : uint8_t {
    External,  // it was there before the tape
    Temporary,
    Output  // the tape makes it, and it is needed afterwards
  };

  kernels::DType dtype = kernels::DType::Float32;
  int64_t size = 0;
  Role role = Role::Temporary;

  int64_t bytes() const { return size * static_cast<int64_t>(size_of(dtype)); }
  bool operator==(const Buffer&) const = default;
};

/// Where a tensor's first element is.
struct Place {
  int buffer = 0;
  int64_t offset = 0;

  bool operator==(const Place&) const = default;
};

/// Operations on buffers, with no addresses. Views leave no entry, as they only change how a later operation
/// sees a buffer.
struct Tape {
  std::vector<std::shared_ptr<const Signature>> calls;
  /// For each call in turn, those of its inputs and then of its outputs.
  std::vector<Place> places;
  std::vector<Buffer> buffers;
  int threads = 1;
  c10::Device device = c10::kCPU;

  bool operator==(const Tape&) const = default;
};

}  // namespace lockstep::replay
