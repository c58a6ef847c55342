#include "support/block_cache.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <memory>
#include <string>

#include "support/arithmetic.h"

namespace lockstep {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

bool system_grants_huge_pages() {
  std::string choices;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), choices);
  return choices.find("[never]") == std::string::npos;
}

}  // namespace

BlockCache::~BlockCache() {
  for (const auto& [start, bytes] : segments_) munmap(start, bytes);
}

void* BlockCache::allocate(size_t bytes) {
  if (bytes > PTRDIFF_MAX) return nullptr;
  bytes = round_up(std::max<size_t>(bytes, 1), kAlignment);
  auto fit = free_.lower_bound({bytes, nullptr});
  if (fit == free_.end()) {
    unmap_free_segments();
    if (!add_segment(bytes)) return nullptr;
    fit = free_.lower_bound({bytes, nullptr});
  }
  std::byte* start = fit->second;
  free_.erase(fit);
  Block& block = blocks_.at(start);
  if (const size_t rest = block.bytes - bytes; rest > 0) {
    blocks_.emplace(start + bytes, Block{rest, block.segment, true});
    free_.emplace(rest, start + bytes);
  }
  block.bytes = bytes;
  block.free = false;
  return start;
}

bool BlockCache::deallocate(void* pointer) {
  auto block = blocks_.find(static_cast<std::byte*>(pointer));
  if (block == blocks_.end()) return false;
  const auto take_if_mergeable = [&](auto other) {
    return other->second.free && other->second.segment == block->second.segment &&
           free_.erase({other->second.bytes, other->first}) > 0;
  };
  if (const auto next = std::next(block); next != blocks_.end() && take_if_mergeable(next)) {
    block->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && take_if_mergeable(std::prev(block))) {
    std::prev(block)->second.bytes += block->second.bytes;
    block = std::prev(blocks_.erase(block));
  }
  block->second.free = true;
  free_.emplace(block->second.bytes, block->first);
  return true;
}

void BlockCache::release() {
  unmap_free_segments();
  for (auto [bytes, start] : free_) {
    void* aligned = start;
    if (std::align(kHugePage, kHugePage, aligned, bytes)) {
      madvise(aligned, bytes / kHugePage * kHugePage, MADV_DONTNEED);
    }
  }
}

size_t BlockCache::mapped_bytes() const {
  size_t total = 0;
  for (const auto& [start, bytes] : segments_) total += bytes;
  return total;
}

bool BlockCache::add_segment(size_t least_bytes) {
  size_t bytes = round_up(std::max(least_bytes, segment_bytes_), kHugePage);
  size_t mapped = bytes + kHugePage;  // room to align
  void* memory = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
  if (madvise(memory, mapped, MADV_HUGEPAGE) == 0 && system_grants_huge_pages()) has_huge_pages = true;
  auto* segment = static_cast<std::byte*>(memory);
  segments_.emplace(segment, mapped);
  auto* start = static_cast<std::byte*>(std::align(kHugePage, bytes, memory, mapped));
  blocks_.emplace(start, Block{bytes, segment, true});
  free_.emplace(bytes, start);
  return true;
}

void BlockCache::unmap_free_segments() {
  std::erase_if(segments_, [&](const auto& segment) {
    const auto first = blocks_.lower_bound(segment.first);
    if (!first->second.free || first->second.bytes + kHugePage != segment.second) return false;
    free_.erase({first->second.bytes, first->first});
    blocks_.erase(first);
    munmap(segment.first, segment.second);
    return true;
  });
}

}  // namespace lockstep
