// Convolution and pooling.

#include <fmt/format.h>

#include "compute/convolution.h"
#include "compute/harness.h"
#include "compute/pooling.h"
#include "compute/winograd.h"

namespace lockstep::compute {
namespace {

using kernels::DType;
using Product = Convolution::Product;
using Pair = std::array<int64_t, 2>;

Window window_of(int64_t in, int64_t taps, int64_t stride, int64_t padding, int64_t dilation = 1) {
  const int64_t span = (taps - 1) * dilation + 1;
  in = std::max(in, span - 2 * padding);
  return {in, (in + 2 * padding - span) / stride + 1, taps, stride, padding, dilation};
}

Window some_window(int64_t largest) {
  return window_of(between(1, largest), one_of({1, 1, 2, 3, 3, 5}), one_of({1, 1, 2, 3}),
                   one_of({0, 0, 1, 1, 3}), one_of({1, 1, 1, 2, 3}));
}

std::string describe(const Window& window) {
  const auto [in, out, taps, stride, padding, dilation] = window;
  return fmt::format("{} to {} by {} taps, stride {}, padding {}, dilation {}", in, out, taps, stride,
                     padding, dilation);
}

Tensor some_images(int64_t batch, int64_t channels, int64_t rows, int64_t columns, DType dtype) {
  return torch::randn({batch, rows, columns, channels}).to(torch_type(dtype)).permute({0, 3, 1, 2});
}

/// From the input, the weight and the output's gradient, in float64.
Tensor reference(const Convolution& c, const std::array<Tensor, 3>& operands) {
  const auto [x, w, y] = std::array{operands[0].to(torch::kDouble), operands[1].to(torch::kDouble),
                                    operands[2].to(torch::kDouble)};
  const Pair stride = {c.rows.stride, c.columns.stride}, padding = {c.rows.padding, c.columns.padding};
  const Pair dilation = {c.rows.dilation, c.columns.dilation};
  if (c.product == Product::Output) return torch::conv2d(x, w, {}, stride, padding, dilation, c.groups);
  const bool of_input = c.product == Product::InputGradient;
  const auto gradients =
      torch::convolution_backward(y.contiguous(), x.contiguous(), w.contiguous(), {}, stride, padding,
                                  dilation, false, {0, 0}, c.groups, {of_input, !of_input, false});
  return of_input ? std::get<0>(gradients) : std::get<1>(gradients);
}

/// Chooses the product, the weight's layout and the bias. False if it was left to ATen, as bfloat16 may be.
bool check(Convolution c, bool by_winograd = false) {
  c.product = static_cast<Product>(between(0, 2));
  c.has_bias = c.product == Product::Output && one_in(2);
  SCOPED_TRACE(fmt::format("product {} of {} samples, {} to {} channels in {} groups; {}; {}",
                           static_cast<int>(c.product), c.batch, c.in_channels, c.out_channels, c.groups,
                           describe(c.rows), describe(c.columns)));
  const Tensor x = some_images(c.batch, c.in_channels, c.rows.in, c.columns.in, c.dtype);
  const Tensor y = some_images(c.batch, c.out_channels, c.rows.out, c.columns.out, c.dtype);
  Tensor w = some_images(c.out_channels, c.in_channels / c.groups, c.rows.taps, c.columns.taps, c.dtype);
  if (one_in(2)) w = w.contiguous();
  std::ranges::copy(w.strides(), c.weight_strides.begin());
  const Tensor bias = torch::randn({c.out_channels}).to(x.dtype());
  std::vector<Operand> operands = {{x, 0}, {w}, {y, 0, true}};
  if (c.product == Product::InputGradient) operands = {{y, 0}, {w}, {x, 0, true}};
  if (c.product == Product::WeightGradient) operands = {{y, 0}, {x, 0}, {w, {}, true}};

  Tensor expected = reference(c, {x, w, y});
  if (c.has_bias) {
    operands.push_back({bias});
    expected += bias.view({-1, 1, 1});
  }
  const bool poisoned = one_in(4);
  if (poisoned) {
    // ATen would multiply it by padding too, so its reach is counted instead.
    const Tensor& victim = operands[between(0, 1)].tensor;
    poison(victim);
    const auto marks = [&](const Tensor& t) {
      return t.is_same(victim) ? ~t.isfinite() : torch::ones_like(t);
    };
    expected.masked_fill_(reference(c, {marks(x), marks(w), marks(y)}) > 0, NAN);
  }

  const auto kernel = by_winograd ? plan_winograd(c, some_threads(), INFINITY) : plan(c, some_threads());
  if (!kernel && c.dtype == DType::BFloat16) return false;
  if (!kernel) return ADD_FAILURE() << "left to ATen", false;
  run_in_slices(*kernel, operands, c.batch);
  const bool may_be_winograd = c.groups == 1 && c.columns.stride == 1 && c.columns.taps >= 3;
  expect_close(operands[2].tensor, expected, c.dtype == DType::Float32 ? 1e-5 : 4e-3,
               poisoned && may_be_winograd);
  return true;
}

Convolution some_convolution(DType dtype, int64_t groups, int64_t in, int64_t out, int64_t side) {
  return {.dtype = dtype,
          .batch = between(1, 7),
          .in_channels = groups * in,
          .out_channels = groups * out,
          .groups = groups,
          .rows = one_in(6) ? Window{} : some_window(side),
          .columns = some_window(side)};
}

int64_t some_channels() { return between(1, one_of({3, 20, 90})); }

TEST(Convolution, MatchesATenWithAnyWindowAndGroups) {
  for_random_cases(300, [] {
    check(some_convolution(DType::Float32, one_of({1, 1, 2, 3}), some_channels(), some_channels(),
                           one_of({3, 14})));
  });
}

TEST(Convolution, MatchesATenInNarrowGroups) {
  for_random_cases(100, [] {
    check(some_convolution(DType::Float32, between(1, 9), one_of({2, 4, 8, 12}), between(1, 8), 12));
  });
}

TEST(Convolution, MatchesATenDepthwise) {
  for_random_cases(
      60, [] { check(some_convolution(DType::Float32, between(2, 150), 1, one_of({1, 1, 1, 2}), 16)); });
}

TEST(Convolution, MatchesATenOnLargeImages) {
  for_random_cases(30,
                   [] { check(some_convolution(DType::Float32, 1, between(1, 20), between(1, 20), 70)); });
}

TEST(Convolution, MatchesATenWithWeightsLargerThanTheCache) {
  for_random_cases(30, [] {
    check(some_convolution(DType::Float32, one_of({1, 1, 2}), between(100, 330), between(100, 330), 5));
  });
}

TEST(Convolution, MatchesATenWithOneTap) {
  for_random_cases(30, [] {
    Convolution convolution = some_convolution(DType::Float32, 1, some_channels(), some_channels(), 1);
    convolution.rows = convolution.columns = window_of(between(1, 9), 1, 1, 0);
    check(convolution);
  });
}

TEST(Convolution, MatchesATenInBFloat16) {
  int planned = 0;
  for_random_cases(60, [&] {
    planned += check(some_convolution(DType::BFloat16, between(1, 2), some_channels(), some_channels(), 9));
  });
  EXPECT_GT(planned, 0);
}

void check_winograd(int64_t in, int64_t out, int64_t side) {
  Convolution convolution = some_convolution(DType::Float32, 1, in, out, 1);
  const int64_t taps = one_of({3, 3, 3, 5});
  convolution.rows = window_of(between(1, side), one_in(5) ? 1 : taps, 1, one_of({0, 0, 1, 3}));
  convolution.columns = window_of(between(1, side), taps, 1, one_of({0, 0, 1, 3}));
  if (one_in(6)) convolution.rows = convolution.columns = window_of(2, 3, 1, 1);
  if (in < 100 && one_in(2)) convolution.batch *= 3;
  check(convolution, true);
}

TEST(Convolution, MatchesATenByWinograd) {
  for_random_cases(200, [] { check_winograd(some_channels(), some_channels(), one_of({3, 10, 24})); });
}

TEST(Convolution, MatchesATenByWinogradWithWeightsLargerThanTheCache) {
  for_random_cases(12, [] { check_winograd(between(100, 260), between(100, 260), one_of({4, 20})); });
}

Window some_pooling_window(bool is_max, bool ceil_mode) {
  const int64_t taps = between(1, 4);
  Window window =
      window_of(between(4, 14), taps, between(1, 3), between(0, taps / 2), is_max ? between(1, 2) : 1);
  const int64_t last_end = (window.out - 1) * window.stride + (taps - 1) * window.dilation + 1;
  if (ceil_mode && last_end < window.in + 2 * window.padding &&
      window.out * window.stride < window.in + window.padding)
    ++window.out;
  return window;
}

void check_pooling(bool is_max) {
  const bool ceil_mode = one_in(2);
  Pooling p = {is_max ? Pooling::Kind::Max : Pooling::Kind::Average,
               one_in(3) ? DType::BFloat16 : DType::Float32,
               between(1, 9),
               some_channels(),
               some_pooling_window(is_max, ceil_mode),
               some_pooling_window(is_max, ceil_mode),
               one_in(2)};
  SCOPED_TRACE(describe(p.rows) + "; " + describe(p.columns));
  // Rounding brings ties.
  const Tensor x = some_images(p.batch, p.channels, p.rows.in, p.columns.in, p.dtype).round_();
  const Tensor y = some_images(p.batch, p.channels, p.rows.out, p.columns.out, p.dtype);
  const Tensor y_gradient = torch::randn_like(y), x_gradient = torch::empty_like(x);
  x.masked_fill_(torch::rand(x.sizes()) < one_of({0, 3}) / 10.0, one_in(2) ? NAN : -INFINITY);
  poison(y_gradient);

  const Tensor exact = x.to(torch::kDouble).contiguous().requires_grad_();
  const Pair taps = {p.rows.taps, p.columns.taps}, stride = {p.rows.stride, p.columns.stride};
  const Pair padding = {p.rows.padding, p.columns.padding}, dilation = {p.rows.dilation, p.columns.dilation};
  const Tensor expected =
      is_max ? torch::max_pool2d(exact, taps, stride, padding, dilation, ceil_mode)
             : torch::avg_pool2d(exact, taps, stride, padding, ceil_mode, p.count_include_pad);
  expected.backward(y_gradient.to(torch::kDouble));

  const Tensor winners = torch::empty_like(y, torch::kByte);
  std::vector<Operand> forward = {{x, 0}, {y, 0, true}}, backward = {{y_gradient, 0}, {x_gradient, 0, true}};
  if (is_max) {
    forward.push_back({winners, 0, true});
    backward.insert(backward.begin() + 1, {winners, 0});
  }
  for (const auto& operands : {forward, backward}) {
    const auto kernel = plan(p, some_threads());
    ASSERT_TRUE(kernel);
    run_in_slices(*kernel, operands, p.batch);
    p.kind = is_max ? Pooling::Kind::MaxGradient : Pooling::Kind::AverageGradient;
  }
  const double tolerance = p.dtype == DType::Float32 ? 1e-6 : 4e-3;
  expect_close(y, expected.detach(), tolerance);
  expect_close(x_gradient, exact.grad(), tolerance);
  if (is_max) {
    EXPECT_TRUE(y.isnan().equal(expected.isnan()));
  }
}

TEST(Pooling, TakesTheMaximumThatATenTakes) {
  for_random_cases(100, [] { check_pooling(true); });
}

TEST(Pooling, AveragesAsATenDoes) {
  for_random_cases(100, [] { check_pooling(false); });
}

TEST(Pooling, LeavesAMaximumOfMoreTapsThanAByteCountsToATen) {
  const Window side = window_of(17, 17, 1, 0);
  EXPECT_FALSE(plan(Pooling{.rows = side, .columns = side}, 1));
  EXPECT_FALSE(plan(Pooling{.kind = Pooling::Kind::MaxGradient, .rows = side, .columns = side}, 1));
}

}  // namespace
}  // namespace lockstep::compute
