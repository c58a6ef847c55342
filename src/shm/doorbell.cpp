#include "shm/doorbell.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace lockstep::shm {

using namespace std::chrono_literals;

void Doorbell::wake() {
  rings_.fetch_add(1, std::memory_order_release);
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX);
}

void Doorbell::sleep(uint32_t rings_seen, std::chrono::nanoseconds limit) {
  const timespec time{.tv_sec = limit / 1s, .tv_nsec = (limit % 1s).count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, rings_seen, &time);
}

bool Spinner::yield() {
  thread_local Clock::time_point contended_until;
  const auto before = Clock::now();
  if (start_ == Clock::time_point{}) start_ = before;
  if (before < contended_until || before - start_ > 1ms) return false;
  sched_yield();
  const auto after = Clock::now();
  if (after - before > 1ms) contended_until = after + 20ms;
  return true;
}

}  // namespace lockstep::shm
