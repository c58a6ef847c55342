#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

namespace lockstep::compute {

/// Divides 0 to `count` evenly among up to `threads` parts, and calls body(part, begin, end) for each, on the
/// OpenMP threads that LibTorch uses too. The division does not depend on how many of them turn up.
template <class Body>
void in_parallel(int threads, int64_t count, const Body& body) {
  const int parts = static_cast<int>(std::min<int64_t>(threads, count));
  if (parts <= 1) return body(0, int64_t{0}, count);
  // A team of another size would make the runtime end or start threads.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int part = 0; part < parts; ++part) body(part, count * part / parts, count * (part + 1) / parts);
}

/// Calls body(part) for each of `parts`, which is at most `threads`.
template <class Body>
void in_parts(int threads, int parts, const Body& body) {
  in_parallel(threads, parts, [&](int part, int64_t /*begin*/, int64_t /*end*/) { body(part); });
}

}  // namespace lockstep::compute
