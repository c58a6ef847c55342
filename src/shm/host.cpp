#include "shm/host.h"

#include <fmt/format.h>

#include <sched.h>
#include <sys/uio.h>

#include <array>
#include <bit>
#include <random>

#include "lockstep/error.h"

namespace lockstep::shm {
namespace {

using CallWords = std::array<uint64_t, sizeof(Call) / sizeof(uint64_t)>;

/// A rank that has not ticked for this long is not waiting: it is at work, or frozen.
constexpr auto kStale = 16 * kTick;

std::atomic<void (*)()> interrupt_check = nullptr;

}  // namespace

struct Host::Shared {
  /// One more than the seat whose record holds the first failure.
  alignas(kApart) std::atomic<int> failed;
  Doorbell round_bell;
};

/// Written by its own rank, and read by others only for diagnosis, so a torn call does no harm.
struct Host::Record {
  Doorbell mail_bell;
  alignas(kApart) std::atomic<Status::State> state;
  std::atomic<Clock::rep> seen_waiting;
  std::atomic<uint64_t> call[std::tuple_size_v<CallWords>];
  /// One more than the core on which it last had to wait.
  alignas(kApart) std::atomic<int> core;
  alignas(kApart) pid_t process;
  uint64_t token;
  const uint64_t* token_address;
  char failure[16000];
};

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void check_interrupt() {
  if (auto* check = interrupt_check.load()) check();
}

Host::Host(std::shared_ptr<Segment> segment, Wording wording, HostOptions options)
    : segment_(std::move(segment)),
      wording_(std::move(wording)),
      options_(std::move(options)),
      seat_of_(wording_.size(), -1),
      timeout_(options_.timeout),
      memory_(carve(sizeof(Shared) + seats() * sizeof(Record)).memory),
      failed_(&reinterpret_cast<Shared*>(memory_.get())->failed),
      token_(uint64_t{std::random_device()()} << 32 | std::random_device()()),
      is_identified_(seats()) {
  Record& mine = record(seat());
  mine.process = getpid();
  mine.token = token_;
  mine.token_address = &token_;
  for (int seat = 0; seat < seats(); ++seat) seat_of_[rank_at(seat)] = seat;
}

Host::~Host() {
  record(seat()).state = std::uncaught_exceptions() > 0 ? Status::State::Threw : Status::State::Left;
}

Host::Region Host::carve(size_t bytes) {
  bytes = round_up(bytes, kPage);
  const size_t offset = std::exchange(carved_, carved_ + bytes);
  return {offset, segment_->map(offset, bytes)};
}

Host::Record& Host::record(int seat) const {
  return reinterpret_cast<Record*>(memory_.get() + sizeof(Shared))[seat];
}

Doorbell& Host::round_bell() const { return reinterpret_cast<Shared*>(memory_.get())->round_bell; }
Doorbell& Host::mail_bell(int seat) const { return record(seat).mail_bell; }

void Host::show(const Call& call, Clock::time_point seen_waiting) {
  Record& mine = record(seat());
  const auto words = std::bit_cast<CallWords>(call);
  for (size_t i = 0; i < words.size(); ++i) mine.call[i].store(words[i], std::memory_order_relaxed);
  mine.seen_waiting.store(seen_waiting.time_since_epoch().count(), std::memory_order_relaxed);
}

void Host::begin(const Call& call) {
  if (has_failed()) fail("");
  if (!call.is_message()) collective_ = call;
  show(call, {});
}

Status Host::status(int seat) const {
  // A rank that leaves says so before it gives up its seat, so the seat is read first.
  const bool seated = segment_->is_seat_taken(seat);
  const Record& theirs = record(seat);
  CallWords words;
  for (size_t i = 0; i < words.size(); ++i) words[i] = theirs.call[i].load(std::memory_order_relaxed);
  Status status{theirs.state, std::bit_cast<Call>(words)};
  if (status.is_gone()) return status;
  const Clock::time_point seen{Clock::duration(theirs.seen_waiting.load(std::memory_order_relaxed))};
  if (Clock::now() - seen < kStale) status.state = Status::State::Waiting;
  if (!seated) status.state = Status::State::Dead;
  return status;
}

bool Host::pull(int seat, const std::byte* address, const kernels::Buffer& output,
                std::span<std::byte> scratch) {
  const Record& theirs = record(seat);
  const auto read = [&](void* to, const void* from, size_t bytes) {
    const iovec local{to, bytes}, remote{const_cast<void*>(from), bytes};
    return process_vm_readv(theirs.process, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
  };
  // In another namespace of process ids, the peer's id may be a stranger's.
  if (uint64_t token = 0; !is_identified_[seat]) {
    if (!read(&token, theirs.token_address, sizeof token) || token != theirs.token) return false;
    is_identified_[seat] = true;
  }
  // One system call moves less than 2 GiB.
  const size_t step = output.is_contiguous() ? size_t{1} << 30 : scratch.size();
  for (size_t offset = 0; offset < output.size(); offset += step) {
    const kernels::Buffer piece = output.slice(offset, step);
    std::byte* landing = piece.is_contiguous() ? piece.data() : scratch.data();
    if (!read(landing, address + offset, piece.size())) return false;
    piece.write(landing);
  }
  return true;
}

void Host::verify(std::span<const Call> calls) {
  uint32_t balance = 0;
  for (const Call& call : calls) {
    if (!call.agrees_with(calls[0])) fail(wording_.mismatch(calls));
    balance += call.detail;
  }
  if (balance != 0) throw SizesDiffer{};
}

std::string Host::report(const std::string& failure) {
  const std::scoped_lock lock(reporting_);
  if (!has_failed()) {
    // The text is whole before anyone is pointed to it, so this rank may die at any moment.
    failure.copy(record(seat()).failure, sizeof(Record::failure) - 1);
    int none = 0;
    failed_->compare_exchange_strong(none, seat() + 1);
    round_bell().wake();
    for (int seat = 0; seat < seats(); ++seat) mail_bell(seat).wake();
  }
  return record(failed_->load() - 1).failure;
}

std::string Host::abort(const std::string& failure) {
  std::string first = report(failure);
  if (Remote* remote = remote_) remote->alarm(first);
  return first;
}

void Host::fail(const std::string& failure) { throw CommError(abort(failure)); }

void Host::tick(Vigil& vigil) {
  if (has_failed()) fail("");
  const auto now = Clock::now();
  // Time in which this rank was itself stopped, as the whole job is by Ctrl-Z, is not held against its peers.
  if (const auto gap = now - std::exchange(vigil.last_tick, now); gap > std::chrono::seconds(1))
    vigil.start += gap;
  show(vigil.call, now);
  try {
    if (now - vigil.start >= kTick) check_interrupt();
  } catch (...) {
    abort(fmt::format("rank {} was interrupted in {}", wording_.name(rank()), wording_.call(vigil.call)));
    throw;
  }
  const auto limit = vigil.timeout.value_or(timeout_);
  if (std::chrono::floor<std::chrono::milliseconds>(now - vigil.start) < limit) return;

  std::vector<Status> statuses(wording_.size());
  for (int seat = 0; seat < seats(); ++seat) statuses[rank_at(seat)] = status(seat);
  if (Remote* remote = remote_) remote->ask(statuses);
  fail(wording_.timeout(rank(), vigil.call, statuses, limit));
}

/// The scheduler tends to put a woken rank on its waker's core, and is slow to part two threads that keep
/// yielding to each other. So a rank that shares its core with a peer moves to one that has no rank, if there
/// is any. It is not pinned there, as other jobs may want the cores too.
void Host::step_aside() {
  const int here = sched_getcpu();
  if (here < 0) return;
  std::atomic<int>& mine = record(seat()).core;
  if (mine.load(std::memory_order_relaxed) != here + 1) mine.store(here + 1, std::memory_order_relaxed);
  cpu_set_t taken{};
  for (int other = 0; other < seats(); ++other) {
    const int core = record(other).core.load(std::memory_order_relaxed) - 1;
    if (other != seat() && core >= 0) CPU_SET(core, &taken);
  }
  thread_local Clock::time_point next_try;
  if (!CPU_ISSET(here, &taken) || Clock::now() < next_try) return;
  next_try = Clock::now() + std::chrono::milliseconds(2);

  cpu_set_t allowed{}, free{};
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  is_crowded_ = CPU_COUNT(&allowed) < seats();
  if (is_crowded_) return;
  CPU_AND(&taken, &taken, &allowed);
  CPU_XOR(&free, &taken, &allowed);
  // The peer runs as soon as this thread moves, and must not follow it.
  mine.store(0, std::memory_order_relaxed);
  if (sched_setaffinity(0, sizeof free, &free) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

void Host::sleep(Doorbell& bell, const std::function<bool()>& ready, const std::function<Lost()>& lost,
                 Vigil vigil) {
  bell.sign_on();
  const std::unique_ptr<Doorbell, void (*)(Doorbell*)> listening(&bell, [](Doorbell* b) { b->sign_off(); });
  for (auto next_look = vigil.start + kTick;;) {
    const uint32_t rings = bell.rings();
    // A peer may do its part and then leave or fail, so both are read before the last look at `ready`.
    const bool failed = has_failed();
    const bool is_due = Clock::now() >= next_look;
    const Lost departed = is_due ? lost() : std::nullopt;
    if (ready()) return;
    if (failed) fail("");
    if (departed) fail(wording_.departure(vigil.call, departed->first, departed->second));
    if (is_due) {
      tick(vigil);
      next_look = Clock::now() + kTick;
    }
    bell.sleep(rings, kTick);
  }
}

}  // namespace lockstep::shm
