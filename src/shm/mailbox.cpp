#include "shm/mailbox.h"

#include <fmt/format.h>

namespace lockstep::shm {
namespace {

using Kind = Ring::Kind;

/// A ring holds this many pieces, so that the sender can run ahead while the receiver copies.
constexpr size_t kPiecesInRing = 8;
/// Frames moved for one peer before the next gets its turn.
constexpr int kBurst = 2;

size_t bytes_of(const Envelope& envelope) { return envelope.count * size_of(envelope.dtype); }

}  // namespace

/// A caller's hold on the mailbox. It drops the finished requests after it lets go.
class Mailbox::Lock {
 public:
  explicit Lock(Mailbox& mailbox) : mailbox_(mailbox), lock_(mailbox.mutex_) {}
  ~Lock() {
    if (!mailbox_.finished_.empty()) dropped_.swap(mailbox_.finished_);
  }

 private:
  Mailbox& mailbox_;
  std::vector<RequestPtr> dropped_;
  std::scoped_lock<std::mutex> lock_;
};

Mailbox::Mailbox(Host& host, RemoteState remote_state)
    : host_(host),
      remote_state_(std::move(remote_state)),
      piece_bytes_(round_up(std::min<size_t>(host.chunk_bytes() / 4, 1 << 20), 64)),
      bell_(host.mail_bell(host.seat())) {
  const size_t capacity = kPiecesInRing * piece_bytes_;
  const size_t seats = host.seats();
  rings_ = host.carve(seats * seats * Ring::footprint(capacity)).memory;
  const auto ring = [&](size_t from, size_t to) {
    return Ring(rings_.get() + (to * seats + from) * Ring::footprint(capacity), capacity);
  };
  for (size_t seat = 0; seat < seats; ++seat)
    peers_.push_back({ring(host.seat(), seat), ring(seat, host.seat())});
}

Mailbox::~Mailbox() {
  background_.request_stop();
  bell_.wake();
}

void Mailbox::start(const RequestPtr& request, bool will_wait) {
  const Lock lock(*this);
  if (has_given_up_) return;
  ++unfinished_;
  if (request->call.operation == Operation::Send) {
    send(request);
  } else {
    receive(request);
  }
  if (!will_wait) hand_over();
}

void Mailbox::send(const RequestPtr& request) {
  const int seat = host_.seat_of(request->peer);
  Peer& peer = peers_[seat];
  if (request->buffer.size() > piece_bytes_) {
    peer.offered.emplace(++offers_, request);
    return announce(seat, {request->envelope(), offers_, 0, Kind::Offer});
  }
  const Ring::Frame frame{.envelope = request->envelope(), .kind = Kind::Whole};
  if (!peer.backlog.empty() || !peer.out.push(frame, request->buffer)) {
    peer.backlog.emplace_back(frame, request);
    return;
  }
  --unfinished_;
  request->done.store(true, std::memory_order_release);
  host_.mail_bell(seat).ring();
}

void Mailbox::announce(int seat, const Ring::Frame& frame) {
  Peer& peer = peers_[seat];
  if (!peer.backlog.empty() || !peer.out.push(frame, {})) peer.backlog.emplace_back(frame, nullptr);
  host_.mail_bell(seat).ring();
}

void Mailbox::receive(const RequestPtr& request) {
  const int32_t tag = request->envelope().tag;
  for (auto [at, end] = arrivals_.equal_range(tag); at != end; ++at) {
    if (request->peer != kEveryone && request->peer != at->second.source) continue;
    const Arrival arrival = std::move(arrivals_.extract(at).mapped());
    if (!claim(*request, arrival.source, arrival.envelope)) return;
    if (arrival.delivery) return arrival.delivery(request);
    request->buffer.write(arrival.body.data());
    return finish(request);
  }
  receives_.emplace(tag, request);
}

/// Takes the oldest receive that wants this message out of the queue.
RequestPtr Mailbox::match(int source, const Envelope& envelope) {
  if (has_given_up_) return nullptr;
  for (auto [at, end] = receives_.equal_range(envelope.tag); at != end; ++at) {
    const int wanted = at->second->peer;
    if (wanted == kEveryone || wanted == source) return std::move(receives_.extract(at).mapped());
  }
  return nullptr;
}

/// Pairs a receive with a message, or fails the group if they differ.
bool Mailbox::claim(Request& request, int source, const Envelope& envelope) {
  request.peer.store(source, std::memory_order_relaxed);
  if (envelope.dtype == request.call.dtype && envelope.count == request.call.count) return true;
  const Wording& wording = host_.wording();
  host_.report(
      fmt::format("a message with tag {} differs between ranks: rank {} sends {}, but rank {} expects {}",
                  envelope.tag, wording.name(source), Wording::tensor(envelope.dtype, envelope.count),
                  wording.name(host_.rank()), Wording::tensor(request.call.dtype, request.call.count)));
  return false;
}

void Mailbox::take_whole(int source, const Envelope& envelope, const std::byte* body) {
  RequestPtr request = match(source, envelope);
  if (!request) {
    arrivals_.emplace(envelope.tag, Arrival{source, envelope, {body, body + bytes_of(envelope)}});
  } else if (claim(*request, source, envelope)) {
    request->buffer.write(body);
    finish(std::move(request));
  }
}

void Mailbox::take_offer(int source, const Envelope& envelope, Delivery delivery) {
  RequestPtr request = match(source, envelope);
  if (!request) {
    arrivals_.emplace(envelope.tag, Arrival{source, envelope, {}, std::move(delivery)});
  } else if (claim(*request, source, envelope)) {
    delivery(std::move(request));
  }
}

void Mailbox::take(int seat, const Ring::Frame& frame, const std::byte* body) {
  Peer& peer = peers_[seat];
  switch (frame.kind) {
    case Kind::Whole:
      return take_whole(host_.rank_at(seat), frame.envelope, body);
    case Kind::Offer:
      return take_offer(host_.rank_at(seat), frame.envelope,
                        [this, seat, offer = frame.offer](RequestPtr request) {
                          peers_[seat].receiving.push_back(std::move(request));
                          announce(seat, {.offer = offer, .kind = Kind::Accept});
                        });
    case Kind::Accept:
      return peer.sending.push_back(std::move(peer.offered.extract(frame.offer).mapped()));
    case Kind::Piece:
      Request& request = *peer.receiving.front();
      request.buffer.slice(request.moved, frame.bytes).write(body);
      request.moved += frame.bytes;
      if (request.moved < request.buffer.size()) return;
      finish(std::move(peer.receiving.front()));
      peer.receiving.pop_front();
  }
}

bool Mailbox::flush(Peer& peer) {
  bool moved = false;
  for (; !peer.backlog.empty(); peer.backlog.pop_front(), moved = true) {
    auto& [frame, request] = peer.backlog.front();
    if (!peer.out.push(frame, request ? request->buffer : kernels::Buffer())) return moved;
    if (request) finish(std::move(request));
  }
  for (int i = 0; i < kBurst && !peer.sending.empty(); ++i, moved = true) {
    Request& request = *peer.sending.front();
    const kernels::Buffer piece = request.buffer.slice(request.moved, piece_bytes_);
    if (!peer.out.push({.kind = Kind::Piece}, piece)) break;
    request.moved += piece.size();
    if (request.moved < request.buffer.size()) continue;
    finish(std::move(peer.sending.front()));
    peer.sending.pop_front();
  }
  return moved;
}

/// Moves a bounded number of frames. Returns whether there were any.
bool Mailbox::progress() {
  if (has_given_up_) return false;
  bool any = false;
  for (int seat = 0; seat < host_.seats(); ++seat) {
    Peer& peer = peers_[seat];
    int taken = 0;
    const auto take_frame = [&](const Ring::Frame& frame, const std::byte* body) { take(seat, frame, body); };
    while (taken < kBurst && unfinished_ > 0 && peer.in.pop(take_frame)) ++taken;
    if (!flush(peer) && taken == 0) continue;
    host_.mail_bell(seat).ring();
    any = true;
  }
  return any;
}

void Mailbox::finish(RequestPtr request) {
  if (request->call.operation == Operation::Recv || host_.seat_of(request->peer) >= 0) --unfinished_;
  request->done.store(true, std::memory_order_release);
  if (request->owner) finished_.push_back(std::move(request));
}

/// Puts the background thread on or off duty. It is on while there are requests and no waiter to move them.
void Mailbox::hand_over() {
  const bool is_needed = unfinished_ > 0 && waiters_ == 0;
  if (is_needed != std::exchange(is_signed_on_, is_needed)) is_needed ? bell_.sign_on() : bell_.sign_off();
  if (!is_needed) return;
  if (!background_.joinable())
    background_ = std::jthread([this](const std::stop_token& stop) { run_background(stop); });
  // Whatever came before the signing on rang no bell.
  if (progress() && unfinished_ > 0) bell_.wake();
}

void Mailbox::run_background(const std::stop_token& stop) {
  for (Spinner spinner; true;) {
    const uint32_t rings = bell_.rings();
    if (stop.stop_requested()) return;
    std::unique_lock lock(mutex_);
    const bool is_on_duty = is_signed_on_ && unfinished_ > 0;
    const bool moved = is_on_duty && progress();
    const bool is_flowing = is_on_duty && std::ranges::any_of(peers_, [](const Peer& peer) {
                              return !peer.sending.empty() || !peer.receiving.empty();
                            });
    lock.unlock();
    if (moved) {
      spinner = {};
    } else if (!is_flowing || !spinner.spin()) {
      bell_.sleep(rings, std::chrono::hours(1));
    }
  }
}

Host::Lost Mailbox::lost(const Request& request) const {
  const int peer = request.peer;
  Host::Lost lost;
  for (int rank = 0; rank < host_.wording().size(); ++rank) {
    if (peer == kEveryone ? rank == host_.rank() : rank != peer) continue;
    const int seat = host_.seat_of(rank);
    const Status status = seat >= 0 ? host_.status(seat) : Status{remote_state_(rank)};
    if (!status.is_gone()) return {};
    if (!lost || status.state > lost->second) lost = {rank, status.state};
  }
  return request.is_watched ? std::nullopt : lost;
}

/// The caller may free the request's memory as soon as it has the error.
void Mailbox::give_up(const Request& request) {
  {
    const Lock lock(*this);
    has_given_up_ = true;
  }
  // The network's thread sees the failure at its next tick.
  while (request.is_watched && !request.done) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

bool Mailbox::test(const Request& request) try {
  if (request.done.load(std::memory_order_acquire)) return true;
  const bool failed = host_.has_failed();
  const Host::Lost departed = lost(request);
  {
    const Lock lock(*this);
    while (progress() && (failed || departed)) continue;
  }
  if (request.done.load(std::memory_order_acquire)) return true;
  if (failed) host_.fail("");
  if (departed) host_.fail(host_.wording().departure(request.call, departed->first, departed->second));
  return false;
} catch (...) {
  give_up(request);
  throw;
}

void Mailbox::wait(const Request& request, std::optional<std::chrono::milliseconds> timeout) try {
  const auto is_done = [&] { return request.done.load(std::memory_order_acquire); };
  if (is_done()) return;
  // The group's timeout starts again whenever anything moves, but the caller's own does not.
  auto whole_wait = timeout ? std::optional(host_.vigil(&request.call, timeout)) : std::nullopt;
  bool is_counted = false;
  const auto has_news = [&] {
    const Lock lock(*this);
    const bool moved = progress();
    const bool is_waiting = !is_done();
    if (is_waiting != std::exchange(is_counted, is_waiting)) waiters_ += is_waiting ? 1 : -1;
    hand_over();
    return moved || !is_waiting;
  };
  // An exception here means that the group has failed, after which the count of waiters is of no use.
  do {
    host_.wait(bell_, has_news, [&] { return lost(request); }, &request.call, timeout);
    if (whole_wait && !is_done()) host_.tick(*whole_wait);
  } while (is_counted);
} catch (...) {
  give_up(request);
  throw;
}

void Mailbox::arrive(int source, const Envelope& envelope, const std::byte* body) {
  const std::scoped_lock lock(mutex_);
  take_whole(source, envelope, body);
  bell_.ring();
}

void Mailbox::arrive(int source, const Envelope& envelope, Delivery delivery) {
  const std::scoped_lock lock(mutex_);
  take_offer(source, envelope, std::move(delivery));
}

void Mailbox::complete(RequestPtr request) {
  const std::scoped_lock lock(mutex_);
  finish(std::move(request));
  bell_.ring();
}

}  // namespace lockstep::shm
