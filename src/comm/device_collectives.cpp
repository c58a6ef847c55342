#include "comm/device_collectives.h"

#include <fmt/format.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "device/streams.h"
#include "kernels/torch_dtype.h"
#include "lockstep/error.h"

namespace lockstep::comm {

using kernels::DType;

bool can_reduce_on_device(DType dtype, ReduceOp op) {
  // NCCL's minimum and maximum would drop a NaN.
  if (dtype >= DType::Float16 && dtype <= DType::Float64) return op <= ReduceOp::Product;
  const bool is_known =
      dtype == DType::UInt8 || dtype == DType::Int8 || dtype == DType::Int32 || dtype == DType::Int64;
  return is_known && op <= ReduceOp::Max && op != ReduceOp::Avg;
}

DeviceCollectives::~DeviceCollectives() {
  watcher_ = {};
  if (link_) link_->abort();  // an orderly end would wait for the peers
}

at::Tensor DeviceCollectives::tensor_of(const Buffer& buffer, DType dtype) const {
  const auto options = at::dtype(kernels::scalar_type_of(dtype)).device(device_);
  const std::array size = {static_cast<int64_t>(buffer.size() / size_of(dtype))};
  if (buffer.empty()) return at::empty(size, options);
  return at::for_blob(buffer.data(), size).options(options).target_device(device_).make_tensor();
}

at::Tensor DeviceCollectives::whole_of(Buffers parts, DType dtype) const {
  const Buffer whole(parts[0].data(), parts[0].size() * parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].size() != parts[0].size() || parts[i].data() != whole.data() + i * parts[0].size())
      return {};
  }
  return tensor_of(whole, dtype);
}

void DeviceCollectives::copy(const Buffer& to, const Buffer& from) const {
  if (to.data() != from.data()) tensor_of(to).copy_(tensor_of(from));
}

void DeviceCollectives::barrier(const Call& call) { engine_.on_host().barrier(call); }

void DeviceCollectives::broadcast(const Call& call, const Buffer& data, int root) {
  barrier(call);
  launch(call, [&](device::Link& link) { link.broadcast(tensor_of(data), root); });
}

void DeviceCollectives::reduce(const Call& call, Reduction reduction, const Buffer& data, int root) {
  barrier(call);
  launch(call,
         [&](device::Link& link) { link.reduce(tensor_of(data, reduction.dtype), reduction.op, root); });
}

// Every rank must take the same way, so each depends on the sizes alone, which the barrier has compared.
void DeviceCollectives::reduce_scatter(const Call& call, Reduction reduction, const Buffer& output,
                                       Buffers inputs) {
  barrier(call);
  if (engine_.size() == 1) return copy(output, inputs[0]);
  launch(call, [&](device::Link& link) {
    const at::Tensor part = tensor_of(output, reduction.dtype);
    at::Tensor whole = whole_of(inputs, reduction.dtype);
    if (!whole.defined()) {
      std::vector<at::Tensor> parts;
      parts.reserve(inputs.size());
      for (const Buffer& input : inputs) parts.push_back(tensor_of(input, reduction.dtype));
      whole = at::cat(parts);
    }
    if (std::ranges::all_of(inputs, [&](const Buffer& input) { return input.size() == output.size(); }))
      return link.reduce_scatter(part, whole, reduction.op);
    link.reduce(whole, reduction.op, shm::kEveryone);
    size_t before = 0;
    for (const Buffer& input : inputs.first(engine_.rank())) before += input.size();
    part.copy_(whole.narrow(0, static_cast<int64_t>(before) / part.element_size(), part.numel()));
  });
}

void DeviceCollectives::all_gather(const Call& call, Buffers outputs, const Buffer& input) {
  if (engine_.size() == 1 ||
      std::ranges::any_of(outputs, [&](const Buffer& part) { return part.size() != outputs[0].size(); }))
    return all_to_all(call, outputs, std::vector(outputs.size(), input));
  barrier(call);
  launch(call, [&](device::Link& link) {
    if (const at::Tensor whole = whole_of(outputs, DType::UInt8); whole.defined())
      return link.all_gather(whole, tensor_of(input));
    const at::Tensor part = tensor_of(input), rows = part.new_empty({engine_.size(), part.numel()});
    link.all_gather(rows.flatten(), part);
    for (int rank = 0; rank < engine_.size(); ++rank) tensor_of(outputs[rank]).copy_(rows[rank]);
  });
}

void DeviceCollectives::all_to_all(const Call& call, Buffers outputs, Buffers inputs) {
  barrier(call);
  copy(outputs[engine_.rank()], inputs[engine_.rank()]);
  launch(call, [&](device::Link& link) {
    std::vector<at::Tensor> to, from;
    for (int rank = 0; rank < engine_.size(); ++rank) {
      to.push_back(tensor_of(rank == engine_.rank() ? Buffer() : outputs[rank]));
      from.push_back(tensor_of(rank == engine_.rank() ? Buffer() : inputs[rank]));
    }
    link.all_to_all(std::move(to), std::move(from));
  });
}

void DeviceCollectives::launch(const Call& call, const std::function<void(device::Link&)>& work) {
  if (engine_.size() == 1) return;
  const c10::DeviceGuard on_device(device_);
  shm::Host& host = engine_.host();
  try {
    if (!link_) {
      link_ =
          device::accelerator_for(device_).connect({fresh_store(engine_, "device"), engine_.rank(),
                                                    engine_.size(), engine_.topology().host_count() == 1});
      watcher_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
    }
    work(*link_);
  } catch (const c10::Error& error) {
    // The peers have launched their parts, or are about to.
    host.fail(fmt::format("{} failed on rank {}: {}", host.wording().call(call),
                          host.wording().name(engine_.rank()), error.what_without_backtrace()));
  }
  const std::scoped_lock lock(mutex_);
  launches_.push_back({device::event_on(device::current_stream(device_)), call});
  changed_.notify_one();
}

void DeviceCollectives::watch(const std::stop_token& stop) {
  try {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !launches_.empty(); })) {
      const std::deque<Launch> taken = std::exchange(launches_, {});
      lock.unlock();
      for (const Launch& launch : taken) await(launch);
      lock.lock();
    }
  } catch (const std::exception& error) {
    // This rank may be waiting for its GPU, and gets the error only at its next call.
    fmt::print(stderr, "lockstep: {}\n", engine_.host().abort(error.what()));
    link_->abort();
  }
}

void DeviceCollectives::await(const Launch& launch) {
  shm::Host& host = engine_.host();
  for (shm::Host::Vigil vigil = host.vigil(&launch.call); !launch.done.query();) {
    std::this_thread::sleep_for(shm::kTick);
    if (launch.done.query()) return;
    // A rank that has left in order has done its part first.
    for (int rank = 0; rank < engine_.size(); ++rank) {
      const shm::Status::State state = engine_.state_of(rank);
      if (state == shm::Status::State::Dead) host.fail(host.wording().departure(launch.call, rank, state));
    }
    host.tick(vigil);
  }
}

}  // namespace lockstep::comm
