#pragma once

#include <functional>

#include "lockstep/group.h"
#include "shm/segment.h"

namespace lockstep::data {

/// Calls `work` with each number below `count`, on LibTorch's threads. The first error ends it.
void parallel_each(int64_t count, const std::function<void(int64_t)>& work);

/// A quarter of the memory of this machine, or of this process's container or job.
int64_t default_cache_bytes();

/// The ranks of a group that are on this host, loading one copy of a data set. Every call is collective among
/// them, and an error on one is an InputError on all.
class Host {
 public:
  explicit Host(const Group& group);

  /// Zeroed bytes, which all of them and their forked children address.
  at::Tensor allocate(at::IntArrayRef sizes);
  /// Divides the numbers below `count` among the ranks and their threads.
  void for_each(int64_t count, const std::function<void(int64_t)>& work) const;
  /// Runs `work` on the first rank alone.
  void once(const std::function<void()>& work) const;

  /// The first rank's value. A tensor must be of bytes.
  std::string share(const std::string& text) const;
  at::Tensor share(const at::Tensor& bytes);

 private:
  void together(const std::function<void()>& work) const;

  Group ranks_;
  std::shared_ptr<shm::Segment> segment_;
  size_t used_ = 0;
};

}  // namespace lockstep::data
