#include "compute/loops/tiling.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "compute/loops/assembler.h"
#include "support/arithmetic.h"

namespace lockstep::compute {
namespace {

// With this many columns, a tile of a transposed array still uses whole cache lines.
constexpr int64_t kTransposedColumns = 64;

// The dimension along which some access is dense although it is strided along the columns, or -1.
int transposed_dim(const Loop& loop) {
  for (const Instruction& instruction : loop.code) {
    const Dims& strides = instruction.access.strides;
    if (!instruction.touches_memory() || strides.back() <= 1) continue;
    if (const auto dense = std::ranges::find(strides, 1); dense != strides.end())
      return dense - strides.begin();
  }
  return -1;
}

Tiling choose_tiles(const Loop& loop) {
  Tiling tiling{.sizes = loop.sizes, .column_dim = static_cast<int>(loop.sizes.size()) - 1};
  const int64_t columns = loop.sizes.back();
  const int transposed = transposed_dim(loop);
  tiling.row_dim = transposed >= 0 ? transposed : tiling.column_dim - 1;
  if (loop.sizes[tiling.row_dim] * columns < kTile / 16)
    tiling.row_dim = std::max_element(loop.sizes.begin(), loop.sizes.end() - 1) - loop.sizes.begin();

  const int64_t pieces = divide_up(columns, transposed >= 0 ? kTransposedColumns : kTile);
  tiling.tile_columns = pieces == 1 ? columns : round_up(divide_up(columns, pieces), kTileUnit);
  tiling.tile_rows = kTile / tiling.tile_columns;
  const int64_t whole_vectors = kTileUnit / std::gcd(tiling.tile_columns, kTileUnit);
  if (tiling.tile_rows >= whole_vectors) tiling.tile_rows -= tiling.tile_rows % whole_vectors;
  return tiling;
}

void add_steps(Tiling& tiling, const Loop& loop) {
  const int64_t columns = loop.sizes.back();
  const bool whole_rows = tiling.tile_columns == columns;
  std::vector<bool> has_place(loop.code.size());
  for (const Instruction& instruction : loop.code) {
    const int index = static_cast<int>(tiling.steps.size());
    TileStep& step = tiling.steps.emplace_back(TileStep{.instruction = instruction});
    if (!instruction.has_strides()) continue;
    const Op op = instruction.op;
    const Access& access = instruction.access;
    (is_reduction(op) ? tiling.reductions : is_store(op) ? tiling.stores : tiling.loads).push_back(index);
    step.row_stride = access.strides[tiling.row_dim];
    step.column_stride = access.strides[tiling.column_dim];
    step.gathers = is_reduction(op) && step.row_stride == 0 && (step.column_stride == 0 || whole_rows);
    const bool is_updated = std::ranges::any_of(loop.code, [&](const Instruction& other) {
      return other.access == access && is_store(other.op) != is_store(op);
    });
    step.in_place = instruction.touches_memory() && !is_reduction(op) && !is_updated &&
                    access.dtype == kernels::DType::Float32 && (step.column_stride == 1 || columns == 1) &&
                    (tiling.tile_rows == 1 || (whole_rows && step.row_stride == columns));
    if (op != Op::Store) continue;
    const int value = instruction.inputs[0];
    step.in_place = step.in_place && loop.code[value].op > Op::Constant && !has_place[value];
    if (step.in_place) has_place[value] = true;
  }
}

// A reduction's part in the arithmetic is to add to its slot, or to multiply its two inputs there.
std::optional<Assignment> assignment_of(const TileStep& step, int index) {
  const Instruction& instruction = step.instruction;
  const auto [a, b, c] = instruction.inputs;
  if (instruction.op <= Op::Constant || instruction.op == Op::Store) return std::nullopt;
  if (!is_reduction(instruction.op)) return Assignment{instruction.op, index, instruction.inputs};
  if (!step.gathers) return b < 0 ? std::nullopt : std::optional(Assignment{Op::Multiply, index, {a, b, -1}});
  if (b >= 0) return Assignment{Op::MultiplyAdd, index, {a, b, index}};
  return Assignment{instruction.op == Op::StoreSum ? Op::Add : Op::Max, index, {a, index, -1}};
}

void add_arithmetic(Tiling& tiling) {
  // For each step, the last stretch that reads it. Stores and folds come after all.
  std::vector<size_t> last_reader(tiling.steps.size());
  std::vector<Stretch>& stretches = tiling.stretches;
  for (int i = 0; i < std::ssize(tiling.steps); ++i) {
    const Instruction& instruction = tiling.steps[i].instruction;
    const std::optional<Assignment> assignment = assignment_of(tiling.steps[i], i);
    if (assignment) {
      if (stretches.empty() || !is_simple(assignment->op) || !is_simple(stretches.back().assignments[0].op))
        stretches.emplace_back();
      stretches.back().assignments.push_back(*assignment);
    }
    if (is_reduction(instruction.op)) last_reader[i] = SIZE_MAX;
    for (const int input : instruction.inputs) {
      if (input >= 0)
        last_reader[input] = std::max(last_reader[input], assignment ? stretches.size() - 1 : SIZE_MAX);
    }
  }
  for (size_t i = 0; i < stretches.size(); ++i) {
    for (Assignment& assignment : stretches[i].assignments)
      assignment.is_kept = last_reader[assignment.result] > i;
    if (is_simple(stretches[i].assignments[0].op))
      stretches[i].code = assemble(stretches[i].assignments, tiling.steps);
  }
}

}  // namespace

Tiling tiled(Loop loop) {
  if (loop.sizes.size() == 1) {
    loop.sizes.push_back(1);
    for (Instruction& instruction : loop.code) instruction.access.strides.push_back(0);
  }
  Tiling tiling = choose_tiles(loop);
  add_steps(tiling, loop);
  add_arithmetic(tiling);
  return tiling;
}

}  // namespace lockstep::compute
