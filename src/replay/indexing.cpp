#include "replay/indexing.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace lockstep::replay {

int64_t size_of(const Axes& axes) {
  int64_t size = 1;
  for (const Axis& axis : axes) size *= axis.size;
  return size;
}

Axes coalesced(const Axes& axes) {
  Axes result;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (!result.empty() && result.back().stride == axis.size * axis.stride) {
      result.back() = {result.back().size * axis.size, axis.stride};
    } else {
      result.push_back(axis);
    }
  }
  return result;
}

std::optional<Dims> common_factors(const Dims& a, const Dims& b) {
  std::set<int64_t> cuts = {1};
  for (const Dims* factors : {&a, &b}) {
    int64_t outer = 1;
    for (const int64_t factor : *factors) cuts.insert(outer *= factor);
  }
  Dims result;
  for (auto cut = cuts.begin(); std::next(cut) != cuts.end(); ++cut) {
    if (*std::next(cut) % *cut != 0) return std::nullopt;
    result.push_back(*std::next(cut) / *cut);
  }
  return result;
}

Dims factors_of(const Axes& axes) {
  Dims factors;
  for (const Axis& axis : axes) factors.push_back(axis.size);
  return factors;
}

Dims strides_of(const Axes& axes, const Dims& factors) {
  Dims strides(factors.size());
  size_t next = 0;
  for (const Axis& axis : axes) {
    for (int64_t inner = axis.size; inner > 1; ++next) strides[next] = axis.stride * (inner /= factors[next]);
  }
  return strides;
}

std::vector<int> outermost_first(const Dims& strides) {
  std::vector<int> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int dim) { return static_cast<uint64_t>(strides[dim] - 1); });
  return order;
}

Dims dense_strides(const Dims& sizes, const std::vector<int>& order) {
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); stride *= sizes[*dim++]) strides[*dim] = stride;
  return strides;
}

// An offset is a number whose digits are the frame's coordinates. A dimension of the view counts in one
// digit, and is cut where it would carry into the next.
std::optional<Placement> Placement::of(const View& view, const View& frame) {
  std::vector<int> digits = outermost_first(frame.strides);
  std::erase_if(digits, [&](int dim) { return frame.sizes[dim] == 1; });
  if (!digits.empty() && frame.strides[digits[0]] == 0) return std::nullopt;

  Placement placement;
  placement.origin_.resize(frame.sizes.size());
  int64_t rest = view.offset - frame.offset;
  if (rest < 0) return std::nullopt;
  for (const int dim : digits) {
    placement.origin_[dim] = rest / frame.strides[dim];
    rest %= frame.strides[dim];
  }
  if (rest != 0) return std::nullopt;

  Dims reach = placement.origin_;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    std::vector<Run>& runs = placement.runs_.emplace_back();
    int64_t size = view.sizes[i], stride = view.strides[i];
    if (size > 1 && stride == 0) runs.push_back({size, -1, 0});
    while (size > 1 && stride > 0) {
      const auto digit = std::ranges::find_if(digits, [&](int dim) { return frame.strides[dim] <= stride; });
      if (digit == digits.end() || stride % frame.strides[*digit] != 0) return std::nullopt;
      const int64_t step = stride / frame.strides[*digit], room = frame.sizes[*digit];
      const int64_t count = (size - 1) * step < room ? size : room / step;
      if (count < 2 || size % count != 0) return std::nullopt;
      runs.insert(runs.begin(), {count, *digit, step});
      reach[*digit] += (count - 1) * step;
      size /= count, stride *= count;
    }
  }
  if (std::ranges::any_of(digits, [&](int dim) { return reach[dim] >= frame.sizes[dim]; }))
    return std::nullopt;
  return placement;
}

Axes Placement::axes(size_t dim, const Dims& frame_strides) const {
  Axes result;
  for (const Run& run : runs_[dim])
    result.push_back({run.size, run.dim < 0 ? 0 : run.step * frame_strides[run.dim]});
  return result;
}

int64_t Placement::offset(const Dims& frame_strides) const {
  return std::inner_product(origin_.begin(), origin_.end(), frame_strides.begin(), int64_t{0});
}

}  // namespace lockstep::replay
