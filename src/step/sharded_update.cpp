#include "step/sharded_update.h"

#include "device/streams.h"

namespace lockstep::step {
namespace {

using parallel::Bucket;

template <class Byte>
std::vector<Byte*> addresses(at::TensorList flats, int64_t element) {
  std::vector<Byte*> result;
  result.reserve(flats.size());
  for (const at::Tensor& flat : flats)
    result.push_back(static_cast<Byte*>(flat.data_ptr()) + element * flat.itemsize());
  return result;
}

}  // namespace

void for_each_when_filled(const parallel::Holder& holder, const Passes& passes, const BucketTask& task) {
  std::unordered_map<at::Device, c10::Stream> streams;
  for (const Bucket& bucket : holder.buckets().all()) {
    const at::Device device = bucket.gradients.device();
    if (device.is_cpu() || holder.buckets().group().size() == 1) {
      task(bucket);
      continue;
    }
    const c10::Stream caller = device::current_stream(device);
    const c10::StreamGuard on_own(
        streams.try_emplace(device, device::spare_stream(device, /*urgent=*/true)).first->second);
    if (!passes.await_gradients(bucket)) device::follow(on_own.current_stream(), caller);
    task(bucket);
  }
  for (const auto& [device, stream] : streams) device::follow(device::current_stream(device), stream);
}

void reduce_to_shard(const Group& group, const Bucket& bucket) {
  group.reduce_scatter(bucket.shard(bucket.gradients), bucket.gradients);
}

double squares_of_shards(const parallel::Holder& holder, const std::vector<at::Tensor>& losses) {
  std::vector<at::Tensor> terms;
  for (const Bucket& bucket : holder.buckets().all()) terms.push_back(bucket.shard(bucket.gradients));
  for (const at::Tensor& loss : losses) terms.push_back(loss * 0);
  double squares = parallel::sum_of_squares(terms);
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

  optim::GpuUpdates later;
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
    optim::update(optimizer, member, slot->weight, slice, later);
  }
  later.launch();

  bool wrote_to_peers = false;
  for (const Bucket& bucket : holder.buckets().all()) {
    if (bucket.peer_weights.empty()) group.all_gather(bucket.weights, bucket.shard(bucket.weights));
    wrote_to_peers |= !bucket.peer_weights.empty();
  }
  if (wrote_to_peers) group.barrier();
}

}  // namespace lockstep::step
