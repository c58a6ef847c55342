#include "compute/lookahead.h"

#include <utility>

#include "compute/microkernel.h"

namespace lockstep::compute {
namespace {

// A chain that touches less may well find it in the last-level cache, and prefetching is not free.
constexpr int64_t kLeastBytes = 8 << 20;

thread_local Lookahead* current = nullptr;

}  // namespace

Lookahead::Lookahead(int64_t slices, int threads)
    : outer_(std::exchange(current, slices > 1 && threads == 1 ? this : nullptr)), slices_(slices) {}

Lookahead::~Lookahead() { current = outer_; }

void Lookahead::start_slice() {
  in_last_slice_ = std::exchange(in_this_slice_, 0);
  prefetch_ = {};
  bytes_ = 0;
}

void Lookahead::add(const std::byte* start, int64_t bytes) {
  if (in_last_slice_ == 0 || prefetch_.starts_an_area(start)) return;
  bytes_ += bytes;
  prefetch_.add(View{start}, 1, bytes);
  prefetch_.during(in_last_slice_ / tiling().lanes);
}

Prefetch* Lookahead::during(int64_t multiplications) {
  Lookahead* const self = current;
  if (!self) return nullptr;
  self->in_this_slice_ += multiplications;
  return self->bytes_ * self->slices_ < kLeastBytes || self->prefetch_.is_done() ? nullptr : &self->prefetch_;
}

}  // namespace lockstep::compute
