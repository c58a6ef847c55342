#include "data/host.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "lockstep/agreement.h"
#include "shm/handoff.h"

namespace lockstep::data {

void parallel_each(int64_t count, const std::function<void(int64_t)>& work) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, count, 1, [&](int64_t, int64_t) {
    try {
      for (int64_t i = next++; i < count; i = next++) work(i);
    } catch (...) {
      next = count;
      throw;
    }
  });
}

int64_t default_cache_bytes() {
  int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_v1 = line.find(":memory:") != std::string::npos;
    if (!is_v1 && !line.starts_with("0::")) continue;
    for (std::filesystem::path group = line.substr(line.find('/'));; group = group.parent_path()) {
      std::ifstream file(is_v1 ? "/sys/fs/cgroup/memory" + group.string() + "/memory.limit_in_bytes"
                               : "/sys/fs/cgroup" + group.string() + "/memory.max");
      if (int64_t limit = 0; file >> limit) memory = std::min(memory, limit);
      if (!group.has_relative_path()) break;
    }
  }
  return memory / 4;
}

// Group::shared_zeros would not do: that memory is each rank's own, and goes when that rank lets go of it.
Host::Host(const Group& group) {
  if (group.size() == 1) {
    segment_ = std::make_shared<shm::Segment>();
    return;
  }
  const auto identities = group.all_gather_strings(shm::host_identity());
  ranks_ = group.split(std::ranges::find(identities, identities[group.rank()]) - identities.begin());
  std::vector<int> members(ranks_.size());
  std::iota(members.begin(), members.end(), 0);
  shm::Handoff handoff;
  segment_ = handoff.join(share(handoff.name()), members, ranks_.rank(), shm::Wording(members),
                          GroupOptions().timeout);
}

at::Tensor Host::allocate(at::IntArrayRef sizes) {
  const size_t bytes = round_up(c10::multiply_integers(sizes) + 1, shm::kPage);
  const shm::Mapping memory = segment_->map(std::exchange(used_, used_ + bytes), bytes);
  return at::from_blob(memory.get(), sizes, [memory](void*) {}, at::kByte);
}

void Host::together(const std::function<void()>& work) const {
  if (ranks_.size() == 1) return work();
  try {
    fail_together(ranks_, work);
  } catch (const CommError&) {
    throw;
  } catch (const Error& error) {
    throw InputError(error.what());
  }
}

void Host::for_each(int64_t count, const std::function<void(int64_t)>& work) const {
  const int rank = ranks_.rank(), size = ranks_.size();
  together(
      [&] { parallel_each((count - rank + size - 1) / size, [&](int64_t i) { work(i * size + rank); }); });
}

void Host::once(const std::function<void()>& work) const {
  together([&] {
    if (ranks_.rank() == 0) work();
  });
}

std::string Host::share(const std::string& text) const { return ranks_.all_gather_strings(text)[0]; }

at::Tensor Host::share(const at::Tensor& bytes) {
  if (ranks_.size() == 1) return bytes;
  std::vector<int64_t> sizes = bytes.defined() ? bytes.sizes().vec() : std::vector<int64_t>();
  sizes.resize(std::stoul(share(std::to_string(sizes.size()))));
  ranks_.broadcast(at::from_blob(sizes.data(), {std::ssize(sizes)}, at::kLong));
  at::Tensor shared = allocate(sizes);
  once([&] { shared.copy_(bytes); });
  return shared;
}

}  // namespace lockstep::data
