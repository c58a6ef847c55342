#pragma once

// A loop as the interpreter runs it. Two of its dimensions are cut into tiles, and each instruction does a
// whole tile before the next starts, which keeps the cost of interpreting small and the values in the
// first-level cache.

#include "compute/loops/loop.h"

namespace lockstep::compute {

/// Elements in a tile. Smaller ones spend more on dispatch, and larger ones leave the first-level cache.
inline constexpr int64_t kTile = 512;
/// A multiple of every vector's length.
inline constexpr int64_t kLanes = 16;

struct TileStep {
  Instruction instruction;
  int64_t row_stride = 0, column_stride = 0;
  /// The tile that holds its value, or its partial reduction.
  int slot = 0;
  /// Whether its tiles are runs of float32 that the arithmetic can read or write where they lie.
  bool in_place = false;
  /// For arithmetic, the in-place store that takes its value, or -1.
  int destination = -1;
  /// For a reduction: whether tiles add up in its slot before they are folded.
  bool gathers = false;
  /// For a reduction without the axis: where its results start among a thread's partial ones, or else -1.
  int64_t partial = -1;
};

struct Tiling {
  Dims sizes;
  int row_dim = 0, column_dim = 0;
  int64_t tile_rows = 1, tile_columns = 1;
  std::vector<TileStep> steps;
};

/// Runs units `begin` to `end`. `origins` has, for each step that touches memory, where unit 0 would be.
/// Reductions add to what their targets hold.
void interpret(const Tiling& tiling, std::byte* const* origins, int64_t begin, int64_t end);

}  // namespace lockstep::compute
