#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace lockstep::kernels {

/// PyTorch's element types, for the layers that do without LibTorch.
enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  UInt16,
  Int16,
  UInt32,
  Int32,
  UInt64,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,
  Complex64,
  Complex128,
  Float8E4M3,
  Float8E5M2,
};

struct DTypeInfo {
  std::string_view name;
  size_t bytes;
};

inline constexpr DTypeInfo kDTypes[] = {
    {"bool", 1},        {"uint8", 1},         {"int8", 1},        {"uint16", 2},    {"int16", 2},
    {"uint32", 4},      {"int32", 4},         {"uint64", 8},      {"int64", 8},     {"float16", 2},
    {"bfloat16", 2},    {"float32", 4},       {"float64", 8},     {"complex32", 4}, {"complex64", 8},
    {"complex128", 16}, {"float8_e4m3fn", 1}, {"float8_e5m2", 1},
};

constexpr size_t size_of(DType type) { return kDTypes[static_cast<size_t>(type)].bytes; }
constexpr std::string_view name_of(DType type) { return kDTypes[static_cast<size_t>(type)].name; }

}  // namespace lockstep::kernels
