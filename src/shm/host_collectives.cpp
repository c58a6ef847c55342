#include "shm/host_collectives.h"

#include <algorithm>

#include "support/block_cache.h"

namespace lockstep::shm {
namespace {

constexpr size_t kLine = 64;

/// Up to this many bytes read from peers, every rank adds up everything in one round. Beyond it, the
/// butterfly's second round costs less than the reading that it saves.
constexpr size_t kOneShotBytes = size_t{32} << 10;
/// Below this, copying is cheaper than the closing round that reading a peer's own tensor needs.
constexpr size_t kDirectBytes = size_t{4} << 10;

/// Below this many chunks, the system call that pulls a buffer costs more than it saves.
constexpr size_t kPullChunks = 2;
/// About what stays in the last cache beside a peer's copy.
constexpr size_t kCachedChunks = 32;
/// Up to this, a waiter prefetches the piece too. Beyond it, that would keep taking lines from their writer.
constexpr size_t kEarlyBytes = 1024;

/// What a rank tells all others of its round.
enum Flags : uint8_t {
  kStaged = 1,  ///< It has copied pieces.
  kDirect = 2,  ///< Its cells hold the addresses of whole buffers.
  kMore = 4,    ///< It needs another round.
  kBarred = 8,  ///< It could not pull.
};

/// Which of its buffers a rank may let its peers read in place.
enum class Reach { None, Heap, Private };

}  // namespace

struct HostCollectives::Cell {
  std::atomic<uint32_t> stamp;
  uint8_t flags;
  Place place;
  Call call;
  union {
    std::byte small[32];
    struct {
      size_t in_heap;
      const std::byte* in_process;
    } address;
  };
};

/// What this rank sends: one buffer for everyone, or one a seat.
struct HostCollectives::Flow {
  Buffers outgoing;
  /// The longest buffer that it takes in, its own included.
  size_t longest_incoming;
  size_t piece_bytes;
  Reach reach = Reach::Heap;

  const Buffer& to(int seat) const { return outgoing[outgoing.size() == 1 ? 0 : seat]; }
};

HostCollectives::HostCollectives(Host& host, Heap& heap)
    : host_(host),
      heap_(heap),
      me_(host.seat()),
      seats_(host.seats()),
      chunk_(host.chunk_bytes()),
      lane_(round_up(chunk_ / std::clamp(seats_ - 1, 1, 4), kLine)),
      bell_(host.round_bell()),
      pieces_(seats_),
      slices_(seats_),
      calls_(seats_),
      scratch_(chunk_) {
  static_assert(sizeof(Cell) == kLine);
  const size_t cell_bytes = kApart + 2 * round_up(lane_, kApart);
  memory_ = host.carve(seats_ * (2 * chunk_ + seats_ * cell_bytes)).memory;

  for (int seat = 0; seat < seats_; ++seat) {
    if (seat == me_) continue;
    std::byte* mine = common_lane(seats_, 0) + (me_ * seats_ + seat) * cell_bytes;
    std::byte* theirs = common_lane(seats_, 0) + (seat * seats_ + me_) * cell_bytes;
    pairs_.push_back({seat,
                      {reinterpret_cast<Cell*>(mine), reinterpret_cast<Cell*>(theirs)},
                      {mine + kApart, theirs + kApart},
                      {mine + cell_bytes - lane_, theirs + cell_bytes - lane_}});
  }
}

std::byte* HostCollectives::common_lane(int seat, uint32_t round) const {
  return memory_.get() + (2 * seat + round % 2) * chunk_;
}

/// Hands over the cells that this rank holds, and waits for the others. Returns the union of all ranks'
/// flags.
uint8_t HostCollectives::meet(const Call& call, uint8_t flags, size_t expected_bytes) {
  ++round_;
  for (Pair& pair : pairs_) {
    pair.cell->flags = flags;
    pair.cell->place = pair.sending;
    pair.cell->call = call;
    pair.cell->stamp.store(round_, std::memory_order_release);
    pair.cell.swap();
  }

  const auto has_come = [&](const Pair& pair) {
    return pair.cell->stamp.load(std::memory_order_acquire) == round_;
  };
  const size_t early_bytes =
      expected_bytes > sizeof(Cell::small) && expected_bytes <= kEarlyBytes ? expected_bytes : 0;
  auto next = pairs_.begin();
  host_.wait(
      bell_,
      [&] {
        for (; next != pairs_.end(); ++next) {
          // A short piece is fetched beside the stamp, instead of after it.
          for (size_t at = 0; at < early_bytes; at += kLine) __builtin_prefetch(next->lane.other + at);
          if (!has_come(*next)) break;
        }
        return next == pairs_.end();
      },
      [&]() -> Host::Lost {
        for (const Pair& pair : std::span(next, pairs_.end())) {
          const Status status = host_.status(pair.seat);
          if (status.is_gone() && !has_come(pair)) return {{host_.rank_at(pair.seat), status.state}};
        }
        return {};
      });
  bell_.ring();

  bool agreed = true;
  uint32_t balance = call.detail;
  for (Pair& pair : pairs_) {
    if (std::exchange(pair.sending, Place::Nowhere) == Place::Lane || pair.cell->place == Place::Lane)
      pair.lane.swap();
    agreed &= call.agrees_with(pair.cell->call);
    balance += pair.cell->call.detail;
    flags |= pair.cell->flags;
  }
  if (!agreed || balance != 0) {
    calls_[me_] = call;
    for (const Pair& pair : pairs_) calls_[pair.seat] = pair.cell->call;
    host_.verify(calls_);
  }
  return flags;
}

/// Copies the pieces at `offset` to where the next round will show them.
uint8_t HostCollectives::stage(const Flow& flow, size_t offset) {
  uint8_t flags = offset + flow.piece_bytes < flow.longest_incoming ? kMore : 0;
  const bool is_common = flow.outgoing.size() == 1 && seats_ > 2;
  for (Pair& pair : pairs_) {
    const Buffer piece = flow.to(pair.seat).slice(offset, flow.piece_bytes);
    if (piece.empty()) continue;
    if (piece.size() <= sizeof(Cell::small)) {
      pair.sending = Place::Small;
      piece.read(pair.cell->small);
    } else if (is_common) {
      pair.sending = Place::Common;
      if ((flags & kStaged) == 0) piece.read(common_lane(me_, round_ + 1));
    } else {
      pair.sending = Place::Lane;
      piece.read(pair.lane.held);
    }
    flags |= kStaged;
  }
  return flags;
}

/// Whether the kernel's one copy between processes would beat the two of staging.
bool HostCollectives::is_worth_pulling(const Flow& flow, size_t longest) const {
  if (!can_pull_ || longest < kPullChunks * chunk_) return false;
  // Ranks that share cores take turns at every round, and pulling needs only two.
  if (host_.is_crowded()) return true;
  // A sender with nothing to take in has time to stage, which spares its reader the trips to main memory.
  const bool is_idle = flow.longest_incoming == 0 && longest > kCachedChunks * chunk_;
  // Several ranks that pull the same pages queue for the kernel's locks.
  const bool is_common = flow.outgoing.size() == 1 && seats_ > 2;
  // Pinning small pages costs more than the second copy.
  return has_huge_pages && !is_idle && !is_common;
}

/// If its peers can read all that this rank sends where it lies, writes the addresses to its cells.
bool HostCollectives::offer_addresses(const Flow& flow) {
  size_t longest = 0;
  for (const Buffer& buffer : flow.outgoing) longest = std::max(longest, buffer.size());
  if (flow.reach == Reach::None || longest < std::min(kDirectBytes, chunk_)) return false;
  const bool may_be_private = flow.reach == Reach::Private && is_worth_pulling(flow, longest);
  return std::ranges::all_of(pairs_, [&](const Pair& pair) {
    const Buffer& buffer = flow.to(pair.seat);
    const auto offset = buffer.empty() ? 0 : heap_.offset_of(buffer);
    pair.cell->address = {offset.value_or(0), offset ? nullptr : buffer.data()};
    return offset || (may_be_private && buffer.is_contiguous());
  });
}

/// Runs a flow's first round, and returns its flags. With kDirect among them, nobody has staged anything:
/// `pieces_` points to the buffers that lie in the heap, and the caller must close the flow.
uint8_t HostCollectives::open(const Call& call, const Flow& flow) {
  const uint8_t flags =
      meet(call, offer_addresses(flow) ? uint8_t{kDirect} : stage(flow, 0), flow.longest_incoming);
  if ((flags & kDirect) == 0) return flags;
  if ((flags & kStaged) != 0) return meet({}, stage(flow, 0));
  for (const Pair& pair : pairs_) {
    const size_t offset = (pair.cell->flags & kDirect) != 0 ? pair.cell->address.in_heap : 0;
    pieces_[pair.seat] = offset != 0 ? heap_.address_of(offset) : nullptr;
  }
  return flags;
}

/// Waits until no peer reads this rank's buffers any more. A peer that gave up waiting for this one may have
/// reused its own while they were being read, but it has then failed the group.
uint8_t HostCollectives::close(uint8_t flags) {
  flags = meet({}, flags);
  if (host_.has_failed()) host_.fail("");
  return flags;
}

/// Calls `consume(offset)` for each piece of an opened flow in turn, with `pieces_` pointing to the other
/// seats' bytes at that offset.
template <class Consume>
void HostCollectives::stream(uint8_t flags, const Flow& flow, Consume consume) {
  if ((flags & kDirect) != 0) {
    for (size_t offset = 0; offset < flow.longest_incoming; offset += flow.piece_bytes) {
      consume(offset);
      for (auto& piece : pieces_) piece += piece != nullptr ? flow.piece_bytes : 0;
    }
    close(0);
    return;
  }
  for (size_t offset = 0;; flags = meet({}, stage(flow, offset += flow.piece_bytes))) {
    for (const Pair& pair : pairs_) {
      pieces_[pair.seat] = pair.cell->place == Place::Small  ? pair.cell->small
                           : pair.cell->place == Place::Lane ? pair.lane.held
                                                             : common_lane(pair.seat, round_);
    }
    consume(offset);
    if ((flags & kMore) == 0) return;
  }
}

void HostCollectives::barrier(const Call& call) { meet(call, 0); }

void HostCollectives::broadcast(const Call& call, const Buffer& data, int root) {
  std::ranges::fill(slices_, Buffer());
  const Buffer outgoing = me_ == root ? data : Buffer();
  if (me_ != root) slices_[root] = data;
  all_to_all(call, slices_, {&outgoing, 1});
}

void HostCollectives::reduce(const Call& call, Reduction reduction, const Buffer& data, int root) {
  if (seats_ == 1) return;
  // Of two ranks, one can copy while the root adds.
  const bool is_pipeline = seats_ == 2 && root != kEveryone;
  if (!is_pipeline && data.size() * (seats_ - 1) > std::min(kOneShotBytes, chunk_)) {
    return butterfly(call, reduction, data, root);
  }
  const Buffer outgoing = me_ == root ? Buffer() : data;
  const Buffer result = me_ == root || root == kEveryone ? data : Buffer();
  const Flow flow{{&outgoing, 1}, result.size(), chunk_, root == kEveryone ? Reach::None : Reach::Heap};
  stream(open(call, flow), flow, [&](size_t offset) {
    const Buffer part = result.slice(offset, chunk_);
    pieces_[me_] = part.packed(scratch_.data());
    reduce_into(part, reduction, pieces_, scratch_.data());
  });
}

/// Each rank reduces one slice. A piece's result travels in the next round, beside the next piece; with
/// tensors in the heap it is written straight to them.
void HostCollectives::butterfly(const Call& call, Reduction reduction, const Buffer& data, int root) {
  const size_t slice_bytes = round_up((data.size() + seats_ - 1) / seats_, kLine);
  for (int seat = 0; seat < seats_; ++seat) slices_[seat] = data.slice(seat * slice_bytes, slice_bytes);
  const auto wants = [&](int seat) { return root == kEveryone || root == seat; };
  const auto collect = [&](size_t offset) {
    if (!wants(me_)) return;
    for (const Pair& pair : pairs_) slices_[pair.seat].slice(offset, lane_).write(pair.result.held);
  };

  size_t last_offset = 0;
  const Flow flow{slices_, slices_[me_].size(), lane_};
  const uint8_t flags = open(call, flow);
  const bool is_direct = (flags & kDirect) != 0;
  stream(flags, flow, [&](size_t offset) {
    if (!is_direct && offset > 0) collect(last_offset);
    last_offset = offset;
    const Buffer part = slices_[me_].slice(offset, lane_);
    pieces_[me_] = part.packed(scratch_.data());
    targets_.clear();
    if (wants(me_)) targets_.push_back(const_cast<std::byte*>(pieces_[me_]));
    for (Pair& pair : pairs_) {
      if (wants(pair.seat))
        targets_.push_back(is_direct ? const_cast<std::byte*>(pieces_[pair.seat]) : pair.lane.held);
      if (is_direct) continue;
      // The result replaces the piece, whose lines are the warmest, so the two lanes trade jobs.
      std::swap(pair.lane, pair.result);
      pair.result.swap();
    }
    kernels::reduce(reduction, pieces_, targets_, part.size());
    if (wants(me_)) part.write(pieces_[me_]);
  });
  if (is_direct) return;
  meet({}, 0);
  collect(last_offset);
}

void HostCollectives::reduce_scatter(const Call& call, Reduction reduction, const Buffer& output,
                                     Buffers inputs) {
  const Flow flow{inputs, output.size(), lane_};
  stream(open(call, flow), flow, [&](size_t offset) {
    pieces_[me_] = inputs[me_].slice(offset, lane_).packed(scratch_.data());
    reduce_into(output.slice(offset, lane_), reduction, pieces_, scratch_.data());
  });
}

void HostCollectives::all_gather(const Call& call, Buffers outputs, const Buffer& input) {
  all_to_all(call, outputs, {&input, 1});
}

void HostCollectives::all_to_all(const Call& call, Buffers outputs, Buffers inputs) {
  size_t longest = 0;
  for (const Buffer& output : outputs) longest = std::max(longest, output.size());

  const Flow flow{inputs, longest, inputs.size() == 1 ? chunk_ : lane_, Reach::Private};
  const auto copy_own = [&](size_t offset) {
    const Buffer output = outputs[me_].slice(offset, flow.piece_bytes);
    if (!output.empty()) output.write(flow.to(me_).slice(offset, flow.piece_bytes).packed(scratch_.data()));
  };

  const uint8_t flags = open(call, flow);
  if ((flags & kDirect) == 0) {
    return stream(flags, flow, [&](size_t offset) {
      for (const Pair& pair : pairs_)
        outputs[pair.seat].slice(offset, flow.piece_bytes).write(pieces_[pair.seat]);
      copy_own(offset);
    });
  }
  if (flow.to(me_).is_contiguous() && !outputs[me_].empty()) {
    outputs[me_].write(flow.to(me_).data());
  } else {
    for (size_t offset = 0; offset < outputs[me_].size(); offset += flow.piece_bytes) copy_own(offset);
  }
  bool is_whole = true;
  for (int i = 0; i < seats_ - 1; ++i) {
    const Pair& pair = pairs_[(me_ + i) % pairs_.size()];
    const Buffer& output = outputs[pair.seat];
    if (pieces_[pair.seat] != nullptr || output.empty()) {
      output.write(pieces_[pair.seat]);
    } else {
      is_whole &= host_.pull(pair.seat, pair.cell->address.in_process, output, scratch_);
    }
  }

  // Where the system forbids pulling, the first attempt finds that out, and the call starts again.
  if ((close(is_whole ? 0 : kBarred) & kBarred) == 0) return;
  can_pull_ = false;
  all_to_all({}, outputs, inputs);
}

}  // namespace lockstep::shm
