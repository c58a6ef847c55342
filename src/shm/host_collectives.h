#pragma once

#include <vector>

#include "shm/collectives.h"
#include "shm/heap.h"
#include "shm/host.h"

namespace lockstep::shm {

/// Collectives among the ranks of one host. Here a rank is its seat.
///
/// They proceed in rounds. Each pair of ranks owns two cells, one in the hands of each. In a round, a rank
/// fills the cells that it holds and stamps them with the round's number, and the pairs swap: it waits for
/// the stamps on the other cells, reads them, and fills those same cells in the next round. Reading has
/// brought their lines into its cache, whereas writing to lines that another core last read is several times
/// slower between chiplets. The stamp shares its line with the call and with a small message, so the check
/// costs no further transfer. Larger pieces go in lanes, which a pair swaps in the same way whenever it has
/// used them.
///
/// What three or more ranks all read is written only once, to the sender's common lane. It has two, used in
/// turn: whoever has stamped round k has finished reading round k - 1.
class HostCollectives final : public Collectives {
 public:
  HostCollectives(Host& host, Heap& heap);

  void barrier(const Call& call) override;
  void broadcast(const Call& call, const Buffer& data, int root) override;
  void reduce(const Call& call, Reduction reduction, const Buffer& data, int root) override;
  void reduce_scatter(const Call& call, Reduction reduction, const Buffer& output, Buffers inputs) override;
  void all_gather(const Call& call, Buffers outputs, const Buffer& input) override;
  void all_to_all(const Call& call, Buffers outputs, Buffers inputs) override;

 private:
  struct Cell;
  struct Flow;

  std::byte* common_lane(int seat, uint32_t round) const;
  uint8_t meet(const Call& call, uint8_t flags, size_t expected_bytes = 0);
  uint8_t stage(const Flow& flow, size_t offset);
  bool is_worth_pulling(const Flow& flow, size_t longest) const;
  bool offer_addresses(const Flow& flow);
  uint8_t open(const Call& call, const Flow& flow);
  uint8_t close(uint8_t flags);
  template <class Consume>
  void stream(uint8_t flags, const Flow& flow, Consume consume);
  void butterfly(const Call& call, Reduction reduction, const Buffer& data, int root);

  Host& host_;
  Heap& heap_;
  const int me_;
  const int seats_;
  /// What a round carries for everyone, or for each other seat.
  const size_t chunk_;
  const size_t lane_;
  Mapping memory_;
  Doorbell& bell_;
  uint32_t round_ = 0;
  bool can_pull_ = true;

  /// Where a cell's piece lies.
  enum class Place : uint8_t { Nowhere, Small, Lane, Common };

  template <class T>
  struct Swapped {
    T* held;
    T* other;

    void swap() { std::swap(held, other); }
    T* operator->() const { return held; }
  };

  struct Pair {
    int seat;
    Swapped<Cell> cell;
    Swapped<std::byte> lane;
    /// A second lane, for a butterfly's results.
    Swapped<std::byte> result;
    Place sending = Place::Nowhere;
  };
  std::vector<Pair> pairs_;

  /// Where each seat's piece for this rank lies in the current round.
  std::vector<const std::byte*> pieces_;
  std::vector<std::byte*> targets_;
  std::vector<Buffer> slices_;
  std::vector<Call> calls_;
  std::vector<std::byte> scratch_;
};

}  // namespace lockstep::shm
