// A group's collectives: from tensors to the engine's bytes.

#include "lockstep/group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include "comm/device_collectives.h"
#include "comm/tensors.h"
#include "kernels/torch_dtype.h"

namespace lockstep {
namespace {

using comm::Arguments;
using comm::BufferList;
using comm::Engine;
using comm::Use;
using kernels::Buffer;
using shm::Buffers;
using shm::Operation;

/// A collective call with its arguments.
struct Collective : Engine::Round {
  /// The call stays on a GPU if `first` is on one, and if it can do the reduction.
  Collective(Engine& engine, Operation operation, const at::Tensor& first, std::optional<ReduceOp> op = {})
      : Round(engine, operation), engine(engine), arguments(call, engine.size()) {
    if (!first.defined() || first.is_cpu()) return;
    const auto dtype = kernels::dtype_of(first.scalar_type());
    if (op && !(dtype && comm::can_reduce_on_device(*dtype, *op))) return;
    device::accelerator_for(first.device());
    if (!engine.on_device)
      engine.on_device = std::make_unique<comm::DeviceCollectives>(engine, first.device());
    arguments.place = static_cast<comm::DeviceCollectives&>(*engine.on_device).device();
    call.on_device = true;
  }
  Collective(const Collective&) = delete;
  ~Collective() noexcept(false) {
    if (const auto deliver = arguments.take_deliveries(); deliver && !std::uncaught_exceptions()) deliver();
  }

  /// For a call on one tensor, whose size is the same everywhere.
  Buffer only(const at::Tensor& tensor, Use use) {
    Buffer buffer = arguments.one(tensor, use);
    call.count = tensor.numel();
    return buffer;
  }

  /// Runs a call whose sizes may differ from pair to pair. Each side is one buffer for all ranks, or one a
  /// rank.
  template <class Run>
  void uneven(Buffers outputs, std::span<Buffer> inputs, Run run) {
    const int me = engine.rank();
    arguments.separate(inputs, outputs, me);
    const auto at = [](Buffers side, int rank) -> const Buffer& { return side[side.size() == 1 ? 0 : rank]; };
    for (int rank = 0; rank < engine.size(); ++rank) {
      call.detail += hash(me, rank, at(inputs, rank).size()) - hash(rank, me, at(outputs, rank).size());
    }
    try {
      run();
    } catch (const shm::SizesDiffer&) {
      std::vector<uint64_t> counts;
      for (const Buffers side : {Buffers(inputs), outputs}) {
        for (int rank = 0; rank < engine.size(); ++rank) counts.push_back(arguments.count(at(side, rank)));
      }
      explain_sizes(counts);
    }
  }

  Engine& engine;
  Arguments arguments;

 private:
  static uint32_t hash(uint64_t from, uint64_t to, uint64_t bytes) {
    uint64_t mixed = (bytes * 0x9e3779b97f4a7c15 + (from << 20 | to)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 29) * 0x94d049bb133111eb;
    return mixed >> 32;
  }

  /// `counts` holds what this rank sends to each rank, and then what it expects from each.
  [[noreturn]] void explain_sizes(std::vector<uint64_t>& counts) {
    const int size = engine.size();
    const size_t row = counts.size() * sizeof(uint64_t);
    std::vector<std::vector<uint64_t>> all(size, counts);
    BufferList rows;
    for (auto& theirs : all) rows.push_back({theirs.data(), row});
    engine.on_host().all_gather({}, rows, {counts.data(), row});

    const shm::Wording& wording = engine.host().wording();
    std::string pairs;
    for (int from = 0, shown = 0; from < size; ++from) {
      for (int to = 0; to < size && shown < 8; ++to) {
        if (all[from][to] == all[to][size + from]) continue;
        pairs += fmt::format("{}rank {} sends {} to rank {}, which expects {}", shown++ > 0 ? "; " : "",
                             wording.name(from), wording.tensor(call.dtype, all[from][to]), wording.name(to),
                             wording.tensor(call.dtype, all[to][size + from]));
      }
    }
    engine.host().fail(fmt::format("{} differs between ranks: {}", wording.title(call), pairs));
  }
};

BufferList parts(Arguments& arguments, const Group::Tensors& list, Use use) {
  return arguments.list(list, use);
}
BufferList parts(Arguments& arguments, const at::Tensor& whole, Use use) {
  return arguments.equal_parts(whole, use);
}

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): a copy would cost every call
const at::Tensor& first_of(const at::Tensor& whole) { return whole; }
at::Tensor first_of(const Group::Tensors& list) { return list.empty() ? at::Tensor() : list[0]; }

template <class Outputs>
void all_gather_on(Engine& engine, const Outputs& tensors, const at::Tensor& tensor) {
  Collective round(engine, Operation::AllGather, tensor);
  Buffer input = round.only(tensor, Use::Read);
  const BufferList outputs = parts(round.arguments, tensors, Use::Write);
  round.uneven(outputs, {&input, 1}, [&] { round->all_gather(round.call, outputs, input); });
}

template <class Inputs>
void reduce_scatter_on(Engine& engine, const at::Tensor& tensor, const Inputs& tensors, ReduceOp op) {
  Collective round(engine, Operation::ReduceScatter, tensor, op);
  const Buffer output = round.only(tensor, Use::Write);
  BufferList inputs = parts(round.arguments, tensors, Use::Read);
  const kernels::Reduction reduction = round.arguments.reduction(op);
  round.uneven({&output, 1}, inputs, [&] { round->reduce_scatter(round.call, reduction, output, inputs); });
}

void exchange(Collective& round, const BufferList& outputs, BufferList& inputs) {
  round.uneven(outputs, inputs, [&] { round->all_to_all(round.call, outputs, inputs); });
}

template <class Side>
void all_to_all_on(Engine& engine, const Side& output_tensors, const Side& input_tensors) {
  Collective round(engine, Operation::AllToAll, first_of(input_tensors));
  BufferList inputs = parts(round.arguments, input_tensors, Use::Read);
  for (const Buffer& input : inputs) round.call.count += round.arguments.count(input);
  exchange(round, parts(round.arguments, output_tensors, Use::Write), inputs);
}

}  // namespace

int Group::rank() const { return engine_->rank(); }
int Group::size() const { return engine_->size(); }
int Group::local_rank() const { return engine_->host().seat(); }
int Group::local_size() const { return engine_->host().seats(); }
int Group::host() const { return engine_->topology().host_of[rank()]; }
int Group::host_count() const { return engine_->topology().host_count(); }
void Group::set_timeout(std::chrono::milliseconds timeout) const { engine_->host().set_timeout(timeout); }
void Group::abort(const std::string& reason) const { engine_->host().abort(reason); }

void Group::barrier() const {
  const replay::Pause pause;  // peers may go on to read what this rank has written
  Engine::Round round(*engine_, Operation::Barrier);
  round->barrier(round.call);
}

void Group::broadcast(const Tensor& tensor, int root) const {
  Collective round(*engine_, Operation::Broadcast, tensor);
  round.call.root = round.arguments.rank(root, "root");
  const Buffer data = round.only(tensor, root == rank() ? Use::Read : Use::Write);
  round->broadcast(round.call, data, root);
}

void Group::all_reduce(const Tensor& tensor, ReduceOp op) const {
  Collective round(*engine_, Operation::AllReduce, tensor, op);
  const Buffer data = round.only(tensor, Use::Write);
  const kernels::Reduction reduction = round.arguments.reduction(op);
  round->reduce(round.call, reduction, data, shm::kEveryone);
}

void Group::reduce(const Tensor& tensor, int root, ReduceOp op) const {
  Collective round(*engine_, Operation::Reduce, tensor, op);
  round.call.root = round.arguments.rank(root, "root");
  const Buffer data = round.only(tensor, root == rank() ? Use::Write : Use::Read);
  const kernels::Reduction reduction = round.arguments.reduction(op);
  round->reduce(round.call, reduction, data, root);
}

void Group::all_gather(const Tensors& outputs, const Tensor& input) const {
  all_gather_on(*engine_, outputs, input);
}
void Group::all_gather(const Tensor& output, const Tensor& input) const {
  all_gather_on(*engine_, output, input);
}

void Group::reduce_scatter(const Tensor& output, const Tensors& inputs, ReduceOp op) const {
  reduce_scatter_on(*engine_, output, inputs, op);
}
void Group::reduce_scatter(const Tensor& output, const Tensor& input, ReduceOp op) const {
  reduce_scatter_on(*engine_, output, input, op);
}

void Group::all_to_all(const Tensors& outputs, const Tensors& inputs) const {
  all_to_all_on(*engine_, outputs, inputs);
}
void Group::all_to_all(const Tensor& output, const Tensor& input) const {
  all_to_all_on(*engine_, output, input);
}

void Group::gather(const Tensors& outputs, const Tensor& input, int root) const {
  Collective round(*engine_, Operation::Gather, input);
  round.call.root = round.arguments.rank(root, "root");
  BufferList inputs(size());
  inputs[root] = round.only(input, Use::Read);
  exchange(round, root == rank() ? round.arguments.list(outputs, Use::Write) : BufferList(size()), inputs);
}

void Group::scatter(const Tensor& output, const Tensors& inputs, int root) const {
  Collective round(*engine_, Operation::Scatter, output);
  round.call.root = round.arguments.rank(root, "root");
  BufferList outputs(size());
  outputs[root] = round.only(output, Use::Write);
  BufferList parts = root == rank() ? round.arguments.list(inputs, Use::Read) : BufferList(size());
  exchange(round, outputs, parts);
}

std::vector<std::string> Group::all_gather_strings(const std::string& bytes) const {
  const auto view = [](const std::string& text) {
    return at::from_blob(const_cast<char*>(text.data()), {std::ssize(text)}, at::kByte);
  };
  int64_t length = std::ssize(bytes);
  std::vector<int64_t> lengths(size());
  all_gather(at::from_blob(lengths.data(), {size()}, at::kLong), at::from_blob(&length, {1}, at::kLong));
  std::vector<std::string> all(size());
  Tensors outputs;
  for (int rank = 0; rank < size(); ++rank) outputs.push_back(view(all[rank].assign(lengths[rank], '\0')));
  all_gather(outputs, view(bytes));
  return all;
}

at::Tensor Group::shared_zeros(at::IntArrayRef sizes, const at::TensorOptions& options) const {
  const at::Tensor sample = at::empty({0}, options);
  Collective round(*engine_, Operation::SharedZeros, sample);
  round.arguments.one(sample, Use::Write);
  const size_t bytes = at::empty(sizes, options.device(at::kMeta)).nbytes();
  round.call.count = bytes / options.dtype().itemsize();
  round->barrier(round.call);
  if (!sample.is_cpu()) return at::zeros(sizes, options);
  const shm::Mapping memory = engine_->heap().allocate(bytes);
  // With a deleter of its own, replay does not take it for an array that its user may rewrite at any time.
  return at::for_blob(memory.get(), sizes)
      .context(new shm::Mapping(memory), [](void* held) { delete static_cast<shm::Mapping*>(held); })
      .options(options)
      .make_tensor();
}

Group::Tensors Group::peer_views(const Tensor& tensor) const {
  if (host_count() > 1 || !tensor.is_cpu()) return {};
  const size_t skipped = tensor.storage_offset() * tensor.itemsize();
  Tensors views;
  for (int seat = 0; seat < size(); ++seat) {
    const shm::Mapping memory = engine_->heap().counterpart(tensor.storage().data(), seat);
    if (!memory) return {};
    views.push_back(seat == rank() ? tensor.detach()
                                   : at::from_blob(
                                         memory.get() + skipped, tensor.sizes(), tensor.strides(),
                                         [memory](void*) {}, tensor.options()));
  }
  return views;
}

}  // namespace lockstep
