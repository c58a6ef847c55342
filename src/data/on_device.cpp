#include "data/on_device.h"

#include "device/accelerator.h"
#include "device/streams.h"

namespace lockstep::data {

bool fits_on(at::Device device, size_t bytes) {
  const c10::DeviceGuard on_device(device);
  return std::cmp_less_equal(bytes, device::accelerator_for(device).free_bytes() / 4);
}

std::optional<Dataset> images_on(at::Device device, const Renderer& renderer, const at::Tensor& pixels,
                                 Size size, const at::Tensor& targets) {
  const std::optional<kernels::CropJob> plan = renderer.as_crop(size);
  if (!plan || targets.dim() != 1 || targets.scalar_type() != at::kLong || !fits_on(device, pixels.nbytes()))
    return std::nullopt;
  const at::Tensor images = pixels.to(device), labels = targets.to(device).contiguous();
  return Dataset(targets.size(0), [=](at::IntArrayRef indices, uint64_t key) {
    const c10::DeviceGuard on_device(device);
    kernels::CropJob job = *plan;
    const Batch batch = {at::empty({std::ssize(indices), job.channels, job.height, job.width},
                                   images.options().dtype(at::kFloat), at::MemoryFormat::ChannelsLast),
                         labels.new_empty({std::ssize(indices)})};
    job.images = images.const_data_ptr<uint8_t>(), job.labels = labels.const_data_ptr<int64_t>();
    job.inputs = batch.inputs.data_ptr<float>(), job.targets = batch.targets.data_ptr<int64_t>();
    std::vector<kernels::CropSample> samples;
    samples.reserve(indices.size());
    for (const int64_t index : indices) samples.push_back(renderer.crop_of(size, index, key++));
    device::accelerator_for(device).crop(job, samples);
    return batch;
  });
}

Dataset Dataset::to(at::Device device) const {
  if (device.is_cpu() || size_ == 0) return *this;
  if (std::optional<Dataset> resident = move_ ? move_(device) : std::nullopt) return *std::move(resident);
  Dataset streamed = *this;
  streamed.device_ = device;
  return streamed;
}

Batch Dataset::fetch(at::IntArrayRef indices, uint64_t key) const {
  Batch batch = gather(indices, key);
  if (!device_) return batch;
  const c10::DeviceGuard on_device(*device_);
  return {device::pinned(batch.inputs, *device_), device::pinned(batch.targets, *device_)};
}

Batch Dataset::deliver(const Batch& fetched) const {
  if (!device_) return fetched;
  return {device::upload(fetched.inputs, *device_), device::upload(fetched.targets, *device_)};
}

}  // namespace lockstep::data
