// Weights and checkpoints.

#include "bindings.h"

namespace lockstep::python {
namespace {

// The variables that a TrainingState points to. Their types stay as they began.
class Values {
 public:
  using Value = std::variant<at::Tensor, std::string, int64_t, double>;

  explicit Values(std::map<std::string, Value> values) : values_(std::move(values)) {}

  std::map<std::string, TrainingState::Value> references() {
    std::map<std::string, TrainingState::Value> all;
    for (auto& [name, value] : values_) {
      all[name] = std::visit(
          []<class T>(T& held) -> TrainingState::Value {
            if constexpr (std::is_same_v<T, at::Tensor>) {
              return held;
            } else {
              return &held;
            }
          },
          value);
    }
    return all;
  }

  void set(const std::string& name, const Value& value) {
    const auto own = values_.find(name);
    if (own == values_.end() || own->second.index() != value.index())
      throw InputError("the value '" + name +
                       "' is new or has another type: give it a first value of its type");
    if (const auto* tensor = std::get_if<at::Tensor>(&value)) {
      std::get<at::Tensor>(own->second).set_data(*tensor);
    } else {
      own->second = value;
    }
  }

  py::object get(const std::string& name) const {
    const auto* text = std::get_if<std::string>(&values_.at(name));
    return text != nullptr ? py::bytes(*text) : py::cast(values_.at(name));
  }

 private:
  std::map<std::string, Value> values_;
};

}  // namespace

void bind_checkpoints(py::module_& module) {
  using std::filesystem::path;
  module.def("save", save, WithoutGil());
  module.def(
      "load",
      [](const Model& model, const path& file, const std::function<bool(const std::string&)>& skip) {
        load(model, fetch_weights(file), {skip});
      },
      WithoutGil());

  py::class_<Values>(module, "Values")
      .def(py::init<std::map<std::string, Values::Value>>())
      .def("set", &Values::set)
      .def("get", &Values::get);
  class_with_threads<Checkpointer>(module, "Checkpointer")
      .def(py::init([](const Group& group, const path& folder, const Model& model,
                       const std::vector<torch::optim::Optimizer*>& optimizers, std::optional<Loader> loader,
                       const std::vector<Meter*>& meters, Values& values, const Metadata& identity, int keep,
                       std::optional<bool> background) {
        const py::gil_scoped_release without_gil;
        return Checkpointer(group, folder,
                            {model, optimizers, {}, std::move(loader), meters, values.references(), identity},
                            {keep, background});
      }))
      .def("resume", &Checkpointer::resume, WithoutGil())
      .def("save", &Checkpointer::save, WithoutGil())
      .def("wait", &Checkpointer::wait, WithoutGil());
}

}  // namespace lockstep::python
