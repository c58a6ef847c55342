// The extension module lockstep._C.

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <csignal>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "bindings.h"
#include "comm/backend.h"
#include "lockstep/version.h"
#include "shm/host.h"

namespace lockstep {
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

c10::intrusive_ptr<c10d::Backend> create_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                 int size, std::chrono::milliseconds timeout,
                                                 std::vector<int> global_ranks) {
  return comm::make_backend(
      Group(store, rank, size, {.timeout = timeout, .global_ranks = std::move(global_ranks)}), timeout);
}

at::Tensor shared_zeros(const c10::intrusive_ptr<c10d::Backend>& backend, const std::vector<int64_t>& sizes,
                        at::ScalarType dtype) {
  return comm::group_of(*backend).shared_zeros(sizes, dtype);
}

}  // namespace
}  // namespace lockstep

PYBIND11_MODULE(_C, module) {
  using lockstep::python::WithoutGil;
  lockstep::shm::set_interrupt_check(lockstep::check_for_ctrl_c);
  module.attr("version") = LOCKSTEP_VERSION;
  module.def("create_backend", lockstep::create_backend, WithoutGil());
  module.def("shared_zeros", lockstep::shared_zeros, WithoutGil());
  lockstep::python::bind_training(module);
}
