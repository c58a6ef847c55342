#pragma once

#include <cstdint>

namespace lockstep {

/// How a reduction combines the ranks' values. Min and Max pass a NaN on; Avg of integers rounds to zero.
enum class ReduceOp : uint8_t { Sum, Avg, Product, Min, Max, BitAnd, BitOr, BitXor };

}  // namespace lockstep
