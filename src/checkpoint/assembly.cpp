#include "checkpoint/assembly.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "lockstep/agreement.h"

namespace lockstep::checkpoint {
namespace {

using nlohmann::json;

constexpr int64_t kNoMore = -1;

at::Tensor as_bytes(const at::Tensor& tensor) { return tensor.view(-1).view(at::kByte); }

}  // namespace

std::vector<Share> shares_of(const Model& model, bool parameters_must_agree) {
  std::vector<Share> shares;
  for (const auto& [name, parameter] : model.parameters())
    shares.emplace_back(Share::of(name, parameter)).must_agree = parameters_must_agree;
  for (const auto& [name, buffer] : model.buffers()) shares.push_back(Share::of(name, buffer));
  return shares;
}

Assembly::Assembly(Group group, std::vector<Share> shares) : group_(std::move(group)) {
  json own = json::array();
  for (const Share& share : shares) {
    const uint64_t checksum = share.must_agree && group_.size() > 1 ? parallel::checksum(share.values) : 0;
    own.push_back({share.name, share.values.scalar_type(), at::IntArrayRef(share.place.sizes).vec(),
                   at::IntArrayRef(share.place.strides).vec(), share.place.begin, share.values.numel(),
                   checksum});
  }
  std::map<std::string, Whole> wholes;
  const std::vector<std::string> lists = group_.all_gather_strings(own.dump());
  for (int rank = 0; rank < group_.size(); ++rank) {
    for (const json& entry : json::parse(lists[rank])) {
      const at::Tensor form =
          at::empty_strided(entry[2].get<std::vector<int64_t>>(), entry[3].get<std::vector<int64_t>>(),
                            at::device(at::kMeta).dtype(entry[1].get<at::ScalarType>()));
      Whole& whole = wholes.try_emplace(entry[0], Whole{entry[0], form}).first->second;
      if (form.sizes() != whole.form.sizes() || form.dtype() != whole.form.dtype())
        throw InputError(fmt::format("the shape or dtype of {} differs between ranks", whole.name));
      if (!whole.ranges.empty() && whole.ranges.back().rank == rank)
        throw InputError(fmt::format("cannot save a second tensor named {}", whole.name));
      whole.ranges.push_back({rank, entry[4], entry[5], entry[6]});
    }
  }
  for (Share& share : shares) wholes.at(share.name).own = std::move(share.values);
  for (auto& [name, whole] : wholes) choose_ranges(wholes_.emplace_back(std::move(whole)));
}

void Assembly::choose_ranges(Whole& whole) {
  std::erase_if(whole.ranges, [](const Range& range) { return range.count == 0; });
  std::ranges::stable_sort(whole.ranges, {}, &Range::begin);
  std::vector<Range> chosen;
  int64_t covered = 0;
  for (const Range& range : whole.ranges) {
    if (range.begin == covered) {
      covered += chosen.emplace_back(range).count;
    } else if (range.begin < covered && range.checksum != chosen.back().checksum) {
      throw InputError(
          fmt::format("a parameter differs between ranks: rank {} and rank {} have other values of {}",
                      chosen.back().rank, range.rank, whole.name));
    }
  }
  if (covered != whole.form.numel())
    throw InputError(whole.name +
                     " is sharded over other ranks: pass the group of all the ranks that train it");
  whole.ranges = std::move(chosen);
}

at::Tensor Assembly::collect(const Whole& whole) const {
  const bool is_root = group_.rank() == 0;
  at::Tensor memory = whole.own;
  if (whole.ranges.size() != 1 || whole.ranges[0].rank != 0) {
    memory = at::empty({is_root ? whole.form.numel() : 0}, whole.form.dtype());
    const at::Tensor none = as_bytes(memory).narrow(0, 0, 0);
    Group::Tensors outputs(is_root ? group_.size() : 0, none);
    at::Tensor input = none;
    for (const Range& range : whole.ranges) {
      if (is_root) outputs[range.rank] = as_bytes(memory.narrow(0, range.begin, range.count));
      if (range.rank == group_.rank()) input = as_bytes(whole.own.cpu());
    }
    group_.gather(outputs, input);
  }
  return is_root ? memory.as_strided(whole.form.sizes(), whole.form.strides()) : at::Tensor();
}

// Rank 0 calls for each tensor, so it can stop at any one.
void Assembly::write(const std::filesystem::path& path, const Metadata& metadata) const {
  const auto call = [&](int64_t index) {
    group_.broadcast(at::from_blob(&index, {1}, at::kLong));
    return index;
  };
  std::exception_ptr failure;
  if (group_.rank() == 0) {
    LazyTensors tensors;
    for (int64_t i = 0; i < std::ssize(wholes_); ++i)
      tensors[wholes_[i].name] = {wholes_[i].form, [&, i] { return collect(wholes_[call(i)]); }};
    try {
      write_lazily(path, tensors, metadata);
    } catch (...) {
      failure = std::current_exception();
    }
  }
  for (int64_t index = call(kNoMore); index != kNoMore; index = call(kNoMore)) collect(wholes_[index]);
  fail_together(group_, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

at::Tensor fetch(const Group& group, const Lazy& tensor) {
  const at::Tensor values =
      group.rank() == 0 ? tensor.values() : at::empty(tensor.form.sizes(), tensor.form.dtype());
  group.broadcast(as_bytes(values));
  return values;
}

}  // namespace lockstep::checkpoint
