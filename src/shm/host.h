#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "kernels/buffer.h"
#include "shm/call.h"
#include "shm/doorbell.h"
#include "shm/segment.h"
#include "support/timeline.h"

namespace lockstep::shm {

/// How often a sleeping wait looks for dead peers, for its deadline and for an interrupt.
inline constexpr std::chrono::milliseconds kTick{25};

/// Sets what every long wait calls on each tick. If it throws, the wait fails its group and passes that on.
void set_interrupt_check(void (*check)());
void check_interrupt();

struct HostOptions {
  /// The ranks on this host, ascending. A rank's index here is its seat.
  std::vector<int> members;
  int seat = 0;
  std::chrono::milliseconds timeout{};
  size_t chunk_bytes = 0;
};

/// One rank's hold on what its host's ranks share: who is there, what each last called, and whether the group
/// has failed. Every wait goes through it, which is why none can hang.
class Host {
 public:
  /// The ranks on other hosts, as far as diagnosis needs them.
  struct Remote {
    virtual ~Remote() = default;
    /// Fills in the entry of each rank that answers.
    virtual void ask(std::vector<Status>& statuses) = 0;
    virtual void alarm(const std::string& failure) = 0;
  };

  /// A wait that has gone on for long enough to sleep.
  struct Vigil {
    Call call;
    std::optional<std::chrono::milliseconds> timeout;
    Clock::time_point start = Clock::now();
    Clock::time_point last_tick = Clock::now();
  };

  /// Every member has taken its seat in `segment` already.
  Host(std::shared_ptr<Segment> segment, Wording wording, HostOptions options);
  ~Host();

  int seat() const { return options_.seat; }
  int seats() const { return static_cast<int>(options_.members.size()); }
  int rank_at(int seat) const { return options_.members[seat]; }
  int rank() const { return rank_at(seat()); }
  /// -1 for a rank on another host.
  int seat_of(int rank) const { return seat_of_[rank]; }
  size_t chunk_bytes() const { return options_.chunk_bytes; }
  const Wording& wording() const { return wording_; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  void set_remote(Remote* remote) { remote_ = remote; }

  struct Region {
    size_t offset;
    Mapping memory;
  };
  /// Maps the next `bytes` of the segment. Every member carves the same sizes in the same order.
  Region carve(size_t bytes);

  /// Rung when a collective's round is complete, and when a seat has mail.
  Doorbell& round_bell() const;
  Doorbell& mail_bell(int seat) const;

  /// Notes the call that this rank is starting. Throws if the group has failed.
  void begin(const Call& call);
  Status status(int seat) const;
  /// Throws unless the calls, one a rank of the whole group, fit together.
  void verify(std::span<const Call> calls);

  /// Has the kernel copy from the private memory of `seat`. Many systems forbid that, and then it returns
  /// false.
  bool pull(int seat, const std::byte* address, const kernels::Buffer& output, std::span<std::byte> scratch);

  /// Whether this rank has found that it must share a core with a peer.
  bool is_crowded() const { return is_crowded_; }

  bool has_failed() const { return failed_->load(std::memory_order_acquire) != 0; }
  /// These fail the group, unless it had failed before, and return or throw its first failure. `report` tells
  /// this host's ranks, and the others tell all.
  std::string report(const std::string& failure);
  std::string abort(const std::string& failure);
  [[noreturn]] void fail(const std::string& failure);

  /// Waits until `ready()`. `lost()` gives a departed rank, with its state, that the wait cannot end without.
  using Lost = std::optional<std::pair<int, Status::State>>;
  template <class Ready, class FindLost>
  void wait(Doorbell& bell, Ready&& ready, FindLost&& lost, const Call* call = nullptr,
            std::optional<std::chrono::milliseconds> timeout = {}) {
    if (ready()) return;
    const Span span(Activity::Waiting, "wait");
    for (Spinner spinner; !ready();) {
      if (spinner.starts_to_yield()) step_aside();
      if (!spinner.spin()) return sleep(bell, std::ref(ready), std::ref(lost), vigil(call, timeout));
    }
  }

  /// For waits that sleep elsewhere. With no `call`, the wait belongs to the collective in progress.
  Vigil vigil(const Call* call = nullptr, std::optional<std::chrono::milliseconds> timeout = {}) const {
    return {call != nullptr ? *call : collective_, timeout};
  }
  /// Shows this rank as waiting. Throws if the group has failed, on an interrupt, or past the deadline.
  void tick(Vigil& vigil);

 private:
  struct Shared;
  struct Record;

  void sleep(Doorbell& bell, const std::function<bool()>& ready, const std::function<Lost()>& lost,
             Vigil vigil);
  void step_aside();
  Record& record(int seat) const;
  void show(const Call& call, Clock::time_point seen_waiting);

  std::shared_ptr<Segment> segment_;
  Wording wording_;
  HostOptions options_;
  std::vector<int> seat_of_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<Remote*> remote_ = nullptr;
  size_t carved_ = 0;
  Mapping memory_;
  std::atomic<int>* failed_;
  std::mutex reporting_;
  Call collective_;
  std::atomic<bool> is_crowded_ = false;
  /// Random, so that a peer can tell this process from another with its id.
  const uint64_t token_;
  std::vector<bool> is_identified_;
};

}  // namespace lockstep::shm
