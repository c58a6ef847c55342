#include "lockstep/autocast.h"

#include <ATen/autocast_mode.h>

namespace lockstep {

Autocast::Autocast(std::optional<at::ScalarType> dtype, std::optional<at::DeviceType> device) {
  for (const at::DeviceType type : device ? std::vector{*device} : std::vector{at::kCPU, at::kCUDA}) {
    before_.push_back(
        {type, at::autocast::is_autocast_enabled(type), at::autocast::get_autocast_dtype(type)});
    at::autocast::set_autocast_enabled(type, dtype.has_value());
    at::autocast::set_autocast_dtype(type, dtype.value_or(before_.back().dtype));
  }
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  // The cache holds casts of the weights, which the next update makes stale.
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  for (const auto& [device, is_enabled, dtype] : before_) {
    at::autocast::set_autocast_enabled(device, is_enabled);
    at::autocast::set_autocast_dtype(device, dtype);
  }
}

}  // namespace lockstep
