// The two levels of data-parallel training, and what a training loop measures.

#include "bindings.h"
#include "parallel/caller.h"

namespace lockstep::python {
namespace {

void bind_step(py::module_& module) {
  py::class_<ReplayStatus>(module, "ReplayStatus")
      .def_readonly("recorded", &ReplayStatus::recorded)
      .def_readonly("repeated", &ReplayStatus::repeated)
      .def_readonly("eager", &ReplayStatus::eager)
      .def_readonly("programs_compiled", &ReplayStatus::programs_compiled)
      .def_readonly("notes", &ReplayStatus::notes);
  py::class_<Replayer>(module, "Replayer")
      .def(py::init())
      .def("run", &Replayer::operator(), WithoutGil())
      .def("status", &Replayer::status, py::return_value_policy::copy);
  py::class_<TrainStepOptions>(module, "TrainStepOptions")
      .def(py::init())
      .def_readwrite("accumulate", &TrainStepOptions::accumulate)
      .def_readwrite("max_grad_norm", &TrainStepOptions::max_grad_norm)
      .def_readwrite("broadcast_buffers", &TrainStepOptions::broadcast_buffers)
      .def_readwrite("autocast", &TrainStepOptions::autocast)
      .def_readwrite("shard_optimizer", &TrainStepOptions::shard_optimizer)
      .def_readwrite("replay", &TrainStepOptions::replay)
      .def_readwrite("replay_check_every", &TrainStepOptions::replay_check_every);
  class_with_threads<TrainStep>(module, "TrainStep")
      .def(py::init([](const Group& group, const Model& model, torch::optim::Optimizer& optimizer,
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

// PyTorch's backward() makes a RuntimeError of any C++ exception, but passes on one of Python's.
void raise_in_python(std::exception_ptr error) {
  const py::gil_scoped_acquire gil;
  py::cpp_function([error = std::move(error)] { std::rethrow_exception(error); })();
}

bool has_loss_scaler() {
  const py::gil_scoped_acquire gil;
  return py::module_::import("lockstep._ddp").attr("has_loss_scaler")().cast<bool>();
}

void bind_ddp(py::module_& module) {
  parallel::set_caller({raise_in_python, has_loss_scaler});
  using Ddp = DistributedDataParallel;
  class_with_threads<Ddp>(module, "DistributedDataParallel")
      .def(py::init([](const Group& group, const Model& model, size_t bucket_bytes, bool broadcast_buffers,
                       bool check_finite, bool check_skipped_backward) {
        const py::gil_scoped_release without_gil;
        return Ddp(group, model,
                   {.bucket_bytes = bucket_bytes,
                    .broadcast_buffers = broadcast_buffers,
                    .check_finite = check_finite,
                    .check_skipped_backward = check_skipped_backward});
      }))
      .def("no_sync",
           [](Ddp& self) {
             return py::capsule(new std::shared_ptr<void>(self.no_sync()),
                                [](void* token) { delete static_cast<std::shared_ptr<void>*>(token); });
           })
      .def("join", &Ddp::join, WithoutGil())
      .def("refresh", &Ddp::refresh, WithoutGil());
}

void bind_measures(py::module_& module) {
  py::class_<Meter>(module, "Meter")
      .def(py::init())
      .def("add", &Meter::add)
      .def("reset", [](Meter& self) { self = {}; })
      .def(
          "total",
          [](const Meter& self, const Group& group) {
            const Metrics metrics = self.total(group);
            return std::tuple(metrics.loss, metrics.accuracy, metrics.samples);
          },
          WithoutGil());
  class_with_threads<Journal>(module, "Journal")
      .def(py::init([](const Group& group, const std::filesystem::path& folder, int64_t step, bool trace) {
        const py::gil_scoped_release without_gil;
        return std::make_unique<Journal>(group, folder, JournalOptions{.step = step, .trace = trace});
      }))
      .def("step", &Journal::step, WithoutGil())
      .def("add", &Journal::add, WithoutGil())
      .def("finish", &Journal::finish, WithoutGil());
}

}  // namespace

void bind_training(py::module_& module) {
  bind_step(module);
  bind_ddp(module);
  bind_measures(module);
}

}  // namespace lockstep::python
