#include "replay/gpu_runner.h"

#include <c10/util/ScopeExit.h>

#include "device/streams.h"
#include "replay/storage.h"

namespace lockstep::replay {
namespace {

using Role = Buffer::Role;

// The first run lets the libraries choose their kernels, and the second shows which tensors move.
constexpr int kRunsBeforeCapture = 2;

std::byte* address_of(const Port& port) {
  return static_cast<std::byte*>(memory_of(port.storage).get()) + port.byte_offset;
}

}  // namespace

GpuRunner::GpuRunner(std::shared_ptr<Executor> executor, at::Device device)
    : executor_(std::move(executor)), device_(device), accelerator_(device::accelerator_for(device)) {
  const Graph& graph = executor_->plan().graph;
  const std::vector<std::vector<int>> users = graph.users();
  for (int i = 0; i < std::ssize(graph.buffers); ++i) {
    if (graph.is_temporary(i)) continue;
    Border& border = borders_.emplace_back(Border{i, &graph.buffers[i]});
    for (const int user : users[i])
      border.last_write = graph.nodes[user].writes(i) ? user : border.last_write;
  }
}

void GpuRunner::run(std::span<const Port> ports, Workspace& workspace, bool is_whole_step) {
  const Directly directly;
  const c10::DeviceGuard on_device(device_);
  if (workspace.streams.empty() || workspace.streams[0].device() != device_) {
    workspace.streams = {device::spare_stream(device_, /*urgent=*/true), device::spare_stream(device_)};
    workspace.captures.clear();
  }
  if (is_whole_step) note_addresses(ports);
  if (is_whole_step && capture_) return launch(ports);

  const bool captures = is_whole_step && ++whole_runs_ > kRunsBeforeCapture;
  const c10::Stream caller = device::current_stream(device_), own = workspace.streams[0];
  {
    const c10::StreamGuard on_own(own);
    device::follow(own, caller);
    const auto rejoin = c10::make_scope_exit([&] { device::follow(caller, own); });
    if (!capture_) find_targets(is_whole_step ? ports : std::span<const Port>());
    captures ? capture(ports, workspace) : run_on_streams(ports, workspace.arena, workspace.streams[1]);
  }
  if (captures) launch(ports);
}

void GpuRunner::note_addresses(std::span<const Port> ports) {
  for (Border& border : borders_) {
    if (border.block->role != Role::External || border.has_moved) continue;
    const std::byte* before = std::exchange(border.address, address_of(ports[border.block->port]));
    border.has_moved = before != nullptr && before != border.address;
    if (border.has_moved) capture_.reset();
  }
}

void GpuRunner::find_targets(std::span<const Port> ports) {
  targets_.clear();
  for (const Border& border : borders_) {
    if (ports.empty() || border.block->role != Role::External || border.last_write < 0) continue;
    Target& target = targets_[ports[border.block->port].storage.unsafeGetStorageImpl()];
    target.last_write = std::max(target.last_write, border.has_moved ? INT_MAX : border.last_write);
    if (!target.written) target.written = accelerator_.milestone();
  }
  std::erase_if(targets_, [](const auto& item) { return item.second.last_write == INT_MAX; });
}

void GpuRunner::capture(std::span<const Port> ports, Workspace& workspace) {
  workspace.arena = {};
  std::vector<Port> fixed(ports.size());
  for (Border& border : borders_) {
    const Port& port = ports[border.block->port];
    if (border.block->role == Role::External && !border.has_moved) {
      fixed[border.block->port] = {borrowed(address_of(port), border.block->bytes(), device_)};
    } else {
      border.copy = at::empty({border.block->bytes()}, at::dtype(at::kByte).device(device_));
      fixed[border.block->port] = {border.copy.storage()};
    }
  }
  std::erase_if(workspace.captures, [](const auto& other) { return other.expired(); });
  const auto other = workspace.captures.empty() ? nullptr : workspace.captures[0].lock();
  const auto work = [this, fixed, aside = workspace.streams[1]] {
    std::vector<Port> own = fixed;
    for (const Border& border : borders_) {
      if (border.block->role == Role::Output)
        own[border.block->port] = {empty_storage(border.block->bytes(), device_)};
    }
    Arena arena;
    run_on_streams(own, arena, aside);
    for (const Border& border : borders_) {
      if (border.block->role == Role::Output)
        border.copy.copy_(bytes_of(own[border.block->port], border.block->bytes()));
    }
  };
  workspace.captures.push_back(capture_ = accelerator_.capture(work, other.get()));
}

void GpuRunner::launch(std::span<const Port> ports) {
  for (const Border& border : borders_) {
    if (border.has_moved) border.copy.copy_(bytes_of(ports[border.block->port], border.block->bytes()));
  }
  capture_->launch();
  for (const Border& border : borders_) {
    const Port& port = ports[border.block->port];
    if (border.has_moved && border.last_write >= 0) bytes_of(port, border.block->bytes()).copy_(border.copy);
    if (border.block->role == Role::Output) fill(port.storage, border.copy.clone().storage());
  }
}

void GpuRunner::run_on_streams(std::span<const Port> ports, Arena& arena, c10::Stream aside) {
  const c10::Stream own = device::current_stream(device_);
  std::map<size_t, c10::Event> behind;
  device::follow(aside, own);
  const auto rejoin = c10::make_scope_exit([&] { device::follow(own, aside); });
  executor_->run(ports, arena, [&](const Stage& stage, const std::function<void()>& run_stage) {
    if (stage.is_aside) device::follow(aside, own);
    {
      const c10::StreamGuard on_its_stream(stage.is_aside ? aside : own);
      run_stage();
    }
    if (stage.is_aside) behind.emplace(stage.begin, device::event_on(aside));
    for (const auto& [storage, target] : targets_) {
      if (std::cmp_not_equal(target.last_write, stage.begin)) continue;
      device::follow(aside, own);
      const c10::StreamGuard after_both(aside);
      target.written->reach();
    }
    for (const size_t other : stage.joined) behind.extract(other).mapped().block(own);
  });
}

bool GpuRunner::await_writes_to(const c10::Storage& storage) const {
  const auto found = targets_.find(storage.unsafeGetStorageImpl());
  if (found != targets_.end()) found->second.written->await();
  return found != targets_.end();
}

}  // namespace lockstep::replay
