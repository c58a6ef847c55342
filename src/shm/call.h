#pragma once

// What a rank asked for, and the sentences that describe it when something goes wrong.

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernels/dtype.h"
#include "lockstep/reduce_op.h"

namespace lockstep::shm {

/// `Step` is a part of a call that has been checked already.
enum class Operation : uint8_t {
  Step,
  Init,
  Split,
  SharedZeros,
  Barrier,
  Broadcast,
  AllReduce,
  Reduce,
  AllGather,
  Gather,
  Scatter,
  ReduceScatter,
  AllToAll,
  Send,
  Recv,
};

inline constexpr int kEveryone = -1;

struct Call {
  Operation operation = Operation::Step;
  ReduceOp op = ReduceOp::Sum;
  kernels::DType dtype = kernels::DType::UInt8;
  /// Whether the data stays on GPUs.
  bool on_device = false;
  /// Counts the group's collective calls. A call that a rank refused counts too, so that its next one cannot
  /// be paired with the others' last.
  uint32_t number = 0;
  /// The root, or the other end of a message.
  int32_t root = kEveryone;
  /// A message's tag. For a call whose sizes may differ between ranks: the hashes of the sizes that this rank
  /// sends, less the hashes of those it expects. These add up to zero over ranks that agree.
  uint32_t detail = 0;
  uint64_t count = 0;

  bool is_message() const { return operation >= Operation::Send; }
  bool has_uneven_sizes() const { return operation >= Operation::AllGather; }
  bool agrees_with(const Call& other) const {
    return operation == other.operation && op == other.op && dtype == other.dtype && number == other.number &&
           root == other.root && on_device == other.on_device && (has_uneven_sizes() || count == other.count);
  }
};

/// Thrown on every rank when their calls agree except in uneven sizes. The ranks are still in step, so the
/// catcher can collect the sizes and say which differ.
struct SizesDiffer {};

struct Status {
  enum class State : uint8_t { Running, Waiting, Left, Threw, Dead, Silent };

  State state = State::Silent;
  Call last;

  bool is_gone() const { return state == State::Left || state == State::Threw || state == State::Dead; }
};

/// Words for calls and ranks. It takes ranks in the group, and prints the numbers that the user knows them
/// by.
class Wording {
 public:
  explicit Wording(std::vector<int> names) : names_(std::move(names)) {}

  int size() const { return static_cast<int>(names_.size()); }
  int name(int rank) const { return names_[rank]; }
  /// "rank 2", or "ranks 0-2, 5".
  std::string ranks(std::span<const int> ranks) const;
  /// "float32[417]".
  static std::string tensor(kernels::DType dtype, uint64_t count);
  static std::string_view op(ReduceOp op);
  static std::string_view operation(Operation operation);
  /// "all_reduce #412".
  static std::string title(const Call& call);
  /// "all_reduce #412 (sum of float32[417])".
  std::string call(const Call& call) const;

  std::string mismatch(std::span<const Call> calls) const;
  std::string departure(const Call& call, int rank, Status::State state) const;
  std::string timeout(int waiter, const Call& call, std::span<const Status> statuses,
                      std::chrono::milliseconds limit) const;

 private:
  std::string arguments(const Call& call) const;
  /// "ranks 0-2 <phrase>; rank 3 <phrase>", given each rank's phrase.
  std::string grouped(const std::vector<std::string>& phrases) const;

  std::vector<int> names_;
};

}  // namespace lockstep::shm
