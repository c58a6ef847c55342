#pragma once

#include <vector>

#include "comm/board.h"
#include "comm/network.h"

namespace lockstep::comm {

using shm::Reduction;

/// Collectives across hosts. Small ones end on the Board. Large ones go chunk by chunk through three stages,
/// which overlap from one chunk to the next:
///
///  1. A host's ranks combine their data in their leader's shared memory. Each host owns a slice of the
///     chunk, and the leaders send the slices to their owners.
///  2. An owner reduces what it got, in the order of the hosts, and sends the result to those that want it.
///  3. Ranks copy their result from their leader's memory.
///
/// So a host's data crosses the network once, however many ranks it has. In an all-to-all no two ranks want
/// the same bytes, and they go straight from rank to rank.
class Hierarchy final : public shm::Collectives {
 public:
  Hierarchy(shm::Host& host, shm::Heap& heap, shm::Collectives& local, Network& network,
            const Topology& topology);

  void barrier(const Call& call) override;
  void broadcast(const Call& call, const Buffer& data, int root) override;
  void reduce(const Call& call, Reduction reduction, const Buffer& data, int root) override;
  void reduce_scatter(const Call& call, Reduction reduction, const Buffer& output, Buffers inputs) override;
  void all_gather(const Call& call, Buffers outputs, const Buffer& input) override;
  void all_to_all(const Call& call, Buffers outputs, Buffers inputs) override;

 private:
  struct Chunk;
  struct Plan;

  template <class Describe>
  void run(const Plan& plan, size_t count, Describe describe);
  void scatter_stage(const Plan& plan, Chunk& chunk);
  void gather_stage(const Plan& plan, Chunk& chunk);
  void copy_stage(const Plan& plan, Chunk& chunk);
  Plan plan_for(Reduction reduction, int wanted_by) const;
  void cut_whole(const Plan& plan, Chunk& chunk, const Buffer& piece, int without_host) const;
  template <class Place>
  void cut_by_rank(const Plan& plan, Chunk& chunk, Buffers parts, size_t offset, size_t lane,
                   Place place) const;

  shm::Host& host_;
  shm::Collectives& local_;
  Network& network_;
  const Topology& topology_;
  const int my_host_;
  const bool is_leader_;
  const size_t chunk_bytes_;
  Board board_;
  /// Several chunks of this rank's, and of its leader's.
  shm::Mapping own_;
  shm::Mapping leaders_;
  std::vector<std::byte> inbox_[2];
  std::vector<std::byte> scratch_;
};

}  // namespace lockstep::comm
