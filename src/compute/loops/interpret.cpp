#include <algorithm>
#include <cstring>
#include <utility>

#include "compute/copy.h"
#include "compute/loops/tiling.h"
#include "kernels/reduce.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/loops/interpret.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "compute/loops/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE::loops {
namespace {

using kernels::DType;

constexpr Tag kTag;
// How many tiles add up before they are folded. More would lose precision in long sums.
constexpr int kMostGathered = 128;

using Function = void (*)(float* out, const float* a, const float* b, const float* c, int64_t count);

// Rounds the count up to whole vectors.
template <Op op>
void map(float* out, const float* a, const float* b, const float* c, int64_t count) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += hn::Lanes(kTag))
    hn::StoreU(apply<op>(hn::LoadU(kTag, a + i), hn::LoadU(kTag, b + i), hn::LoadU(kTag, c + i)), kTag,
               out + i);
}

template <size_t... ops>
constexpr std::array<Function, sizeof...(ops)> tabulate(std::index_sequence<ops...> /*all*/) {
  return {map<static_cast<Op>(ops)>...};
}
constexpr auto kFunctions = tabulate(std::make_index_sequence<static_cast<size_t>(Op::StoreMax) + 1>());

// May write up to a vector beyond the count.
HWY_INLINE void fill(float* out, float value, int64_t count) {
  for (int64_t i = 0; i < count; i += hn::Lanes(kTag)) hn::StoreU(all(value), kTag, out + i);
}

template <class From, class To>
HWY_INLINE void copy(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t count) {
  int64_t i = 0;
  if (from_stride == 1 && to_stride == 1) {
    for (const int64_t lanes = hn::Lanes(kTag); i + lanes <= count; i += lanes) {
      if constexpr (std::is_same_v<From, uint8_t>) {
        const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Tag>(), from + i);
        hn::StoreU(hn::ConvertTo(kTag, hn::PromoteTo(hn::RebindToSigned<Tag>(), bytes)), kTag, to + i);
      } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, float>) {
        hn::StoreU(hn::LoadU(kTag, from + i), kTag, to + i);
      } else {
        break;
      }
    }
  }
  for (; i < count; ++i) to[i * to_stride] = static_cast<To>(from[i * from_stride]);
}

// A run of elements at `stride`, as float32.
HWY_INLINE void read(DType dtype, const std::byte* from, int64_t stride, float* to, int64_t count) {
  if (dtype == DType::Float32) return copy(reinterpret_cast<const float*>(from), stride, to, 1, count);
  if (dtype == DType::Bool) return copy(reinterpret_cast<const uint8_t*>(from), stride, to, 1, count);
  if (dtype == DType::Int64) return copy(reinterpret_cast<const int64_t*>(from), stride, to, 1, count);
  if (stride == 1) return kernels::widen(dtype, from, to, count);
  std::array<uint16_t, kTile> halves;
  copy(reinterpret_cast<const uint16_t*>(from), stride, halves.data(), 1, count);
  kernels::widen(dtype, reinterpret_cast<const std::byte*>(halves.data()), to, count);
}

HWY_INLINE void write(DType dtype, const float* from, std::byte* to, int64_t stride, int64_t count) {
  if (dtype == DType::Float32) return copy(from, 1, reinterpret_cast<float*>(to), stride, count);
  if (dtype == DType::Bool) return copy(from, 1, reinterpret_cast<bool*>(to), stride, count);
  if (stride == 1) return kernels::narrow(dtype, from, to, count);
  std::array<uint16_t, kTile> halves;
  kernels::narrow(dtype, from, reinterpret_cast<std::byte*>(halves.data()), count);
  copy(halves.data(), 1, reinterpret_cast<uint16_t*>(to), stride, count);
}

struct Shape {
  int64_t rows = 0, columns = 0;

  int64_t count() const { return rows * columns; }
  bool operator==(const Shape&) const = default;
};

// Adds a tile to the results at `to`, or takes their maximum.
template <Op op>
void fold(const float* tile, Shape shape, float* to, int64_t row_stride, int64_t column_stride) {
  const auto join = [](float a, float b) { return op == Op::StoreSum ? a + b : std::max(a, b); };
  const Vector neutral = all(op == Op::StoreSum ? 0 : -INFINITY);
  const int64_t lanes = hn::Lanes(kTag);
  if (row_stride == 0 && column_stride == 0) shape = {1, shape.count()};
  for (int64_t row = 0; row < shape.rows; ++row, tile += shape.columns, to += row_stride) {
    int64_t i = 0;
    if (column_stride == 0) {
      Vector even = neutral, odd = neutral;
      for (; i + 2 * lanes <= shape.columns; i += 2 * lanes) {
        even = apply<op>(hn::LoadU(kTag, tile + i), even, even);
        odd = apply<op>(hn::LoadU(kTag, tile + i + lanes), odd, odd);
      }
      for (; i < shape.columns; i += lanes) {
        const Vector rest = hn::LoadU(kTag, tile + i);
        even = apply<op>(hn::IfThenElse(hn::FirstN(kTag, shape.columns - i), rest, neutral), even, even);
      }
      even = apply<op>(odd, even, even);
      *to = join(*to,
                 hn::GetLane(op == Op::StoreSum ? hn::SumOfLanes(kTag, even) : hn::MaxOfLanes(kTag, even)));
      continue;
    }
    for (; column_stride == 1 && i + lanes <= shape.columns; i += lanes) {
      const Vector so_far = hn::LoadU(kTag, to + i);
      hn::StoreU(apply<op>(hn::LoadU(kTag, tile + i), so_far, so_far), kTag, to + i);
    }
    for (; i < shape.columns; ++i) to[i * column_stride] = join(to[i * column_stride], tile[i]);
  }
}

class Interpreter {
 public:
  Interpreter(const Tiling& tiling, std::byte* const* origins) : tiling_(tiling), origins_(origins) {}

  void run(int64_t begin, int64_t end) {
    for (size_t i = 0; i < tiling_.steps.size(); ++i) {
      const TileStep& step = tiling_.steps[i];
      states_[i] = {.value = slots_[step.slot]};
      if (step.instruction.op != Op::Constant) continue;
      const int64_t rows = std::min(tiling_.tile_rows, tiling_.sizes[tiling_.row_dim]);
      fill(slots_[step.slot], step.instruction.constant, rows * tiling_.tile_columns);
    }
    begin_ = begin, end_ = end;
    walk(0);
    for (size_t i = 0; i < tiling_.steps.size(); ++i) release(i);
  }

 private:
  struct State {
    const float* value;
    // Of the first tile in the present plane of rows and columns.
    int64_t plane = 0;
    // What the slot holds: a loaded tile, or the partial results for a place.
    int64_t position = -1;
    Shape shape;
    int gathered = 0;
  };

  std::pair<int64_t, int64_t> range(int dim) const {
    return dim == 0 ? std::pair(begin_, end_) : std::pair(int64_t{0}, tiling_.sizes[dim]);
  }

  void walk(int dim) {
    if (dim == tiling_.column_dim) return plane();
    if (dim == tiling_.row_dim) return walk(dim + 1);
    const auto advance = [&](int64_t count) {
      for (size_t i = 0; i < tiling_.steps.size(); ++i) {
        const Instruction& instruction = tiling_.steps[i].instruction;
        if (instruction.has_strides()) states_[i].plane += count * instruction.access.strides[dim];
      }
    };
    const auto [begin, end] = range(dim);
    advance(begin);
    for (int64_t index = begin; index < end; ++index, advance(1)) walk(dim + 1);
    advance(-end);
  }

  void plane() {
    const auto [begin, end] = range(tiling_.row_dim);
    const int64_t columns = tiling_.sizes.back();
    for (row_ = begin; row_ < end; row_ += tiling_.tile_rows) {
      for (column_ = 0; column_ < columns; column_ += tiling_.tile_columns)
        tile({std::min(tiling_.tile_rows, end - row_), std::min(tiling_.tile_columns, columns - column_)});
    }
  }

  int64_t position_of(size_t i) const {
    const TileStep& step = tiling_.steps[i];
    return states_[i].plane + row_ * step.row_stride + column_ * step.column_stride;
  }
  float* floats_of(size_t i, int64_t position) const {
    return reinterpret_cast<float*>(origins_[i]) + position;
  }

  HWY_INLINE void tile(Shape shape) {
    const int64_t count = shape.count();
    const bool whole_vectors = count % kLanes == 0;
    const size_t steps = tiling_.steps.size();
    for (size_t i = 0; i < steps; ++i) {
      const TileStep& step = tiling_.steps[i];
      const Op op = step.instruction.op;
      if (op == Op::Constant) continue;
      if (op < Op::Constant) {
        if (step.in_place && whole_vectors) {
          states_[i].value = floats_of(i, position_of(i));
        } else {
          load(i, shape);
        }
      } else if (op == Op::Store) {
        store(i, shape);
      } else if (is_reduction(op)) {
        reduce(i, shape);
      } else {
        const auto& [a, b, c] = step.instruction.inputs;
        float* out = step.destination >= 0 && whole_vectors
                         ? floats_of(step.destination, position_of(step.destination))
                         : slots_[step.slot];
        kFunctions[static_cast<size_t>(op)](out, states_[a].value, states_[b < 0 ? a : b].value,
                                            states_[c < 0 ? a : c].value, count);
        states_[i].value = out;
      }
    }
  }

  // A tile that is already in its slot, such as that of a bias, is not loaded again.
  void load(size_t i, Shape shape) {
    const TileStep& step = tiling_.steps[i];
    State& state = states_[i];
    float* to = slots_[step.slot];
    state.value = to;
    const int64_t position = position_of(i);
    if (position == state.position && shape == state.shape) return;
    state.position = position, state.shape = shape;

    const auto [rows, columns, row_stride, stride] = as_runs(step, shape);
    const DType dtype = step.instruction.access.dtype;
    if (step.instruction.op == Op::Load && row_stride == 1 && stride > 1) {
      View<const float> from{floats_of(i, position), 1, stride};
      std::array<float, kTile> converted;
      if (dtype != DType::Float32) {
        for (int64_t j = 0; j < columns; ++j)
          read(dtype, origins_[i] + (position + j * stride) * size_of(dtype), 1, &converted[j * rows], rows);
        from = {converted.data(), 1, rows};
      }
      return compute::copy(View<float>{to, columns}, from, rows, columns);
    }
    for (int64_t row = 0; row < rows; ++row, to += columns) {
      const int64_t start = position + row * row_stride;
      if (step.instruction.op == Op::Index) {
        const Vector first = all(step.instruction.access.offset + start);
        for (int64_t j = 0; j < columns; j += hn::Lanes(kTag))
          hn::StoreU(hn::MulAdd(hn::Iota(kTag, j), all(stride), first), kTag, to + j);
        continue;
      }
      read(dtype, origins_[i] + start * size_of(dtype), stride, to, stride == 0 ? 1 : columns);
      if (stride == 0) fill(to, *to, columns);
    }
  }

  void store(size_t i, Shape shape) {
    const TileStep& step = tiling_.steps[i];
    const float* from = states_[step.instruction.inputs[0]].value;
    const DType dtype = step.instruction.access.dtype;
    std::byte* to = origins_[i] + position_of(i) * size_of(dtype);
    if (to == reinterpret_cast<const std::byte*>(from)) return;
    const auto [rows, columns, row_stride, stride] = as_runs(step, shape);
    if (row_stride == 1 && stride > 1 && dtype == DType::Float32)
      return compute::copy(View<float>{reinterpret_cast<float*>(to), 1, stride},
                           View<const float>{from, columns}, rows, columns);
    for (int64_t row = 0; row < rows; ++row)
      write(dtype, from + row * columns, to + row * row_stride * size_of(dtype), stride, columns);
  }

  // Rows, columns and their strides, with the rows joined if they follow each other.
  static std::array<int64_t, 4> as_runs(const TileStep& step, Shape shape) {
    if (shape.columns == 1) return {1, shape.rows, 0, step.row_stride};
    if (step.row_stride == shape.columns * step.column_stride)
      return {1, shape.count(), 0, step.column_stride};
    return {shape.rows, shape.columns, step.row_stride, step.column_stride};
  }

  void reduce(size_t i, Shape shape) {
    const TileStep& step = tiling_.steps[i];
    State& state = states_[i];
    float* slot = slots_[step.slot];
    const int64_t position = position_of(i), count = shape.count();
    const auto& [a, b, unused] = step.instruction.inputs;
    const float* value = states_[a].value;
    if (state.position != position || state.shape != shape || state.gathered == kMostGathered) release(i);
    if (state.gathered > 0) {
      const Op op = b < 0 ? step.instruction.op : Op::MultiplyAdd;
      kFunctions[static_cast<size_t>(op)](slot, value, states_[b < 0 ? a : b].value, slot, count);
    } else if (b >= 0) {
      map<Op::Multiply>(slot, value, states_[b].value, value, count);
    } else if (step.gathers || count % kLanes != 0 || shape.columns % kLanes != 0) {
      map<Op::Store>(slot, value, value, value, count);
    } else {
      return fold_into(i, value, shape, position);
    }
    state.position = position, state.shape = shape, ++state.gathered;
    if (!step.gathers) release(i);
  }

  void release(size_t i) {
    State& state = states_[i];
    if (std::exchange(state.gathered, 0) > 0)
      fold_into(i, slots_[tiling_.steps[i].slot], state.shape, state.position);
  }

  void fold_into(size_t i, const float* tile, Shape shape, int64_t position) {
    const TileStep& step = tiling_.steps[i];
    (step.instruction.op == Op::StoreSum
         ? fold<Op::StoreSum>
         : fold<Op::StoreMax>)(tile, shape, floats_of(i, position), step.row_stride, step.column_stride);
  }

  // The spare vector takes what whole vectors write beyond a tile, and staggers the slots in the cache.
  alignas(64) float slots_[kMostInstructions][kTile + kLanes];
  std::array<State, kMostInstructions> states_;
  const Tiling& tiling_;
  std::byte* const* origins_;
  int64_t begin_ = 0, end_ = 0, row_ = 0, column_ = 0;
};

}  // namespace
}  // namespace lockstep::compute::HWY_NAMESPACE::loops

namespace lockstep::compute::HWY_NAMESPACE {

void interpret_simd(const Tiling& tiling, std::byte* const* origins, int64_t begin, int64_t end) {
  loops::Interpreter(tiling, origins).run(begin, end);
}

}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(interpret_simd);

void interpret(const Tiling& tiling, std::byte* const* origins, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(interpret_simd)(tiling, origins, begin, end);
}

}  // namespace lockstep::compute
#endif
