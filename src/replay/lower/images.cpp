// Convolution, pooling and upsampling, all on channels-last images.

#include "compute/convolution.h"
#include "compute/pooling.h"
#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

using compute::Window;
using Product = compute::Convolution::Product;

// A sequence is an image of one row.
Recorded as_image(const Recorded& tensor) { return tensor.sizes.size() == 3 ? tensor.unsqueezed(2) : tensor; }

Value read_image(Lowering& lowering, const Recorded& tensor) {
  return lowering.in_order(lowering.read(as_image(tensor)), channels_last(4));
}

Value new_image(Lowering& lowering, const Dims& sizes, DType dtype) {
  return lowering.allocate(sizes, channels_last(4), dtype, Builder::Pull::Image);
}

// The value of an argument that has one for each side, or one for both.
int64_t along(const c10::IValue& argument, size_t side) {
  const Dims values = argument.toIntVector();
  return values[std::min(side, values.size() - 1)];
}

// A transposed convolution is the input gradient of a plain one, so this speaks of the plain one's two sides.
class Convolution {
 public:
  // `options` is the number of the argument "stride", which the others follow.
  Convolution(Lowering& lowering, const Call& call, const Recorded& input, const Recorded& weight,
              const Recorded& output, size_t options)
      : transposed(call[options + 3].toBool()), lowering_(lowering), weight_(as_image(weight)) {
    const Recorded &in = transposed ? output : input, &out = transposed ? input : output;
    shape_ = {.dtype = in.dtype,
              .batch = in.sizes[0],
              .in_channels = in.sizes[1],
              .out_channels = out.sizes[1],
              .groups = call[options + 5].toInt()};
    for (size_t dim = 2; dim < in.sizes.size(); ++dim) {
      (dim + 1 == in.sizes.size() ? shape_.columns : shape_.rows) = {in.sizes[dim],
                                                                     out.sizes[dim],
                                                                     weight.sizes[dim],
                                                                     along(call[options], dim - 2),
                                                                     along(call[options + 1], dim - 2),
                                                                     along(call[options + 2], dim - 2)};
    }
    order_ = lowering.read(weight_).lies_in(row_major(4)) ? row_major(4) : channels_last(4);
    std::ranges::copy(dense_strides(weight_.sizes, order_), shape_.weight_strides.begin());
  }

  Value weight() const { return lowering_.in_order(lowering_.read(weight_), order_); }

  std::optional<Value> emit(Product product, const Value& first, const Value& second,
                            const std::optional<Value>& bias = {}) {
    shape_.product = product, shape_.has_bias = bias.has_value();
    const compute::Convolution shape = has_rows_as_samples() ? by_rows(shape_) : shape_;
    Kernels kernel = lowering_.graph.kernels_for(shape);
    if (!kernel) return std::nullopt;
    const bool of_weight = product == Product::WeightGradient;
    const Dims sizes = product == Product::Output
                           ? Dims{shape_.batch, shape_.out_channels, shape_.rows.out, shape_.columns.out}
                           : Dims{shape_.batch, shape_.in_channels, shape_.rows.in, shape_.columns.in};
    Value result = of_weight ? lowering_.allocate(weight_.sizes, order_, shape_.dtype, Builder::Pull::None)
                             : new_image(lowering_, sizes, shape_.dtype);
    std::vector<Builder::Use> uses = {
        {first, 0}, {second, of_weight ? 0 : -1}, {result, of_weight ? -1 : 0, true}};
    for (auto& [value, axis, written] : uses) {
      if (axis != 0 || !has_rows_as_samples()) continue;
      value.dims[0].push_back(value.dims[2][0]);
      value.dims = {coalesced(value.dims[0]), value.dims[1], {}, value.dims[3]};
    }
    if (bias) uses.push_back({*bias});
    lowering_.add(std::move(kernel), shape.batch, uses,
                  c10::str(std::array{"", "input ", "weight "}[static_cast<int>(product)],
                           at::IntArrayRef(first.sizes()), ' ', at::IntArrayRef(weight_.sizes)));
    return result;
  }

  const bool transposed;

 private:
  // Where a row depends on no other, a large image can go through the cache a few rows at a time.
  bool has_rows_as_samples() const {
    const Window& rows = shape_.rows;
    return rows.taps == 1 && rows.stride == 1 && rows.padding == 0 && rows.in > 1 &&
           rows.in * shape_.columns.in * std::max(shape_.in_channels, shape_.out_channels) > kLargeImage;
  }
  static compute::Convolution by_rows(compute::Convolution shape) {
    shape.batch *= std::exchange(shape.rows, {}).in;
    return shape;
  }

  static constexpr int64_t kLargeImage = 32 << 10;

  Lowering& lowering_;
  Recorded weight_;
  std::vector<int> order_;
  compute::Convolution shape_;
};

bool convolution(Lowering& lowering, const Call& call) {
  if (call.out().sizes.size() > 4 || (call.has(2) && call.in(2).dtype != call.out().dtype)) return false;
  Convolution conv(lowering, call, call.in(0), call.in(1), call.out(), 3);
  std::optional<Value> bias;
  if (call.has(2) && !conv.transposed) bias = lowering.in_order(lowering.read(call.in(2)), {0});
  const auto result = conv.emit(conv.transposed ? Product::InputGradient : Product::Output,
                                read_image(lowering, call.in(0)), conv.weight(), bias);
  if (!result) return false;
  if (bias || !call.has(2)) return lowering.bind(as_image(call.out()), *result), true;
  lowering.write(as_image(call.out()), *result + lowering.read(call.in(2).unsqueezed(1).unsqueezed(1)));
  return true;
}

bool convolution_backward(Lowering& lowering, const Call& call) {
  if (call.in(0).sizes.size() > 4) return false;
  Convolution conv(lowering, call, call.in(1), call.in(2), call.in(0), 4);
  const Value gradient = read_image(lowering, call.in(0));
  const c10::List<bool> wanted = call[10].toBoolList();
  const Value of_bias = lowering.sum(gradient, {0, 2, 3});
  std::optional<Value> of_input, of_weight;
  if (wanted[1]) {
    const Value input = read_image(lowering, call.in(1));
    of_weight = conv.emit(Product::WeightGradient, conv.transposed ? input : gradient,
                          conv.transposed ? gradient : input);
  }
  if (wanted[0])
    of_input = conv.emit(conv.transposed ? Product::Output : Product::InputGradient, gradient, conv.weight());
  if (wanted[0] != of_input.has_value() || wanted[1] != of_weight.has_value()) return false;
  if (of_input) lowering.bind(as_image(call.out(0)), *of_input);
  if (of_weight) lowering.bind(as_image(call.out(1)), *of_weight);
  if (wanted[2]) lowering.write(call.out(2).unsqueezed(0).unsqueezed(2).unsqueezed(2), of_bias);
  return true;
}

using Kind = compute::Pooling::Kind;

// `options` is the number of the argument "kernel_size". Adaptive pooling has none.
std::optional<compute::Pooling> pooling_of(const Call& call, Kind kind, const Recorded& in,
                                           const Recorded& out, std::optional<size_t> options) {
  if (in.sizes.size() != 4 || !compute::is_loop_dtype(in.dtype) || in.dtype == DType::Bool)
    return std::nullopt;
  const bool is_max = kind == Kind::Max || kind == Kind::MaxGradient;
  compute::Pooling pooling{kind, in.dtype, in.sizes[0], in.sizes[1]};
  for (const size_t side : {0, 1}) {
    Window& window = side == 0 ? pooling.rows : pooling.columns;
    window = {in.sizes[2 + side], out.sizes[2 + side]};
    if (!options) {
      if (window.in % window.out != 0) return std::nullopt;
      window.taps = window.stride = window.in / window.out;
      continue;
    }
    window.taps = along(call[*options], side);
    window.stride = call[*options + 1].toIntVector().empty() ? window.taps : along(call[*options + 1], side);
    window.padding = along(call[*options + 2], side);
    if (is_max) window.dilation = along(call[*options + 3], side);
  }
  if (options && !is_max) {
    if (call.has(*options + 5)) return std::nullopt;
    pooling.count_include_pad = call[*options + 4].toBool();
  }
  return pooling;
}

Rule pooling_rule(Kind kind, std::optional<size_t> options) {
  return [=](Lowering& lowering, const Call& call) {
    const bool forward = kind == Kind::Max || kind == Kind::Average;
    if (kind == Kind::Max && !lowering.serves_only(call.out(1), "max_pool2d_with_indices_backward"))
      return false;
    if (kind == Kind::MaxGradient && !lowering.private_results.contains(call.in(7).buffer)) return false;
    const Recorded from = call.in(0), to = call.out();
    const auto pooling = pooling_of(call, kind, forward ? from : to, forward ? to : from, options);
    Kernels kernel = pooling ? lowering.graph.kernels_for(*pooling) : Kernels();
    if (!kernel) return false;
    const Value result = new_image(lowering, to.sizes, to.dtype);
    std::vector<Builder::Use> uses = {{read_image(lowering, from), 0}, {result, 0, true}};
    if (kind == Kind::Max) {
      uses.push_back({new_image(lowering, to.sizes, DType::UInt8), 0, true});
      lowering.private_results[call.out(1).buffer] = {uses.back().value};
    }
    if (kind == Kind::MaxGradient)
      uses.insert(uses.begin() + 1, {lowering.private_results[call.in(7).buffer][0], 0});
    lowering.add(std::move(kernel), to.sizes[0], uses);
    lowering.bind(to, result);
    return true;
  };
}

// By whole factors, with the large image seen as [samples, channels, rows, repeats, columns, repeats].
Rule upsampling_rule(bool backward) {
  return [=](Lowering& lowering, const Call& call) {
    const Recorded small = backward ? call.out() : call.in(0), large = backward ? call.in(0) : call.out();
    for (const size_t side : {0, 1}) {
      const size_t scale = (backward ? 3 : 2) + side;
      const int64_t factor = large.sizes[2 + side] / small.sizes[2 + side];
      if (factor * small.sizes[2 + side] != large.sizes[2 + side] ||
          (call.has(scale) && call.number(scale) != factor))
        return false;
    }
    const Recorded once = small.unsqueezed(4).unsqueezed(3),
                   repeated = large.split(3, small.sizes[3]).split(2, small.sizes[2]);
    if (backward) return lowering.write(once, lowering.sum(lowering.read(repeated), {3, 5})), true;
    const Value result =
        lowering.allocate(repeated.sizes, channels_last(6), large.dtype, Builder::Pull::Image);
    lowering.assign(result, lowering.read(once));
    lowering.bind(repeated, result);
    return true;
  };
}

}  // namespace

void add_image_rules(Rules& rules) {
  rules.add("convolution", convolution);
  rules.add("convolution_backward", convolution_backward);
  rules.add("max_pool2d_with_indices", pooling_rule(Kind::Max, 1), Rules::Indices::Yes);
  rules.add("max_pool2d_with_indices_backward", pooling_rule(Kind::MaxGradient, 2), Rules::Indices::Yes);
  rules.add("avg_pool2d", pooling_rule(Kind::Average, 1));
  rules.add("avg_pool2d_backward", pooling_rule(Kind::AverageGradient, 2));
  rules.add("_adaptive_avg_pool2d", pooling_rule(Kind::Average, std::nullopt));
  rules.add("_adaptive_avg_pool2d_backward", pooling_rule(Kind::AverageGradient, std::nullopt));
  rules.add("upsample_nearest2d", upsampling_rule(/*backward=*/false));
  rules.add("upsample_nearest2d_backward", upsampling_rule(/*backward=*/true));
}

}  // namespace lockstep::replay
