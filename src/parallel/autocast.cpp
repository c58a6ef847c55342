#include "lockstep/autocast.h"

#include <ATen/autocast_mode.h>

namespace lockstep {

Autocast::Autocast(std::optional<at::ScalarType> dtype, at::DeviceType device)
    : device_(device),
      was_enabled_(at::autocast::is_autocast_enabled(device)),
      dtype_before_(at::autocast::get_autocast_dtype(device)) {
  at::autocast::set_autocast_enabled(device, dtype.has_value());
  at::autocast::set_autocast_dtype(device, dtype.value_or(dtype_before_));
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  // The cache holds casts of the weights, which the next update makes stale.
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, dtype_before_);
}

}  // namespace lockstep
