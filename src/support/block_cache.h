#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <set>
#include <utility>

namespace lockstep {

/// Set once a cache of this process has huge pages, on which its large tensors then mostly lie.
inline std::atomic<bool> has_huge_pages = false;

/// A heap of large blocks that keeps freed memory mapped, on huge pages where the system has them.
///
/// Blocks are cut from segments, of which only the touched pages take memory. A request takes the smallest
/// free block that fits and leaves the rest of it free; free neighbours merge. So memory follows the peak in
/// use however sizes vary. Not thread-safe.
class BlockCache {
 public:
  /// Larger segments fragment less; smaller ones are sooner wholly free, and so returned.
  explicit BlockCache(size_t segment_bytes = size_t{256} << 20) : segment_bytes_(segment_bytes) {}
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  ~BlockCache();

  /// A block aligned to 64 bytes, or null if the system has no more memory.
  void* allocate(size_t bytes);
  /// Returns false, and does nothing, for memory that is not from this cache.
  bool deallocate(void* pointer);
  /// Returns all free pages to the system.
  void release();

  size_t mapped_bytes() const;

 private:
  struct Block {
    size_t bytes;
    std::byte* segment;
    bool free;
  };

  bool add_segment(size_t least_bytes);
  void unmap_free_segments();

  size_t segment_bytes_;
  std::map<std::byte*, size_t> segments_;
  std::map<std::byte*, Block> blocks_;
  std::set<std::pair<size_t, std::byte*>> free_;
};

}  // namespace lockstep
