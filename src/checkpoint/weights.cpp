#include "checkpoint/weights.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "checkpoint/assembly.h"
#include "lockstep/checkpoint.h"

namespace lockstep {

std::function<void()> checkpoint::plan_load(const std::map<std::string, at::Tensor>& tensors,
                                            const LazyTensors& stored, const Group& group) {
  std::vector<std::pair<at::Tensor, Lazy>> copies;
  std::map<const void*, const Lazy*> sources;
  for (const auto& [name, source] : stored) {
    const auto target = tensors.find(name);
    if (target == tensors.end()) throw InputError(fmt::format("the model has no {:?}", name));
    const parallel::Piece place = parallel::place_of(target->second);
    if (const at::IntArrayRef sizes = place.sizes; source.form.sizes() != sizes)
      throw InputError(
          c10::str(name, " is ", source.form.sizes(), " in the file, but ", sizes, " in the model"));
    const auto [first, is_new] = sources.emplace(target->second.unsafeGetTensorImpl(), &source);
    if (is_new) copies.emplace_back(target->second, source);
    if (!is_new && group.rank() == 0 && !first->second->values().equal(source.values()))
      throw InputError(name + " is tied to a tensor that has other values in the file");
  }
  for (const auto& [name, target] : tensors) {
    if (!sources.contains(target.unsafeGetTensorImpl())) throw InputError("the file has no " + name);
  }
  return [copies = std::move(copies), group] {
    const at::NoGradGuard no_grad;
    for (const auto& [target, source] : copies) {
      if (group.size() > 1 || target.numel() > 0)
        target.copy_(parallel::share_of(fetch(group, source), target));
    }
  };
}

void save(const Group& group, const Model& model, const std::filesystem::path& path,
          const Metadata& metadata) {
  const bool is_divided = std::ranges::any_of(
      model.parameters(), [](const auto& item) { return parallel::piece_of(item.second); });
  if (!is_divided) synchronize(group, model);
  checkpoint::Assembly(group, checkpoint::shares_of(model, is_divided)).write(path, metadata);
}

void load(const Model& model, const std::filesystem::path& path, const LoadOptions& options) {
  auto stored = checkpoint::without_prefix(checkpoint::read_lazily(path));
  auto tensors = checkpoint::without_prefix(model.state());
  if (options.skip) {
    std::erase_if(stored, [&](const auto& item) { return options.skip(item.first); });
    std::erase_if(tensors, [&](const auto& item) { return options.skip(item.first); });
  }
  std::function<void()> copy;
  try {
    copy = checkpoint::plan_load(tensors, stored, Group());
  } catch (const InputError& why) {
    throw InputError(fmt::format("{} does not fit the model: {}", path.string(), why.what()));
  }
  copy();
}

}  // namespace lockstep
