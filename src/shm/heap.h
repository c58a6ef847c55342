#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "kernels/buffer.h"
#include "shm/host.h"

namespace lockstep::shm {

/// Memory that every rank of a host can address. An allocation is a row of equal blocks, one a seat. An
/// offset into the segment names a byte in the same way for every rank.
class Heap {
 public:
  explicit Heap(Host& host) : host_(host) {}

  /// This seat's block, zeroed. Every seat allocates the same sizes in the same order. The block's pages go
  /// back to the system with its last owner, which may outlive the heap.
  Mapping allocate(size_t bytes);
  /// The same, but other seats can go on reading the block after this one has left the group.
  Mapping allocate_lasting(size_t bytes);

  /// The byte in `seat`'s block that corresponds to `mine`. Null unless `mine` is in one of this seat's
  /// blocks.
  Mapping counterpart(const void* mine, int seat) const;

  /// Nothing unless `buffer` is contiguous and lies in this heap.
  std::optional<size_t> offset_of(const kernels::Buffer& buffer) const;
  std::byte* address_of(size_t offset) const;

 private:
  struct Row {
    Host::Region region;
    size_t block_bytes;

    std::byte* block(int seat) const { return region.memory.get() + kPage + seat * block_bytes; }
  };

  Row add_row(size_t bytes);
  const Row* row_holding(const void* address) const;

  Host& host_;
  mutable std::mutex mutex_;
  std::map<size_t, Row> by_offset_;
  std::map<const void*, Row> by_address_;
};

}  // namespace lockstep::shm
