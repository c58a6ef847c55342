#include "support/block_cache.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <string_view>
#include <vector>

namespace lockstep {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

TEST(BlockCache, RandomBlocksStayIntactAndMemoryStaysNearThePeak) {
  BlockCache cache(4 * kMiB);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<std::string_view> live(64);
  size_t in_use = 0, peak = 0;
  for (int round = 0; round < 5000; ++round) {
    const size_t index = random() % live.size();
    const auto mark = static_cast<char>(index + 1);
    if (const std::string_view old = live[index]; !old.empty()) {
      ASSERT_TRUE(old == std::string(old.size(), mark));
      ASSERT_TRUE(cache.deallocate(const_cast<char*>(old.data())));
      in_use -= old.size();
    }
    if (round % 500 == 0) cache.release();
    const size_t bytes = 1 + random() % (kMiB / 2);
    void* block = cache.allocate(bytes);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block) % 64, 0);
    live[index] = {static_cast<char*>(std::memset(block, mark, bytes)), bytes};
    peak = std::max(peak, in_use += bytes);
  }
  EXPECT_LT(cache.mapped_bytes(), 2.5 * peak);  // half of a segment this small is its alignment
  for (const std::string_view block : live) cache.deallocate(const_cast<char*>(block.data()));
  cache.release();
  EXPECT_EQ(cache.mapped_bytes(), 0);
}

TEST(BlockCache, EverLargerRequestsDoNotPileUp) {
  BlockCache cache(4 * kMiB);
  for (size_t bytes = kMiB; bytes <= 100 * kMiB; bytes += kMiB) cache.deallocate(cache.allocate(bytes));
  EXPECT_LE(cache.mapped_bytes(), 102 * kMiB);
}

TEST(BlockCache, KnowsForeignMemoryAndImpossibleSizes) {
  BlockCache cache;
  int foreign = 0;
  EXPECT_FALSE(cache.deallocate(&foreign));
  EXPECT_EQ(cache.allocate(SIZE_MAX), nullptr);
  EXPECT_EQ(cache.allocate(size_t{1} << 62), nullptr);
}

}  // namespace
}  // namespace lockstep
