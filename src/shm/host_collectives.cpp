#include "shm/host_collectives.h"

#include <algorithm>

namespace lockstep::shm {
namespace {

constexpr size_t kLine = 64;

/// Up to this many bytes read from peers, every rank adds up everything in one round. Beyond it, the
/// butterfly's second round costs less than the reading that it saves.
constexpr size_t kOneShotBytes = size_t{16} << 10;
/// Below this, copying is cheaper than the closing round that reading a peer's own tensor needs.
constexpr size_t kDirectBytes = size_t{2} << 10;

enum Flags : uint8_t {
  kInline = 1,  ///< The piece is in the slot's first line.
  kStaged = 2,  ///< The slot holds a piece.
  kDirect = 4,  ///< The slot holds the heap offsets of whole buffers, one a destination.
  kMore = 8,    ///< This rank needs another round.
};

}  // namespace

/// The first line is followed by a lane for each other seat, and one for a butterfly's result.
struct HostCollectives::Slot {
  std::atomic<uint32_t> stamp;
  uint8_t flags;
  Call call;
  std::byte small[32];

  std::byte* lanes() { return reinterpret_cast<std::byte*>(this) + kLine; }
};

/// What this rank sends: one buffer for everyone, or one a seat.
struct HostCollectives::Flow {
  Buffers outgoing;
  /// The longest buffer that it takes in, its own included.
  size_t longest_incoming;
  size_t piece_bytes;
  bool may_go_direct = true;

  const Buffer& to(int seat) const { return outgoing[outgoing.size() == 1 ? 0 : seat]; }
};

HostCollectives::HostCollectives(Host& host, Heap& heap)
    : host_(host),
      heap_(heap),
      me_(host.seat()),
      seats_(host.seats()),
      chunk_(host.chunk_bytes()),
      lane_(round_up(chunk_ / std::clamp(seats_ - 1, 1, 4), kLine)),
      slot_bytes_(round_up(kLine + seats_ * lane_, kApart)),
      slots_(host.carve(2 * seats_ * slot_bytes_).memory),
      bell_(host.round_bell()),
      pieces_(seats_),
      slices_(seats_),
      calls_(seats_),
      scratch_(chunk_) {
  static_assert(sizeof(Slot) == kLine);
}

HostCollectives::Slot& HostCollectives::slot(int seat, uint32_t round) const {
  return *reinterpret_cast<Slot*>(slots_.get() + (2 * seat + round % 2) * slot_bytes_);
}

/// Ends the filling of this rank's slot, and waits for the others'. Returns the union of all flags.
uint8_t HostCollectives::meet(const Call& call, uint8_t flags) {
  Slot& mine = slot(me_, ++round_);
  mine.flags = flags;
  mine.call = call;
  mine.stamp.store(round_, std::memory_order_release);

  const auto has_come = [&](int seat) {
    return seat == me_ || slot(seat, round_).stamp.load(std::memory_order_acquire) == round_;
  };
  int next = 0;
  host_.wait(
      bell_,
      [&] {
        while (next < seats_ && has_come(next)) ++next;
        return next == seats_;
      },
      [&]() -> Host::Lost {
        for (int seat = next; seat < seats_; ++seat) {
          const Status status = host_.status(seat);
          if (status.is_gone() && !has_come(seat)) return {{host_.rank_at(seat), status.state}};
        }
        return {};
      });
  bell_.ring();

  bool agreed = true;
  uint32_t balance = call.detail;
  for (int seat = 0; seat < seats_; ++seat) {
    if (seat == me_) continue;
    const Slot& theirs = slot(seat, round_);
    agreed &= call.agrees_with(theirs.call);
    balance += theirs.call.detail;
    flags |= theirs.flags;
  }
  if (!agreed || balance != 0) {
    for (int seat = 0; seat < seats_; ++seat) calls_[seat] = slot(seat, round_).call;
    host_.verify(calls_);
  }
  return flags;
}

/// Copies the pieces at `offset` to the next round's slot.
uint8_t HostCollectives::stage(const Flow& flow, size_t offset) {
  Slot& next = slot(me_, round_ + 1);
  uint8_t flags = offset + flow.piece_bytes < flow.longest_incoming ? kMore : 0;
  const int lanes = flow.outgoing.size() == 1 ? std::min(seats_ - 1, 1) : seats_ - 1;
  for (int lane = 0; lane < lanes; ++lane) {
    const Buffer piece = flow.to(lane + (lane >= me_)).slice(offset, flow.piece_bytes);
    if (piece.empty()) continue;
    const bool is_small = lanes == 1 && piece.size() <= sizeof next.small;
    piece.read(is_small ? next.small : next.lanes() + lane * lane_);
    flags |= is_small ? kStaged | kInline : kStaged;
  }
  return flags;
}

/// If all that this rank sends lies in the heap, writes where to the next round's slot.
bool HostCollectives::offer_addresses(const Flow& flow) {
  size_t longest = 0;
  for (const Buffer& buffer : flow.outgoing) longest = std::max(longest, buffer.size());
  if (!flow.may_go_direct || longest < std::min(kDirectBytes, chunk_)) return false;
  auto* offsets = reinterpret_cast<size_t*>(slot(me_, round_ + 1).lanes());
  for (int seat = 0; seat < seats_; ++seat) {
    const auto offset = flow.to(seat).empty() ? 0 : heap_.offset_of(flow.to(seat));
    if (!offset) return false;
    offsets[seat] = *offset;
  }
  return true;
}

/// Calls `consume(offset, is_direct)` for each piece of the flow in turn, with `pieces_` pointing to the
/// other seats' bytes at that offset. If everyone's buffers lie in the heap, those are the buffers
/// themselves; it then returns true.
template <class Consume>
bool HostCollectives::stream(const Call& call, const Flow& flow, Consume consume) {
  uint8_t flags = meet(call, offer_addresses(flow) ? uint8_t{kDirect} : stage(flow, 0));
  if ((flags & (kDirect | kStaged)) == kDirect) {
    for (int seat = 0; seat < seats_; ++seat) {
      Slot& theirs = slot(seat, round_);
      const size_t offset =
          (theirs.flags & kDirect) != 0 ? reinterpret_cast<size_t*>(theirs.lanes())[me_] : 0;
      pieces_[seat] = offset != 0 ? heap_.address_of(offset) : nullptr;
    }
    for (size_t offset = 0; offset < flow.longest_incoming; offset += flow.piece_bytes) {
      consume(offset, true);
      for (auto& piece : pieces_) piece += piece != nullptr ? flow.piece_bytes : 0;
    }
    meet({}, 0);
    return true;
  }
  if ((flags & kDirect) != 0) flags = meet({}, stage(flow, 0));

  for (size_t offset = 0;; flags = meet({}, stage(flow, offset += flow.piece_bytes))) {
    for (int seat = 0; seat < seats_; ++seat) {
      if (seat == me_) continue;
      Slot& theirs = slot(seat, round_);
      const size_t lane = flow.outgoing.size() == 1 ? 0 : me_ - (me_ > seat);
      pieces_[seat] = (theirs.flags & kInline) != 0 ? theirs.small : theirs.lanes() + lane * lane_;
    }
    consume(offset, false);
    if ((flags & kMore) == 0) return false;
  }
}

void HostCollectives::barrier(const Call& call) { meet(call, 0); }

void HostCollectives::broadcast(const Call& call, const Buffer& data, int root) {
  const Buffer outgoing = me_ == root ? data : Buffer();
  const Buffer incoming = me_ == root ? Buffer() : data;
  stream(call, {{&outgoing, 1}, incoming.size(), chunk_},
         [&](size_t offset, bool) { incoming.slice(offset, chunk_).write(pieces_[root]); });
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
  stream(call, {{&outgoing, 1}, result.size(), chunk_, root != kEveryone}, [&](size_t offset, bool) {
    const Buffer part = result.slice(offset, chunk_);
    pieces_[me_] = part.packed(scratch_.data());
    reduce_into(part, reduction, pieces_, scratch_.data());
  });
}

/// Each rank reduces one slice. A piece's result travels in the next round's slot, beside the next piece;
/// with tensors in the heap it is written straight to them.
void HostCollectives::butterfly(const Call& call, Reduction reduction, const Buffer& data, int root) {
  const size_t slice_bytes = round_up((data.size() + seats_ - 1) / seats_, kLine);
  for (int seat = 0; seat < seats_; ++seat) slices_[seat] = data.slice(seat * slice_bytes, slice_bytes);
  const auto wants = [&](int seat) { return root == kEveryone || root == seat; };
  const auto result_in = [&](int seat, uint32_t round) {
    return slot(seat, round).lanes() + (seats_ - 1) * lane_;
  };
  const auto collect = [&](size_t offset) {
    for (int seat = 0; seat < seats_ && wants(me_); ++seat) {
      if (seat != me_) slices_[seat].slice(offset, lane_).write(result_in(seat, round_));
    }
  };

  size_t last_offset = 0;
  const bool was_direct =
      stream(call, {slices_, slices_[me_].size(), lane_}, [&](size_t offset, bool is_direct) {
        const Buffer part = slices_[me_].slice(offset, lane_);
        pieces_[me_] = part.packed(scratch_.data());
        targets_.clear();
        for (int seat = 0; seat < seats_; ++seat) {
          if (wants(seat) && (is_direct || seat == me_))
            targets_.push_back(const_cast<std::byte*>(pieces_[seat]));
        }
        if (!is_direct && root != me_) targets_.push_back(result_in(me_, round_ + 1));
        kernels::reduce(reduction, pieces_, targets_, part.size());
        if (wants(me_)) part.write(pieces_[me_]);
        if (!is_direct && offset > 0) collect(last_offset);
        last_offset = offset;
      });
  if (was_direct) return;
  meet({}, 0);
  collect(last_offset);
}

void HostCollectives::reduce_scatter(const Call& call, Reduction reduction, const Buffer& output,
                                     Buffers inputs) {
  stream(call, {inputs, output.size(), lane_}, [&](size_t offset, bool) {
    pieces_[me_] = inputs[me_].slice(offset, lane_).packed(scratch_.data());
    reduce_into(output.slice(offset, lane_), reduction, pieces_, scratch_.data());
  });
}

void HostCollectives::all_gather(const Call& call, Buffers outputs, const Buffer& input) {
  all_to_all(call, outputs, {&input, 1});
}

void HostCollectives::all_to_all(const Call& call, Buffers outputs, Buffers inputs) {
  const size_t longest = std::ranges::max(outputs, {}, &Buffer::size).size();
  const Flow flow{inputs, longest, inputs.size() == 1 ? chunk_ : lane_};
  stream(call, flow, [&](size_t offset, bool) {
    pieces_[me_] = flow.to(me_).slice(offset, flow.piece_bytes).packed(scratch_.data());
    for (int seat = 0; seat < seats_; ++seat)
      outputs[seat].slice(offset, flow.piece_bytes).write(pieces_[seat]);
  });
}

}  // namespace lockstep::shm
