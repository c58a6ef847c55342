#include "replay/lower/bindings.h"

#include <algorithm>
#include <numeric>

#include "replay/loop_algebra.h"

namespace lockstep::replay {

using Role = Buffer::Role;

int64_t Recorded::count() const {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

Recorded Recorded::split(size_t dim, int64_t outer) const {
  Recorded result = unsqueezed(dim);
  result.sizes[dim] = outer;
  result.sizes[dim + 1] /= outer;
  result.strides[dim] = strides[dim] * result.sizes[dim + 1];
  return result;
}

Recorded Recorded::unsqueezed(size_t dim) const {
  Recorded result = *this;
  result.sizes.insert(result.sizes.begin() + dim, 1);
  result.strides.insert(result.strides.begin() + dim, 0);
  return result;
}

Recorded Recorded::narrowed(size_t dim, int64_t start, int64_t length, int64_t step) const {
  Recorded result = *this;
  result.offset += start * strides[dim];
  result.sizes[dim] = length;
  result.strides[dim] *= step;
  return result;
}

Bindings::Bindings(const Tape& tape) : tape_(tape), bindings_(tape.buffers.size()) {
  graph.threads = tape.threads;
  graph.on_gpu = !tape.device.is_cpu();
  for (int i = 0; i < std::ssize(tape.buffers); ++i) {
    if (tape.buffers[i].role != Role::External) continue;
    bindings_[i].buffer = static_cast<int>(graph.buffers.size());
    graph.buffers.push_back({tape.buffers[i], i});
  }
}

std::optional<Value> Bindings::find(const Recorded& tensor) {
  const Binding& binding = bindings_[tensor.buffer];
  if (binding.strides.empty()) return Value::of(as_recorded(tensor.buffer, false), tensor);
  const std::optional<Placement> placement = Placement::of(tensor, binding.frame);
  if (!placement) return std::nullopt;
  Value value{binding.buffer, placement->offset(binding.strides)};
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim)
    value.dims.push_back(coalesced(placement->axes(dim, binding.strides)));
  return value;
}

Value Bindings::read(const Recorded& tensor) {
  const std::optional<Value> value = find(tensor);
  return value ? *value : Value::of(as_recorded(tensor.buffer, false), tensor);
}

bool Bindings::fills_its_buffer(const Recorded& tensor) const {
  const Buffer& buffer = tape_.buffers[tensor.buffer];
  return buffer.role != Role::External && tensor.offset == 0 && tensor.count() == buffer.size &&
         Value::of(0, tensor).lies_in(outermost_first(tensor.strides));
}

bool Bindings::can_write(const Recorded& tensor, const std::vector<Recorded>& inputs) const {
  const Loop loop{tensor.sizes};
  const Access access{.offset = tensor.offset, .strides = tensor.strides};
  if (loop.elements(access) < loop.points() || loop.overlaps_itself(access)) return false;
  return std::ranges::all_of(inputs, [&](const Recorded& input) {
    return input.buffer != tensor.buffer || Value::of(0, input) == Value::of(0, tensor) ||
           (input.sizes == tensor.sizes &&
            are_disjoint(tensor.sizes, access, {.offset = input.offset, .strides = input.strides}));
  });
}

void Bindings::write(const Recorded& tensor, const Expr& expr) {
  if (fills_its_buffer(tensor)) return bind(tensor, keep(expr, tensor, tensor.dtype));
  const std::optional<Value> place = find(tensor);
  assign(place ? *place : Value::of(as_recorded(tensor.buffer, true), tensor), expr);
}

void Bindings::bind(const Recorded& tensor, const Value& value) {
  Binding binding{value.buffer};
  for (const int dim : outermost_first(tensor.strides)) {
    int64_t inner = tensor.sizes[dim];
    for (const Axis& axis : value.dims[dim]) {
      inner /= axis.size;
      if (binding.strides.empty() || binding.strides.back() != axis.size * axis.stride) {
        for (Dims* dims : {&binding.frame.sizes, &binding.frame.strides, &binding.strides})
          dims->push_back(1);
      }
      binding.frame.sizes.back() *= axis.size;
      binding.frame.strides.back() = tensor.strides[dim] * inner;
      binding.strides.back() = axis.stride;
    }
  }
  bindings_[tensor.buffer] = binding.strides == binding.frame.strides ? Binding{value.buffer} : binding;
}

int Bindings::as_recorded(int buffer, bool will_be_written) {
  Binding& binding = bindings_[buffer];
  if (binding.buffer < 0)
    binding.buffer = graph.add_temporary(tape_.buffers[buffer].dtype, tape_.buffers[buffer].size);
  int result = binding.buffer;
  if (!binding.strides.empty())
    result = in_order(Value::of(binding.buffer, {binding.frame.sizes, binding.strides}),
                      row_major(binding.strides.size()))
                 .buffer;
  if (will_be_written) {
    will_write(binding.buffer);
    will_write(result);
    binding = {result};
  }
  return result;
}

int Bindings::adopt(int buffer) {
  const int result = as_recorded(buffer, true);
  graph.buffers[result].adopted = true;
  return result;
}

Graph Bindings::finish() {
  label = "output";
  for (int i = 0; i < std::ssize(tape_.buffers); ++i) {
    if (tape_.buffers[i].role != Role::Output) continue;
    const int buffer = as_recorded(i, true);
    graph.buffers[buffer].role = Role::Output;
    graph.buffers[buffer].port = i;
  }
  return std::move(graph);
}

}  // namespace lockstep::replay
