#include "shm/heap.h"

#include <sys/mman.h>

namespace lockstep::shm {
namespace {

/// A row's first page counts the seats that have let go of their block. Until all have, it stays mapped.
std::atomic<int>& released(const Mapping& row) { return *reinterpret_cast<std::atomic<int>*>(row.get()); }

}  // namespace

Heap::Row Heap::add_row(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(by_offset_, [&](const auto& entry) {
    const Mapping& memory = entry.second.region.memory;
    return released(memory).load() == host_.seats() && by_address_.erase(memory.get()) > 0;
  });

  const size_t block_bytes = round_up(std::max<size_t>(bytes, 1), kPage);
  Row row{host_.carve(kPage + host_.seats() * block_bytes), block_bytes};
  by_offset_.emplace(row.region.offset, row);
  by_address_.emplace(row.region.memory.get(), row);
  return row;
}

Mapping Heap::allocate_lasting(size_t bytes) {
  const Row row = add_row(bytes);
  return {row.region.memory, row.block(host_.seat())};
}

Mapping Heap::allocate(size_t bytes) {
  const Row row = add_row(bytes);
  return {row.block(host_.seat()), [row, owner = getpid()](std::byte* block) {
            // A forked child has a copy of the owner, but the pages are still its parent's.
            if (getpid() != owner) return;
            madvise(block, row.block_bytes, MADV_REMOVE);
            ++released(row.region.memory);
          }};
}

const Heap::Row* Heap::row_holding(const void* address) const {
  auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return nullptr;
  const Row& row = (--after)->second;
  return std::less<const void*>()(address, row.block(host_.seats())) ? &row : nullptr;
}

Mapping Heap::counterpart(const void* mine, int seat) const {
  const std::scoped_lock lock(mutex_);
  const Row* row = row_holding(mine);
  if (row == nullptr) return nullptr;

  const size_t within = (static_cast<const std::byte*>(mine) - row->block(0)) % row->block_bytes;
  return {row->region.memory, row->block(seat) + within};
}

std::optional<size_t> Heap::offset_of(const kernels::Buffer& buffer) const {
  if (!buffer.is_contiguous()) return {};
  const std::scoped_lock lock(mutex_);
  const Row* row = row_holding(buffer.data());
  if (row == nullptr) return {};
  return row->region.offset + (buffer.data() - row->region.memory.get());
}

std::byte* Heap::address_of(size_t offset) const {
  const std::scoped_lock lock(mutex_);
  const Host::Region& region = std::prev(by_offset_.upper_bound(offset))->second.region;
  return region.memory.get() + (offset - region.offset);
}

}  // namespace lockstep::shm
