#include "lockstep/mesh.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "lockstep/agreement.h"

namespace lockstep {
namespace {

void require_divisor(std::string_view name, int value, int ranks, std::string_view of) {
  if (value >= 1 && ranks % value == 0) return;
  std::vector<int> smaller;
  for (int divisor = 1; divisor < ranks; ++divisor) {
    if (ranks % divisor == 0) smaller.push_back(divisor);
  }
  throw InputError(fmt::format("{} {} does not divide {} rank{}{}: use {}{}{}", name, value, ranks,
                               ranks == 1 ? "" : "s", of, fmt::join(smaller, ", "),
                               smaller.empty() ? "" : " or ", ranks));
}

Group part_of(const Group& group, int size, int color) {
  return size == group.size() ? group : group.split(color);
}

}  // namespace

int MeshShape::replicas(int ranks) const {
  require_divisor("stages", stages, ranks, "");
  require_divisor("shards", shards, ranks / stages,
                  stages == 1 ? "" : fmt::format(" a stage ({} ranks / {} stages)", ranks, stages));
  return ranks / stages / shards;
}

Mesh::Mesh(const Group& world, const MeshShape& shape) : world_(world) {
  require_same(world, "the mesh", {fmt::format("{} stages and {} shards", shape.stages, shape.shards)});
  const int replicas = shape.replicas(world.size()), each_stage = replicas * shape.shards;
  data_ = part_of(world, each_stage, world.rank() / each_stage);
  stages_ = part_of(world, shape.stages, data_.rank());
  shards_ = part_of(data_, shape.shards, data_.rank() / shape.shards);
  replicas_ = part_of(data_, replicas, shards_.rank());
}

}  // namespace lockstep
