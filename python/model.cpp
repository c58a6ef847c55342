// A step looks at the whole model several times, so this reads the modules' own dictionaries: Python's
// named_parameters() would cost a small model more than its arithmetic.

#include "bindings.h"

namespace lockstep::python {
namespace {

template <class Visit>
void for_each_entry(py::handle module, py::handle attribute, const Visit& visit) {
  const py::object entries = module.attr(attribute);
  for (const auto& [name, value] :
       PyDict_Check(entries.ptr()) ? py::dict(entries) : py::dict(entries.attr("items")())) {
    if (!value.is_none()) visit(name, value);
  }
}

py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// Parents first, each with the prefix of its tensors' names.
template <class Visit>
void for_each_module(py::handle module, const std::string& prefix, const Visit& visit) {
  static const py::handle modules = interned("_modules");
  visit(module, prefix);
  for_each_entry(module, modules, [&](py::handle name, py::handle part) {
    for_each_module(part, prefix + name.cast<std::string>() + '.', visit);
  });
}

NamedTensors tensors_in(py::handle root, py::handle attribute) {
  NamedTensors tensors;
  for_each_module(root, "", [&](py::handle module, const std::string& prefix) {
    for_each_entry(module, attribute, [&](py::handle name, py::handle tensor) {
      tensors.emplace_back(prefix + name.cast<std::string>(), tensor.cast<at::Tensor>());
    });
  });
  return tensors;
}

}  // namespace

std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

Model model_of(py::object module) {
  const std::shared_ptr<py::object> root = share(std::move(module));
  const auto tensors = [&](const char* attribute) {
    return [root, name = interned(attribute)] {
      const py::gil_scoped_acquire gil;
      return tensors_in(*root, name);
    };
  };
  Model model;
  model.parameters = tensors("_parameters");
  model.buffers = tensors("_buffers");
  model.modules = [] { return std::vector<torch::nn::Module*>(); };
  model.modes = [root, name = interned("training")] {
    const py::gil_scoped_acquire gil;
    std::vector<bool> training;
    for_each_module(*root, "", [&](py::handle part, const std::string&) {
      training.push_back(part.attr(name).cast<bool>());
    });
    return training;
  };
  return model;
}

}  // namespace lockstep::python
