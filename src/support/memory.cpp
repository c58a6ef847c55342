#include "lockstep/memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <mutex>

#include "support/block_cache.h"

namespace lockstep {
namespace {

// malloc reuses smaller blocks well, and among the large ones they would keep free blocks from merging.
constexpr size_t kSmallestCached = size_t{16} << 10;

class CachingAllocator final : public c10::Allocator {
 public:
  // Never destroyed, since tensors may outlive every static object.
  static CachingAllocator& instance() {
    static auto* allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* memory = nullptr;
    if (bytes >= kSmallestCached) {
      const std::lock_guard lock(mutex_);
      memory = cache_.allocate(bytes);
    }
    if (memory == nullptr) memory = c10::alloc_cpu(bytes);  // throws LibTorch's usual error if memory is out
    c10::profiledCPUMemoryReporter().New(memory, bytes);
    return {memory, memory, &deallocate, c10::DeviceType::CPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void release() {
    const std::lock_guard lock(mutex_);
    cache_.release();
  }

 private:
  CachingAllocator() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  // oneDNN also brings here what it took from the default allocator before this one was installed.
  static void deallocate(void* memory) {
    if (memory == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(memory);
    CachingAllocator& self = instance();
    const std::lock_guard lock(self.mutex_);
    if (!self.cache_.deallocate(memory)) c10::free_cpu(memory);
  }

  std::mutex mutex_;
  BlockCache cache_;
};

}  // namespace

void use_caching_allocator() { c10::SetCPUAllocator(&CachingAllocator::instance()); }

void empty_cache() { CachingAllocator::instance().release(); }

}  // namespace lockstep
