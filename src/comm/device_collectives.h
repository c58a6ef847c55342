#pragma once

#include <c10/core/Event.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "comm/engine.h"
#include "device/accelerator.h"

namespace lockstep::comm {

/// Collectives on the memory of one GPU, in the order of its current stream.
///
/// The hosts first meet, as for a barrier, and compare their calls. That waits for no GPU, and gives the
/// usual diagnosis before anything is launched that could hang. A thread then watches each launch until it is
/// done, and ends it if a rank dies or freezes meanwhile.
class DeviceCollectives final : public shm::Collectives {
 public:
  using Buffer = kernels::Buffer;
  using Buffers = shm::Buffers;
  using Reduction = kernels::Reduction;

  DeviceCollectives(Engine& engine, at::Device device) : engine_(engine), device_(device) {}
  /// Waits for what has been launched, unless the group fails.
  ~DeviceCollectives() override;

  at::Device device() const { return device_; }

  void barrier(const Call& call) override;
  void broadcast(const Call& call, const Buffer& data, int root) override;
  void reduce(const Call& call, Reduction reduction, const Buffer& data, int root) override;
  void reduce_scatter(const Call& call, Reduction reduction, const Buffer& output, Buffers inputs) override;
  void all_gather(const Call& call, Buffers outputs, const Buffer& input) override;
  void all_to_all(const Call& call, Buffers outputs, Buffers inputs) override;

 private:
  struct Launch {
    c10::Event done;
    Call call;
  };

  at::Tensor tensor_of(const Buffer& buffer, kernels::DType dtype = kernels::DType::UInt8) const;
  /// Undefined unless the parts are equal and lie end to end.
  at::Tensor whole_of(Buffers parts, kernels::DType dtype) const;
  void copy(const Buffer& to, const Buffer& from) const;
  void launch(const Call& call, const std::function<void(device::Link&)>& work);
  void watch(const std::stop_token& stop);
  void await(const Launch& launch);

  Engine& engine_;
  const at::Device device_;
  std::unique_ptr<device::Link> link_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Launch> launches_;
  std::jthread watcher_;
};

/// Whether a GPU's collectives can do this reduction. Others go by way of the host.
bool can_reduce_on_device(kernels::DType dtype, ReduceOp op);

/// A store in which a group's ranks can meet anew.
c10::intrusive_ptr<c10d::Store> fresh_store(Engine& engine, const std::string& purpose);

}  // namespace lockstep::comm
