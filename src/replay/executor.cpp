#include "replay/executor.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <fmt/format.h>

#include <numeric>

#include "device/accelerator.h"
#include "lockstep/error.h"
#include "lockstep/memory.h"
#include "replay/lower/lower.h"
#include "replay/passes/passes.h"
#include "replay/slices.h"
#include "replay/storage.h"

namespace lockstep::replay {
namespace {

using Role = Buffer::Role;

constexpr size_t kLargeArena = 64 << 20;

c10::Storage new_storage(size_t bytes, at::Device device) {
  return at::empty({static_cast<int64_t>(bytes)}, at::dtype(at::kByte).device(device)).storage();
}

// ATen's result itself, unless its strides or its memory are not as they were when it ran on zeros.
c10::Storage storage_of(const at::Tensor& result, const at::Tensor& form, const Signature& signature) {
  if (!result.defined() || result.sizes() != form.sizes() || result.dtype() != form.dtype()) {
    throw InputError(fmt::format("the shape of the result of {} depends on its data: turn replay off",
                                 signature.op.schema().name()));
  }
  const c10::Storage& storage = result.storage();
  if (result.strides() == form.strides() && result.storage_offset() == 0 && storage.use_count() == 1 &&
      storage.allocator() != nullptr) {
    return storage;
  }
  return at::empty_strided(form.sizes(), form.strides(), result.options()).copy_(result).storage();
}

}  // namespace

std::byte* Arena::reserve(size_t bytes, at::Device device) {
  if (!memory_ || bytes > memory_.nbytes() || device != memory_.device()) {
    memory_ = {};
    memory_ = new_storage(bytes, device);
    // What the trials of the operations have used, a program does not use again.
    if (bytes >= kLargeArena) empty_cache();
  }
  return static_cast<std::byte*>(memory_.mutable_data());
}

Executor::Executor(const Tape& tape) : device_(tape.device) {
  Graph graph = lower(tape);
  optimize(graph);
  const c10::DeviceGuard on_device(device_);
  for (Node& node : graph.nodes) {
    if (!node.is_loop()) continue;
    node.kernels = graph.on_gpu ? Kernels{device::accelerator_for(device_).plan(node.loop)}
                                : graph.kernels_for(node.loop);
  }
  schedule_ = schedule(std::move(graph));
  addresses_.resize(schedule_.graph.buffers.size());
  adopted_.resize(addresses_.size());
  if (c10::utils::has_env("LOCKSTEP_REPLAY_PROFILE")) seconds_.resize(schedule_.graph.nodes.size());
}

Executor::~Executor() {
  if (seconds_.empty() || runs_ < 2) return;
  const double to_ms = 1e3 / static_cast<double>(runs_ - 1);
  std::string report =
      fmt::format("A program of {} nodes and {:.1f} MiB took {:.3f} ms a run\n", seconds_.size(),
                  schedule_.arena_bytes / 0x1p20, std::reduce(seconds_.begin(), seconds_.end()) * to_ms);
  for (const Stage& stage : schedule_.stages) {
    for (size_t i = stage.begin; i < stage.end; ++i) {
      const std::string slices =
          i > stage.begin ? "+" : fmt::format("{}x{}/{}", stage.threads, stage.step, stage.parts);
      report +=
          fmt::format("{:9.4f} {:>10} {}\n", seconds_[i] * to_ms, slices, schedule_.graph.nodes[i].label);
    }
  }
  std::fputs(report.c_str(), stderr);
}

void Executor::run(std::span<const Port> ports, Arena& arena, const Conductor& conductor) {
  const Directly directly;
  const auto drop = c10::make_scope_exit([&] {
    if (std::uncaught_exceptions() > 0) std::ranges::fill(adopted_, c10::Storage());
  });
  std::byte* const base = arena.reserve(schedule_.arena_bytes, device_);
  const std::vector<Block>& blocks = schedule_.graph.buffers;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (blocks[i].role == Role::External) {
      const Port& port = ports[blocks[i].port];
      addresses_[i] = static_cast<std::byte*>(memory_of(port.storage).get()) + port.byte_offset;
    } else if (blocks[i].role == Role::Output && !blocks[i].adopted) {
      adopted_[i] = new_storage(blocks[i].bytes(), device_);
      addresses_[i] = static_cast<std::byte*>(adopted_[i].mutable_data());
    } else {
      addresses_[i] = base + schedule_.offsets[i];
    }
  }
  for (const Stage& stage : schedule_.stages) {
    conductor ? conductor(stage, [&] { run_stage(stage); }) : run_stage(stage);
    for (const int buffer : stage.released) adopted_[buffer] = {};
  }
  for (const int buffer : schedule_.outputs)
    fill(ports[blocks[buffer].port].storage, std::exchange(adopted_[buffer], {}));
  ++runs_;
}

void Executor::run_stage(const Stage& stage) {
  const Node& node = schedule_.graph.nodes[stage.begin];
  // The first run takes page faults, and is left out.
  const std::span<double> seconds = runs_ > 0 ? seconds_ : std::span<double>();
  if (node.foreign) return timed(seconds, stage.begin, [&] { run_foreign(node); });
  run_slices(schedule_.graph, stage, addresses_, seconds);
}

void Executor::run_foreign(const Node& node) {
  const Signature& signature = *node.foreign;
  c10::SmallVector<at::Tensor, 8> inputs;
  auto operand = node.operands.begin();
  for (const at::Tensor& form : signature.inputs) {
    const at::Device device = adopted_[operand->buffer] ? adopted_[operand->buffer].device() : device_;
    std::byte* first = addresses_[operand->buffer] + operand->offset * form.element_size();
    inputs.push_back(tensor_on(borrowed(first, extent_of(form) * form.element_size(), device), form, 0));
    ++operand;
  }
  Stack stack;
  push_with(stack, signature.arguments, inputs.data());
  const at::AutoGradMode as_recorded(signature.grad_mode);
  signature.op.callBoxed(stack);

  c10::SmallVector<at::Tensor, 8> results;
  for (size_t i = 0; i < stack.size(); ++i) {
    // Some kernels give more than was asked of them.
    if (signature.results[i].isTensor() && !signature.results[i].toTensor().defined()) continue;
    for_each_operand(stack[i], [&](const at::Tensor& result) { results.push_back(result); });
  }
  results.resize(signature.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (signature.aliases[i] >= 0) continue;
    const int buffer = operand++->buffer;
    adopted_[buffer] = storage_of(results[i], signature.outputs[i], signature);
    addresses_[buffer] = static_cast<std::byte*>(adopted_[buffer].mutable_data());
  }
}

}  // namespace lockstep::replay
