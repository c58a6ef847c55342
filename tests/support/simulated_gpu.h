#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>

namespace lockstep::testing {

/// A device of LibTorch's that works on the CPU, at once. As with a GPU, the host cannot address its memory,
/// and an operation cannot mix its tensors with the CPU's. It shows nothing about the order of streams.
struct SimulatedGpu {
  /// Registers it, the first time.
  static at::Device device();

  template <class T>
  static T* on_host(T* address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) & ~kMark);
  }

  /// Its addresses are the host's with this bit set.
  static constexpr uintptr_t kMark = uintptr_t{1} << 62;

  /// How often the host would have had to wait for a real one, and how often captures were made and launched.
  static inline std::atomic<int> waits, captures, launches;
  static inline std::atomic<bool> may_wait = true;
  /// While this is set, what was put on a stream seems never to finish. Aborting a link clears it.
  static inline std::atomic<bool> is_stuck;
  /// No allocation may be larger.
  static inline std::atomic<int64_t> free_bytes = int64_t{1} << 30;
};

void install_simulated_accelerator();

/// The device for tests of GPU code: CUDA if LOCKSTEP_TEST_DEVICE is "cuda", and else the simulated one.
at::Device gpu();
bool gpu_is_simulated();

}  // namespace lockstep::testing
