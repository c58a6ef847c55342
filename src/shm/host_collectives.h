#pragma once

#include <vector>

#include "shm/collectives.h"
#include "shm/heap.h"
#include "shm/host.h"

namespace lockstep::shm {

/// Collectives among the ranks of one host. Here a rank is its seat.
///
/// They proceed in rounds. In each, a rank fills a slot of its own, stamps it with the round's number, waits
/// for everyone's stamp, and reads the others' slots. A rank alternates between two slots: whoever has
/// stamped round k has finished reading round k - 1, whose slot is thus free again. The stamp shares its
/// cache line with the call and with a small message, so the check costs no extra transfer between cores.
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
  struct Slot;
  struct Flow;

  Slot& slot(int seat, uint32_t round) const;
  uint8_t meet(const Call& call, uint8_t flags);
  uint8_t stage(const Flow& flow, size_t offset);
  bool offer_addresses(const Flow& flow);
  template <class Consume>
  bool stream(const Call& call, const Flow& flow, Consume consume);
  void butterfly(const Call& call, Reduction reduction, const Buffer& data, int root);

  Host& host_;
  Heap& heap_;
  const int me_;
  const int seats_;
  /// What a round carries for everyone, or for each other seat.
  const size_t chunk_;
  const size_t lane_;
  const size_t slot_bytes_;
  Mapping slots_;
  Doorbell& bell_;
  uint32_t round_ = 0;

  /// Where each seat's piece for this rank lies in the current round.
  std::vector<const std::byte*> pieces_;
  std::vector<std::byte*> targets_;
  std::vector<Buffer> slices_;
  std::vector<Call> calls_;
  std::vector<std::byte> scratch_;
};

}  // namespace lockstep::shm
