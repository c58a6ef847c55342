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
  const at::Tensor none = loss.new_zeros({}, at::kDouble);
  // In the order of Sum. PyTorch's ignore_index is negative.
  const std::array terms = {none, loss.detach().reshape({}).to(at::kDouble) * count,
                            has_labels ? targets.ge(0).sum(at::kDouble) : none,
                            has_labels ? outputs.argmax(1).eq(targets).sum(at::kDouble) : none};
  if (!loss.is_cpu())
    return void(on_gpu_ = on_gpu_.defined() ? on_gpu_ + at::stack(terms) : at::stack(terms));
  for (size_t i = 0; i < terms.size(); ++i) sums_[i] += terms[i].item<double>();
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
      if (inputs.size(0) == 0 && !model.division) continue;
      at::Tensor outputs, mean;
      const auto score = [&] {
        outputs = model.forward(inputs);
        if (outputs.defined()) mean = loss(outputs, targets);
      };
      options.replay ? replayer(score) : score();
      if (outputs.defined()) meter.add(mean, outputs, targets);
    }
  });
  return meter.total(model.division ? model.division->mesh().world() : group);
}

}  // namespace lockstep
