// TrainStep and the optimizers.

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings.h"
#include "comm/backend.h"
#include "lockstep/lockstep.h"
#include "optim/update.h"

namespace lockstep::python {
namespace {

using Tensors = std::vector<at::Tensor>;
using TorchOptimizer = torch::optim::Optimizer;

// A parameter group of torch.optim, as the options of the optimizer called `kind`.
optim::GroupOptions::Value options_of(std::string_view kind, const py::dict& group) {
  const auto number = [&](const char* key) { return group[key].cast<double>(); };
  const auto flag = [&](const char* key) { return group[key].cast<bool>(); };
  if (kind == "SGD") {
    return optim::SGDOptions{number("lr"),           number("momentum"), number("dampening"),
                             number("weight_decay"), flag("nesterov"),   flag("maximize")};
  }
  const auto adam = [&]<class Options>(Options) -> optim::GroupOptions::Value {
    return Options{number("lr"),    group["betas"].cast<std::pair<double, double>>(),
                   number("eps"),   number("weight_decay"),
                   flag("amsgrad"), flag("maximize")};
  };
  return kind == "Adam" ? adam(optim::AdamOptions()) : adam(optim::AdamWOptions());
}

// Takes the parameters of Python's groups, which its user may change at any time.
void follow_parameters(TorchOptimizer& optimizer, const py::list& groups) {
  std::vector<torch::optim::OptimizerParamGroup>& own = optimizer.param_groups();
  while (own.size() > groups.size()) own.pop_back();
  while (own.size() < groups.size()) own.emplace_back(Tensors());
  for (size_t i = 0; i < own.size(); ++i) own[i].params() = groups[i]["params"].cast<Tensors>();
}

class OwnOptimizer : public optim::Optimizer {
 public:
  explicit OwnOptimizer(std::string kind) : Optimizer({}, optim::SGDOptions()), kind_(std::move(kind)) {}

  void follow(const py::list& groups) {
    follow_parameters(*this, groups);
    for (size_t i = 0; i < groups.size(); ++i)
      param_groups()[i].set_options(std::make_unique<optim::GroupOptions>(options_of(kind_, groups[i])));
  }

 private:
  std::string kind_;
};

class ForeignOptimizer : public TorchOptimizer {
 public:
  explicit ForeignOptimizer(py::object step)
      : TorchOptimizer(Tensors(), std::make_unique<torch::optim::SGDOptions>(0)),
        step_(share(std::move(step))) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const py::gil_scoped_acquire gil;
    (*step_)();
    return {};
  }

 private:
  std::shared_ptr<py::object> step_;
};

void bind_errors(py::module_& module) {
  const auto error = py::register_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_exception<InputError>(module, "InputError", error);
  py::register_exception<CommError>(module, "CommError", error);
  py::register_exception<NonFiniteError>(module, "NonFiniteError", error);
}

void bind_optimizers(py::module_& module) {
  using optim::ParameterState;
  py::class_<TorchOptimizer>(module, "Optimizer").def("follow", follow_parameters);
  py::class_<ForeignOptimizer, TorchOptimizer>(module, "ForeignOptimizer").def(py::init<py::object>());
  py::class_<ParameterState>(module, "ParameterState")
      .def(py::init<int64_t, Tensors>())
      .def_readonly("step", &ParameterState::step)
      .def_readonly("moments", &ParameterState::moments);
  py::class_<OwnOptimizer, TorchOptimizer>(module, "OwnOptimizer")
      .def(py::init<std::string>())
      .def("follow", &OwnOptimizer::follow)
      .def(
          "step", [](OwnOptimizer& self) { self.step(); }, WithoutGil())
      .def("state_of", &OwnOptimizer::state_of, WithoutGil())
      .def("set_state", &OwnOptimizer::set_state, WithoutGil())
      .def("gather_state", &OwnOptimizer::gather_state, WithoutGil())
      .def("is_sharded", [](const OwnOptimizer& self) {
        return std::ranges::any_of(optim::members_of(self), [&](const optim::Member& member) {
          const optim::SliceState* state = optim::find_state(self, member.parameter);
          return state != nullptr && state->shared_with;
        });
      });
}

}  // namespace

void bind_training(py::module_& module) {
  bind_errors(module);
  bind_optimizers(module);
  py::class_<Group>(module, "Group")
      .def_static("alone", [] { return Group(); })
      .def_static("of",
                  [](const c10::intrusive_ptr<c10d::Backend>& backend) { return comm::group_of(*backend); });
  module.def("use_caching_allocator", use_caching_allocator);
  py::class_<Model>(module, "Model").def(py::init(&model_of));
  py::class_<ReplayStatus>(module, "ReplayStatus")
      .def_readonly("recorded", &ReplayStatus::recorded)
      .def_readonly("repeated", &ReplayStatus::repeated)
      .def_readonly("eager", &ReplayStatus::eager)
      .def_readonly("programs_compiled", &ReplayStatus::programs_compiled)
      .def_readonly("notes", &ReplayStatus::notes);
  py::class_<TrainStepOptions>(module, "TrainStepOptions")
      .def(py::init())
      .def_readwrite("accumulate", &TrainStepOptions::accumulate)
      .def_readwrite("max_grad_norm", &TrainStepOptions::max_grad_norm)
      .def_readwrite("broadcast_buffers", &TrainStepOptions::broadcast_buffers)
      .def_readwrite("autocast", &TrainStepOptions::autocast)
      .def_readwrite("replay", &TrainStepOptions::replay)
      .def_readwrite("replay_check_every", &TrainStepOptions::replay_check_every);
  py::class_<TrainStep>(module, "TrainStep")
      .def(py::init([](const Group& group, const Model& model, TorchOptimizer& optimizer,
                       const TrainStepOptions& options) {
             const py::gil_scoped_release without_gil;
             return TrainStep(group, model, optimizer, cross_entropy, options);
           }),
           py::keep_alive<1, 4>())
      .def("run",
           [](TrainStep& self, int64_t count, const Tensors& batch, const py::function& forward) {
             const py::gil_scoped_release without_gil;
             return self(count, batch, [&] {
               const py::gil_scoped_acquire gil;
               return forward().cast<Tensors>();
             });
           })
      .def("flush", &TrainStep::flush, WithoutGil())
      .def("join", &TrainStep::join, WithoutGil())
      .def("accumulating", &TrainStep::accumulating)
      .def("grad_norm", &TrainStep::grad_norm)
      .def("replay_status", &TrainStep::replay_status, py::return_value_policy::copy);
}

}  // namespace lockstep::python
