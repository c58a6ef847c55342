// Sums, softmax and losses.

#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

constexpr int64_t kMostExactIndex = 1 << 24;

// Also for a result that has dropped `dims`.
void write_reduced(Lowering& lowering, Recorded result, const std::vector<int>& dims, const Expr& expr) {
  if (result.sizes.size() < expr->sizes.size()) {
    for (const int dim : dims) result = result.unsqueezed(dim);
  }
  lowering.write(result, expr);
}

// Those that argument 1 names, or all.
std::vector<int> reduced_dims(const Call& call, bool has_dims) {
  const size_t rank = call.in(0).sizes.size();
  std::vector<int> dims;
  if (has_dims && call.has(1)) {
    for (const int64_t dim : call[1].toIntVector()) dims.push_back(c10::maybe_wrap_dim(dim, rank));
  }
  std::ranges::sort(dims);
  return dims.empty() ? row_major(rank) : dims;
}

Rule sum_rule(bool is_mean, bool has_dims) {
  return [=](Lowering& lowering, const Call& call) {
    const Recorded input = call.in(0);
    if (input.sizes.empty() || input.dtype != call.out().dtype || input.dtype == DType::Bool) return false;
    const std::vector<int> dims = reduced_dims(call, has_dims);
    const Value sum = lowering.sum(lowering.read(input), dims);
    write_reduced(lowering, call.out(), dims,
                  is_mean ? sum / (double(input.count()) / call.out().count()) : sum);
    return true;
  };
}

Rule variance_rule(bool takes_root) {
  return [=](Lowering& lowering, const Call& call) {
    const double count = double(call.in(0).count()) / call.out().count();
    const double freedom = count - (call.has(2) ? call.number(2) : 1);
    if (call.in(0).sizes.empty() || freedom <= 0) return false;
    const std::vector<int> dims = reduced_dims(call, /*has_dims=*/true);
    const Value x = lowering.read(call.in(0));
    const Expr centred = x - lowering.keep(lowering.sum(x, dims) / count);
    const Expr variance = lowering.sum(centred * centred, dims) / freedom;
    write_reduced(lowering, call.out(), dims, takes_root ? sqrt(variance) : variance);
    return true;
  };
}

enum class Softmax { Plain, Log, Safe };

Rule softmax_rule(Softmax kind) {
  return [=](Lowering& lowering, const Call& call) {
    if (call.in(0).sizes.empty() || call.in(0).dtype != call.out().dtype) return false;
    const Value x = lowering.read(call.in(0));
    const int dim = call.dim(1, x.dims.size());
    const Value peak = lowering.max(x, {dim});
    if (kind == Softmax::Log) {
      lowering.write(call.out(), x - peak - lowering.keep(log(lowering.sum(exp(x - peak), {dim}))));
      return true;
    }
    // In the safe form, a row that is masked out gives zeros.
    const Expr is_masked = equal(peak, -INFINITY);
    const Value powers =
        lowering.keep(exp(x - (kind == Softmax::Safe ? lowering.keep(select(is_masked, 0, peak)) : peak)));
    const Value total = lowering.sum(powers, {dim});
    lowering.write(
        call.out(),
        powers * lowering.keep(kind == Softmax::Safe ? select(equal(total, 0), 0, 1 / total) : 1 / total));
    return true;
  };
}

Rule softmax_backward_rule(Softmax kind) {
  return [=](Lowering& lowering, const Call& call) {
    if (call.in(0).sizes.empty()) return false;
    const Value gradient = lowering.read(call.in(0)), y = lowering.read(call.in(1));
    const int dim = call.dim(2, y.dims.size());
    lowering.write(call.out(), kind == Softmax::Log ? gradient - exp(y) * lowering.sum(gradient, {dim})
                                                    : y * (gradient - lowering.sum(gradient * y, {dim})));
    return true;
  };
}

// The forward pass stays with ATen, which checks that each target is a class.
bool nll_loss_backward(Lowering& lowering, const Call& call) {
  const Recorded result = call.out(), target = call.in(2);
  if (!compute::is_loop_dtype(result.dtype) || result.sizes.size() < 2 || result.sizes[1] > kMostExactIndex ||
      target.dtype != DType::Int64 || call.has(3) || std::abs(call.number(5)) >= kMostExactIndex) {
    return false;
  }
  const Value labels = lowering.read(target.unsqueezed(1));
  const int64_t reduction = call[4].toInt();
  Expr gradient = -lowering.read(reduction == at::Reduction::None ? call.in(0).unsqueezed(1) : call.in(0));
  if (reduction == at::Reduction::Mean) gradient = gradient / lowering.read(call.in(6));
  const Value of_sample = lowering.keep(select(equal(labels, call.number(5)), 0, gradient));
  Value classes{.dims = std::vector<Axes>(result.sizes.size())};
  classes.dims[1] = coalesced({{result.sizes[1], 1}});
  lowering.write(result, select(equal(classes, labels), of_sample, 0));
  return true;
}

bool mse_loss(Lowering& lowering, const Call& call) {
  const Expr error = lowering.expr(call, 0) - lowering.expr(call, 1);
  const int64_t reduction = call[2].toInt();
  if (reduction == at::Reduction::None) return lowering.write(call.out(), error * error), true;
  const std::vector<int> all = row_major(error->sizes.size());
  const double count = reduction == at::Reduction::Mean ? c10::multiply_integers(error->sizes) : 1;
  write_reduced(lowering, call.out(), all, lowering.sum(error * error, all) / count);
  return true;
}

bool mse_loss_backward(Lowering& lowering, const Call& call) {
  const double count = call[3].toInt() == at::Reduction::Mean ? call.in(1).count() : 1;
  const Value factor = lowering.keep(lowering.expr(call, 0) * (2 / count));
  lowering.write(call.out(), (lowering.expr(call, 1) - lowering.expr(call, 2)) * factor);
  return true;
}

}  // namespace

void add_reduction_rules(Rules& rules) {
  rules.add("sum", sum_rule(/*is_mean=*/false, /*has_dims=*/false));
  rules.add("sum.dim_IntList", sum_rule(/*is_mean=*/false, /*has_dims=*/true));
  rules.add("mean", sum_rule(/*is_mean=*/true, /*has_dims=*/false));
  rules.add("mean.dim", sum_rule(/*is_mean=*/true, /*has_dims=*/true));
  rules.add("var.correction", variance_rule(/*takes_root=*/false));
  rules.add("std.correction", variance_rule(/*takes_root=*/true));
  rules.add("_softmax", softmax_rule(Softmax::Plain));
  rules.add("_safe_softmax", softmax_rule(Softmax::Safe));
  rules.add("_log_softmax", softmax_rule(Softmax::Log));
  rules.add("_softmax_backward_data", softmax_backward_rule(Softmax::Plain));
  rules.add("_log_softmax_backward_data", softmax_backward_rule(Softmax::Log));
  rules.add("nll_loss_backward nll_loss2d_backward", nll_loss_backward, Rules::Indices::Yes);
  rules.add("mse_loss", mse_loss);
  rules.add("mse_loss_backward", mse_loss_backward);
}

}  // namespace lockstep::replay
