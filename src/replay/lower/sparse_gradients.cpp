// The gradient of a slice, or of an embedding, is as large as the whole tensor and mostly 0. Where backward
// would add it to another at once, its few values are added into that one where it lies.

#include "compute/add_rows.h"
#include "replay/lower/call.h"

namespace lockstep::replay {
namespace {

// The tensor to which the next call adds this one's result, if nothing else reads either.
std::optional<Recorded> other_term(Lowering& lowering, const Call& call) {
  if (&call == &lowering.calls.back()) return std::nullopt;
  const Call& sum = *std::next(&call);
  if (sum.name() != "add" || sum.inputs.size() != 2 || sum.number(2) != 1 || !sum.gives(0))
    return std::nullopt;
  const auto is_like_ours = [&](const Recorded& tensor) {
    return tensor.dtype == call.out().dtype && Value::of(0, tensor) == Value::of(0, call.out()) &&
           lowering.fills_its_buffer(tensor);
  };
  const auto is_spent = [&](const Recorded& term) {
    return is_like_ours(term) && lowering.readers_of(term).size() == 1 && lowering.serves_only(term, "add");
  };
  const auto ours = std::ranges::find(sum.inputs, call.out().buffer, &Recorded::buffer);
  if (ours == sum.inputs.end() || !is_like_ours(sum.out()) || !std::ranges::all_of(sum.inputs, is_spent))
    return std::nullopt;
  return sum.inputs[ours == sum.inputs.begin()];
}

bool finish_sum(Lowering& lowering, const Call& call, const Value& total) {
  lowering.done_early = std::next(&call);
  lowering.bind(lowering.done_early->out(), total);
  return true;
}

bool slice_backward(Lowering& lowering, const Call& call) {
  const bool selects = call.name() == "select_backward";
  const Recorded whole = call.out();
  const int dim = call.dim(2, whole.sizes.size());
  const Recorded part = selects ? call.in(0).unsqueezed(dim) : call.in(0);
  const int64_t start =
      call[3].toInt() < 0 ? std::max<int64_t>(0, call[3].toInt() + whole.sizes[dim]) : call[3].toInt();
  Recorded place =
      selects ? whole.narrowed(dim, start, 1) : whole.narrowed(dim, start, part.sizes[dim], call[5].toInt());
  if (part.sizes != place.sizes) return false;
  const std::optional<Recorded> other = other_term(lowering, call);
  if (!other) return surround(lowering, whole, place, part, 0), true;
  place.buffer = other->buffer;
  lowering.write(place, lowering.read(place) + lowering.read(part));
  return finish_sum(lowering, call, lowering.read(*other));
}

// The forward pass stays with ATen, which checks the indices.
bool embedding_backward(Lowering& lowering, const Call& call) {
  const Recorded rows = call.in(0), indices = call.in(1), result = call.out();
  if (lowering.graph.on_gpu || rows.dtype != DType::Float32 || indices.dtype != DType::Int64 ||
      call[4].toBool())
    return false;
  const Value numbers = lowering.read(indices);
  if (!numbers.is_strided()) return false;
  const Value values = lowering.in_order(lowering.read(rows), row_major(rows.sizes.size()));
  const std::optional<Recorded> other = other_term(lowering, call);
  const Value table = other ? Value::of(lowering.as_recorded(other->buffer, /*will_be_written=*/true), *other)
                            : lowering.keep(0, result, DType::Float32);
  lowering.add(lowering.graph.kernels_for(compute::AddRows{indices.sizes, numbers.strides(), result.sizes[0],
                                                           result.sizes[1], call[3].toInt()}),
               1, {{values}, {numbers}, {table, -1, true}});
  if (other) return finish_sum(lowering, call, table);
  return lowering.bind(result, table), true;
}

}  // namespace

void add_sparse_gradient_rules(Rules& rules) {
  rules.add("select_backward slice_backward", slice_backward);
  rules.add("embedding_dense_backward", embedding_backward, Rules::Indices::Yes);
}

}  // namespace lockstep::replay
