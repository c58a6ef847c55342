// Operations that put arrays beside or inside each other.

#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

// Gives a result memory in the layout of the largest of its parts.
void allocate_like(Lowering& lowering, const Recorded& whole, const std::vector<Recorded>& parts) {
  const Value part = lowering.read(std::ranges::max(parts, {}, &Recorded::count));
  const Builder::Pull pull = lowering.pull_of(part);
  const bool is_image = pull == Builder::Pull::Image && whole.sizes.size() > 2 && part.strides()[1] == 1;
  const std::vector<int> order =
      is_image ? channels_last(whole.sizes.size()) : outermost_first(whole.strides);
  lowering.bind(whole,
                lowering.allocate(whole.sizes, order, whole.dtype, is_image ? pull : Builder::Pull::None));
}

bool concatenate(Lowering& lowering, const Recorded& whole, const std::vector<Recorded>& parts, int dim) {
  allocate_like(lowering, whole, parts);
  int64_t start = 0;
  for (const Recorded& part : parts) {
    lowering.write(whole.narrowed(dim, start, part.sizes[dim]), lowering.read(part));
    start += part.sizes[dim];
  }
  return true;
}

bool cat(Lowering& lowering, const Call& call) {
  return concatenate(lowering, call.out(), call.list(0), call.dim(1, call.out().sizes.size()));
}

bool stack(Lowering& lowering, const Call& call) {
  const int dim = call.dim(1, call.out().sizes.size());
  std::vector<Recorded> parts = call.list(0);
  for (Recorded& part : parts) part = part.unsqueezed(dim);
  return concatenate(lowering, call.out(), parts, dim);
}

// Negative padding crops.
bool constant_pad(Lowering& lowering, const Call& call) {
  const Dims padding = call[1].toIntVector();
  Recorded place = call.out(), part = call.in(0);
  for (size_t i = 0; i < padding.size(); i += 2) {
    const size_t dim = part.sizes.size() - 1 - i / 2;
    const int64_t kept =
        part.sizes[dim] + std::min<int64_t>(padding[i], 0) + std::min<int64_t>(padding[i + 1], 0);
    if (kept <= 0) return false;
    part = part.narrowed(dim, std::max<int64_t>(-padding[i], 0), kept);
    place = place.narrowed(dim, std::max<int64_t>(padding[i], 0), kept);
  }
  return surround(lowering, call.out(), place, part, call.number(2)), true;
}

}  // namespace

void surround(Lowering& lowering, const Recorded& whole, const Recorded& place, const Recorded& part,
              double value) {
  if (place.count() < whole.count()) {
    allocate_like(lowering, whole, {part});
    lowering.assign(lowering.read(whole), value);
  }
  lowering.write(place, lowering.read(part));
}

void add_arranging_rules(Rules& rules) {
  rules.add("cat", cat);
  rules.add("stack", stack);
  rules.add("constant_pad_nd", constant_pad);
}

}  // namespace lockstep::replay
