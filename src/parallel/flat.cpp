#include "parallel/flat.h"

#include <ATen/ATen.h>

#include <numeric>

#include "replay/pause.h"
#include "shm/segment.h"
#include "support/arithmetic.h"

namespace lockstep::parallel {
namespace {

constexpr uint32_t kFreed = 1 << 30;

void shift_version(const at::Tensor& tensor, uint32_t change) {
  c10::VariableVersion counter = tensor.unsafeGetTensorImpl()->version_counter();
  counter.set_version(counter.current_version() + change);
}

void swap_memory(const at::Tensor& tensor, const at::Tensor& source) {
  const replay::Pause pause;
  at::DataPtr none(nullptr, tensor.device());
  tensor.storage().set_data_ptr_noswap(source.defined() ? source.storage().set_data_ptr(std::move(none))
                                                        : std::move(none));
}

// Shards of whole pages lie end to end. A smaller one is not worth the padding, as it is quickly gathered.
int64_t shard_size(const Mesh& mesh, int64_t elements, int64_t element_bytes) {
  const int64_t least = divide_up<int64_t>(std::max<int64_t>(elements, 1), mesh.shards().size());
  const int64_t lines = kLineBytes / element_bytes * mesh.replicas().size();
  const int64_t page = static_cast<int64_t>(shm::kPage) / element_bytes;
  return round_up(least, least < page ? lines : std::lcm(lines, page));
}

// Undefined unless all ranks' shards lie end to end.
at::Tensor end_to_end(const Group& group, const at::Tensor& shard) {
  if (group.size() == 1) return shard;
  const Group::Tensors peers = group.peer_views(shard);
  if (peers.empty()) return {};
  auto* start = static_cast<std::byte*>(peers[0].data_ptr());
  for (size_t rank = 0; rank < peers.size(); ++rank) {
    if (peers[rank].data_ptr() != start + rank * shard.nbytes()) return {};
  }
  return at::from_blob(start, {shard.numel() * group.size()}, [peers](void*) {}, shard.options());
}

}  // namespace

Flat::Flat(const Mesh& mesh, const NamedTensors& parameters) {
  const Group& group = mesh.shards();
  const at::Tensor& like = parameters[0].second;
  int64_t elements = 0;
  for (const auto& [name, parameter] : parameters) {
    members.push_back({name, parameter, place_of(parameter), elements});
    elements += round_up(members.back().piece.whole_count(), kLineBytes / like.element_size());
  }
  const int64_t size = shard_size(mesh, elements, like.element_size()), first = size * group.rank();
  shard = addressable_zeros(group, size, like.options());
  whole_ = end_to_end(group, shard);
  in_place_ = whole_.defined();
  if (!in_place_) whole_ = shard.new_empty({size * group.size()});
  for (Member& member : members) {
    const int64_t count = member.piece.whole_count();
    member.piece.begin = std::clamp<int64_t>(first - member.offset, 0, count);
    const int64_t end = std::clamp<int64_t>(first + size - member.offset, 0, count);
    member.shard_offset = std::clamp<int64_t>(member.offset - first, 0, size);
    member.own = shard.narrow(0, member.shard_offset, end - member.piece.begin).variable_data();
    member.whole = member.piece.whole_in(whole_, member.offset).variable_data();
    shift_version(member.parameter, kFreed);
  }
  if (!in_place_) swap_memory(whole_, {});
}

void Flat::open(const at::Tensor& gathered) {
  if (!in_place_) swap_memory(whole_, gathered);
  for (const Member& member : members) {
    member.parameter.set_data(member.whole);
    shift_version(member.parameter, -kFreed);
  }
  is_open_ = true;
}

void Flat::close() {
  if (!in_place_) swap_memory(whole_, {});
  for (const Member& member : members) {
    member.parameter.set_data(member.own);
    shift_version(member.parameter, kFreed);
  }
  is_open_ = false;
}

void Flat::require_unchanged() const {
  for (const Member& member : members) {
    if ((member.parameter._version() - member.version) % kFreed == 0) continue;
    throw InputError("the forward pass changes parameter " + member.name +
                     ", which a sharded model cannot: change its pieces between steps");
  }
}

bool Flat::has_gradients() const {
  return std::ranges::any_of(members, [](const Member& member) { return member.parameter.grad().defined(); });
}

void Flat::move_gradients(const at::Tensor& to) {
  const at::NoGradGuard no_grad;
  int64_t filled = 0;
  const auto zero_up_to = [&](int64_t end) {
    if (end > filled) to.slice(0, filled, end).zero_();
  };
  for (Member& member : members) {
    const at::Tensor gradient = std::exchange(member.parameter.mutable_grad(), {});
    if (!gradient.defined()) continue;
    if (gradient.sizes() != at::IntArrayRef(member.piece.sizes))
      throw InputError("parameter " + member.name + " was used outside its unit");
    zero_up_to(member.offset);
    member.piece.whole_in(to, member.offset).copy_(gradient.to_dense());
    filled = member.offset + gradient.numel();
    member.used = true;
  }
  zero_up_to(to.numel());
}

void free_memory(const at::Tensor& tensor) {
  swap_memory(tensor, {});
  shift_version(tensor, kFreed);
}

void restore_memory(const at::Tensor& tensor, const at::Tensor& source) {
  swap_memory(tensor, source);
  shift_version(tensor, -kFreed);
}

}  // namespace lockstep::parallel
