#pragma once

#include <concepts>
#include <type_traits>

namespace lockstep {

template <std::integral T>
constexpr T divide_up(T count, std::type_identity_t<T> unit) {
  return (count + unit - 1) / unit;
}

template <std::integral T>
constexpr T round_up(T count, std::type_identity_t<T> unit) {
  return divide_up(count, unit) * unit;
}

}  // namespace lockstep
