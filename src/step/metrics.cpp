#include "lockstep/metrics.h"

#include <ATen/ATen.h>

#include "lockstep/loader.h"
#include "lockstep/replayer.h"
#include "parallel/division.h"
#include "support/timeline.h"

namespace lockstep {

void Meter::add(const at::Tensor& loss, const at::Tensor& outputs, const at::Tensor& targets) {
  const int64_t count = targets.size(0);
  if (count == 0) return;
  sums_[kSamples] += count;
  const bool has_labels = targets.scalar_type() == at::kLong && outputs.dim() == targets.dim() + 1 &&
                          outputs.size(1) >= 2 && outputs.sizes().slice(2) == targets.sizes().slice(1);
  const auto add = [&](Sum sum, const at::Tensor& term, double weight = 1) {
    if (term.is_cpu()) return void(sums_[sum] += term.item<double>() * weight);
    if (!on_gpu_.defined()) on_gpu_ = term.new_zeros({std::ssize(sums_)}, at::kDouble);
    on_gpu_ = on_gpu_.select_scatter(on_gpu_[sum].add(term.detach().reshape({}), weight), 0, sum);
  };
  add(kLoss, loss, count);
  if (!has_labels) return;
  add(kLabels, targets.ge(0).count_nonzero());  // PyTorch's ignore_index is negative
  add(kCorrect, outputs.argmax(1).eq(targets).count_nonzero());
}

at::Tensor Meter::sums() {
  at::Tensor view = at::from_blob(sums_.data(), {std::ssize(sums_)}, at::kDouble);
  return on_gpu_.defined() ? view.add_(std::exchange(on_gpu_, {}).cpu()) : view;
}

Metrics Meter::total(const Group& group) const {
  Meter all = *this;
  group.all_reduce(all.sums());
  const auto& sums = all.sums_;
  Metrics metrics{.loss = sums[kLoss] / sums[kSamples], .samples = static_cast<int64_t>(sums[kSamples])};
  if (sums[kLabels] > 0) metrics.accuracy = sums[kCorrect] / sums[kLabels];
  return metrics;
}

Metrics evaluate(const Group& group, const Model& model, const data::Dataset& dataset, const Loss& loss,
                 const EvaluateOptions& options) {
  if (!model.forward)
    throw InputError("evaluate needs a forward() from one tensor to one tensor: use a Meter");
  const Span span(Activity::Compute, "evaluate");
  synchronize(group, model);
  const Loader loader(model.division ? model.division->mesh().data() : group, dataset,
                      {.batch_size = options.batch_size, .shuffle = false});
  const at::NoGradGuard no_grad;
  Meter meter;
  Replayer replayer;
  model.in_eval_mode([&] {
    for (const auto& [inputs, targets] : loader) {
      at::Tensor outputs, mean;
      const auto score = [&] {
        outputs = model.forward(inputs);
        if (outputs.defined()) mean = loss(outputs, targets);
      };
      if (inputs.size(0) > 0 || model.division) options.replay ? replayer(score) : score();
      if (outputs.defined()) meter.add(mean, outputs, targets);
      if (options.after_batch) options.after_batch();
    }
  });
  return meter.total(model.division ? model.division->mesh().world() : group);
}

}  // namespace lockstep
