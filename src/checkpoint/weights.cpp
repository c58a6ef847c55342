#include "checkpoint/weights.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "lockstep/agreement.h"
#include "lockstep/checkpoint.h"

namespace lockstep {

std::map<std::string, at::Tensor> checkpoint::without_prefix(const NamedTensors& tensors) {
  constexpr std::string_view kPrefix = "module.";
  const bool wrapped =
      std::ranges::all_of(tensors, [&](const auto& item) { return item.first.starts_with(kPrefix); });
  std::map<std::string, at::Tensor> result;
  for (const auto& [name, tensor] : tensors) result[name.substr(wrapped ? kPrefix.size() : 0)] = tensor;
  return result;
}

std::function<void()> checkpoint::plan_load(const Model& model, const NamedTensors& stored) {
  auto own = without_prefix(model.state());
  std::map<const void*, at::Tensor> sources;
  for (const auto& [name, source] : without_prefix(stored)) {
    const auto target = own.find(name);
    if (target == own.end()) throw InputError(fmt::format("the model has no {:?}", name));
    if (source.sizes() != target->second.sizes()) {
      throw InputError(c10::str(name, " is ", source.sizes(), " in the file, but ", target->second.sizes(),
                                " in the model"));
    }
    const auto [first, is_new] = sources.emplace(target->second.unsafeGetTensorImpl(), source);
    if (!is_new && !first->second.equal(source))
      throw InputError(name + " is tied to a tensor that has other values in the file");
  }
  for (const auto& [name, target] : own) {
    if (!sources.contains(target.unsafeGetTensorImpl())) throw InputError("the file has no " + name);
  }
  return [own = std::move(own), sources = std::move(sources)] {
    const at::NoGradGuard no_grad;
    for (const auto& [name, target] : own) target.copy_(sources.at(target.unsafeGetTensorImpl()));
  };
}

void save(const Group& group, const Model& model, const std::filesystem::path& path,
          const Metadata& metadata) {
  synchronize(group, model);
  fail_together(group, [&] {
    if (group.rank() == 0) write_safetensors(path, model.state(), metadata);
  });
}

void load(const Model& model, const std::filesystem::path& path) {
  const NamedTensors stored = read_safetensors(path);
  try {
    checkpoint::plan_load(model, stored)();
  } catch (const InputError& why) {
    throw InputError(fmt::format("{} does not fit the model: {}", path.string(), why.what()));
  }
}

}  // namespace lockstep
