#pragma once

#include <chrono>
#include <cstddef>
#include <memory>

namespace lockstep::comm {

/// A send or receive of bytes that is under way. Dropping it gives it up: its memory is not touched again.
class Transfer {
 public:
  enum class Result { Done, Interrupted, Broken };

  virtual ~Transfer() = default;
  /// Blocks with no deadline. After Interrupted it may be called again.
  virtual Result wait() = 0;
  /// Makes the current wait return, or else the next. Any thread may call it.
  virtual void interrupt() = 0;
};
using TransferPtr = std::shared_ptr<Transfer>;

/// Connections between all ranks of a group. Transfers between two ranks with one tag pair up in order, and a
/// receive may be longer than its send.
class Wire {
 public:
  virtual ~Wire() = default;
  virtual TransferPtr send(int rank, int tag, const std::byte* data, size_t bytes) = 0;
  virtual TransferPtr receive(int rank, int tag, std::byte* data, size_t bytes) = 0;
};

}  // namespace lockstep::comm
