#define USE_C10D_NCCL

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/util/env.h>
#include <fmt/format.h>
#include <unistd.h>

#include <set>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "cuda/parts.h"

namespace lockstep::cuda {
namespace {

// NCCL refuses two ranks on one GPU unless they seem to be on different hosts. It reads this only once.
void allow_shared_gpus(const device::LinkOptions& options) {
  const auto& uuid = at::cuda::getCurrentDeviceProperties()->uuid.bytes;
  std::vector<std::string> keys;
  keys.reserve(options.size);
  for (int rank = 0; rank < options.size; ++rank) keys.push_back(fmt::format("gpu/{}", rank));
  options.store->set(keys[options.rank], std::string(uuid, sizeof uuid));
  const auto all = options.store->multiGet(keys);
  if (std::ssize(std::set(all.begin(), all.end())) == options.size) return;
  c10::utils::set_env("NCCL_HOSTID", fmt::format("lockstep-{}-{}", getpid(), options.rank).c_str(),
                      /*overwrite=*/false);
  c10::utils::set_env("NCCL_IB_DISABLE", "1", /*overwrite=*/false);
  if (options.is_on_one_host) c10::utils::set_env("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/false);
}

// Such a call goes on the current stream, so its tensors need no keeping.
template <class Options>
Options blocking(Options options) {
  options.asyncOp = false;
  return options;
}

void follow(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

class NcclLink final : public device::Link {
 public:
  explicit NcclLink(const device::LinkOptions& options) {
    allow_shared_gpus(options);
    const auto own = c10d::ProcessGroupNCCL::Options::create();
    // The group's own deadline comes first, and may be changed. This one would end the process.
    own->timeout = std::chrono::days(1);
    nccl_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(options.store, options.rank, options.size, own);
    nccl_->eagerConnectSingleDevice(at::Device(at::kCUDA, c10::cuda::current_device()));
  }

  void broadcast(at::Tensor tensor, int root) override {
    Tensors list = {tensor};
    follow(nccl_->broadcast(list, blocking(c10d::BroadcastOptions{.rootRank = root})));
  }

  void reduce(at::Tensor tensor, ReduceOp op, int root) override {
    Tensors list = {tensor};
    follow(root < 0
               ? nccl_->allreduce(list, blocking(c10d::AllreduceOptions{.reduceOp = op_of(op)}))
               : nccl_->reduce(list, blocking(c10d::ReduceOptions{.reduceOp = op_of(op), .rootRank = root})));
  }

  void all_gather(at::Tensor whole, at::Tensor part) override {
    follow(nccl_->_allgather_base(whole, part, blocking(c10d::AllgatherOptions())));
  }

  void reduce_scatter(at::Tensor part, at::Tensor whole, ReduceOp op) override {
    follow(nccl_->_reduce_scatter_base(part, whole,
                                       blocking(c10d::ReduceScatterOptions{.reduceOp = op_of(op)})));
  }

  void all_to_all(Tensors outputs, Tensors inputs) override {
    follow(nccl_->alltoall(outputs, inputs, blocking(c10d::AllToAllOptions())));
  }

  void abort() override {
    std::call_once(aborted_, [&] { nccl_->abort(); });
  }

 private:
  // c10d numbers its reductions as we do.
  static c10d::ReduceOp op_of(ReduceOp op) { return static_cast<c10d::ReduceOp::RedOpType>(op); }

  c10::intrusive_ptr<c10d::ProcessGroupNCCL> nccl_;
  std::once_flag aborted_;
};

}  // namespace

std::unique_ptr<device::Link> connect_nccl(const device::LinkOptions& options) {
  // c10d's watchdog would otherwise end the process at a peer's death, before the group can say who died.
  c10::utils::set_env("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", /*overwrite=*/false);
  c10::utils::set_env("TORCH_NCCL_ENABLE_MONITORING", "0", /*overwrite=*/false);
  return std::make_unique<NcclLink>(options);
}

}  // namespace lockstep::cuda
