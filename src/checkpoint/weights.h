#pragma once

#include "checkpoint/safetensors.h"

namespace lockstep::checkpoint {

/// Throws an InputError that says why, if `stored` does not fit the tensors. The result copies the values, or
/// each rank's pieces of them, and is collective. Only rank 0 needs more of `stored` than the forms.
std::function<void()> plan_load(const std::map<std::string, at::Tensor>& tensors, const LazyTensors& stored,
                                const Group& group);

/// By name, less the "module." that PyTorch's DistributedDataParallel puts before all of them.
template <class Named>
auto without_prefix(const Named& tensors) {
  constexpr std::string_view kPrefix = "module.";
  const bool wrapped =
      std::ranges::all_of(tensors, [&](const auto& item) { return item.first.starts_with(kPrefix); });
  std::map<std::string, typename Named::value_type::second_type> result;
  for (const auto& [name, tensor] : tensors) result[name.substr(wrapped ? kPrefix.size() : 0)] = tensor;
  return result;
}

}  // namespace lockstep::checkpoint
