#pragma once

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::device {

inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// One of LibTorch's pool. Work on an urgent one starts before other work that is waiting.
inline c10::Stream spare_stream(at::Device device, bool urgent = false) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, urgent);
}

/// Happens once all that is on the stream now has been done.
inline c10::Event event_on(c10::Stream stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

/// Has later work on `follower` wait for all that is on `leader` now.
inline void follow(c10::Stream follower, c10::Stream leader) { event_on(leader).block(follower); }

/// A tensor of the host in memory from which `device` can copy while the host goes on.
inline at::Tensor pinned(const at::Tensor& tensor, at::Device device) {
  return tensor.is_cpu() && device.is_cuda() ? tensor.pin_memory() : tensor;
}

inline at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  return pinned(tensor, device).to(device, /*non_blocking=*/!device.is_cpu());
}

}  // namespace lockstep::device
