#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "support/arithmetic.h"
#include "support/descriptor.h"

namespace lockstep::shm {

/// A multiple of every page size in use, so that offsets into a segment can be mapped.
inline constexpr size_t kPage = size_t{64} << 10;

/// Mapped memory, unmapped with its last owner.
using Mapping = std::shared_ptr<std::byte>;

/// A nameless, sparse file in memory. Only a process that was handed its descriptor can reach it, the size of
/// /dev/shm does not limit it, and it goes away with its last user.
class Segment {
 public:
  Segment();
  explicit Segment(Descriptor file) : file_(std::move(file)) {}

  int descriptor() const { return file_.get(); }

  /// Maps a range, which reads as zeros at first. Threads that map one offset get one address.
  Mapping map(size_t offset, size_t bytes);

  /// Marks `seat` as taken until this process ends or closes the segment. The mark is a record lock: the
  /// kernel drops it however the process dies, and forked children do not inherit it.
  void take_seat(int seat);
  bool is_seat_taken(int seat) const;

 private:
  Descriptor file_;
  std::mutex mutex_;
  std::map<size_t, std::weak_ptr<std::byte>> mappings_;
};

}  // namespace lockstep::shm
