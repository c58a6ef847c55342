#pragma once

// For the layers that use LibTorch.

#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

#include "kernels/dtype.h"

namespace lockstep::kernels {

/// In the order of DType.
inline constexpr at::ScalarType kScalarTypes[] = {
    at::kBool,          at::kByte,          at::kChar,       at::kUInt16,      at::kShort,
    at::kUInt32,        at::kInt,           at::kUInt64,     at::kLong,        at::kHalf,
    at::kBFloat16,      at::kFloat,         at::kDouble,     at::kComplexHalf, at::kComplexFloat,
    at::kComplexDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2};
static_assert(std::size(kScalarTypes) == std::size(kDTypes));

constexpr at::ScalarType scalar_type_of(DType dtype) { return kScalarTypes[static_cast<size_t>(dtype)]; }

inline std::optional<DType> dtype_of(at::ScalarType type) {
  static constexpr auto kTable = [] {
    std::array<std::optional<DType>, static_cast<size_t>(at::ScalarType::NumOptions)> table;
    for (size_t i = 0; i < std::size(kScalarTypes); ++i)
      table[static_cast<size_t>(kScalarTypes[i])] = static_cast<DType>(i);
    return table;
  }();
  return kTable[static_cast<size_t>(type)];
}

}  // namespace lockstep::kernels
