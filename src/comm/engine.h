#pragma once

#include <memory>

#include "comm/hierarchy.h"
#include "comm/links.h"
#include "comm/sequencer.h"
#include "shm/host_collectives.h"
#include "shm/mailbox.h"

namespace lockstep::comm {

/// What a group needs to find its ranks again when it is split. It is opaque here, as it involves LibTorch.
struct Origin;

/// One rank's end of a group, on bytes.
class Engine {
 public:
  struct Parts {
    int rank = 0;
    Topology topology;
    shm::Wording wording;
    std::shared_ptr<shm::Segment> segment;
    /// Null on one host.
    std::unique_ptr<Wire> wire;
    std::chrono::milliseconds timeout;
    size_t chunk_bytes;
    std::shared_ptr<Origin> origin;
  };

  /// In a forked child the engine belongs to the parent: the child cannot use it, and never destroys it.
  static std::shared_ptr<Engine> create(Parts parts);

  int rank() const { return rank_; }
  int size() const { return topology_.size(); }
  const Topology& topology() const { return topology_; }
  shm::Host& host() { return host_; }
  shm::Heap& heap() { return heap_; }
  Sequencer& sequencer() {
    check_owner();
    return *sequencer_;
  }
  Origin& origin() { return *origin_; }
  shm::Collectives& on_host() { return *collectives_; }
  shm::Status::State state_of(int rank);

  /// A collective call, from the moment that its turn comes. It has a number even if its arguments are then
  /// refused.
  class Round {
   public:
    Round(Engine& engine, shm::Operation operation)
        : call{.operation = operation},
          engine_(engine),
          span_(Activity::Communication, shm::Wording::operation(operation)),
          turn_(engine.sequencer()) {
      call.number = engine.calls_++;
    }

    /// To be asked once `call` is filled in.
    shm::Collectives* operator->() {
      engine_.host_.begin(call);
      return call.on_device ? engine_.on_device.get() : engine_.collectives_;
    }

    Call call;

   private:
    Engine& engine_;
    Span span_;
    Sequencer::Turn turn_;
  };

  void start(const shm::RequestPtr& request, bool will_wait);
  shm::Mailbox& mailbox() { return mailbox_; }
  ~Engine();

  /// Made by the first call with tensors on a GPU.
  std::unique_ptr<shm::Collectives> on_device;

 private:
  explicit Engine(Parts parts);
  void check_owner() const;

  const int rank_;
  const Topology topology_;
  const unsigned generation_;
  std::shared_ptr<Origin> origin_;
  shm::Host host_;
  shm::Heap heap_;
  shm::HostCollectives local_;
  shm::Mailbox mailbox_;
  std::unique_ptr<Links> links_;
  std::unique_ptr<Hierarchy> hierarchy_;
  shm::Collectives* collectives_;
  uint32_t calls_ = 0;
  std::optional<Sequencer> sequencer_;
};

}  // namespace lockstep::comm
