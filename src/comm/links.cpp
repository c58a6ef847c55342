#include "comm/links.h"

#include <algorithm>

#include "lockstep/error.h"

namespace lockstep::comm {
namespace {

using namespace std::chrono_literals;
using State = shm::Status::State;

/// The most that a frame carries after its header.
constexpr size_t kBodyBytes = size_t{256} << 10;
/// Receives kept ready on a link. The wire sends only to a ready receive, so this many frames can be on their
/// way.
constexpr size_t kReady = 4;
/// A link confirms its frames at least this often. Past kUnconfirmed, a send waits for its confirmation.
constexpr uint64_t kConfirmEvery = 16;
constexpr size_t kUnconfirmed = 64;

enum class Kind : uint8_t { Message, Offer, Confirmation, Alarm, Question, Answer, Goodbye, Farewell };

}  // namespace

struct Links::Header {
  Kind kind;
  bool wants_confirmation = false;
  uint32_t offer = 0;
  uint32_t body_bytes = 0;
  /// How many frames the sender has taken in from this link.
  uint64_t confirmed = 0;
  shm::Envelope envelope{};
  shm::Status status{};
};

struct Links::Link {
  struct Sent {
    std::unique_ptr<std::byte[]> frame;
    TransferPtr transfer;
    shm::RequestPtr request;
  };

  int rank = 0;
  State state = State::Running;
  bool is_closed = false;
  bool has_said_farewell = false;
  std::optional<shm::Status> answer;
  /// The wire cannot say without blocking that a send is done, so a frame is kept until the peer confirms it.
  std::deque<Sent> unconfirmed;
  uint64_t confirmed = 0;
  uint64_t taken = 0;
  uint64_t taken_and_told = 0;
  TransferPtr awaited;
  std::jthread listener;
};

Links::Links(shm::Host& host, shm::Mailbox& mailbox, std::unique_ptr<Wire> wire)
    : host_(host),
      mailbox_(mailbox),
      wire_(std::move(wire)),
      network_(host, *wire_, [this](int rank, bool is_closed) { return state(rank, is_closed); }),
      small_bytes_(std::min(kBodyBytes, 2 * host.chunk_bytes())),
      links_(host.wording().size()) {
  for (int rank = 0; rank < host.wording().size(); ++rank) {
    if (host.seat_of(rank) >= 0) continue;
    links_[rank] = std::make_unique<Link>();
    links_[rank]->rank = rank;
  }
  for (const auto& link : links_) {
    if (link) link->listener = std::jthread([this, &link] { listen(*link); });
  }
  host_.set_remote(this);
}

Links::~Links() {
  const State state = std::uncaught_exceptions() > 0 ? State::Threw : State::Left;
  if (host_.has_failed()) alarm(host_.report(""));
  post_to_all({.kind = Kind::Goodbye, .status = {state}}, {}, &Link::has_said_farewell,
              host_.has_failed() || state == State::Threw ? 200ms : 2s);
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
    for (const auto& link : links_) {
      if (link && link->awaited) link->awaited->interrupt();
    }
  }
  for (const auto& link : links_) {
    if (link) link->listener.join();
  }
  network_.close();
  errands_.join();
  host_.set_remote(nullptr);
}

/// The caller holds the lock.
void Links::post(Link& link, Header header, const Buffer& body, shm::RequestPtr request) {
  header.body_bytes = body.size();
  header.confirmed = link.taken_and_told = link.taken;
  auto frame = std::make_unique_for_overwrite<std::byte[]>(sizeof header + body.size());
  std::memcpy(frame.get(), &header, sizeof header);
  body.read(frame.get() + sizeof header);
  TransferPtr transfer = wire_->send(link.rank, kFrames, frame.get(), sizeof header + body.size());
  link.unconfirmed.push_back({std::move(frame), std::move(transfer), std::move(request)});
}

template <class Answered>
void Links::post_to_all(const Header& header, const Buffer& body, Answered answered,
                        std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  for (const auto& link : links_) {
    if (link && !link->is_closed) post(*link, header, body);
  }
  changed_.wait_for(lock, patience, [&] {
    return std::ranges::all_of(links_, [&](const auto& link) {
      return !link || link->is_closed || static_cast<bool>(std::invoke(answered, *link));
    });
  });
}

void Links::listen(Link& link) {
  constexpr size_t kFrameBytes = sizeof(Header) + kBodyBytes;
  const auto frames = std::make_unique_for_overwrite<std::byte[]>(kReady * kFrameBytes);
  TransferPtr ready[kReady];
  const auto prepare = [&](size_t i) {
    ready[i] = wire_->receive(link.rank, kFrames, &frames[i * kFrameBytes], kFrameBytes);
  };
  for (size_t i = 0; i < kReady; ++i) prepare(i);
  for (size_t i = 0;; i = (i + 1) % kReady) {
    {
      const std::scoped_lock lock(mutex_);
      if (is_closing_) break;
      link.awaited = ready[i];
    }
    if (ready[i]->wait() != Transfer::Result::Done) break;
    Header header{};
    std::memcpy(&header, &frames[i * kFrameBytes], sizeof header);
    take(link, header, &frames[i * kFrameBytes + sizeof header]);
    prepare(i);
  }
  const std::scoped_lock lock(mutex_);
  link.awaited = nullptr;
  link.is_closed = true;
  if (link.state == State::Running) link.state = State::Dead;
  changed_.notify_all();
}

void Links::take(Link& link, const Header& header, const std::byte* body) {
  if (header.kind == Kind::Message) {
    mailbox_.arrive(link.rank, header.envelope, body);
  } else if (header.kind == Kind::Offer) {
    mailbox_.arrive(link.rank, header.envelope, [this, offer = header.offer](shm::RequestPtr request) {
      move_body(std::move(request), offer, /*is_inline=*/false);
    });
  } else if (header.kind == Kind::Alarm) {
    host_.report(std::string(reinterpret_cast<const char*>(body), header.body_bytes));
  }

  const std::scoped_lock lock(mutex_);
  ++link.taken;
  for (; link.confirmed < header.confirmed; ++link.confirmed, link.unconfirmed.pop_front()) {
    if (auto& request = link.unconfirmed.front().request) mailbox_.complete(std::move(request));
  }
  if (header.kind == Kind::Question) post(link, {.kind = Kind::Answer, .status = host_.status(host_.seat())});
  if (header.kind == Kind::Answer) link.answer = header.status;
  if (header.kind == Kind::Goodbye) {
    link.state = header.status.state;
    post(link, {Kind::Farewell});
  }
  link.has_said_farewell |= header.kind == Kind::Farewell;
  if (link.taken - link.taken_and_told >= kConfirmEvery || header.wants_confirmation) {
    post(link, {Kind::Confirmation});
  }
  if (header.kind >= Kind::Answer) changed_.notify_all();
}

State Links::state(int rank, bool is_closed) {
  const Link& link = *links_[rank];
  std::unique_lock lock(mutex_);
  // The listener may have an alarm or a goodbye still to read, which says more than a closed connection does.
  if (is_closed && !changed_.wait_for(lock, 1s, [&] { return link.is_closed; })) return State::Dead;
  return link.state;
}

void Links::send(const shm::RequestPtr& request, bool will_wait) {
  Link& link = *links_[request->peer];
  std::unique_lock lock(mutex_);
  if (link.state != State::Running) return;
  if (request->buffer.size() <= small_bytes_) {
    const bool must_wait = link.unconfirmed.size() >= kUnconfirmed;
    post(link, {.kind = Kind::Message, .wants_confirmation = must_wait, .envelope = request->envelope()},
         request->buffer, must_wait ? request : nullptr);
    if (!must_wait) request->done = true;
    return;
  }
  const uint32_t offer = offers_++;
  post(link, {.kind = Kind::Offer, .offer = offer, .envelope = request->envelope()});
  lock.unlock();
  move_body(request, offer, will_wait);
}

void Links::move_body(shm::RequestPtr request, uint32_t offer, bool is_inline) {
  request->is_watched = true;
  auto move = [this, offer, is_inline, request = std::move(request)]() mutable {
    const Network::Parcel parcel{request->peer, request->buffer};
    const bool is_send = request->call.operation == shm::Operation::Send;
    try {
      network_.exchange({&parcel, is_send ? 1U : 0U}, {&parcel, is_send ? 0U : 1U},
                        kFirstBody + offer % (1 << 30), {&request->call, !is_inline});
    } catch (...) {
      request->is_watched = false;
      if (is_inline) throw;
      return;  // The group has failed, which a waiter sees.
    }
    mailbox_.complete(std::move(request));
  };
  is_inline ? move() : errands_.run(std::move(move));
}

void Links::ask(std::vector<shm::Status>& statuses) {
  post_to_all({Kind::Question}, {}, &Link::answer, 500ms);
  const std::scoped_lock lock(mutex_);
  for (const auto& link : links_) {
    if (!link) continue;
    if (link->answer) statuses[link->rank] = *link->answer;
    if (link->state != State::Running) statuses[link->rank].state = link->state;
  }
}

void Links::alarm(const std::string& failure) {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(has_alarmed_, true)) return;
  }
  std::string text = failure.substr(0, kBodyBytes);
  post_to_all({Kind::Alarm}, {text.data(), text.size()}, &Link::has_said_farewell, 0ms);
}

}  // namespace lockstep::comm
