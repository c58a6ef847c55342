#pragma once

#include <vector>

#include "comm/network.h"
#include "shm/heap.h"

namespace lockstep::comm {

using shm::Buffers;
using shm::Call;

/// Which ranks share a host. Hosts are numbered in the order of their first ranks, their leaders.
struct Topology {
  std::vector<std::vector<int>> hosts;
  std::vector<int> host_of;

  int size() const { return static_cast<int>(host_of.size()); }
  int host_count() const { return static_cast<int>(hosts.size()); }
  int leader(int host) const { return hosts[host].front(); }
  size_t most_seats() const {
    return std::ranges::max(hosts, {}, [](const auto& ranks) { return ranks.size(); }).size();
  }
};

/// Opens every collective that spans hosts, by showing each rank the calls of all. Data that is small enough
/// travels with the calls, so a small collective, check included, crosses the network in one step.
///
/// Each rank writes a notice to shared memory. Its host's leader sends the host's notices to every other
/// leader, and receives theirs into shared memory, where all of its ranks read them.
class Board {
 public:
  Board(shm::Host& host, shm::Heap& heap, shm::Collectives& local, Network& network,
        const Topology& topology);

  /// Throws unless the calls agree. `outgoing` is one buffer for everyone, or one a rank. Returns whether all
  /// ranks' data came along.
  bool post(const Call& call, Buffers outgoing);
  /// Each rank's bytes for this one, until the next post.
  std::span<const std::byte* const> pieces() const { return pieces_; }

  /// Room for any piece.
  std::byte* scratch() { return scratch_.data(); }

 private:
  struct Notice;

  void write_notice(const Call& call, Buffers outgoing);
  void trade_notices();
  void expect(int turn);
  std::byte* block(int turn, int host) const;

  shm::Host& host_;
  shm::Collectives& local_;
  Network& network_;
  const Topology& topology_;
  const int my_host_;
  const size_t data_limit_;
  const size_t notice_bytes_;
  const size_t block_bytes_;
  /// This rank's notice. The leader's is followed by two turns of a block a host.
  shm::Mapping memory_;
  std::vector<shm::Mapping> seats_;
  int turn_ = 0;
  Network::Batch expected_[2];
  std::vector<Call> calls_;
  std::vector<const std::byte*> pieces_;
  std::vector<std::byte> scratch_;
};

}  // namespace lockstep::comm
