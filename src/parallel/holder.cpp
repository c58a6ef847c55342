#include "parallel/holder.h"

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/utils.h>

#include <map>
#include <unordered_set>

#include "parallel/piece.h"

namespace lockstep::parallel {

void Holder::require_joinable() const {
  if (!model_.communicates()) return;
  throw InputError(
      "join cannot stand in for a SyncBatchNorm: give a rank that has run out empty batches instead");
}

void Holder::drop_gradients() const {
  for (const Slot* slot : buckets_.slots()) slot->expose(false);
}

void Holder::reject_step(const std::string& what) const {
  drop_gradients();
  buffers_.heal();
  throw NonFiniteError(
      what + " is not finite, so no weight was changed: check the data, or lower the learning rate");
}

std::vector<std::string> describe(const NamedTensors& tensors) {
  std::vector<std::string> facts;
  for (const auto& [name, tensor] : tensors) {
    const Piece* piece = piece_of(tensor);
    const at::Tensor& whole =
        piece == nullptr ? tensor : at::empty_strided(piece->sizes, piece->strides, at::kMeta);
    facts.push_back(fmt::format("{} of {}[{}]", name, c10::getDtypeNames(tensor.scalar_type()).first,
                                fmt::join(whole.sizes(), ", ")));
    if (!whole.is_contiguous())
      facts.back() += fmt::format(" with strides {}", fmt::join(whole.strides(), ", "));
  }
  return facts;
}

std::vector<std::string> describe_parameters(const NamedTensors& parameters) {
  std::vector<std::string> facts = describe(parameters);
  std::unordered_set<const void*> seen;
  for (size_t i = 0; i < facts.size(); ++i) {
    const at::Tensor& parameter = parameters[i].second;
    if (!parameter.requires_grad()) facts[i] += ", frozen";
    if (!seen.insert(parameter.unsafeGetTensorImpl()).second) facts[i] += ", tied";
  }
  return facts;
}

void refuse_aliases(const NamedTensors& parameters) {
  std::map<const char*, const NamedTensors::value_type*> by_address;
  const auto refuse = [](const auto& a, const auto& b) {
    if (a.second.is_same(b.second)) return;
    throw InputError(
        fmt::format("parameters {} and {} share memory but are two tensors: to tie weights, use "
                    "one tensor in both places",
                    a.first, b.first));
  };
  for (const auto& item : parameters) {
    if (item.second.numel() == 0 || !item.second.is_non_overlapping_and_dense()) continue;
    refuse(*by_address.emplace(static_cast<const char*>(item.second.const_data_ptr()), &item).first->second,
           item);
  }
  for (auto it = by_address.begin(); it != by_address.end() && std::next(it) != by_address.end(); ++it) {
    if (it->first + it->second->second.nbytes() > std::next(it)->first)
      refuse(*it->second, *std::next(it)->second);
  }
}

InputError converted(const std::string& name) {
  return InputError{fmt::format(
      "parameter {} changed its dtype, device or size after the model was wrapped: convert the model first",
      name)};
}

void branch_random_stream(int rank) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;  // so that ranks differ in the low bits, which seed the CPU
  torch::manual_seed(at::empty({}, at::kLong).random_().item<int64_t>() + kOdd * rank);
}

void separate_random_streams(const Group& group) {
  const auto seed = static_cast<uint32_t>(at::detail::getDefaultCPUGenerator().current_seed());
  const auto seeds = group.all_gather_strings(std::to_string(seed));
  if (std::ranges::find(seeds, seeds[group.rank()]) - seeds.begin() < group.rank())
    branch_random_stream(group.rank());
}

}  // namespace lockstep::parallel
