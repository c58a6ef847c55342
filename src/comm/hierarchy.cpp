#include "comm/hierarchy.h"

#include <algorithm>

namespace lockstep::comm {
namespace {

using kernels::DType;
using shm::kEveryone;

constexpr size_t kLine = 64;
/// One chunk in each stage, and one that the leader may fill while other ranks still read the last stage's.
constexpr size_t kChunks = 4;
/// In place of a host: each host wants only the slice that it owns.
constexpr int kOwners = -2;

size_t longest(Buffers buffers) { return std::ranges::max(buffers, {}, &Buffer::size).size(); }

}  // namespace

struct Hierarchy::Plan {
  std::optional<Reduction> reduction;
  /// Set when half values travel as float32, so that a host's partial sum is not rounded.
  std::optional<DType> half;
  /// For a broadcast, the host that has the data.
  std::optional<int> source;
  int wanted_by = kEveryone;

  size_t scale() const { return half ? 2 : 1; }
};

struct Hierarchy::Chunk {
  struct Part {
    Buffer buffer;
    size_t position;
  };

  /// What this rank puts into the chunk, and takes from it.
  std::vector<Part> inputs;
  std::vector<Part> outputs;
  /// Host h owns the bytes from bounds[h] to bounds[h + 1].
  std::vector<size_t> bounds;
  /// The chunk in this rank's memory and in its leader's. Both are the user's tensor if nothing need be
  /// copied.
  std::byte* own;
  std::byte* leaders;
  std::vector<std::byte>* inbox;
  Network::Batch transfers;

  /// Each of two hosts may own the whole chunk. That sends as many bytes, and leaves nothing to gather.
  bool is_mirrored = false;

  Buffer slice(int host) const {
    if (is_mirrored) return {leaders, bounds.back()};
    return {leaders + bounds[host], bounds[host + 1] - bounds[host]};
  }
};

Hierarchy::Hierarchy(shm::Host& host, shm::Heap& heap, shm::Collectives& local, Network& network,
                     const Topology& topology)
    : host_(host),
      local_(local),
      network_(network),
      topology_(topology),
      my_host_(topology.host_of[host.rank()]),
      is_leader_(host.seat() == 0),
      chunk_bytes_(
          std::max(network.piece_bytes() * std::min(topology.host_count(), 8), 2 * kLine * topology.size())),
      board_(host, heap, local, network, topology),
      own_(heap.allocate_lasting(kChunks * chunk_bytes_)),
      leaders_(heap.counterpart(own_.get(), 0)),
      scratch_(host.chunk_bytes()) {}

Hierarchy::Plan Hierarchy::plan_for(Reduction reduction, int wanted_by) const {
  Plan plan{.reduction = reduction, .wanted_by = wanted_by};
  const DType real = reduction.dtype == DType::Complex32 ? DType::Float16 : reduction.dtype;
  const bool rounds =
      reduction.op <= ReduceOp::Product && (real == DType::Float16 || real == DType::BFloat16);
  if (rounds && topology_.most_seats() > 1) {
    plan.half = real;
    plan.reduction->dtype = DType::Float32;
  }
  return plan;
}

/// Makes `piece` the whole chunk, in equal slices for the hosts other than `without_host`.
void Hierarchy::cut_whole(const Plan& plan, Chunk& chunk, const Buffer& piece, int without_host) const {
  const size_t bytes = piece.size() * plan.scale();
  const size_t slice = round_up(divide_up(bytes, topology_.host_count() - (without_host >= 0)), kLine);
  for (int host = 0; host < topology_.host_count(); ++host) {
    chunk.bounds.push_back(std::min(bytes, chunk.bounds.back() + (host == without_host ? 0 : slice)));
  }
  const bool is_safe_in_place =
      plan.wanted_by == kEveryone || plan.wanted_by == my_host_ || without_host == my_host_;
  if (host_.seats() == 1 && piece.is_contiguous() && !plan.half && is_safe_in_place)
    chunk.own = chunk.leaders = piece.data();
}

/// Lays a lane of each rank's part into the chunk, host by host, and calls `place(rank, part)` for each.
template <class Place>
void Hierarchy::cut_by_rank(const Plan& plan, Chunk& chunk, Buffers parts, size_t offset, size_t lane,
                            Place place) const {
  size_t position = 0;
  for (const auto& ranks : topology_.hosts) {
    for (const int rank : ranks) {
      const Buffer piece = parts[rank].slice(offset, lane);
      place(rank, Chunk::Part{piece, position});
      position += piece.size() * plan.scale();
    }
    chunk.bounds.push_back(position);
  }
}

template <class Describe>
void Hierarchy::run(const Plan& plan, size_t count, Describe describe) {
  Chunk chunks[kChunks];
  for (size_t k = 0; k < count + 2; ++k) {
    if (k < count) {
      const size_t place = k % kChunks * chunk_bytes_;
      Chunk& chunk = chunks[k % kChunks];
      chunk = {.bounds = {0},
               .own = own_.get() + place,
               .leaders = leaders_.get() + place,
               .inbox = &inbox_[k % 2]};
      describe(k, chunk);
      scatter_stage(plan, chunk);
    }
    if (k >= 1 && k <= count && is_leader_) gather_stage(plan, chunks[(k - 1) % kChunks]);
    if (k >= 2) copy_stage(plan, chunks[(k - 2) % kChunks]);
  }
}

void Hierarchy::scatter_stage(const Plan& plan, Chunk& chunk) {
  for (const auto& [buffer, position] : chunk.inputs) {
    std::byte* to = (plan.reduction ? chunk.own : chunk.leaders) + position;
    for (size_t done = 0; plan.half && done < buffer.size(); done += scratch_.size()) {
      const Buffer piece = buffer.slice(done, scratch_.size());
      widen(*plan.half, piece.packed(scratch_.data()), reinterpret_cast<float*>(to + 2 * done),
            piece.size() / 2);
    }
    if (!plan.half && (!buffer.is_contiguous() || buffer.data() != to)) buffer.read(to);
  }
  if (plan.reduction) {
    const ReduceOp op = plan.reduction->op == ReduceOp::Avg ? ReduceOp::Sum : plan.reduction->op;
    local_.reduce({}, {plan.reduction->dtype, op}, {chunk.own, chunk.bounds.back()}, 0);
  } else {
    local_.barrier({});
  }
  if (!is_leader_) return;

  const Buffer mine = chunk.slice(my_host_);
  if (plan.reduction)
    chunk.inbox->resize(std::max(chunk.inbox->size(), mine.size() * topology_.host_count()));
  for (int host = 0; host < topology_.host_count(); ++host) {
    if (host == my_host_) continue;
    const int leader = topology_.leader(host);
    if (plan.reduction) {
      network_.receive(chunk.transfers, leader, kScatter,
                       {chunk.inbox->data() + host * mine.size(), mine.size()});
    }
    if (plan.source == host) network_.receive(chunk.transfers, leader, kScatter, mine);
    if (plan.reduction || plan.source == my_host_)
      network_.send(chunk.transfers, leader, kScatter, chunk.slice(host));
  }
}

void Hierarchy::gather_stage(const Plan& plan, Chunk& chunk) {
  network_.finish(chunk.transfers);
  const auto wants = [&](int host) {
    return !chunk.is_mirrored && host != plan.source &&
           (plan.wanted_by == kEveryone || plan.wanted_by == host);
  };
  for (int host = 0; host < topology_.host_count() && wants(my_host_); ++host) {
    if (host != my_host_)
      network_.receive(chunk.transfers, topology_.leader(host), kGather, chunk.slice(host));
  }
  const Buffer mine = chunk.slice(my_host_);
  if (plan.reduction) {
    std::vector<const std::byte*> sources(topology_.host_count());
    for (size_t host = 0; host < sources.size(); ++host)
      sources[host] = chunk.inbox->data() + host * mine.size();
    sources[my_host_] = mine.data();
    shm::reduce_into(mine, *plan.reduction, sources, nullptr);
  }
  for (int host = 0; host < topology_.host_count(); ++host) {
    if (host != my_host_ && wants(host))
      network_.send(chunk.transfers, topology_.leader(host), kGather, mine);
  }
}

void Hierarchy::copy_stage(const Plan& plan, Chunk& chunk) {
  network_.finish(chunk.transfers);
  local_.barrier({});
  for (const auto& [buffer, position] : chunk.outputs) {
    const std::byte* from = chunk.leaders + position;
    for (size_t done = 0; plan.half && done < buffer.size(); done += scratch_.size()) {
      const Buffer piece = buffer.slice(done, scratch_.size());
      narrow(*plan.half, reinterpret_cast<const float*>(from + 2 * done), scratch_.data(), piece.size() / 2);
      piece.write(scratch_.data());
    }
    if (!plan.half) buffer.write(from);
  }
}

void Hierarchy::barrier(const Call& call) { board_.post(call, {}); }

void Hierarchy::broadcast(const Call& call, const Buffer& data, int root) {
  const bool is_root = host_.rank() == root;
  const Buffer outgoing = is_root ? data : Buffer();
  if (board_.post(call, {&outgoing, 1})) {
    if (!is_root) data.write(board_.pieces()[root]);
    return;
  }
  const Plan plan{.source = topology_.host_of[root]};
  run(plan, divide_up(data.size(), chunk_bytes_), [&](size_t k, Chunk& chunk) {
    const Buffer piece = data.slice(k * chunk_bytes_, chunk_bytes_);
    cut_whole(plan, chunk, piece, *plan.source);
    (is_root ? chunk.inputs : chunk.outputs).push_back({piece, 0});
  });
}

void Hierarchy::reduce(const Call& call, Reduction reduction, const Buffer& data, int root) {
  const bool wants = root == kEveryone || root == host_.rank();
  if (board_.post(call, {&data, 1})) {
    if (wants) shm::reduce_into(data, reduction, board_.pieces(), board_.scratch());
    return;
  }
  const Plan plan = plan_for(reduction, root == kEveryone ? kEveryone : topology_.host_of[root]);
  const size_t step = chunk_bytes_ / plan.scale();
  run(plan, divide_up(data.size(), step), [&](size_t k, Chunk& chunk) {
    const Buffer piece = data.slice(k * step, step);
    const bool is_pair = topology_.host_count() == 2;
    cut_whole(plan, chunk, piece, is_pair && root != kEveryone ? 1 - plan.wanted_by : -1);
    chunk.is_mirrored = is_pair && root == kEveryone;
    chunk.inputs.push_back({piece, 0});
    if (wants) chunk.outputs.push_back({piece, 0});
  });
}

void Hierarchy::reduce_scatter(const Call& call, Reduction reduction, const Buffer& output, Buffers inputs) {
  if (board_.post(call, inputs))
    return shm::reduce_into(output, reduction, board_.pieces(), board_.scratch());
  const Plan plan = plan_for(reduction, kOwners);
  const size_t lane = chunk_bytes_ / plan.scale() / topology_.size() / kLine * kLine;
  run(plan, divide_up(longest(inputs), lane), [&](size_t k, Chunk& chunk) {
    cut_by_rank(plan, chunk, inputs, k * lane, lane, [&](int rank, const Chunk::Part& part) {
      chunk.inputs.push_back(part);
      if (rank == host_.rank()) chunk.outputs.push_back({output.slice(k * lane, lane), part.position});
    });
  });
}

void Hierarchy::all_gather(const Call& call, Buffers outputs, const Buffer& input) {
  if (topology_.most_seats() == 1) return all_to_all(call, outputs, {&input, 1});
  if (board_.post(call, {&input, 1})) {
    for (int rank = 0; rank < topology_.size(); ++rank) outputs[rank].write(board_.pieces()[rank]);
    return;
  }
  const Plan plan;
  const size_t lane = chunk_bytes_ / topology_.size() / kLine * kLine;
  run(plan, divide_up(longest(outputs), lane), [&](size_t k, Chunk& chunk) {
    cut_by_rank(plan, chunk, outputs, k * lane, lane, [&](int rank, const Chunk::Part& part) {
      chunk.outputs.push_back(part);
      if (rank == host_.rank()) chunk.inputs.push_back({input.slice(k * lane, lane), part.position});
    });
  });
}

void Hierarchy::all_to_all(const Call& call, Buffers outputs, Buffers inputs) {
  if (board_.post(call, inputs)) {
    for (int rank = 0; rank < topology_.size(); ++rank) outputs[rank].write(board_.pieces()[rank]);
    return;
  }
  std::vector<Buffer> local_outputs, local_inputs;
  std::vector<Network::Parcel> sends, receives;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    const Buffer& input = inputs[inputs.size() == 1 ? 0 : rank];
    if (host_.seat_of(rank) >= 0) {
      local_outputs.push_back(outputs[rank]);
      local_inputs.push_back(input);
    } else {
      receives.push_back({rank, outputs[rank]});
      sends.push_back({rank, input});
    }
  }
  local_.all_to_all({}, local_outputs, local_inputs);
  network_.exchange(sends, receives, kDirect);
}

}  // namespace lockstep::comm
