// The extension module lockstep._C.

#include <pybind11/chrono.h>
#include <unistd.h>

#include <csignal>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "bindings.h"
#include "comm/backend.h"
#include "lockstep/version.h"
#include "shm/host.h"

namespace lockstep::python {
namespace {

/// Lets Ctrl-C end a wait. A handler of the user's own runs only once the call has returned, as it may well
/// want to communicate.
void check_for_ctrl_c() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  const py::module_ signal = py::module_::import("_signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
  if (PyOS_InterruptOccurred() == 0) return;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw py::error_already_set();
}

void bind_errors(py::module_& module) {
  const auto error = py::register_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_exception<InputError>(module, "InputError", error);
  py::register_exception<CommError>(module, "CommError", error);
  py::register_exception<NonFiniteError>(module, "NonFiniteError", error);
}

void bind_groups(py::module_& module) {
  using std::chrono::milliseconds;
  class_with_threads<Group>(module, "Group")
      .def(py::init([](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, milliseconds timeout,
                       std::vector<int> global_ranks) {
        const py::gil_scoped_release without_gil;
        return Group(store, rank, size, {.timeout = timeout, .global_ranks = std::move(global_ranks)});
      }))
      .def_static(
          "of_launcher", [] { return current_job().size > 1 ? init() : Group(); }, WithoutGil())
      .def_static("alone", [] { return Group(); })
      .def_static("of",
                  [](const c10::intrusive_ptr<c10d::Backend>& backend) { return comm::group_of(*backend); })
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("local_rank", &Group::local_rank)
      .def("barrier", &Group::barrier, WithoutGil())
      .def(
          "shared_zeros",
          [](const Group& self, const std::vector<int64_t>& sizes, at::ScalarType dtype) {
            return self.shared_zeros(sizes, dtype);
          },
          WithoutGil());
  module.def(
      "create_backend",
      [](const Group& group, milliseconds timeout) { return comm::make_backend(group, timeout); },
      WithoutGil());
  module.def("pick_device", pick_device, WithoutGil());
  py::class_<StopSignal>(module, "StopSignal")
      .def(py::init())
      .def("agreed", &StopSignal::agreed, WithoutGil());
}

}  // namespace
}  // namespace lockstep::python

PYBIND11_MODULE(_C, module) {
  using namespace lockstep::python;
  lockstep::shm::set_interrupt_check(check_for_ctrl_c);
  module.attr("version") = LOCKSTEP_VERSION;
  module.def("use_caching_allocator", lockstep::use_caching_allocator);
  bind_errors(module);
  bind_groups(module);
  bind_model(module);
  bind_optimizers(module);
  bind_training(module);
  bind_data(module);
  bind_checkpoints(module);
}
