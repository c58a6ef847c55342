// Batch, layer and group normalisation.

#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

using Dimensions = std::vector<int>;

Dimensions dims_from(size_t first, size_t rank) {
  Dimensions dims = row_major(rank);
  dims.erase(dims.begin(), dims.begin() + first);
  return dims;
}

// With dimensions of size 1 at the end, to make up `rank`.
Recorded widened(Recorded tensor, size_t rank) {
  while (tensor.sizes.size() < rank) tensor = tensor.unsqueezed(tensor.sizes.size());
  return tensor;
}

class BatchNorm {
 public:
  BatchNorm(Lowering& lowering, const Call& call, size_t input)
      : x(lowering.read(call.in(input))),
        count(double(call.in(input).count()) / call.in(input).sizes[1]),
        lowering_(lowering),
        call_(call) {}

  Recorded by_channel(const Recorded& vector) const { return widened(vector.unsqueezed(0), x.dims.size()); }
  Expr argument(size_t index, double absent = 0) const {
    return call_.has(index) ? Expr(lowering_.read(by_channel(call_.in(index)))) : absent;
  }
  Value sum(const Expr& expr) const {
    Dimensions dims = row_major(x.dims.size());
    dims.erase(dims.begin() + 1);
    return lowering_.sum(expr, dims);
  }

  const Value x;
  const double count;

 private:
  Lowering& lowering_;
  const Call& call_;
};

// The statistics take one pass. They are those of the distance from each channel's first value, since sums of
// squares about zero would lose the variance beside a large mean.
bool batch_norm(Lowering& lowering, const Call& call) {
  const BatchNorm norm(lowering, call, 0);
  const Value& x = norm.x;
  const bool training = call[5].toBool();
  if (!training && (!call.has(3) || !call.has(4) || call.gives(1))) return false;
  Expr mean = norm.argument(3), variance = norm.argument(4);
  if (training) {
    Value first{x.buffer, x.offset, std::vector<Axes>(x.dims.size())};
    first.dims[1] = x.dims[1];
    const Expr distance = x - first;
    const Expr shift = norm.sum(distance) / norm.count;
    variance = lowering.keep(maximum(norm.sum(distance * distance) / norm.count - shift * shift, 0));
    mean = lowering.keep(shift + first);
  }
  const Value inverse = lowering.keep(1 / sqrt(variance + call.number(7)));
  const Value scale = lowering.keep(inverse * norm.argument(1, 1));
  const Value offset = lowering.keep(norm.argument(2) - mean * scale);
  if (training) {
    lowering.write(norm.by_channel(call.out(1)), mean);
    lowering.write(norm.by_channel(call.out(2)), inverse);
    const double momentum = call.number(6);
    for (const auto& [index, news] :
         {std::pair(3, mean), std::pair(4, variance * (norm.count / (norm.count - 1)))}) {
      if (call.has(index))
        lowering.write(norm.by_channel(call.in(index)),
                       news * momentum + norm.argument(index) * (1 - momentum));
    }
  }
  lowering.write(call.out(), multiply_add(x, scale, offset));
  return true;
}

// cuDNN's form has the input first, and is only for training.
bool batch_norm_backward(Lowering& lowering, const Call& call, bool of_cudnn) {
  const BatchNorm norm(lowering, call, of_cudnn ? 0 : 1);
  const bool training = of_cudnn || call[7].toBool();
  const Value gradient = lowering.read(call.in(of_cudnn ? 1 : 0));
  const Expr centred = norm.x - norm.argument(training ? 5 : 3);
  const Expr inverse =
      training ? norm.argument(6) : lowering.keep(1 / sqrt(norm.argument(4) + call.number(8)));
  const Value total = norm.sum(gradient), moment = norm.sum(gradient * centred);
  if (call.gives(1)) lowering.write(norm.by_channel(call.out(1)), moment * inverse);
  if (call.gives(2)) lowering.write(norm.by_channel(call.out(2)), total);
  if (!call.gives(0)) return true;
  const Value scale = lowering.keep(inverse * norm.argument(2, 1));
  if (!training) return lowering.write(call.out(), gradient * scale), true;
  const Value slope = lowering.keep(moment * inverse * inverse * scale / -norm.count);
  const Value offset = lowering.keep(total * scale / -norm.count);
  lowering.write(call.out(), multiply_add(gradient, scale, multiply_add(centred, slope, offset)));
  return true;
}

bool layer_norm(Lowering& lowering, const Call& call) {
  const Value x = lowering.read(call.in(0));
  const Dims shape = call[1].toIntVector();
  const Dimensions dims = dims_from(x.dims.size() - shape.size(), x.dims.size());
  const double count = c10::multiply_integers(shape);
  const Value mean = lowering.keep(lowering.sum(x, dims) / count);
  const Expr centred = x - mean;
  const Value inverse =
      lowering.keep(1 / sqrt(lowering.sum(centred * centred, dims) / count + call.number(4)));
  lowering.write(call.out(1), mean);
  lowering.write(call.out(2), inverse);
  const Expr normal = centred * inverse, weight = lowering.expr(call, 2, 1);
  lowering.write(call.out(),
                 call.has(3) ? multiply_add(normal, weight, lowering.expr(call, 3)) : normal * weight);
  return true;
}

bool layer_norm_backward(Lowering& lowering, const Call& call) {
  const Value gradient = lowering.read(call.in(0)), inverse = lowering.read(call.in(4));
  const Dims shape = call[2].toIntVector();
  const size_t outer = gradient.dims.size() - shape.size();
  const Expr normal = (lowering.expr(call, 1) - lowering.expr(call, 3)) * inverse;
  for (const auto& [result, terms] : {std::pair(1, gradient * normal), std::pair(2, Expr(gradient))}) {
    if (!call.gives(result)) continue;
    Value sum = lowering.sum(terms, row_major(outer));
    sum.dims.erase(sum.dims.begin(), sum.dims.begin() + outer);
    lowering.write(call.out(result), sum);
  }
  if (!call.gives(0)) return true;
  const Dimensions dims = dims_from(outer, gradient.dims.size());
  const Expr weighted = gradient * lowering.expr(call, 5, 1);
  const Value total = lowering.sum(weighted, dims), moment = lowering.sum(weighted * normal, dims);
  const double count = c10::multiply_integers(shape);
  const Value slope = lowering.keep(moment / count), offset = lowering.keep(total / count);
  lowering.write(call.out(), (weighted - multiply_add(normal, slope, offset)) * inverse);
  return true;
}

// Sees tensors as [samples, groups, channels of a group, positions...]. What goes over all elements has a
// value for each channel and not each group, so that channels-last images are read in long rows.
class GroupNorm {
 public:
  GroupNorm(Lowering& lowering, const Call& call, size_t input, int64_t groups)
      : lowering_(lowering), call_(call), groups_(groups), input_(image(call.in(input))) {}

  Recorded image(const Recorded& tensor) const { return tensor.split(1, groups_); }
  Recorded by_channel(const Recorded& vector) const {
    return widened(image(vector.unsqueezed(0)), input_.sizes.size());
  }
  Recorded by_group(const Recorded& matrix) const { return widened(matrix, input_.sizes.size()); }
  Expr parameter(size_t index, double absent) const {
    return call_.has(index) ? Expr(lowering_.read(by_channel(call_.in(index)))) : absent;
  }

  Value sum_by_channel(const Expr& expr) const {
    return lowering_.sum(expr, dims_from(3, input_.sizes.size()));
  }
  Expr mean_by_group(const Expr& by_channel) const {
    return lowering_.sum(by_channel, {2}) / (double(input_.count()) / input_.sizes[0] / groups_);
  }
  Value spread(const Expr& expr) const {
    Dims sizes = input_.sizes;
    std::fill(sizes.begin() + 3, sizes.end(), 1);
    return lowering_.keep(expr, {sizes}, DType::Float32);
  }

 private:
  Lowering& lowering_;
  const Call& call_;
  int64_t groups_;
  Recorded input_;
};

bool group_norm(Lowering& lowering, const Call& call) {
  const GroupNorm norm(lowering, call, 0, call[6].toInt());
  const Value x = lowering.read(norm.image(call.in(0)));
  const Value mean = lowering.keep(norm.mean_by_group(norm.sum_by_channel(x)));
  const Expr centred = x - norm.spread(mean);
  const Value inverse =
      lowering.keep(1 / sqrt(norm.mean_by_group(norm.sum_by_channel(centred * centred)) + call.number(7)));
  lowering.write(norm.by_group(call.out(1)), mean);
  lowering.write(norm.by_group(call.out(2)), inverse);
  lowering.write(norm.image(call.out()),
                 multiply_add(centred, norm.spread(inverse * norm.parameter(1, 1)), norm.parameter(2, 0)));
  return true;
}

bool group_norm_backward(Lowering& lowering, const Call& call) {
  const GroupNorm norm(lowering, call, 1, call[8].toInt());
  const Value gradient = lowering.read(norm.image(call.in(0))),
              inverse = lowering.read(norm.by_group(call.in(3)));
  const Expr centred =
      lowering.read(norm.image(call.in(1))) - norm.spread(lowering.read(norm.by_group(call.in(2))));
  const Value total = norm.sum_by_channel(gradient), moment = norm.sum_by_channel(gradient * centred);
  if (call.gives(1)) lowering.write(norm.by_channel(call.out(1)), lowering.sum(moment * inverse, {0}));
  if (call.gives(2)) lowering.write(norm.by_channel(call.out(2)), lowering.sum(total, {0}));
  if (!call.gives(0)) return true;
  const Expr scale = inverse * norm.parameter(4, 1);
  const Value slope = norm.spread(-norm.mean_by_group(moment * scale) * inverse * inverse);
  const Value offset = norm.spread(-norm.mean_by_group(total * scale));
  lowering.write(norm.image(call.out()),
                 multiply_add(gradient, norm.spread(scale), multiply_add(centred, slope, offset)));
  return true;
}

}  // namespace

void add_normalization_rules(Rules& rules) {
  rules.add("native_batch_norm", batch_norm);
  rules.add("native_batch_norm_backward",
            [](Lowering& lowering, const Call& call) { return batch_norm_backward(lowering, call, false); });
  // These also pass on a workspace of bytes, which the rules leave empty.
  const auto has_loop_dtypes = [](const Call& call) {
    return compute::is_loop_dtype(call.in(0).dtype) && call.in(2).dtype == DType::Float32;
  };
  rules.add(
      "cudnn_batch_norm",
      [=](Lowering& lowering, const Call& call) {
        return has_loop_dtypes(call) && batch_norm(lowering, call);
      },
      Rules::Indices::Yes);
  rules.add(
      "cudnn_batch_norm_backward",
      [=](Lowering& lowering, const Call& call) {
        return has_loop_dtypes(call) && batch_norm_backward(lowering, call, true);
      },
      Rules::Indices::Yes);
  rules.add("native_layer_norm", layer_norm);
  rules.add("native_layer_norm_backward", layer_norm_backward);
  rules.add("native_group_norm", group_norm);
  rules.add("native_group_norm_backward", group_norm_backward);
}

}  // namespace lockstep::replay
