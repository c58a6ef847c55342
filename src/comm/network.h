#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <span>
#include <thread>

#include "comm/wire.h"
#include "shm/collectives.h"
#include "shm/host.h"

namespace lockstep::comm {

using kernels::Buffer;

/// Each kind of traffic between two ranks keeps its own order. Large messages take the tags from kFirstBody
/// up.
enum Tag { kFrames, kCalls, kScatter, kGather, kDirect, kFirstBody };

/// What a wait is for: the collective in progress, unless it names a message.
struct Purpose {
  const shm::Call* message = nullptr;
  /// The deadline is then kept by whoever waits for the message.
  bool is_background = false;
};

/// Transfers to and from other hosts, with the same guarantees as a wait within the host: a deadline, notice
/// of any rank's failure, and the name of a rank that has gone.
class Network {
 public:
  struct Pending {
    int rank;
    TransferPtr transfer;
  };
  using Batch = std::vector<Pending>;

  struct Parcel {
    int rank;
    Buffer buffer;
  };

  /// How a rank on another host stands. With `is_closed`, its connection is known to have ended.
  using PeerState = std::function<shm::Status::State(int rank, bool is_closed)>;

  Network(shm::Host& host, Wire& wire, PeerState peer_state);

  /// What one transfer carries at most. It is larger than the host's chunk, as each costs several system
  /// calls.
  size_t piece_bytes() const { return 8 * host_.chunk_bytes(); }

  /// Starts a transfer of a contiguous buffer, unless it is empty.
  void send(Batch& batch, int rank, int tag, const Buffer& buffer);
  void receive(Batch& batch, int rank, int tag, const Buffer& buffer);
  /// Waits for all of the batch, and empties it.
  void finish(Batch& batch, const Purpose& purpose = {});

  /// Moves buffers of any size and strides, in pieces.
  void exchange(std::span<const Parcel> sends, std::span<const Parcel> receives, int tag,
                const Purpose& purpose = {});

  /// Makes every wait throw at its next tick, without failing the group for the other ranks.
  void close() { is_closed_ = true; }

 private:
  Transfer::Result wait_a_tick(Transfer& transfer);
  void interrupt_waits(const std::stop_token& stop);

  shm::Host& host_;
  Wire& wire_;
  PeerState peer_state_;
  std::atomic<bool> is_closed_ = false;
  std::mutex mutex_;
  std::list<Transfer*> waiting_;
  std::jthread ticker_;
};

}  // namespace lockstep::comm
