#pragma once

#include <torch/csrc/utils/pybind.h>

#include "lockstep/model.h"

namespace lockstep::python {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// A Python object that C++ may copy and drop without holding the GIL.
std::shared_ptr<py::object> share(py::object object);

/// What Lockstep sees of a torch.nn.Module. Its functions take the GIL.
Model model_of(py::object module);

void bind_training(py::module_& module);

}  // namespace lockstep::python
