// NCCL through its own C interface, which unlike c10d's is the same under every release of torch.

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/env.h>
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <set>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "cuda/parts.h"

namespace lockstep::cuda {
namespace {

void check_nccl(ncclResult_t result) {
  TORCH_CHECK(result == ncclSuccess, "NCCL says: ", ncclGetErrorString(result), ". ",
              ncclGetLastError(nullptr));
}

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

ncclUniqueId id_of_rank_0(const device::LinkOptions& options) {
  ncclUniqueId id{};
  if (options.rank == 0) {
    check_nccl(ncclGetUniqueId(&id));
    options.store->set("id", std::string(id.internal, sizeof id.internal));
  }
  options.store->get_to_str("id").copy(id.internal, sizeof id.internal);
  return id;
}

ncclDataType_t nccl_type(const at::Tensor& tensor) {
  static const std::map<at::ScalarType, ncclDataType_t> types = {
      {at::kByte, ncclUint8},    {at::kChar, ncclInt8},     {at::kInt, ncclInt32},
      {at::kLong, ncclInt64},    {at::kHalf, ncclFloat16},  {at::kBFloat16, ncclBfloat16},
      {at::kFloat, ncclFloat32}, {at::kDouble, ncclFloat64}};
  return types.at(tensor.scalar_type());
}

ncclRedOp_t nccl_op(ReduceOp op) {
  constexpr std::array kInOurOrder = {ncclSum, ncclAvg, ncclProd, ncclMin, ncclMax};
  return kInOurOrder.at(static_cast<size_t>(op));
}

// Each call goes on the current stream, so its tensors need no keeping.
class NcclLink final : public device::Link {
 public:
  explicit NcclLink(const device::LinkOptions& options) {
    allow_shared_gpus(options);
    check_nccl(ncclCommInitRank(&ranks_, options.size, id_of_rank_0(options), options.rank));
  }

  void broadcast(at::Tensor tensor, int root) override {
    launch(ncclBroadcast, tensor.data_ptr(), tensor.data_ptr(), tensor.nbytes(), ncclUint8, root);
  }

  void reduce(at::Tensor tensor, ReduceOp op, int root) override {
    void* data = tensor.data_ptr();
    root < 0 ? launch(ncclAllReduce, data, data, tensor.numel(), nccl_type(tensor), nccl_op(op))
             : launch(ncclReduce, data, data, tensor.numel(), nccl_type(tensor), nccl_op(op), root);
  }

  void all_gather(at::Tensor whole, at::Tensor part) override {
    launch(ncclAllGather, part.data_ptr(), whole.data_ptr(), part.nbytes(), ncclUint8);
  }

  void reduce_scatter(at::Tensor part, at::Tensor whole, ReduceOp op) override {
    launch(ncclReduceScatter, whole.data_ptr(), part.data_ptr(), part.numel(), nccl_type(part), nccl_op(op));
  }

  void all_to_all(Tensors outputs, Tensors inputs) override {
    launch([&](ncclComm_t ranks, cudaStream_t stream) {
      ncclGroupStart();  // its end reports the first error of the calls between
      for (int rank = 0; rank < std::ssize(inputs); ++rank) {
        const at::Tensor &from = inputs[rank], &to = outputs[rank];
        if (from.numel() > 0) ncclSend(from.data_ptr(), from.nbytes(), ncclUint8, rank, ranks, stream);
        if (to.numel() > 0) ncclRecv(to.data_ptr(), to.nbytes(), ncclUint8, rank, ranks, stream);
      }
      return ncclGroupEnd();
    });
  }

  // A call that does not return soon is itself waiting for a peer, and only the abort can end it.
  void abort() override {
    const std::unique_lock after_the_call(calling_, std::chrono::seconds(1));
    if (!is_aborted_.exchange(true)) ncclCommAbort(ranks_);
  }

 private:
  void launch(const auto& function, auto... arguments) {
    const std::scoped_lock lock(calling_);
    TORCH_CHECK(!is_aborted_, "NCCL has been aborted");
    check_nccl(function(arguments..., ranks_, c10::cuda::getCurrentCUDAStream().stream()));
  }

  ncclComm_t ranks_ = nullptr;
  std::timed_mutex calling_;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace

std::unique_ptr<device::Link> connect_nccl(const device::LinkOptions& options) {
  return std::make_unique<NcclLink>(options);
}

}  // namespace lockstep::cuda
