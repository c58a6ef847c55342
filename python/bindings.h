#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "lockstep/lockstep.h"

namespace lockstep::python {

using Tensors = std::vector<at::Tensor>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// For a class whose destructor waits for threads, which may need the GIL to drop a tensor.
template <class Class>
py::class_<Class> class_with_threads(py::module_& module, const char* name) {
  return {module, name, py::release_gil_before_calling_cpp_dtor()};
}

/// A Python object that C++ may copy and drop without holding the GIL.
std::shared_ptr<py::object> share(py::object object);

void bind_checkpoints(py::module_& module);
void bind_data(py::module_& module);
void bind_model(py::module_& module);
void bind_optimizers(py::module_& module);
void bind_training(py::module_& module);

}  // namespace lockstep::python
