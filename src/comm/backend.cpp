#include "comm/backend.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "lockstep/autograd.h"

namespace lockstep::comm {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;
using c10d::OpType;

at::Device device_of(const Tensors& tensors) { return tensors.empty() ? at::kCPU : tensors[0].device(); }

FuturePtr make_future(const Tensors& results) {
  const at::Device device = device_of(results);
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                  std::vector(device.is_cpu() ? 0 : 1, device));
}

/// c10d numbers its reductions as we do. The group refuses the one that we lack, NCCL's PREMUL_SUM.
ReduceOp op_of(const c10d::ReduceOp& op) {
  static_assert(static_cast<int>(ReduceOp::BitXor) == c10d::ReduceOp::BXOR);
  return static_cast<ReduceOp>(op.op_);
}

/// c10d passes one entry for each of a process's devices.
template <class Entry>
const Entry& only(const std::vector<Entry>& entries) {
  if (entries.size() != 1) throw InputError("the lockstep back end takes one tensor, or one list, a call");
  return entries[0];
}

Tensors flatten(const TensorLists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Tensors rows_of(const Tensor& tensor, const std::vector<int64_t>& lengths, int ranks) {
  if (!lengths.empty()) return tensor.split_with_sizes(lengths);
  if (tensor.dim() == 0 || tensor.size(0) % ranks != 0) {
    throw InputError(c10::str("all_to_all cannot cut a tensor of shape ", tensor.sizes(), " into ", ranks,
                              " equal parts along its first dimension: pass split sizes"));
  }
  return tensor.tensor_split(ranks);
}

void all_reduce_sparse(const Group& group, const Tensor& tensor, ReduceOp op) {
  if (op != ReduceOp::Sum) throw InputError("all_reduce takes only the sum of sparse tensors");
  const at::NoGradGuard no_grad;
  const Tensor mine = tensor.coalesce();
  const Tensor indices = autograd::all_gather(group, mine.indices().t()).t();
  const Tensor values = autograd::all_gather(group, mine.values());
  tensor.copy_(at::sparse_coo_tensor(indices, values, tensor.sizes(), tensor.options()).coalesce());
}

class BackendWork final : public c10d::Work {
 public:
  /// Work in the background completes `future` itself. For the rest, it is made when someone asks.
  BackendWork(OpType type, Tensors results, lockstep::Work work = {}, FuturePtr future = {})
      : c10d::Work(-1, type),
        results_(std::move(results)),
        work_(std::move(work)),
        future_(std::move(future)) {}

  bool isCompleted() override {
    return (future_ && future_->completed() && future_->devices().empty()) || work_.is_completed();
  }
  bool isSuccess() const override { return !exception(); }
  int sourceRank() const override { return work_.source_rank(); }
  Tensors result() override { return results_; }

  std::exception_ptr exception() const override {
    if (future_ && future_->completed()) return future_->exception_ptr();
    try {
      if (work_.is_completed()) work_.wait();
    } catch (...) {
      return std::current_exception();
    }
    return nullptr;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    work_.wait(timeout > kNoTimeout ? std::optional(timeout) : std::nullopt);
    synchronize();
    return true;
  }

  FuturePtr getFuture() override {
    if (future_) return future_;
    if (c10d::isP2POp(opType_)) throw InputError("a send or a receive has no future: call wait() on it");
    FuturePtr future = make_future(results_);
    future->markCompleted(results_);
    return future;
  }

 private:
  Tensors results_;
  lockstep::Work work_;
  FuturePtr future_;
};

class Backend final : public c10d::Backend {
 public:
  Backend(Group group, std::chrono::milliseconds timeout)
      : c10d::Backend(group.rank(), group.size()),
        group_(std::move(group)),
        options_(c10::make_intrusive<Options>("lockstep", timeout)) {}

  Group group() const {
    const std::scoped_lock lock(mutex_);
    if (!group_) throw InputError("this process group has been destroyed");
    return *group_;
  }

  const std::string getBackendName() const override { return options_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    group().set_timeout(options_->timeout = timeout);
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return calls_; }
  void abort() override { group().abort(c10::str("rank ", rank_, " aborted the process group")); }

  /// Lets the work in the background finish, and leaves the group.
  void shutdown() override {
    std::unique_lock lock(mutex_);
    const std::optional<Group> group = std::exchange(group_, std::nullopt);
    lock.unlock();
    if (group && has_run_async_) group->async([] {}).wait();
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return run(OpType::BARRIER, options, {}, [](const Group& group) { group.barrier(); });
  }

  /// Every barrier names the ranks that are absent.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier({.timeout = options.timeout, .asyncOp = false});
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return run(OpType::BROADCAST, options, tensors,
               [tensor = only(tensors), root = options.rootRank](const Group& group) {
                 group.broadcast(tensor, root);
               });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    only(tensors);
    return allreduce_coalesced(tensors, {options});
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return run(OpType::ALLREDUCE, options, tensors,
               [tensors, op = op_of(options.reduceOp)](const Group& group) {
                 for (const Tensor& tensor : tensors) {
                   tensor.is_sparse() ? all_reduce_sparse(group, tensor, op) : group.all_reduce(tensor, op);
                 }
               });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return run(OpType::REDUCE, options, tensors,
               [tensor = only(tensors), root = options.rootRank,
                op = op_of(options.reduceOp)](const Group& group) { group.reduce(tensor, root, op); });
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return run(OpType::ALLGATHER, options, only(outputs),
               [outputs = only(outputs), input = only(inputs)](const Group& group) {
                 group.all_gather(outputs, input);
               });
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    return run(OpType::_ALLGATHER_BASE, options, {output},
               [=](const Group& group) { group.all_gather(output, input); });
  }

  /// `outputs` has a list for each rank, with a tensor for each input.
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    return run(OpType::ALLGATHER_COALESCED, options, flatten(outputs), [=](const Group& group) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        Tensors column;
        for (const Tensors& row : outputs) column.push_back(row.at(i));
        group.all_gather(column, inputs[i]);
      }
    });
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return run(OpType::COALESCED, options, outputs, [=](const Group& group) {
      for (size_t i = 0; i < inputs.size(); ++i) group.all_gather(outputs.at(i), inputs[i]);
    });
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const Tensors list = flatten(outputs);
    return run(OpType::GATHER, options.asyncOp, options.timeout, device_of(inputs), list,
               [list, input = only(inputs), root = options.rootRank](const Group& group) {
                 group.gather(list, input, root);
               });
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    return run(OpType::SCATTER, options, outputs,
               [output = only(outputs), list = flatten(inputs), root = options.rootRank](const Group& group) {
                 group.scatter(output, list, root);
               });
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return run(OpType::REDUCE_SCATTER, options, outputs,
               [output = only(outputs), list = only(inputs), op = op_of(options.reduceOp)](
                   const Group& group) { group.reduce_scatter(output, list, op); });
  }

  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return run(OpType::REDUCE_SCATTER, options, outputs,
               [=, op = op_of(options.reduceOp)](const Group& group) {
                 for (size_t i = 0; i < inputs.size(); ++i)
                   group.reduce_scatter(outputs.at(i), inputs[i], op);
               });
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_rows,
                        std::vector<int64_t>& input_rows, const c10d::AllToAllOptions& options) override {
    return run(OpType::ALLTOALL_BASE, options, {output},
               [outputs = rows_of(output, output_rows, size_), inputs = rows_of(input, input_rows, size_)](
                   const Group& group) { group.all_to_all(outputs, inputs); });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return run(OpType::ALLTOALL, options, outputs,
               [=](const Group& group) { group.all_to_all(outputs, inputs); });
  }

  WorkPtr send(Tensors& tensors, int destination, int tag) override {
    return c10::make_intrusive<BackendWork>(OpType::SEND, tensors,
                                            group().isend(only(tensors), destination, tag));
  }

  WorkPtr recv(Tensors& tensors, int source, int tag) override {
    return c10::make_intrusive<BackendWork>(OpType::RECV, tensors, group().irecv(only(tensors), source, tag));
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override { return recv(tensors, kAnySource, tag); }

 private:
  using Job = std::function<void(const Group&)>;

  template <class CallOptions>
  WorkPtr run(OpType type, const CallOptions& options, Tensors results, Job job) {
    const at::Device device = device_of(results);
    return run(type, options.asyncOp, options.timeout, device, std::move(results), std::move(job));
  }

  /// A blocking call runs on its caller's thread, which PyTorch has freed of the GIL.
  WorkPtr run(OpType type, bool is_async, std::chrono::milliseconds timeout, at::Device device,
              Tensors results, Job job) {
    ++calls_;
    const Group group = this->group();
    if (timeout > kNoTimeout) {
      job = [job = std::move(job), timeout, usual = options_->timeout](const Group& group) {
        const auto restore = c10::make_scope_exit([&] { group.set_timeout(usual); });
        group.set_timeout(timeout);
        job(group);
      };
    }
    if (!is_async) {
      job(group);
      return c10::make_intrusive<BackendWork>(type, std::move(results));
    }
    has_run_async_ = true;
    FuturePtr future = make_future(results);
    Work work = group.async(
        [group, future, results, job = std::move(job)] {
          try {
            job(group);
          } catch (...) {
            future->setError(std::current_exception());
            throw;
          }
          future->markCompleted(results);
        },
        device);
    return c10::make_intrusive<BackendWork>(type, std::move(results), std::move(work), std::move(future));
  }

  mutable std::mutex mutex_;
  std::optional<Group> group_;
  c10::intrusive_ptr<Options> options_;
  std::atomic<uint64_t> calls_ = 0;
  std::atomic<bool> has_run_async_ = false;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(Group group, std::chrono::milliseconds timeout) {
  return c10::make_intrusive<Backend>(std::move(group), timeout);
}

Group group_of(c10d::Backend& backend) {
  const auto* ours = dynamic_cast<Backend*>(&backend);
  if (ours == nullptr) {
    throw InputError("this needs a process group of the lockstep back end, not " + backend.getBackendName());
  }
  return ours->group();
}

}  // namespace lockstep::comm
