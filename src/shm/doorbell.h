#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace lockstep::shm {

using Clock = std::chrono::steady_clock;

/// Words that different ranks write lie this far apart, as processors fetch cache lines in pairs.
inline constexpr size_t kApart = 128;

/// Lets threads of any process sleep until something in shared memory changes. Ringing costs no system call
/// unless someone listens. Zeroed memory is a valid doorbell.
///
/// The ringer writes its news and then looks for listeners; a listener signs on and then looks for news. With
/// a full fence in the middle of each, at least one of them sees the other.
class alignas(kApart) Doorbell {
 public:
  void ring() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (listeners_.load(std::memory_order_relaxed) != 0) wake();
  }
  /// Wakes sleepers whether or not they have signed on.
  void wake();

  void sign_on() {
    listeners_.fetch_add(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  void sign_off() { listeners_.fetch_sub(1, std::memory_order_relaxed); }

  /// Read this, look for news, and only then sleep.
  uint32_t rings() const { return rings_.load(std::memory_order_acquire); }
  void sleep(uint32_t rings_seen, std::chrono::nanoseconds limit);

 private:
  std::atomic<uint32_t> rings_;
  std::atomic<uint32_t> listeners_;
};

/// The part of a wait before it sleeps: `while (!ready()) if (!spinner.spin()) break;`
///
/// It pauses for a few microseconds, and then offers the core to other threads for up to a millisecond, which
/// serves ranks that outnumber the cores. A thread that computes keeps an offered core for a whole time
/// slice, though, while a sleeper gets it back when woken. So after a long offer, waits go straight to sleep
/// for a while.
class Spinner {
 public:
  bool spin() {
    if (++pauses_ > kPauses) return yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
    return true;
  }

  /// True once, when the pauses have just run out.
  bool starts_to_yield() const { return pauses_ == kPauses; }

 private:
  static constexpr int kPauses = 200;

  bool yield();

  int pauses_ = 0;
  Clock::time_point start_;
};

}  // namespace lockstep::shm
