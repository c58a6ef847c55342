#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <thread>
#include <unordered_map>

#include "shm/host.h"
#include "shm/ring.h"

namespace lockstep::shm {

/// A send or a receive.
struct Request {
  /// Its `root` is the other rank, or kEveryone; its `detail` is the tag.
  Call call;
  kernels::Buffer buffer;
  /// Keeps the buffer's memory alive.
  std::shared_ptr<void> owner;
  /// The other rank, once it is known.
  std::atomic<int> peer = kEveryone;
  size_t moved = 0;
  /// Set while a thread of the network's has it in hand, and will see for itself if the peer goes.
  std::atomic<bool> is_watched = false;
  std::atomic<bool> done = false;

  Envelope envelope() const { return {static_cast<int32_t>(call.detail), call.dtype, call.count}; }
};
using RequestPtr = std::shared_ptr<Request>;

/// A rank's messages. It carries those within the host, and matches every arrival, from any host, with a
/// receive.
///
/// A small message is sent at once, and held by the receiver until a receive wants it. A large one is only
/// offered, and flows in pieces once a receive has accepted it. Whoever waits for a request moves all of them
/// along. While nobody does, a background thread listens for the doorbell in their place.
class Mailbox {
 public:
  /// Gives a message's bytes to the receive that matched it, and sees that `complete` is called.
  using Delivery = std::function<void(RequestPtr)>;
  /// The state of a rank on another host.
  using RemoteState = std::function<Status::State(int rank)>;

  Mailbox(Host& host, RemoteState remote_state);
  ~Mailbox();

  /// Starts a receive, or a send within the host. Unless `will_wait`, it then goes on in the background.
  void start(const RequestPtr& request, bool will_wait);
  /// Whether the request is done. Both throw if it never will be, and then leave its buffer alone for good.
  bool test(const Request& request);
  void wait(const Request& request, std::optional<std::chrono::milliseconds> timeout);

  /// Messages from other hosts: a whole one, or one whose bytes are fetched when a receive wants them.
  void arrive(int source, const Envelope& envelope, const std::byte* body);
  void arrive(int source, const Envelope& envelope, Delivery delivery);
  void complete(RequestPtr request);

 private:
  struct Arrival {
    int source;
    Envelope envelope;
    std::vector<std::byte> body;
    /// Set for a large message.
    Delivery delivery;
  };

  struct Peer {
    Ring out;
    Ring in;
    /// Frames that found no room yet, with the send that a Whole frame carries.
    std::deque<std::pair<Ring::Frame, RequestPtr>> backlog;
    std::unordered_map<uint32_t, RequestPtr> offered;
    /// Accepted messages, in the order in which their pieces flow.
    std::deque<RequestPtr> sending;
    std::deque<RequestPtr> receiving;
  };

  class Lock;

  void send(const RequestPtr& request);
  void announce(int seat, const Ring::Frame& frame);
  void receive(const RequestPtr& request);
  RequestPtr match(int source, const Envelope& envelope);
  bool claim(Request& request, int source, const Envelope& envelope);
  void take_whole(int source, const Envelope& envelope, const std::byte* body);
  void take_offer(int source, const Envelope& envelope, Delivery delivery);
  void take(int seat, const Ring::Frame& frame, const std::byte* body);
  bool flush(Peer& peer);
  bool progress();
  void finish(RequestPtr request);
  void hand_over();
  void give_up(const Request& request);
  void run_background(const std::stop_token& stop);
  Host::Lost lost(const Request& request) const;

  Host& host_;
  RemoteState remote_state_;
  const size_t piece_bytes_;
  Mapping rings_;
  Doorbell& bell_;

  std::mutex mutex_;
  std::vector<Peer> peers_;
  /// By tag, oldest first.
  std::multimap<int32_t, RequestPtr> receives_;
  std::multimap<int32_t, Arrival> arrivals_;
  /// Finished requests. Dropping a tensor may need Python's lock, so a caller does that, and without ours.
  std::vector<RequestPtr> finished_;
  uint32_t offers_ = 0;
  int unfinished_ = 0;
  int waiters_ = 0;
  bool is_signed_on_ = false;
  /// Set once a caller has been told of the group's failure. Nothing is matched or moved after that.
  bool has_given_up_ = false;
  std::jthread background_;
};

}  // namespace lockstep::shm
