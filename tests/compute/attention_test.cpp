#include "compute/attention.h"

#include <fmt/format.h>

#include "compute/harness.h"

namespace lockstep::compute {
namespace {

using kernels::DType;

HeadStrides strides_of(const Tensor& tensor) {
  return {tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

/// With heads or positions outermost, and perhaps with gaps.
Tensor some_heads(const Attention& a, int64_t positions, int64_t sharing = 1) {
  const int64_t room = a.width * one_of({1, 3});
  const Tensor heads = one_in(2)
                           ? torch::randn({a.batch, a.heads / sharing, positions, room})
                           : torch::randn({a.batch, positions, a.heads / sharing, room}).transpose(1, 2);
  return heads.to(torch_type(a.dtype)).slice(3, 0, a.width);
}

/// Perhaps broadcast, and with one row that sees nothing.
Tensor some_mask(const Attention& a) {
  Tensor mask = torch::randn({one_of({1, a.batch}), one_of({1, a.heads}), one_of({1, a.queries}), a.keys});
  mask.masked_fill_(mask < -0.5, -INFINITY)[0][0][0].fill_(-INFINITY);
  return mask.to(torch_type(a.dtype)).expand({a.batch, a.heads, a.queries, a.keys});
}

void check(int64_t longest, int64_t most_heads) {
  Attention a = {.dtype = one_in(4) ? DType::BFloat16 : DType::Float32,
                 .batch = between(1, most_heads),
                 .heads = between(1, most_heads),
                 .queries = between(1, longest),
                 .keys = between(1, longest),
                 .width = one_of({1, 7, 16, 40, 64, 80}),
                 .scale = 0.25F,
                 .causal = one_in(2),
                 .has_mask = one_in(2)};
  a.sharing = one_of({1, 1, 2, 3});
  a.heads *= a.sharing;
  SCOPED_TRACE(fmt::format("{} queries, {} keys, width {}", a.queries, a.keys, a.width));
  std::vector<Operand> operands;
  const auto add = [&](const Tensor& tensor, HeadStrides& strides, bool written) {
    strides = strides_of(tensor);
    operands.push_back({tensor, 0, written});
    return tensor;
  };
  const auto run = [&](const Tensor& mask) {
    if (a.has_mask) add(mask, a.mask, false);
    const auto kernel = plan(a, some_threads());
    ASSERT_TRUE(kernel);
    run_in_slices(*kernel, operands, a.batch);
    operands.resize(5);
    for (Operand& operand : operands) operand.written = false;
  };
  const auto exact = [](const Tensor& tensor) { return tensor.to(torch::kDouble); };
  const double tolerance = a.dtype == DType::Float32 ? 1e-5 : 2e-2;

  const Tensor query = add(some_heads(a, a.queries), a.query, false),
               key = add(some_heads(a, a.keys, a.sharing), a.key, false);
  const Tensor value = add(some_heads(a, a.keys, a.sharing), a.value, false),
               output = add(some_heads(a, a.queries), a.output, true);
  const Tensor logsumexp = add(torch::empty({a.batch, a.queries, a.heads}).mT(), a.logsumexp, true);
  const Tensor mask = some_mask(a);
  const auto exact_mask = a.has_mask ? std::optional(exact(mask)) : std::nullopt;
  run(mask);
  const auto [expected, expected_sums] = torch::_scaled_dot_product_flash_attention_for_cpu(
      exact(query), exact(key), exact(value), 0, a.causal, exact_mask, a.scale);
  expect_close(output, expected, tolerance);
  expect_close(logsumexp, expected_sums, 1e-5);

  a.backward = true;
  const Tensor gradient = add(some_heads(a, a.queries), a.output_gradient, false);
  const Tensor of_query = add(some_heads(a, a.queries), a.query_gradient, true);
  const Tensor of_key = add(some_heads(a, a.keys, a.sharing), a.key_gradient, true);
  const Tensor of_value = add(some_heads(a, a.keys, a.sharing), a.value_gradient, true);
  run(mask);
  const auto gradients = torch::_scaled_dot_product_flash_attention_for_cpu_backward(
      exact(gradient), exact(query), exact(key), exact(value), expected, expected_sums, 0, a.causal,
      exact_mask, a.scale);
  expect_close(of_query, std::get<0>(gradients), tolerance);
  expect_close(of_key, std::get<1>(gradients), tolerance);
  expect_close(of_value, std::get<2>(gradients), tolerance);
}

TEST(Attention, MatchesATenWithAnyMaskAndLayout) {
  for_random_cases(80, [] { check(one_of({5, 100}), 3); });
}

TEST(Attention, MatchesATenOnLongSequences) {
  for_random_cases(10, [] { check(700, 1); });
}

TEST(Attention, LosesNoNanOrInfinity) {
  for_random_cases(30, [] {
    const Tensor inputs = torch::randn({3, 1, 1, 21, 8}), output = inputs[0].clone(),
                 sums = torch::empty({1, 1, 21});
    poison(inputs);
    const HeadStrides dense = strides_of(output);
    const auto kernel = plan(Attention{false, DType::Float32, 1, 1, 21, 21, 8, 1, false, false, dense, dense,
                                       dense, dense, strides_of(sums)},
                             1);
    run_in_slices(*kernel,
                  {{inputs[0], 0}, {inputs[1], 0}, {inputs[2], 0}, {output, 0, true}, {sums, 0, true}}, 1);
    const Tensor exact = inputs.to(torch::kDouble);
    expect_close(output, torch::_safe_softmax(exact[0].matmul(exact[1].mT()), -1).matmul(exact[2]), 1e-5);
  });
}

}  // namespace
}  // namespace lockstep::compute
