#pragma once

// A loop as the interpreter runs it. Two of its dimensions are cut into tiles. For each, the operands that
// are not plain runs of float32 are loaded into slots, the arithmetic goes over whole tiles, and the results
// are stored or folded. So the arithmetic knows nothing of strides or dtypes, and stays in the first-level
// cache.

#include "compute/loops/loop.h"

namespace lockstep::compute {

/// Elements in a tile. Smaller ones spend more on dispatch, and larger ones leave the first-level cache.
inline constexpr int64_t kTile = 1024;
/// A multiple of every vector's length.
inline constexpr int64_t kTileUnit = 16;

struct TileStep {
  Instruction instruction;
  int64_t row_stride = 0, column_stride = 0;
  /// Whether its tiles are runs of float32 that the arithmetic can read or write where they lie. A store's
  /// input is then arithmetic that no other store has in place.
  bool in_place = false;
  /// For a reduction: whether tiles add up in its slot before they are folded.
  bool gathers = false;
  /// For a reduction without the axis: where its results start among a thread's partial ones, or else -1.
  int64_t partial = -1;
};

/// tiles[result] = op(tiles[inputs]...), where each step has a tile.
struct Assignment {
  Op op;
  int result;
  std::array<int, 3> inputs;
  /// Whether more than the assignments that follow in its Stretch need the result.
  bool is_kept = true;
};

/// Assignments that run as one piece of machine code, or else one by one.
struct Stretch {
  using Code = void (*)(float* const* tiles, int64_t count);

  std::vector<Assignment> assignments;
  Code code = nullptr;
};

struct Tiling {
  Dims sizes;
  int row_dim = 0, column_dim = 0;
  int64_t tile_rows = 1, tile_columns = 1;
  std::vector<TileStep> steps;
  /// Numbers of steps.
  std::vector<int> loads, stores, reductions;
  std::vector<Stretch> stretches;
};

Tiling tiled(Loop loop);

/// Runs units `begin` to `end`. `origins` has, for each step that touches memory, where unit 0 would be.
/// Reductions add to what their targets hold.
void interpret(const Tiling& tiling, std::byte* const* origins, int64_t begin, int64_t end);

/// The floats in a vector of the instruction set that interpret() uses.
int lanes_in_use();

}  // namespace lockstep::compute
