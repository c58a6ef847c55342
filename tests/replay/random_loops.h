#pragma once

// Loops, and their plain evaluation in float64, against which any device's kernels can be checked.

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <random>

#include "replay/graph.h"
#include "replay/indexing.h"

namespace lockstep::replay {

/// Gives a kernel that works on the host's memory.
using Planner = std::function<std::unique_ptr<compute::Kernel>(const Loop&)>;
using Random = std::mt19937;

inline int64_t below(Random& random, int64_t limit) { return static_cast<int64_t>(random() % limit); }

inline double evaluate(Op op, double a, double b, double c) {
  const double below_a = std::erfc(-a / std::numbers::sqrt2) / 2;
  switch (op) {
    case Op::Negate:
      return -a;
    case Op::Abs:
      return std::abs(a);
    case Op::Sqrt:
      return std::sqrt(a);
    case Op::Relu:
      return a < 0 ? 0 : a;
    case Op::RoundToBFloat16: {
      const double unit = std::exp2(std::logb(a) - 7);
      return std::isnormal(a) ? std::nearbyint(a / unit) * unit : a;
    }
    case Op::Exp:
      return static_cast<float>(std::exp(a));
    case Op::Log:
      return std::log(a);
    case Op::Tanh:
      return std::tanh(a);
    case Op::Sigmoid:
      return 1 / (1 + std::exp(-a));
    case Op::Gelu:
      return a * below_a;
    case Op::GeluSlope:
      return below_a + a * std::exp(-a * a / 2) / std::sqrt(2 * std::numbers::pi);
    case Op::Add:
      return a + b;
    case Op::Subtract:
      return a - b;
    case Op::Multiply:
      return a * b;
    case Op::Divide:
      return a / b;
    case Op::Max:
      return std::isnan(b) ? b : std::max(a, b);
    case Op::Min:
      return std::isnan(b) ? b : std::min(a, b);
    case Op::Less:
      return a < b;
    case Op::LessOrEqual:
      return a <= b;
    case Op::Equal:
      return a == b;
    case Op::ZeroUnlessPositive:
      return a <= 0 ? 0 : b;
    case Op::MultiplyAdd:
      return a * b + c;
    case Op::Select:
      return a == 0 ? c : b;
    case Op::Clamp:
      return std::min(std::max(a, b), c);
    default:
      return b < a && a < c;
  }
}

inline int arity_of(Op op) { return op < Op::Add ? 1 : op < Op::MultiplyAdd ? 2 : 3; }

// A loop with a buffer for each access, both as the kernel's bytes and as exact values.
class Case {
 public:
  explicit Case(Dims sizes) : loop_{std::move(sizes)} {}

  int add(const Instruction& instruction) {
    loop_.code.push_back(instruction);
    return static_cast<int>(loop_.code.size()) - 1;
  }

  Access buffer(const Dims& strides, DType dtype, const std::function<double()>& fill) {
    const Access access{static_cast<int>(exact_.size()), 0, strides, dtype};
    std::vector<double>& values =
        exact_.emplace_back(loop_.unit_extent(access) + (loop_.sizes[0] - 1) * strides[0]);
    std::ranges::generate(values, fill);
    bytes_.emplace_back(values.size() * size_of(dtype));
    for (size_t i = 0; i < values.size(); ++i) {
      const uint32_t bits = std::bit_cast<uint32_t>(static_cast<float>(values[i]));
      const uint64_t word = dtype == DType::Float32    ? bits
                            : dtype == DType::BFloat16 ? bits >> 16
                                                       : static_cast<int64_t>(values[i]);
      std::memcpy(&bytes_.back()[i * size_of(dtype)], &word, size_of(dtype));
    }
    return access;
  }

  void check(const Planner& planner, int64_t slice, double tolerance) {
    const auto kernel = planner(loop_);
    std::vector<std::byte> scratch(kernel->scratch_bytes());
    const auto operands_from = [&](int64_t unit) {
      std::vector<std::byte*> operands;
      for (const Instruction& instruction : loop_.code) {
        if (!instruction.touches_memory()) continue;
        const Access& access = instruction.access;
        operands.push_back(
            &bytes_[access.buffer]
                   [loop_.has_axis(instruction) ? unit * access.strides[0] * size_of(access.dtype) : 0]);
      }
      return operands;
    };
    kernel->prepare(operands_from(0), scratch.data());
    for (int64_t unit = 0; unit < loop_.sizes[0]; unit += slice)
      kernel->run(operands_from(unit), scratch.data(), unit, std::min(slice, loop_.sizes[0] - unit));
    kernel->finish(operands_from(0), scratch.data());

    evaluate_exactly();
    for (const Instruction& instruction : loop_.code) {
      if (is_store(instruction.op)) compare(instruction.access, tolerance);
    }
  }

 private:
  void evaluate_exactly() {
    for (const Instruction& instruction : loop_.code) {
      if (is_reduction(instruction.op))
        std::ranges::fill(exact_[instruction.access.buffer], instruction.op == Op::StoreSum ? 0 : -INFINITY);
    }
    std::vector<double> values(loop_.code.size());
    for (int64_t point = 0; point < loop_.points(); ++point) {
      for (size_t i = 0; i < values.size(); ++i) {
        const auto& [op, inputs, constant, access] = loop_.code[i];
        int64_t position = 0, rest = point;
        for (size_t dim = 0; dim < access.strides.size(); rest /= loop_.sizes[dim++])
          position += rest % loop_.sizes[dim] * access.strides[dim];
        const auto input = [&](int which) { return inputs[which] < 0 ? 1 : values[inputs[which]]; };
        double& value = access.buffer >= 0 && is_store(op) ? exact_[access.buffer][position] : values[i];
        value = op == Op::Load       ? exact_[access.buffer][position]
                : op == Op::Index    ? position
                : op == Op::Constant ? constant
                : op == Op::Store    ? input(0)
                : op == Op::StoreSum ? value + input(0) * input(1)
                : op == Op::StoreMax ? std::max(value, input(0))
                                     : evaluate(op, input(0), input(1), input(2));
      }
    }
  }

  void compare(const Access& access, double tolerance) {
    for (size_t i = 0; i < exact_[access.buffer].size(); ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, &bytes_[access.buffer][i * size_of(access.dtype)], size_of(access.dtype));
      const bool is_half = access.dtype == DType::BFloat16;
      const double actual = std::bit_cast<float>(is_half ? bits << 16 : bits),
                   exact = exact_[access.buffer][i];
      if (actual == exact || (std::isnan(actual) && std::isnan(exact))) continue;
      ASSERT_NEAR(actual, exact, (is_half ? 0x1p-8 : tolerance) * std::max(1.0, std::abs(exact)))
          << "at " << i;
    }
  }

  Loop loop_;
  std::vector<std::vector<double>> exact_;
  std::vector<std::vector<std::byte>> bytes_;
};

inline void check_each_operation(const Planner& planner) {
  const std::vector<double> edges = {NAN, INFINITY,   -INFINITY,  0,  -0.0, 1,
                                     -1,  1.00390625, 1.01171875, 90, -110, 1e-20F};
  for (auto op = static_cast<int>(Op::Negate); op < static_cast<int>(Op::Store); ++op) {
    SCOPED_TRACE(op);
    Random random(op);
    Case test({3001});
    Instruction instruction{static_cast<Op>(op)};
    for (int i = 0; i < arity_of(instruction.op); ++i) {
      instruction.inputs[i] = test.add({.op = Op::Load, .access = test.buffer({1}, DType::Float32, [&] {
                                          return below(random, 2) == 0
                                                     ? edges[below(random, std::ssize(edges))]
                                                     : std::normal_distribution<float>(0, 3)(random);
                                        })});
    }
    test.add(
        {Op::Store, {test.add(instruction), -1, -1}, 0, test.buffer({1}, DType::Float32, [] { return 0; })});
    test.check(planner, 3001, 1e-6);
  }
}

// The values are small integers, so that no sum is rounded.
inline void check_a_random_loop(Random& random, const Planner& planner, bool for_gpu) {
  Dims sizes(1 + below(random, 4));
  for (int64_t& size : sizes) size = std::array{2, 3, 5, 16}[below(random, 4)];
  sizes[below(random, std::ssize(sizes))] =
      std::array{1, 48, 100, 1100, 4001}[below(random, sizes.size() > 2 ? 3 : 5)];
  const auto strides = [&](bool may_skip, bool dense) {
    std::vector<int> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    if (below(random, 3) == 0) std::ranges::shuffle(order, random);
    Dims room = sizes;
    for (int64_t& size : room)
      size = may_skip && below(random, 3) == 0 ? 1 : size + (!dense && below(random, 5) == 0);
    Dims result = dense_strides(room, order);
    for (size_t dim = 0; dim < room.size(); ++dim) result[dim] *= room[dim] >= sizes[dim];
    return result;
  };
  Case test(sizes);
  int last = test.add({.op = Op::Constant, .constant = 2});
  const auto any = [&] { return static_cast<int>(below(random, last + 1)); };
  for (int64_t loads = 1 + below(random, 14); loads > 0; --loads) {
    const DType dtype = std::array{DType::Float32, DType::Float32, DType::BFloat16, DType::Bool,
                                   DType::Int64}[below(random, 5)];
    const Access access = test.buffer(strides(true, false), dtype, [&] {
      return dtype == DType::Bool ? below(random, 2) : below(random, 5) - 2;
    });
    last = test.add({.op = Op::Load, .access = access});
  }
  const int index = test.add({.op = Op::Index, .access = {.strides = strides(true, false)}});
  last = test.add({Op::Less, {index, 1, -1}});
  const auto value = [&] {
    const int chosen = any();
    return chosen == index ? last : chosen;
  };
  for (int64_t steps = below(random, 16); steps > 0; --steps) {
    const Op op =
        std::array{Op::Add, Op::Subtract, Op::Max, Op::Select, Op::Relu, Op::Clamp}[below(random, 6)];
    last = test.add({op, {value(), arity_of(op) > 1 ? value() : -1, arity_of(op) > 2 ? value() : -1}});
    if (below(random, 6) == 0)
      last = test.add({Op::Less, {test.add({Op::Tanh, {last, -1, -1}}), 1, -1}}),
      last = test.add({Op::Add, {last, 1, -1}});
  }
  const Dims reducing = strides(true, true);
  for (int64_t stores = 1 + below(random, 4); stores > 0; --stores) {
    const Op op = std::array{Op::Store, Op::Store, Op::StoreSum, Op::StoreMax}[below(random, 4)];
    const DType dtype = op == Op::Store && below(random, 3) == 0 ? DType::BFloat16 : DType::Float32;
    const Access access =
        test.buffer(is_reduction(op) && for_gpu ? reducing : strides(is_reduction(op), is_reduction(op)),
                    dtype, [] { return 7; });
    test.add(
        {op,
         {below(random, 2) == 0 ? last : value(), op == Op::StoreSum && below(random, 2) == 0 ? 1 : -1, -1},
         0,
         access});
  }
  test.check(planner, for_gpu ? sizes[0] : 1 + below(random, 2 * sizes[0]), 1e-3);
}

}  // namespace lockstep::replay
