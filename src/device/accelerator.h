#pragma once

// The little that Lockstep needs of a GPU beyond what ATen and c10's streams give. All else is written once,
// for any device, and tests run it on a simulated one.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

#include "compute/loops/loop.h"
#include "kernels/crop.h"
#include "kernels/update_rule.h"
#include "lockstep/reduce_op.h"

namespace c10d {
class Store;
}

namespace lockstep::device {

/// The collectives of a group of several ranks, on dense tensors, in the order of the current stream.
class Link {
 public:
  using Tensors = std::vector<at::Tensor>;

  virtual ~Link() = default;

  virtual void broadcast(at::Tensor tensor, int root) = 0;
  /// On every rank if `root` is negative.
  virtual void reduce(at::Tensor tensor, ReduceOp op, int root) = 0;
  virtual void all_gather(at::Tensor whole, at::Tensor part) = 0;
  virtual void reduce_scatter(at::Tensor part, at::Tensor whole, ReduceOp op) = 0;
  virtual void all_to_all(Tensors outputs, Tensors inputs) = 0;
  /// Ends what is under way, with any result. Any thread may call it.
  virtual void abort() = 0;
};

struct LinkOptions {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0, size = 1;
  bool is_on_one_host = true;
};

/// Work that was put on the current stream once, and can be launched again at the same addresses.
class Capture {
 public:
  virtual ~Capture() = default;
  virtual void launch() = 0;
};

/// A point in a stream's work that others can wait for, also from outside a Capture that has it.
class Milestone {
 public:
  virtual ~Milestone() = default;
  virtual void reach() = 0;
  /// Has the current stream wait for the latest time that it was put on a stream.
  virtual void await() = 0;
};

/// Each call works on the current device and stream.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  /// Throws an InputError that says why if there are none.
  virtual int device_count() = 0;
  virtual int64_t free_bytes() = 0;
  /// Collective.
  virtual std::unique_ptr<Link> connect(const LinkOptions& options) = 0;

  /// Its reductions must all be along the same dimensions. It runs its whole axis at once.
  virtual std::unique_ptr<compute::Kernel> plan(const compute::Loop& loop) = 0;
  virtual void update(std::span<const kernels::UpdateJob> jobs) = 0;
  virtual void crop(const kernels::CropJob& job, std::span<const kernels::CropSample> samples) = 0;

  /// Does not run `work`. It shares its memory with `other`, if given, so the two must not run at once.
  virtual std::unique_ptr<Capture> capture(const std::function<void()>& work, Capture* other) = 0;
  virtual std::unique_ptr<Milestone> milestone() = 0;
  /// Runs `work`, but throws a c10::Error where it would wait for the device.
  virtual void without_waiting(const std::function<void()>& work) = 0;
};

/// For CUDA, loads the module the first time. Throws an InputError if there is none.
Accelerator& accelerator_for(at::Device device);

/// Makes it the accelerator for a type of device, for the rest of the process.
void install(at::DeviceType type, Accelerator& accelerator);

}  // namespace lockstep::device
