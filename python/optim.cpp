// Optimizers that follow those of Python, whose user may change their groups at any time.

#include "bindings.h"
#include "optim/update.h"

namespace lockstep::python {
namespace {

using TorchOptimizer = torch::optim::Optimizer;

void read_options(const py::dict& group, optim::SGDOptions& options) {
  const auto number = [&](const char* key) { return group[key].cast<double>(); };
  options = {number("lr"),
             number("momentum"),
             number("dampening"),
             number("weight_decay"),
             group["nesterov"].cast<bool>(),
             group["maximize"].cast<bool>()};
}

void read_options(const py::dict& group, auto& adam) {
  const auto number = [&](const char* key) { return group[key].cast<double>(); };
  adam = {number("lr"),
          group["betas"].cast<std::pair<double, double>>(),
          number("eps"),
          number("weight_decay"),
          group["amsgrad"].cast<bool>(),
          group["maximize"].cast<bool>()};
}

void follow_parameters(TorchOptimizer& optimizer, const py::list& groups) {
  std::vector<torch::optim::OptimizerParamGroup>& own = optimizer.param_groups();
  while (own.size() > groups.size()) own.pop_back();
  while (own.size() < groups.size()) own.emplace_back(Tensors());
  for (size_t i = 0; i < own.size(); ++i) own[i].params() = groups[i]["params"].cast<Tensors>();
}

template <class Options>
void bind_algorithm(py::module_& module, const char* name) {
  using Own = optim::BasicOptimizer<Options>;
  py::class_<Own, optim::Optimizer>(module, name)
      .def(py::init([] { return std::make_unique<Own>(Tensors()); }))
      .def("follow", [](Own& self, const py::list& groups) {
        follow_parameters(self, groups);
        for (size_t i = 0; i < groups.size(); ++i) {
          Options options;
          read_options(groups[i], options);
          self.param_groups()[i].set_options(std::make_unique<optim::GroupOptions>(options));
        }
      });
}

class ForeignOptimizer : public TorchOptimizer {
 public:
  explicit ForeignOptimizer(std::function<void()> step)
      : TorchOptimizer(Tensors(), std::make_unique<torch::optim::SGDOptions>(0)), step_(std::move(step)) {}

  at::Tensor step(LossClosure /*closure*/) override {
    step_();
    return {};
  }

 private:
  std::function<void()> step_;
};

bool is_sharded(const optim::Optimizer& optimizer) {
  return std::ranges::any_of(optim::members_of(optimizer), [&](const optim::Member& member) {
    const optim::SliceState* state = optim::find_state(optimizer, member.parameter);
    return state != nullptr && state->shared_with;
  });
}

}  // namespace

void bind_optimizers(py::module_& module) {
  using optim::Optimizer;
  using optim::ParameterState;
  py::class_<TorchOptimizer>(module, "Optimizer").def("follow", follow_parameters);
  py::class_<ForeignOptimizer, TorchOptimizer>(module, "ForeignOptimizer")
      .def(py::init<std::function<void()>>());
  py::class_<ParameterState>(module, "ParameterState")
      .def(py::init<int64_t, Tensors>())
      .def_readonly("step", &ParameterState::step)
      .def_readonly("moments", &ParameterState::moments);
  py::class_<Optimizer, TorchOptimizer>(module, "OwnOptimizer")
      .def(
          "step", [](Optimizer& self) { self.step(); }, WithoutGil())
      .def("state_of", &Optimizer::state_of, WithoutGil())
      .def("set_state", &Optimizer::set_state, WithoutGil())
      .def("gather_state", &Optimizer::gather_state, WithoutGil())
      .def("clear_state", [](Optimizer& self) { self.state().clear(); })
      .def("is_sharded", is_sharded)
      .def("lr",
           [](Optimizer& self, size_t group) { return self.param_groups().at(group).options().get_lr(); });
  bind_algorithm<optim::SGDOptions>(module, "SGD");
  bind_algorithm<optim::AdamOptions>(module, "Adam");
  bind_algorithm<optim::AdamWOptions>(module, "AdamW");
}

}  // namespace lockstep::python
