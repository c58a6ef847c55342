#include "step/sharded_update.h"

namespace lockstep::step {
namespace {

using parallel::Bucket;

void reduce_to_shard(const Group& group, const Bucket& bucket) {
  group.reduce_scatter(bucket.shard(bucket.gradients), bucket.gradients);
}

template <class Byte>
std::vector<Byte*> addresses(at::TensorList flats, int64_t element) {
  std::vector<Byte*> result;
  result.reserve(flats.size());
  for (const at::Tensor& flat : flats)
    result.push_back(static_cast<Byte*>(flat.data_ptr()) + element * flat.itemsize());
  return result;
}

}  // namespace

void reduce_to_shards(const parallel::Holder& holder) {
  for (const Bucket& bucket : holder.buckets().all()) reduce_to_shard(holder.buckets().group(), bucket);
}

double squares_of_shards(const parallel::Holder& holder) {
  double squares = 0;
  for (const Bucket& bucket : holder.buckets().all()) {
    squares += parallel::sum_of_squares(bucket.shard(bucket.gradients));
  }
  holder.group().all_reduce(at::from_blob(&squares, {1}, at::kDouble));
  return squares;
}

void update_shards(const parallel::Holder& holder, optim::Optimizer& optimizer,
                   const std::vector<optim::Member>& members, std::span<const double> users, double scale,
                   bool reduced) {
  const Group& group = holder.buckets().group();
  for (const Bucket& bucket : holder.buckets().all()) {
    if (!reduced && bucket.peer_weights.empty()) reduce_to_shard(group, bucket);
  }

  for (const optim::Member& member : members) {
    const parallel::Slot* slot = holder.slot_of(member.parameter);
    if (slot == nullptr || users[slot->index] == 0) continue;
    const Bucket& bucket = *slot->bucket;
    optim::Slice slice = optim::slice_of(*slot, group);
    const bool direct = !bucket.peer_weights.empty();
    const auto gradients = addresses<const std::byte>(
        direct && !reduced ? at::TensorList(bucket.peer_gradients) : bucket.gradients,
        slot->offset + slice.begin);
    const auto targets = addresses<std::byte>(direct ? at::TensorList(bucket.peer_weights) : bucket.weights,
                                              slot->offset + slice.begin);
    slice.gradients = gradients;
    slice.scale = scale;
    slice.targets = targets;
    optim::update(optimizer, member, slot->weight, slice);
  }

  bool wrote_to_peers = false;
  for (const Bucket& bucket : holder.buckets().all()) {
    if (bucket.peer_weights.empty()) group.all_gather(bucket.weights, bucket.shard(bucket.weights));
    wrote_to_peers |= !bucket.peer_weights.empty();
  }
  if (wrote_to_peers) group.barrier();
}

}  // namespace lockstep::step
