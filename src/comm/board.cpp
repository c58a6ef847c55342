#include "comm/board.h"

namespace lockstep::comm {
namespace {

/// Enough for any element.
constexpr size_t kAlignment = 16;

}  // namespace

/// Followed by an offset a piece, and then by the pieces.
struct alignas(kAlignment) Board::Notice {
  Call call;
  uint32_t bytes;
  /// Zero if the data was too large to come along.
  uint32_t pieces;

  uint32_t* offsets() { return reinterpret_cast<uint32_t*>(this + 1); }
  std::byte* start() { return reinterpret_cast<std::byte*>(this); }
};

Board::Board(shm::Host& host, shm::Heap& heap, shm::Collectives& local, Network& network,
             const Topology& topology)
    : host_(host),
      local_(local),
      network_(network),
      topology_(topology),
      my_host_(topology.host_of[host.rank()]),
      // A leader sends its block to every host. That is worth one saved step while it sends a few chunks in
      // all.
      data_limit_(4 * host.chunk_bytes() / topology.most_seats() / (topology.host_count() - 1)),
      notice_bytes_(
          round_up(sizeof(Notice) + topology.size() * (4 + kAlignment) + kAlignment + data_limit_, 64)),
      block_bytes_(topology.most_seats() * notice_bytes_),
      memory_(heap.allocate_lasting(notice_bytes_ + 2 * topology.host_count() * block_bytes_)),
      calls_(topology.size()),
      pieces_(topology.size()),
      scratch_(data_limit_) {
  for (int seat = 0; seat < host.seats(); ++seat) seats_.push_back(heap.counterpart(memory_.get(), seat));
  if (host.seat() == 0) expect(turn_ ^ 1);
}

std::byte* Board::block(int turn, int host) const {
  return seats_[0].get() + notice_bytes_ + (turn * topology_.host_count() + host) * block_bytes_;
}

/// Receives are started one call ahead, so that a sender never has to wait for word that they are ready.
void Board::expect(int turn) {
  for (int host = 0; host < topology_.host_count(); ++host) {
    if (host != my_host_)
      network_.receive(expected_[turn], topology_.leader(host), kCalls, {block(turn, host), block_bytes_});
  }
}

void Board::write_notice(const Call& call, Buffers outgoing) {
  // A rank's piece for itself need not travel.
  const Buffer none;
  const auto travelling = [&](size_t i) -> const Buffer& {
    return outgoing.size() > 1 && std::cmp_equal(i, host_.rank()) ? none : outgoing[i];
  };
  size_t total = 0, longest = 0;
  for (size_t i = 0; i < outgoing.size(); ++i) {
    total += travelling(i).size();
    longest = std::max(longest, outgoing[i].size());
  }
  Notice& notice = *reinterpret_cast<Notice*>(memory_.get());
  notice.call = call;
  notice.pieces = std::max(total, longest) <= data_limit_ ? outgoing.size() : 0;
  notice.bytes = round_up(sizeof notice + notice.pieces * sizeof(uint32_t), kAlignment);
  for (size_t i = 0; i < notice.pieces; ++i) {
    notice.offsets()[i] = notice.bytes;
    travelling(i).read(notice.start() + notice.bytes);
    notice.bytes += round_up(travelling(i).size(), kAlignment);
  }
}

void Board::trade_notices() {
  std::byte* mine = block(turn_, my_host_);
  size_t bytes = 0;
  for (const shm::Mapping& seat : seats_) {
    const size_t length = reinterpret_cast<Notice*>(seat.get())->bytes;
    std::memcpy(mine + bytes, seat.get(), length);
    bytes += length;
  }
  Network::Batch batch = std::exchange(expected_[turn_], {});
  for (int host = 0; host < topology_.host_count(); ++host) {
    if (host != my_host_) network_.send(batch, topology_.leader(host), kCalls, {mine, bytes});
  }
  // Every seat has come to this call, so none still reads the other turn's blocks.
  expect(turn_ ^ 1);
  network_.finish(batch);
}

bool Board::post(const Call& call, Buffers outgoing) {
  turn_ ^= 1;
  write_notice(call, outgoing);
  local_.barrier({});
  if (host_.seat() == 0) trade_notices();
  local_.barrier({});

  bool has_all_data = true;
  for (int host = 0; host < topology_.host_count(); ++host) {
    std::byte* next = block(turn_, host);
    for (const int rank : topology_.hosts[host]) {
      Notice& notice = *reinterpret_cast<Notice*>(next);
      calls_[rank] = notice.call;
      has_all_data &= notice.pieces > 0;
      if (has_all_data) pieces_[rank] = next + notice.offsets()[notice.pieces == 1 ? 0 : host_.rank()];
      next += notice.bytes;
    }
  }
  host_.verify(calls_);
  if (has_all_data && outgoing.size() > 1)
    pieces_[host_.rank()] = outgoing[host_.rank()].packed(scratch_.data());
  return has_all_data;
}

}  // namespace lockstep::comm
