#include "kernels/reduce.h"

#include <gmock/gmock.h>
#include <torch/torch.h>

#include "support/instruction_sets.h"

namespace lockstep::kernels {
namespace {

using torch::Tensor;
using enum ReduceOp;

std::byte* bytes_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

bool equal_with_nans(const Tensor& a, const Tensor& b) {
  return ((a == b) | (a.isnan() & b.isnan())).all().item<bool>();
}

Tensor combine(const Tensor& a, const Tensor& b, ReduceOp op) {
  if (op == Min) return torch::minimum(a, b);
  if (op == Max) return torch::maximum(a, b);
  if (op >= BitAnd) return op == BitAnd ? a & b : op == BitOr ? a | b : a ^ b;
  return op == Product ? a * b : a + b;
}

TEST(Reduce, MatchesATenOnRandomBits) {
  const std::pair<DType, torch::Dtype> types[] = {
      {DType::UInt8, torch::kByte},    {DType::Int8, torch::kChar},      {DType::Int16, torch::kShort},
      {DType::Int32, torch::kInt},     {DType::Int64, torch::kLong},     {DType::Float16, torch::kHalf},
      {DType::Float32, torch::kFloat}, {DType::Float64, torch::kDouble}, {DType::BFloat16, torch::kBFloat16}};
  on_each_instruction_set([&] {
    torch::manual_seed(0);
    for (const auto& [dtype, type] : types) {
      for (const ReduceOp op : {Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor}) {
        if (!can_reduce(dtype, op)) continue;
        // Random bits bring NaNs, infinities, subnormals and overflow. The slice spoils the alignment.
        const Tensor inputs = torch::randint(256, {3, 5004 * 8}, torch::kByte).view(type).slice(1, 1);
        const Tensor wide =
            size_of(dtype) == 2 && inputs.is_floating_point() ? inputs.to(torch::kFloat) : inputs;
        Tensor expected = combine(combine(wide[0], wide[1], op), wide[2], op);
        const Tensor three = torch::full_like(expected, 3);
        if (op == Avg)
          expected = expected.is_floating_point() ? expected / three : torch::div(expected, three, "trunc");
        expected = expected.to(type);

        const Tensor copy = torch::empty_like(expected);
        const std::byte* sources[] = {bytes_of(inputs[0]), bytes_of(inputs[1]), bytes_of(inputs[2])};
        std::byte* targets[] = {bytes_of(inputs[1]), bytes_of(copy)};
        reduce({dtype, op, 3}, sources, targets, copy.nbytes());
        EXPECT_TRUE(equal_with_nans(copy, expected) && equal_with_nans(inputs[1], expected))
            << name_of(dtype) << ", operation " << static_cast<int>(op);
      }
    }
  });
}

TEST(Halves, ConvertAsInATen) {
  on_each_instruction_set([] {
    for (const auto& [dtype, type] :
         {std::pair(DType::Float16, torch::kHalf), {DType::BFloat16, torch::kBFloat16}}) {
      const Tensor all = torch::arange(-32768, 32768 + 3).to(torch::kShort).view(type);
      const Tensor wide = torch::empty({all.numel()});
      widen(dtype, bytes_of(all), wide.data_ptr<float>(), all.numel());
      EXPECT_TRUE(equal_with_nans(wide, all.to(torch::kFloat))) << name_of(dtype);

      // Every value, every tie between neighbours, and the floats on either side of each tie.
      const Tensor ties = (wide / 2 + wide.roll(1) / 2).view(torch::kInt);
      const Tensor floats =
          torch::cat({wide.view(torch::kInt), ties, ties - 1, ties + 1}).view(torch::kFloat);
      const Tensor halves = torch::empty({floats.numel()}, type);
      narrow(dtype, floats.data_ptr<float>(), bytes_of(halves), floats.numel());
      EXPECT_TRUE(equal_with_nans(halves, floats.to(type))) << name_of(dtype);
    }
  });
}

}  // namespace
}  // namespace lockstep::kernels
