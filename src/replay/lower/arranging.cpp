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

// `part` where `place` is, and `value` in the rest of `whole`.
bool surround(Lowering& lowering, const Recorded& whole, const Recorded& place, const Recorded& part,
              double value) {
  if (place.count() < whole.count()) {
    allocate_like(lowering, whole, {part});
    lowering.assign(lowering.read(whole), value);
  }
  lowering.write(place, lowering.read(part));
  return true;
}

// The gradient of a slice, and where it lies in that of the whole, which is 0 elsewhere.
struct SliceGradient {
  Recorded part, place;
};

std::optional<SliceGradient> slice_gradient(const Call& call) {
  const bool selects = call.name() == "select_backward";
  const Recorded whole = call.out();
  const int dim = call.dim(2, whole.sizes.size());
  const Recorded part = selects ? call.in(0).unsqueezed(dim) : call.in(0);
  const int64_t start =
      call[3].toInt() < 0 ? std::max<int64_t>(0, call[3].toInt() + whole.sizes[dim]) : call[3].toInt();
  const Recorded place =
      selects ? whole.narrowed(dim, start, 1) : whole.narrowed(dim, start, part.sizes[dim], call[5].toInt());
  if (part.sizes != place.sizes) return std::nullopt;
  return SliceGradient{part, place};
}

// Whether a tensor is all of a temporary that nothing but one call reads, and that only once.
bool is_spent_by(Lowering& lowering, const Recorded& tensor, const Call& call) {
  return lowering.fills_its_buffer(tensor) && lowering.readers_of(tensor).size() == 1 &&
         lowering.serves_only(tensor, call.name());
}

// Backward adds up the gradients of a tensor's slices, each as large as the tensor. If the next call is such
// a sum and spends its other term, this adds the slice into that term where it lies.
bool add_to_next_sum(Lowering& lowering, const Call& call, const SliceGradient& slice) {
  if (&call == &lowering.calls.back()) return false;
  const Call& sum = *(&call + 1);
  if (sum.name() != "add" || sum.inputs.size() != 2 || sum.number(2) != 1 || !sum.gives(0)) return false;
  const Recorded other = sum.inputs[sum.inputs[0].buffer == call.out().buffer], result = sum.out();
  const auto is_like_the_result = [&](const Recorded& term) {
    return term.dtype == result.dtype && Value::of(0, term) == Value::of(0, result) &&
           is_spent_by(lowering, term, sum);
  };
  const auto is_ours = [&](const Recorded& term) { return term.buffer == call.out().buffer; };
  if (std::ranges::none_of(sum.inputs, is_ours) || !std::ranges::all_of(sum.inputs, is_like_the_result) ||
      Value::of(0, call.out()) != Value::of(0, result) || !lowering.fills_its_buffer(result))
    return false;
  Recorded place = slice.place;
  place.buffer = other.buffer;
  lowering.write(place, lowering.read(place) + lowering.read(slice.part));
  lowering.bind(result, lowering.read(other));
  lowering.done_early = &sum;
  return true;
}

bool slice_backward(Lowering& lowering, const Call& call) {
  const std::optional<SliceGradient> slice = slice_gradient(call);
  return slice && (add_to_next_sum(lowering, call, *slice) ||
                   surround(lowering, call.out(), slice->place, slice->part, 0));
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
  return surround(lowering, call.out(), place, part, call.number(2));
}

}  // namespace

void add_arranging_rules(Rules& rules) {
  rules.add("cat", cat);
  rules.add("stack", stack);
  rules.add("select_backward slice_backward", slice_backward);
  rules.add("constant_pad_nd", constant_pad);
}

}  // namespace lockstep::replay
