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

#include "compute/loops/operations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::compute::HWY_NAMESPACE::loops {
namespace {

using kernels::DType;

constexpr Tag kTag;
// How many tiles add up before they are folded. More would lose precision in long sums.
constexpr int kMostGathered = 128;

// The next tiles of some operands. A long function fetches them as it goes, or memory would be idle
// meanwhile.
using Ahead = std::array<const float*, 4>;
using Function = void (*)(float* out, const float* a, const float* b, const float* c, int64_t count,
                          Ahead ahead);

// Rounds the count up to whole vectors.
template <Op op>
void map(float* out, const float* a, const float* b, const float* c, int64_t count,
         [[maybe_unused]] Ahead ahead) {
  if constexpr (is_on_the_exponential(op)) {
    for (int64_t i = 0; i < count; i += kLanes) {
      LOCKSTEP_UNROLL
      for (const float* tile : ahead) __builtin_prefetch(tile + i, 0, 2);
      store(apply<op>(load(a + i)), out + i);
    }
  } else {
#pragma GCC unroll 2
    for (int64_t i = 0; i < count; i += hn::Lanes(kTag))
      hn::StoreU(apply<op>(hn::LoadU(kTag, a + i), hn::LoadU(kTag, b + i), hn::LoadU(kTag, c + i)), kTag,
                 out + i);
  }
}

template <size_t... ops>
constexpr std::array<Function, sizeof...(ops)> tabulate(std::index_sequence<ops...> /*all*/) {
  return {map<static_cast<Op>(ops)>...};
}
constexpr auto kFunctions = tabulate(std::make_index_sequence<static_cast<size_t>(Op::Store)>());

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

// A tile that goes through a slot is read or written in a burst, which the processor's prefetching cannot
// follow.
HWY_INLINE void fetch(const std::byte* run, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(run + at, 0, 2);
}

struct Shape {
  int64_t rows, columns;

  int64_t count() const { return rows * columns; }
  bool operator==(const Shape&) const = default;
};

// Adds a tile to the results at `to`, or takes their maximum.
template <Op op>
void fold(const float* tile, Shape shape, float* to, int64_t row_stride, int64_t column_stride) {
  const auto join = [](float a, float b) { return op == Op::Add ? a + b : std::max(a, b); };
  const Vector neutral = all(op == Op::Add ? 0 : -INFINITY);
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
        const auto within = hn::FirstN(kTag, shape.columns - i);
        even = apply<op>(hn::IfThenElse(within, hn::MaskedLoad(within, kTag, tile + i), neutral), even, even);
      }
      even = apply<op>(odd, even, even);
      *to = join(*to, hn::GetLane(op == Op::Add ? hn::SumOfLanes(kTag, even) : hn::MaxOfLanes(kTag, even)));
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
      const Instruction& instruction = tiling_.steps[i].instruction;
      tiles_[i] = slots_[i];
      states_[i] = {0, -1, {}, 0};
      if (instruction.op != Op::Constant) continue;
      fill(slots_[i], instruction.constant,
           std::min(tiling_.tile_rows, tiling_.sizes[tiling_.row_dim]) * tiling_.tile_columns);
    }
    begin_ = begin, end_ = end;
    walk(0);
    for (const int i : tiling_.reductions) release(i);
  }

 private:
  struct State {
    // Of the first tile in the present plane of rows and columns.
    int64_t plane;
    // What the slot holds: a loaded tile, or the partial results for a place.
    int64_t position;
    Shape shape;
    int gathered;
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
    const bool whole_vectors = count % kTileUnit == 0;
    Ahead ahead = {slots_[0], slots_[0], slots_[0], slots_[0]};
    size_t streams = 0;
    for (const int i : tiling_.loads) {
      const int64_t position = position_of(i);
      const bool in_place = tiling_.steps[i].in_place && whole_vectors;
      tiles_[i] = in_place ? floats_of(i, position) : slots_[i];
      if (in_place) ahead[streams++ % ahead.size()] = tiles_[i] + count;
      // A tile that is in its slot already, such as that of a bias, is not loaded again.
      if (!in_place && (position != states_[i].position || shape != states_[i].shape))
        load(i, shape, position);
    }
    for (const int i : tiling_.stores) {
      const int value = tiling_.steps[i].instruction.inputs[0];
      if (!tiling_.steps[i].in_place) continue;
      tiles_[value] = whole_vectors ? floats_of(i, position_of(i)) : slots_[value];
      ahead[streams++ % ahead.size()] = tiles_[value] + count;
    }
    for (const int i : tiling_.reductions) {
      if (tiling_.steps[i].gathers) gather(i, shape);
    }
    for (const Stretch& stretch : tiling_.stretches) {
      if (stretch.code != nullptr) {
        stretch.code(tiles_.data(), count);
        continue;
      }
      for (const auto& [op, result, inputs, is_kept] : stretch.assignments) {
        const auto [a, b, c] = inputs;
        kFunctions[static_cast<size_t>(op)](tiles_[result], tiles_[a], tiles_[b < 0 ? a : b],
                                            tiles_[c < 0 ? a : c], count, ahead);
      }
    }
    for (const int i : tiling_.reductions) {
      const auto [a, b, unused] = tiling_.steps[i].instruction.inputs;
      if (!tiling_.steps[i].gathers) fold_into(i, tiles_[b < 0 ? a : i], shape, position_of(i));
    }
    for (const int i : tiling_.stores) {
      if (!tiling_.steps[i].in_place || !whole_vectors) store(i, shape);
    }
  }

  void load(size_t i, Shape shape, int64_t position) {
    const TileStep& step = tiling_.steps[i];
    float* to = slots_[i];
    states_[i].position = position, states_[i].shape = shape;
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
    const int64_t to_next_tile = rows > 1 ? rows * row_stride : columns;
    for (int64_t row = 0; row < rows; ++row, to += columns) {
      const int64_t start = position + row * row_stride;
      if (step.instruction.op == Op::Index) {
        const Vector first = all(step.instruction.access.offset + start);
        for (int64_t j = 0; j < columns; j += hn::Lanes(kTag))
          hn::StoreU(hn::MulAdd(hn::Iota(kTag, j), all(stride), first), kTag, to + j);
        continue;
      }
      const std::byte* const from = origins_[i] + start * size_of(dtype);
      read(dtype, from, stride, to, stride == 0 ? 1 : columns);
      if (stride == 1) fetch(from + to_next_tile * size_of(dtype), columns * size_of(dtype));
      if (stride == 0) fill(to, *to, columns);
    }
  }

  void store(size_t i, Shape shape) {
    const TileStep& step = tiling_.steps[i];
    const float* from = tiles_[step.instruction.inputs[0]];
    const DType dtype = step.instruction.access.dtype;
    std::byte* to = origins_[i] + position_of(i) * size_of(dtype);
    const auto [rows, columns, row_stride, stride] = as_runs(step, shape);
    if (row_stride == 1 && stride > 1 && dtype == DType::Float32)
      return compute::copy(View<float>{reinterpret_cast<float*>(to), 1, stride},
                           View<const float>{from, columns}, rows, columns);
    const int64_t to_next_tile = rows > 1 ? rows * row_stride : columns;
    for (int64_t row = 0; row < rows; ++row, from += columns, to += row_stride * size_of(dtype)) {
      write(dtype, from, to, stride, columns);
      if (stride == 1) fetch(to + to_next_tile * size_of(dtype), columns * size_of(dtype));
    }
  }

  // Rows, columns and their strides, with the rows joined if they follow each other.
  static std::array<int64_t, 4> as_runs(const TileStep& step, Shape shape) {
    if (shape.columns == 1) return {1, shape.rows, 0, step.row_stride};
    if (step.row_stride == shape.columns * step.column_stride)
      return {1, shape.count(), 0, step.column_stride};
    return {shape.rows, shape.columns, step.row_stride, step.column_stride};
  }

  // Readies a reduction's slot to take one more tile.
  HWY_INLINE void gather(size_t i, Shape shape) {
    State& state = states_[i];
    const int64_t position = position_of(i);
    if (state.position != position || state.shape != shape || state.gathered == kMostGathered) {
      release(i);
      fill(slots_[i], tiling_.steps[i].instruction.op == Op::StoreSum ? 0 : -INFINITY, shape.count());
      state.position = position, state.shape = shape;
    }
    ++state.gathered;
  }

  void release(size_t i) {
    if (std::exchange(states_[i].gathered, 0) > 0)
      fold_into(i, slots_[i], states_[i].shape, states_[i].position);
  }

  void fold_into(size_t i, const float* tile, Shape shape, int64_t position) {
    const TileStep& step = tiling_.steps[i];
    (step.instruction.op == Op::StoreSum ? fold<Op::Add> : fold<Op::Max>)(tile, shape, floats_of(i, position),
                                                                          step.row_stride,
                                                                          step.column_stride);
  }

  // The spare vector takes what whole vectors write beyond a tile, and staggers the slots in the cache.
  alignas(64) float slots_[kMostInstructions][kTile + kTileUnit];
  std::array<float*, kMostInstructions> tiles_;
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

int lanes_simd() { return static_cast<int>(loops::hn::Lanes(loops::Tag())); }

}  // namespace lockstep::compute::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::compute {

HWY_EXPORT(interpret_simd);
HWY_EXPORT(lanes_simd);

int lanes_in_use() { return HWY_DYNAMIC_DISPATCH(lanes_simd)(); }

void interpret(const Tiling& tiling, std::byte* const* origins, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(interpret_simd)(tiling, origins, begin, end);
}

}  // namespace lockstep::compute
#endif
