#include <ATen/ATen.h>
#include <fmt/format.h>

#include <map>

#include "lockstep/agreement.h"
#include "lockstep/checkpoint.h"

namespace lockstep {
namespace {

// What PyTorch's DistributedDataParallel puts before every name.
constexpr std::string_view kWrapperPrefix = "module.";

std::map<std::string, at::Tensor> without_prefix(const NamedTensors& tensors) {
  const bool wrapped =
      std::ranges::all_of(tensors, [](const auto& item) { return item.first.starts_with(kWrapperPrefix); });
  std::map<std::string, at::Tensor> result;
  for (const auto& [name, tensor] : tensors)
    result[name.substr(wrapped ? kWrapperPrefix.size() : 0)] = tensor;
  return result;
}

}  // namespace

void save(const Group& group, const Model& model, const std::filesystem::path& path,
          const Metadata& metadata) {
  synchronize(group, model);
  fail_together(group, [&] {
    if (group.rank() == 0) write_safetensors(path, model.state(), metadata);
  });
}

void load(const Model& model, const std::filesystem::path& path) {
  const auto stored = without_prefix(read_safetensors(path));
  const auto own = without_prefix(model.state());
  const auto misfit = [&](const std::string& why) {
    return InputError(fmt::format("{} does not fit the model: {}", path.string(), why));
  };
  std::map<const void*, at::Tensor> sources;
  for (const auto& [name, source] : stored) {
    const auto target = own.find(name);
    if (target == own.end()) throw misfit(fmt::format("the model has no {:?}", name));
    if (source.sizes() != target->second.sizes()) {
      throw misfit(c10::str(name, " is ", source.sizes(), " in the file, but ", target->second.sizes(),
                            " in the model"));
    }
    const auto [first, is_new] = sources.emplace(target->second.unsafeGetTensorImpl(), source);
    if (!is_new && !first->second.equal(source))
      throw misfit(name + " is tied to a tensor that has other values in the file");
  }
  for (const auto& [name, target] : own) {
    if (!sources.contains(target.unsafeGetTensorImpl())) throw misfit("the file has no " + name);
  }
  const at::NoGradGuard no_grad;
  for (const auto& [name, target] : own) target.copy_(sources.at(target.unsafeGetTensorImpl()));
}

}  // namespace lockstep
