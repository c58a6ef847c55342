#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

namespace lockstep::compute {

/// Calls body(part) for each of `parts`, on a team of the OpenMP threads that LibTorch uses too. A part has
/// the same thread every time.
void on_team(int threads, int parts, const std::function<void(int)>& body);

/// Calls body(part) for each of `parts`, which is at most `threads`.
template <class Body>
void in_parts(int threads, int parts, const Body& body) {
  parts <= 1 ? body(0) : on_team(threads, parts, std::cref(body));
}

/// Divides 0 to `count` evenly among up to `threads` parts, and calls body(part, begin, end) for each.
template <class Body>
void in_parallel(int threads, int64_t count, const Body& body) {
  const int parts = static_cast<int>(std::min<int64_t>(threads, count));
  if (parts <= 1) return body(0, int64_t{0}, count);
  in_parts(threads, parts, [&](int part) { body(part, count * part / parts, count * (part + 1) / parts); });
}

}  // namespace lockstep::compute
