#include "lockstep/parts.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "lockstep/autocast.h"
#include "parallel/division.h"
#include "parallel/graph.h"
#include "parallel/side_effects.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Model with_parts(Model model, const std::vector<Part>& parts) {
  model.parts = [parts] { return parts; };
  model.forward = [parts](at::Tensor activations) {
    for (const Part& part : parts) activations = part.forward(activations);
    return activations;
  };
  return model;
}

// All that a part needs to run again as it did.
struct Moment : torch::CustomClassHolder {
  Moment(const Part& part, at::Device device) : part(part), device(device), before(part.buffers, device) {
    if (at::autocast::is_autocast_enabled(device.type()))
      autocast = at::autocast::get_autocast_dtype(device.type());
  }

  Part part;
  at::Device device;
  parallel::SideEffects before;
  std::optional<at::ScalarType> autocast;
};

// The parameters are inputs too, so that their gradients arrive in the outer backward pass, and once.
struct Recompute : torch::autograd::Function<Recompute> {
  static at::Tensor forward(AutogradContext* context, const Part& part, const at::Tensor& inputs,
                            at::TensorList /*parameters*/) {
    context->saved_data["moment"] =
        c10::IValue::make_capsule(c10::make_intrusive<Moment>(part, inputs.device()));
    context->save_for_backward({inputs});
    return part.forward(inputs.clone());  // it may work in place
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto moment = c10::static_intrusive_pointer_cast<Moment>(context->saved_data["moment"].toCapsule());
    const at::Tensor saved = context->get_saved_variables()[0];
    variable_list leaves = {saved.detach().set_requires_grad(saved.requires_grad())};
    std::ranges::copy(moment->part.parameters, std::back_inserter(leaves));

    const parallel::SideEffects now(moment->part.buffers, moment->device);
    const auto go_on = c10::make_scope_exit([&] { now.restore(); });
    moment->before.restore();
    const at::Tensor outputs = [&] {
      const at::AutoGradMode with_grad(true);
      const Autocast autocast(moment->autocast, moment->device.type());
      return moment->part.forward(leaves[0].clone());
    }();

    variable_list results(1 + leaves.size());  // the first is the part's
    if (!outputs.requires_grad()) return results;
    require_only(leaves, outputs);
    variable_list wanted;
    std::ranges::copy_if(leaves, std::back_inserter(wanted), &at::Tensor::requires_grad);
    const variable_list found = torch::autograd::grad({outputs}, wanted, gradients, /*retain_graph=*/false,
                                                      /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t i = 0, next = 0; i < leaves.size(); ++i) {
      if (leaves[i].requires_grad()) results[1 + i] = found[next++];
    }
    return results;
  }

  static void require_only(const variable_list& leaves, const at::Tensor& outputs) {
    for (const auto* node : parallel::nodes_below(outputs)) {
      const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
      if (leaf == nullptr ||
          std::ranges::any_of(leaves, [&](const auto& own) { return own.is_same(leaf->variable); }))
        continue;
      throw InputError(c10::str("a recomputed part uses a parameter of shape ", leaf->variable.sizes(),
                                " that it does not name"));
    }
  }
};

}  // namespace

Model model_parallel(const Model& model, const std::vector<at::Device>& devices) {
  std::vector<Part> parts = parallel::parts_of(model);
  if (parts.size() != devices.size())
    throw InputError(
        fmt::format("the model has {} parts, but there are {} devices", parts.size(), devices.size()));
  std::unordered_map<const void*, at::Device> homes;
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const auto* tensors : {&parts[i].parameters, &parts[i].buffers}) {
      for (const at::Tensor& tensor : *tensors) {
        const at::Device home = homes.emplace(tensor.unsafeGetTensorImpl(), devices[i]).first->second;
        if (home == devices[i]) continue;
        throw InputError(fmt::format("part {} on {} shares a tensor with a part on {}: give them one device",
                                     i, devices[i].str(), home.str()));
      }
    }
  }
  for (const auto& [name, tensor] : model.state()) {
    const auto home = homes.find(tensor.unsafeGetTensorImpl());
    if (home != homes.end() && tensor.device() != home->second)
      tensor.set_data(tensor.detach().to(home->second));
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i].forward = [forward = parts[i].forward, device = devices[i]](const at::Tensor& inputs) {
      return forward(inputs.to(device));
    };
  }
  Model moved = with_parts(model, parts);
  moved.forward = [forward = moved.forward](const at::Tensor& inputs) {
    return forward(inputs).to(inputs.device());
  };
  return moved;
}

Part recomputed(Part part) {
  Part once = part;
  once.parameters.clear();
  for (const at::Tensor& parameter : part.parameters) {  // a tied one would get its gradient twice
    if (std::ranges::none_of(once.parameters,
                             [&](const at::Tensor& other) { return other.is_same(parameter); }))
      once.parameters.push_back(parameter);
  }
  part.forward = [once](const at::Tensor& inputs) {
    for (const at::Tensor& parameter : once.parameters) {
      const parallel::Piece* piece = parallel::piece_of(parameter);
      if (piece != nullptr && parameter.sizes() != at::IntArrayRef(piece->sizes))
        throw InputError("a recomputed part cannot contain a Unit: give the Unit the option recompute");
    }
    const bool is_needed =
        at::GradMode::is_enabled() &&
        (inputs.requires_grad() || std::ranges::any_of(once.parameters, &at::Tensor::requires_grad));
    return is_needed ? Recompute::apply(once, inputs, at::TensorList(once.parameters)) : once.forward(inputs);
  };
  return part;
}

Model recomputed(const Model& model) {
  std::vector<Part> parts = parallel::parts_of(model);
  for (Part& part : parts) part = recomputed(part);
  return with_parts(model, parts);
}

}  // namespace lockstep
