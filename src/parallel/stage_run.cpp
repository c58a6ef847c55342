// Sends never wait, and each message has its micro-batch for a tag, so the order of actions is the schedule's
// alone. An action on an empty micro-batch still makes its pass: the shards of a stage then stay at one
// action, and cannot wait for each other by way of other stages.

#include "parallel/stage_run.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/agreement.h"
#include "parallel/forward_autocast.h"
#include "replay/pause.h"

namespace lockstep::parallel {
namespace {

// Tensors of any shape between the stages, or none.
class Link {
 public:
  Link(Group stages, at::Device device) : stages_(std::move(stages)), device_(device) {}

  void send(const at::Tensor& tensor, int stage, int tag) {
    const at::Tensor memory = tensor.defined() ? memory_of(tensor) : tensor;
    const replay::Pause pause;
    Header header;
    if (tensor.defined()) {
      if (tensor.dim() > kMostDimensions)
        throw InputError(
            fmt::format("a tensor between stages can have up to {} dimensions", kMostDimensions));
      header = {tensor.dim(), static_cast<int64_t>(tensor.scalar_type()), tensor.requires_grad()};
      std::ranges::copy(tensor.sizes(), header.sizes.begin());
      std::ranges::copy(dense_strides(tensor), header.strides.begin());
    }
    std::erase_if(sends_, [](const Work& work) { return work.is_completed() && (work.wait(), true); });
    sends_.push_back(stages_.isend(header.bytes().clone(), stage, tag));
    if (tensor.defined()) sends_.push_back(stages_.isend(memory, stage, tag));
  }

  at::Tensor receive(int stage, int tag) const {
    const replay::Pause pause;
    Header header;
    stages_.recv(header.bytes(), stage, tag);
    if (header.dimensions < 0) return {};
    const auto count = static_cast<size_t>(header.dimensions);
    const at::Tensor tensor = at::empty_strided({header.sizes.data(), count}, {header.strides.data(), count},
                                                at::device(device_).dtype(at::ScalarType(header.dtype)));
    stages_.recv(memory_of(tensor), stage, tag);
    return tensor.set_requires_grad(header.requires_grad != 0);
  }

  void finish() {
    for (const Work& work : std::exchange(sends_, {})) work.wait();
  }

 private:
  static constexpr int64_t kMostDimensions = 16;

  struct Header {
    int64_t dimensions = -1, dtype = 0, requires_grad = 0;
    std::array<int64_t, kMostDimensions> sizes = {}, strides = {};

    at::Tensor bytes() { return at::from_blob(this, {sizeof *this}, at::kByte); }
  };

  Group stages_;
  at::Device device_;
  std::vector<Work> sends_;
};

class StageRun {
 public:
  // With no loss, there are no backward passes.
  StageRun(const Division& division, const at::Tensor& inputs, const at::Tensor& targets, Loss loss,
           std::optional<at::ScalarType> autocast)
      : division_(division),
        stages_(division.mesh().stages()),
        stage_(stages_.rank()),
        is_last_(division.mesh().is_last_stage()),
        runs_empty_(division.stage().communicates()),
        loss_(std::move(loss)),
        autocast_(autocast),
        link_(stages_, inputs.device()) {
    const replay::Pause pause;
    if (stages_.size() > 1) {
      require_same(stages_, "the batch, which a Loader of the mesh makes the same on every stage,",
                   {fmt::format("{} samples", inputs.size(0)),
                    fmt::format("targets with checksum {:016x}", loss_ ? checksum(targets) : 0)});
    }
    for (const at::Tensor& part : inputs.tensor_split(division.micro_batches())) micro_.push_back({part});
    if (!loss_) return;
    const auto parts = targets.tensor_split(division.micro_batches());
    for (size_t i = 0; i < micro_.size(); ++i) micro_[i].targets = parts[i];
  }

  void run() {
    try {
      for (const Action& action : division_.actions()) {
        if (action.kind == Action::Backward && !loss_) continue;
        const int index = action.micro_batch;
        if (micro_[index].count() == 0 && !runs_empty_) {
          division_.pass([] {});
        } else {
          action.kind == Action::Forward ? forward(index) : backward(index);
        }
      }
      link_.finish();
    } catch (const std::exception& error) {
      if (stages_.size() > 1) stages_.abort(error.what());  // or a later step would get this one's messages
      throw;
    }
  }

  at::Tensor mean_loss() const {
    const replay::Pause pause;
    double sum = 0;
    int64_t count = 0;
    for (const MicroBatch& micro : micro_) {
      if (is_last_ && micro.count() > 0) sum += micro.loss.item<double>() * micro.count();
      count += micro.count();
    }
    const at::Tensor mean = at::scalar_tensor(count == 0 ? 0 : sum / count, at::kDouble);
    stages_.broadcast(mean, stages_.size() - 1);
    return mean;
  }

  std::vector<at::Tensor> outputs() const {
    std::vector<at::Tensor> all;
    for (const MicroBatch& micro : micro_) {
      if (micro.outputs.defined()) all.push_back(micro.outputs);
    }
    return all;
  }

 private:
  struct MicroBatch {
    at::Tensor inputs, targets;
    // From its forward pass to its backward pass: the ends of its graph.
    at::Tensor received, root;
    // On the last stage.
    at::Tensor outputs, loss;

    int64_t count() const { return inputs.size(0); }
  };

  void forward(int index) {
    MicroBatch& micro = micro_[index];
    if (stage_ > 0) micro.received = link_.receive(stage_ - 1, index);
    division_.pass([&] {
      const ForwardAutocast autocast(autocast_);
      // A copy, as the first part may work in place, which autograd allows on no leaf.
      micro.root = division_.forward(stage_ == 0 ? micro.inputs : micro.received.clone());
      if (!is_last_) return;
      micro.outputs = micro.root.detach();
      if (!loss_) return;
      micro.root = loss_(micro.root, micro.targets);
      require_one_number(micro.root);
      micro.loss = micro.root.detach();
    });
    if (!is_last_) link_.send(micro.root, stage_ + 1, index);
    if (!loss_) micro.root = micro.received = at::Tensor();
  }

  void backward(int index) {
    MicroBatch& micro = micro_[index];
    const at::Tensor root = std::exchange(micro.root, {}), received = std::exchange(micro.received, {});
    at::Tensor gradient;
    if (is_last_) {
      gradient = at::full(root.sizes(), static_cast<double>(micro.count()), root.options());
    } else if (root.requires_grad()) {
      gradient = link_.receive(stage_ + 1, index);
    }
    division_.pass([&] {
      const Autocast off(std::nullopt);
      if (gradient.defined()) division_.backward(root, gradient);
    });
    if (received.defined() && received.requires_grad()) link_.send(received.grad(), stage_ - 1, index);
  }

  const Division& division_;
  const Group& stages_;
  int stage_;
  bool is_last_, runs_empty_;
  Loss loss_;
  std::optional<at::ScalarType> autocast_;
  Link link_;
  std::vector<MicroBatch> micro_;
};

}  // namespace

std::vector<at::Tensor> train(const Division& division, const at::Tensor& inputs, const at::Tensor& targets,
                              const Loss& loss, std::optional<at::ScalarType> autocast) {
  StageRun run(division, inputs, targets, loss, autocast);
  run.run();
  std::vector<at::Tensor> results = run.outputs();
  results.insert(results.begin(), run.mean_loss());
  return results;
}

at::Tensor infer(const Division& division, const at::Tensor& inputs) {
  const at::NoGradGuard no_grad;
  StageRun run(division, inputs, {}, {}, {});
  run.run();
  return joined(run.outputs());
}

void require_one_number(const at::Tensor& loss) {
  if (loss.numel() != 1)
    throw InputError(c10::str("the loss must be one number, not of shape ", loss.sizes()));
}

at::Tensor joined(at::TensorList micro_batches) {
  if (micro_batches.size() > 1) return at::cat(micro_batches);
  return micro_batches.empty() ? at::Tensor() : micro_batches[0];
}

}  // namespace lockstep::parallel
