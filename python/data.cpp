// Data sets, the sampler and the loader.

#include <ATen/ATen.h>

#include "bindings.h"

namespace lockstep::python {
namespace {

using data::Batch;
using data::Dataset;
using Pair = std::pair<at::Tensor, at::Tensor>;

Pair pair_of(const Batch& batch) { return {batch.inputs, batch.targets}; }

// Sample i is sample order[i] of `source`, whatever `order` holds at the time. The offset gives a rank random
// transforms of its own.
Dataset reordered(const Dataset& source, const at::Tensor& order, uint64_t key_offset) {
  const Dataset view(order.numel(), [=](at::IntArrayRef places, uint64_t key) {
    std::vector<int64_t> indices = places.vec();
    for (int64_t& index : indices) index = order.const_data_ptr<int64_t>()[index];
    return source.batch(indices, key + key_offset);
  });
  return source.prefetch() ? view.with_prefetch() : view;
}

// Python's way to advance: the step before is left only when the next is asked for.
class Epoch {
 public:
  explicit Epoch(const Loader& loader) : at_(loader.begin()) {}

  Pair next() {
    if (std::exchange(started_, true) && at_ != std::default_sentinel) ++at_;
    if (at_ == std::default_sentinel) throw py::stop_iteration();
    return pair_of(*at_);
  }

 private:
  Loader::Iterator at_;
  bool started_ = false;
};

void bind_datasets(py::module_& module) {
  py::class_<data::Transform>(module, "Transform")
      .def(py::init([](int64_t resize, int crop, int64_t size, int64_t padding, double least_area, bool flip,
                       int64_t channels) {
        return data::Transform{resize,  static_cast<data::Crop>(crop), size, padding, least_area, flip,
                               channels};
      }));
  py::class_<Dataset>(module, "Dataset")
      .def(py::init<at::Tensor, at::Tensor>())
      .def_static("of_indices",
                  [](int64_t size) {
                    return Dataset(size, [](at::IntArrayRef indices, uint64_t key) {
                      return Batch{at::tensor(indices, at::kLong), at::tensor(static_cast<int64_t>(key))};
                    });
                  })
      .def_static("images",
                  [](const at::Tensor& pixels, const at::Tensor& targets, std::vector<double> mean,
                     std::vector<double> std, const data::Transform& transform) {
                    return Dataset::images(pixels, targets, {std::move(mean), std::move(std)}, transform);
                  })
      .def("reordered", reordered)
      .def("__len__", &Dataset::size)
      .def("to", &Dataset::to, WithoutGil())
      .def(
          "batch",
          [](const Dataset& self, const std::vector<int64_t>& indices, uint64_t key) {
            return pair_of(self.batch(indices, key));
          },
          WithoutGil());
  py::class_<data::Splits>(module, "Splits")
      .def_readonly("train", &data::Splits::train)
      .def_readonly("valid", &data::Splits::valid)
      .def_readonly("classes", &data::Splits::classes)
      .def_readonly("shape", &data::Splits::shape)
      .def_readonly("class_names", &data::Splits::class_names)
      .def_readonly("fingerprint", &data::Splits::fingerprint)
      .def_readonly("notes", &data::Splits::notes);
  module.def(
      "open_data",
      [](const std::filesystem::path& folder, std::vector<double> mean, std::vector<double> std,
         const data::Transform& train, const data::Transform& valid, const Group& group) {
        return data::open(fetch_data(folder), {.normalization = {std::move(mean), std::move(std)},
                                               .train = train,
                                               .valid = valid,
                                               .group = group});
      },
      WithoutGil());
  module.def("open_text", data::open_text, WithoutGil());
}

void bind_loader(py::module_& module) {
  py::class_<SamplerOptions>(module, "SamplerOptions")
      .def(py::init([](int64_t batch_size, bool shuffle, bool drop_last, std::optional<uint64_t> seed) {
        return SamplerOptions{batch_size, shuffle, drop_last, seed};
      }))
      .def("set_order", [](SamplerOptions& self, SampleOrder order) { self.order = std::move(order); })
      .def("set_weights", [](SamplerOptions& self, const std::vector<double>& weights) {
        self.order = weighted(weights, std::ssize(weights));
      });
  py::class_<LoaderPosition>(module, "LoaderPosition")
      .def(py::init<uint64_t, int64_t, int64_t>())
      .def_readonly("seed", &LoaderPosition::seed)
      .def_readonly("epoch", &LoaderPosition::epoch)
      .def_readonly("consumed", &LoaderPosition::consumed);
  py::class_<DistributedSampler>(module, "Sampler")
      .def(py::init<const Group&, int64_t, SamplerOptions>(), WithoutGil())
      .def("seek", &DistributedSampler::seek, WithoutGil())
      .def("steps", &DistributedSampler::steps)
      .def("indices", [](const DistributedSampler& self, int64_t step) { return self.indices(step).vec(); })
      .def("key", &DistributedSampler::key);
  class_with_threads<Epoch>(module, "Epoch")
      .def("__iter__", [](py::object self) { return self; })
      .def("__next__", &Epoch::next, WithoutGil());
  py::class_<Loader>(module, "Loader")
      .def(py::init<const Group&, Dataset, SamplerOptions>(), WithoutGil())
      .def(
          "__iter__", [](const Loader& self) { return Epoch(self); }, WithoutGil())
      .def("__len__", &Loader::size)
      .def("epoch", &Loader::epoch)
      .def("set_epoch", &Loader::set_epoch, WithoutGil())
      .def("position", &Loader::position)
      .def("seek", &Loader::seek, WithoutGil())
      .def("loss_weight", &Loader::loss_weight);
}

}  // namespace

void bind_data(py::module_& module) {
  bind_datasets(module);
  bind_loader(module);
}

}  // namespace lockstep::python
