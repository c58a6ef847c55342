// What Lockstep sees of a torch.nn.Module.
//
// A step looks at the whole model several times, so this reads the modules' own dictionaries: Python's
// named_parameters() would cost a small model more than its arithmetic.

#include <c10/util/hash.h>

#include "bindings.h"
#include "parallel/caller.h"
#include "parallel/division.h"

namespace lockstep::python {
namespace {

py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

template <class Visit>
void for_each_entry(py::handle module, py::handle attribute, const Visit& visit) {
  const py::object entries = module.attr(attribute);
  for (const auto& [name, value] :
       PyDict_Check(entries.ptr()) ? py::dict(entries) : py::dict(entries.attr("items")())) {
    if (!value.is_none()) visit(name, value);
  }
}

// Parents first, each with the prefix of its tensors' names.
template <class Visit>
void for_each_module(py::handle module, const std::string& prefix, const Visit& visit) {
  static const py::handle modules = interned("_modules");
  visit(module, prefix);
  for_each_entry(module, modules, [&](py::handle name, py::handle part) {
    for_each_module(part, prefix + name.cast<std::string>() + '.', visit);
  });
}

NamedTensors tensors_in(py::handle root, py::handle attribute, bool persistent_only) {
  NamedTensors tensors;
  for_each_module(root, "", [&](py::handle module, const std::string& prefix) {
    for_each_entry(module, attribute, [&](py::handle name, py::handle tensor) {
      if (persistent_only && module.attr("_non_persistent_buffers_set").contains(name)) return;
      tensors.emplace_back(prefix + name.cast<std::string>(), tensor.cast<at::Tensor>());
    });
  });
  return tensors;
}

// A hash of attributes: numbers and strings by value, containers by their length and, if they are small,
// their items, and everything else by identity. It runs no Python code.
class Attributes {
 public:
  void add_module(py::handle module) {
    static const py::handle dictionary = interned("__dict__"), modules = interned("_modules");
    add_values(module.attr(dictionary).ptr(), kDeepest);
    for_each_entry(module, modules, [&](py::handle, py::handle part) { add_module(part); });
  }

  int64_t hash() const { return static_cast<int64_t>(hash_); }

 private:
  // Enough for options and hooks, and little enough that a vocabulary costs nothing.
  static constexpr Py_ssize_t kMostItems = 16;
  static constexpr int kDeepest = 2;

  void mix(uint64_t word) { hash_ = c10::twang_mix64(hash_ ^ word) + 1; }

  void add_values(PyObject* dictionary, int depth) {
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dictionary, &at, nullptr, &value) != 0;) add(value, depth);
  }

  void add(PyObject* value, int depth) {
    if (PyDict_Check(value)) {
      const Py_ssize_t size = PyDict_GET_SIZE(value);
      mix(size);
      if (size > 0 && size <= kMostItems && depth > 0) add_values(value, depth - 1);
    } else if (PyList_Check(value) || PyTuple_Check(value)) {
      const Py_ssize_t size = PySequence_Fast_GET_SIZE(value);
      mix(size);
      for (Py_ssize_t i = 0; size <= kMostItems && depth > 0 && i < size; ++i)
        add(PySequence_Fast_GET_ITEM(value, i), depth - 1);
    } else if (PyLong_Check(value)) {
      mix(PyLong_AsUnsignedLongLongMask(value));
    } else if (PyUnicode_CheckExact(value)) {
      mix(PyObject_Hash(value));
    } else if (PyAnySet_CheckExact(value)) {
      mix(PySet_GET_SIZE(value));
    } else if (PyFloat_Check(value)) {
      mix(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(value)));
    } else {
      mix(reinterpret_cast<uintptr_t>(value));
    }
  }

  uint64_t hash_ = 0;
};

// The reference is weak, so that a module may own objects that hold its Model.
Model model_of(const py::object& module, bool persistent_only, py::list also_watched) {
  const auto weak = share(py::weakref(module));
  const auto root = [weak] {
    py::object alive = (*weak)();
    if (alive.is_none()) throw InputError("the model no longer exists");
    return alive;
  };
  const auto tensors = [&](const char* attribute, bool filtered) {
    return [root, name = interned(attribute), filtered] {
      const py::gil_scoped_acquire gil;
      return tensors_in(root(), name, filtered);
    };
  };
  Model model;
  model.parameters = tensors("_parameters", false);
  model.buffers = tensors("_buffers", persistent_only);
  model.modules = [root] {
    static parallel::CollectiveModule stand_in;
    const py::gil_scoped_acquire gil;
    const bool communicates =
        py::module_::import("lockstep._model").attr("communicates")(root()).cast<bool>();
    return std::vector<torch::nn::Module*>(communicates ? 1 : 0, &stand_in);
  };
  model.settings = [root, others = share(std::move(also_watched))] {
    const py::gil_scoped_acquire gil;
    Attributes attributes;
    attributes.add_module(root());
    for (const py::handle other : *others) attributes.add_module(other);
    return std::vector{attributes.hash()};
  };
  return model;
}

}  // namespace

std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

void bind_model(py::module_& module) {
  py::class_<Model>(module, "Model")
      .def(py::init([](const py::object& root, const FullyShardedDataParallel* sharded, bool persistent_only,
                       const py::list& also_watched) {
        Model model = model_of(root, persistent_only, also_watched);
        if (sharded != nullptr) model.division = Model(*sharded).division;
        return model;
      }))
      .def("settings", [](const Model& self) { return self.settings(); });
  module.def("synchronize", synchronize, WithoutGil());
  module.def("whole_shape",
             [](const at::Tensor& piece) { return at::IntArrayRef(parallel::place_of(piece).sizes).vec(); });
  module.def("share_of", parallel::share_of);

  class_with_threads<FullyShardedDataParallel>(module, "Sharded")
      .def(py::init([](const Group& group, const Model& model, std::vector<Tensors> units, int shards) {
        const py::gil_scoped_release without_gil;
        return FullyShardedDataParallel(Mesh(group, {.shards = shards}), model, {.units = std::move(units)});
      }))
      .def("run", &FullyShardedDataParallel::run, WithoutGil())
      .def("enter", &FullyShardedDataParallel::enter, WithoutGil())
      .def("leave", &FullyShardedDataParallel::leave, WithoutGil())
      .def("in_pass",
           [](const FullyShardedDataParallel& self) { return Model(self).division->sharding()->in_pass(); });
}

}  // namespace lockstep::python
