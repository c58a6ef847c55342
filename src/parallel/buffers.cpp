#include "parallel/buffers.h"

#include <ATen/ATen.h>

namespace lockstep::parallel {

template <class Condition>
void Buffers::Pack::unpack(Condition wanted) const {
  std::vector<at::Tensor> targets, sources;
  int64_t offset = 0;
  for (const at::Tensor& member : members) {
    if (wanted(member))
      targets.push_back(member),
          sources.push_back(flat.narrow(0, offset, member.numel()).view(member.sizes()));
    offset += member.numel();
  }
  if (!targets.empty()) at::_foreach_copy_(targets, sources);
}

void Buffers::broadcast(const Group& group, const NamedTensors& buffers, int root) {
  packs_.clear();
  for (const auto& [name, buffer] : buffers) {
    auto pack = packs_.begin();
    while (pack != packs_.end() && !pack->members[0].options().type_equal(buffer.options())) ++pack;
    if (pack == packs_.end()) pack = packs_.emplace(pack);
    // An alias with a version of its own, since a graph that awaits its backward pass may hold the buffer.
    pack->members.push_back(buffer.variable_data());
  }
  for (Pack& pack : packs_) {
    std::vector<at::Tensor> rows;
    rows.reserve(pack.members.size());
    for (const at::Tensor& member : pack.members)
      rows.push_back(member.flatten().to(pack.members[0].device()));
    pack.flat = at::cat(rows);
    group.broadcast(pack.flat, root);
    if (group.rank() != root) pack.unpack([](const at::Tensor&) { return true; });
  }
}

void Buffers::heal() const {
  for (const Pack& pack : packs_) {
    pack.unpack([](const at::Tensor& member) { return !member.isfinite().all().item<bool>(); });
  }
}

}  // namespace lockstep::parallel
