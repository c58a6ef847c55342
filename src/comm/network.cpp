#include "comm/network.h"

#include <algorithm>

#include "lockstep/error.h"

namespace lockstep::comm {

Network::Network(shm::Host& host, Wire& wire, PeerState peer_state)
    : host_(host),
      wire_(wire),
      peer_state_(std::move(peer_state)),
      ticker_([this](const std::stop_token& stop) { interrupt_waits(stop); }) {}

/// A caller blocks in the wire itself, which spares a hand-over between threads. This wakes it on every tick.
void Network::interrupt_waits(const std::stop_token& stop) {
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, shm::kTick, [&] { return stop.stop_requested(); })) {
    for (Transfer* transfer : waiting_) transfer->interrupt();
  }
}

Transfer::Result Network::wait_a_tick(Transfer& transfer) {
  std::unique_lock lock(mutex_);
  const auto entry = waiting_.insert(waiting_.end(), &transfer);
  lock.unlock();
  const Transfer::Result result = transfer.wait();
  lock.lock();
  waiting_.erase(entry);
  return result;
}

void Network::send(Batch& batch, int rank, int tag, const Buffer& buffer) {
  if (!buffer.empty()) batch.push_back({rank, wire_.send(rank, tag, buffer.data(), buffer.size())});
}

void Network::receive(Batch& batch, int rank, int tag, const Buffer& buffer) {
  if (!buffer.empty()) batch.push_back({rank, wire_.receive(rank, tag, buffer.data(), buffer.size())});
}

void Network::finish(Batch& batch, const Purpose& purpose) {
  shm::Host::Vigil vigil = host_.vigil(purpose.message);
  // Ticks spent on a transfer with a rank that has gone. One that the wire never ends must not wait for the
  // deadline.
  constexpr int kMostTicksInVain = 8;
  for (int ticks_in_vain = 0; !batch.empty();) {
    const int rank = batch.back().rank;
    const Transfer::Result result = wait_a_tick(*batch.back().transfer);
    if (result == Transfer::Result::Done) {
      batch.pop_back();
      ticks_in_vain = 0;
    } else if (is_closed_) {
      throw CommError("this rank has left the group");
    } else if (result == Transfer::Result::Broken || ticks_in_vain >= kMostTicksInVain) {
      const auto state = peer_state_(rank, /*is_closed=*/true);
      host_.fail(host_.wording().departure(vigil.call, rank, state));
    } else {
      if (!purpose.is_background || host_.has_failed()) host_.tick(vigil);
      const auto has_gone = [&](int peer) {
        return shm::Status{peer_state_(peer, /*is_closed=*/false)}.is_gone();
      };
      ticks_in_vain += has_gone(rank);
      // A slow rank must not hide a dead one, so transfers with ranks that have gone come next.
      std::ranges::partition(batch, [&](const Pending& pending) { return !has_gone(pending.rank); });
    }
  }
}

void Network::exchange(std::span<const Parcel> sends, std::span<const Parcel> receives, int tag,
                       const Purpose& purpose) {
  struct Round {
    /// Contiguous stand-ins for strided pieces, with the piece that a received one goes to.
    std::vector<std::pair<std::unique_ptr<std::byte[]>, Buffer>> staged;
    Batch batch;

    Buffer stand_in(const Buffer& piece, bool is_incoming) {
      if (piece.is_contiguous() || piece.empty()) return piece;
      auto memory = std::make_unique_for_overwrite<std::byte[]>(piece.size());
      if (!is_incoming) piece.read(memory.get());
      return {staged.emplace_back(std::move(memory), is_incoming ? piece : Buffer()).first.get(),
              piece.size()};
    }
  };

  size_t longest = 0;
  for (const auto& parcels : {sends, receives}) {
    for (const Parcel& parcel : parcels) longest = std::max(longest, parcel.buffer.size());
  }
  // Each round is started before the one before it is awaited, so that the wire never runs dry.
  const size_t step = 4 * piece_bytes();
  Round earlier;
  for (size_t offset = 0; offset < longest + step; offset += step) {
    Round later;
    for (const auto& [rank, buffer] : receives) {
      receive(later.batch, rank, tag, later.stand_in(buffer.slice(offset, step), true));
    }
    for (const auto& [rank, buffer] : sends) {
      send(later.batch, rank, tag, later.stand_in(buffer.slice(offset, step), false));
    }
    finish(earlier.batch, purpose);
    for (const auto& [memory, piece] : earlier.staged) piece.write(memory.get());
    earlier = std::move(later);
  }
}

}  // namespace lockstep::comm
