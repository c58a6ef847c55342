#pragma once

#include <atomic>
#include <cstring>

#include "kernels/buffer.h"
#include "shm/call.h"
#include "shm/doorbell.h"
#include "shm/segment.h"

namespace lockstep::shm {

/// What a message says of itself.
struct Envelope {
  int32_t tag;
  kernels::DType dtype;
  uint64_t count;
};

/// One end of a queue of frames from one rank to another. A frame's cell is one cache line, with room for a
/// tiny body; a larger body lies in a circle of bytes, at a place that both ends work out alike.
class Ring {
 public:
  enum class Kind : uint8_t {
    Whole,   ///< A small message.
    Offer,   ///< The envelope of a large one.
    Accept,  ///< The answer to an offer, once a receive matches it.
    Piece,   ///< The next bytes of the oldest accepted offer.
  };

  struct Frame {
    Envelope envelope;
    uint32_t offer;
    uint32_t bytes : 24;
    Kind kind : 8;
  };

  static size_t footprint(size_t capacity) { return round_up(sizeof(Shared) + capacity, kApart); }

  /// No body may be longer than half the `capacity`.
  Ring(std::byte* memory, size_t capacity)
      : shared_(reinterpret_cast<Shared*>(memory)), capacity_(capacity) {}

  /// Returns false if there is no room yet.
  bool push(Frame frame, const kernels::Buffer& body) {
    frame.bytes = body.size();
    const auto [start, end] = place(body.size());
    const auto has_room = [&, end = end] {
      return frames_ - read_frames_ < kCells && end - read_bytes_ <= capacity_;
    };
    if (!has_room()) {
      read_frames_ = shared_->read_frames.load(std::memory_order_acquire);
      read_bytes_ = shared_->read_bytes.load(std::memory_order_acquire);
      if (!has_room()) return false;
    }
    Cell& cell = shared_->cells[frames_ % kCells];
    body.read(body_of(cell, body.size(), start));
    cell.frame = frame;
    cell.stamp.store(++frames_, std::memory_order_release);
    bytes_ = end;
    return true;
  }

  /// If a frame has come, calls `take(frame, body)` and returns true.
  template <class Take>
  bool pop(Take take) {
    Cell& cell = shared_->cells[frames_ % kCells];
    if (cell.stamp.load(std::memory_order_acquire) != frames_ + 1) return false;
    const Frame frame = cell.frame;
    const auto [start, end] = place(frame.bytes);
    take(frame, body_of(cell, frame.bytes, start));
    shared_->read_bytes.store(bytes_ = end, std::memory_order_release);
    shared_->read_frames.store(++frames_, std::memory_order_release);
    return true;
  }

 private:
  static constexpr size_t kCells = 64;

  struct Cell {
    std::atomic<uint64_t> stamp;
    Frame frame;
    std::byte small[32];
  };
  static_assert(sizeof(Cell) == 64);

  struct Shared {
    Cell cells[kCells];
    alignas(kApart) std::atomic<uint64_t> read_frames;
    std::atomic<uint64_t> read_bytes;
  };

  /// The range that the next body takes, counted from the ring's first use. A body never wraps around.
  std::pair<uint64_t, uint64_t> place(size_t bytes) const {
    if (bytes <= sizeof(Cell::small)) return {bytes_, bytes_};
    const uint64_t start = bytes_ % capacity_ + bytes > capacity_ ? round_up(bytes_, capacity_) : bytes_;
    return {start, start + round_up(bytes, sizeof(Cell))};
  }

  std::byte* body_of(Cell& cell, size_t bytes, uint64_t start) const {
    return bytes <= sizeof cell.small ? cell.small
                                      : reinterpret_cast<std::byte*>(shared_ + 1) + start % capacity_;
  }

  Shared* shared_;
  size_t capacity_;
  /// What this end has written or read, and what the writer last saw of the reader's counts.
  uint64_t frames_ = 0;
  uint64_t bytes_ = 0;
  uint64_t read_frames_ = 0;
  uint64_t read_bytes_ = 0;
};

}  // namespace lockstep::shm
