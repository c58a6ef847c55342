#include "replay/program.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <fmt/format.h>

#include <chrono>
#include <numeric>

#include "compute/lookahead.h"
#include "lockstep/error.h"
#include "replay/lower/lower.h"
#include "replay/passes/passes.h"
#include "replay/seal.h"
#include "support/arithmetic.h"

namespace lockstep::replay {
namespace {

using Role = Buffer::Role;

c10::Storage borrowed(std::byte* address, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(address, at::kCPU)};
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

std::byte* Arena::reserve(size_t bytes) {
  if (bytes > bytes_) {
    release();
    memory_ = c10::GetCPUAllocator()->allocate(bytes);
    bytes_ = bytes;
  }
  return static_cast<std::byte*>(memory_.get());
}

Program::Program(const Tape& tape) {
  Graph graph = lower(tape);
  optimize(graph);
  schedule_ = schedule(std::move(graph));
  addresses_.resize(schedule_.graph.buffers.size());
  adopted_.resize(addresses_.size());
  if (c10::utils::has_env("LOCKSTEP_REPLAY_PROFILE")) seconds_.resize(schedule_.graph.nodes.size());
}

Program::~Program() {
  if (seconds_.empty() || runs_ < 2) return;
  const double to_ms = 1e3 / static_cast<double>(runs_ - 1);
  std::string report =
      fmt::format("A program of {} nodes and {:.1f} MiB took {:.3f} ms a run\n", seconds_.size(),
                  schedule_.arena_bytes / 0x1p20, std::reduce(seconds_.begin(), seconds_.end()) * to_ms);
  for (const Stage& stage : schedule_.stages) {
    for (size_t i = stage.begin; i < stage.end; ++i) {
      const std::string slices = i > stage.begin ? "+" : fmt::format("{}/{}", stage.step, stage.parts);
      report +=
          fmt::format("{:9.4f} {:>8} {}\n", seconds_[i] * to_ms, slices, schedule_.graph.nodes[i].label);
    }
  }
  std::fputs(report.c_str(), stderr);
}

// The first run takes page faults, and is left out.
template <class Work>
void Program::timed(size_t node, const Work& work) {
  if (seconds_.empty() || runs_ == 0) return work();
  const auto start = std::chrono::steady_clock::now();
  work();
  seconds_[node] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Program::run(std::span<const Port> ports, Arena& arena) {
  const Directly directly;
  const auto drop = c10::make_scope_exit([&] {
    for (const int buffer : schedule_.outputs) adopted_[buffer] = {};
  });
  std::byte* const base = arena.reserve(schedule_.arena_bytes);
  const std::vector<Block>& blocks = schedule_.graph.buffers;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (blocks[i].role == Role::External) {
      const Port& port = ports[blocks[i].port];
      addresses_[i] = static_cast<std::byte*>(memory_of(port.storage).get()) + port.byte_offset;
    } else if (blocks[i].role == Role::Output && !blocks[i].adopted) {
      adopted_[i] = {c10::Storage::use_byte_size_t(), blocks[i].bytes(), c10::GetCPUAllocator()};
      addresses_[i] = static_cast<std::byte*>(adopted_[i].mutable_data());
    } else {
      addresses_[i] = base + schedule_.offsets[i];
    }
  }
  for (const Stage& stage : schedule_.stages) {
    if (const Node& node = schedule_.graph.nodes[stage.begin]; node.foreign) {
      timed(stage.begin, [&] { run_foreign(node); });
    } else {
      run_kernels(stage);
    }
    for (const int buffer : stage.released) adopted_[buffer] = {};
  }
  for (const int buffer : schedule_.outputs) {
    const c10::Storage& storage = ports[blocks[buffer].port].storage;
    unseal(storage);
    storage.set_data_ptr_noswap(std::move(memory_of(adopted_[buffer])));
  }
  ++runs_;
}

void Program::run_kernels(const Stage& stage) {
  const auto each = [&](int64_t part, const auto& call) {
    for (size_t i = stage.begin; i < stage.end; ++i) {
      const Node& node = schedule_.graph.nodes[i];
      const int64_t units = node.units / stage.parts;
      operands_.clear();
      for (const Operand& operand : node.operands) {
        const Block& block = schedule_.graph.buffers[operand.buffer];
        const int64_t element = operand.offset + (block.one_slice ? 0 : part * units * operand.unit_stride);
        operands_.push_back(addresses_[operand.buffer] + element * size_of(block.dtype));
      }
      timed(i, [&] { call(*node.kernel, node.scratch < 0 ? nullptr : addresses_[node.scratch], units); });
    }
  };
  using compute::Kernel;
  each(0, [&](const Kernel& kernel, std::byte* scratch, int64_t) { kernel.prepare(operands_, scratch); });
  compute::Lookahead lookahead(divide_up(stage.parts, stage.step), schedule_.graph.threads);
  for (int64_t part = 0; part < stage.parts; part += stage.step) {
    lookahead.start_slice();
    const int64_t next = part + stage.step, count = std::min(stage.step, stage.parts - next);
    for (size_t i = stage.begin; i < stage.end && count > 0; ++i) {
      const Node& node = schedule_.graph.nodes[i];
      for (const Operand& operand : node.operands) {
        const Block& block = schedule_.graph.buffers[operand.buffer];
        if (block.one_slice || operand.unit_stride * node.units != block.size ||
            operand.extent > operand.unit_stride)
          continue;
        const int64_t bytes = block.bytes() / stage.parts;
        lookahead.add(addresses_[operand.buffer] + next * bytes, count * bytes);
      }
    }
    each(part, [&](const Kernel& kernel, std::byte* scratch, int64_t units) {
      kernel.run(operands_, scratch, part * units, std::min(stage.step, stage.parts - part) * units);
    });
  }
  each(0, [&](const Kernel& kernel, std::byte* scratch, int64_t) { kernel.finish(operands_, scratch); });
}

void Program::run_foreign(const Node& node) {
  const Signature& signature = *node.foreign;
  c10::SmallVector<at::Tensor, 8> inputs;
  auto operand = node.operands.begin();
  for (const at::Tensor& form : signature.inputs) {
    std::byte* first = addresses_[operand->buffer] + operand->offset * form.element_size();
    inputs.push_back(tensor_on(borrowed(first, extent_of(form) * form.element_size()), form, 0));
    ++operand;
  }
  Stack stack;
  push_with(stack, signature.arguments, inputs.data());
  const at::AutoGradMode as_recorded(signature.grad_mode);
  signature.op.callBoxed(stack);

  c10::SmallVector<at::Tensor, 8> results;
  for (const c10::IValue& value : stack)
    for_each_operand(value, [&](const at::Tensor& result) { results.push_back(result); });
  results.resize(signature.outputs.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (signature.aliases[i] >= 0) continue;
    const int buffer = operand++->buffer;
    adopted_[buffer] = storage_of(results[i], signature.outputs[i], signature);
    addresses_[buffer] = static_cast<std::byte*>(adopted_[buffer].mutable_data());
  }
}

}  // namespace lockstep::replay
