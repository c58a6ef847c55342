#include "kernels/buffer.h"

#include <vector>

namespace lockstep::kernels {

/// Runs of contiguous bytes, on a grid whose axes go from the innermost outwards.
struct Buffer::Layout {
  struct Axis {
    size_t size;
    ptrdiff_t stride;
  };
  size_t run;
  std::vector<Axis> axes;
};

namespace {

template <size_t kRun>
void copy_runs(std::byte* to, ptrdiff_t to_stride, const std::byte* from, ptrdiff_t from_stride, size_t run,
               size_t count) {
  for (size_t i = 0; i < count; ++i, to += to_stride, from += from_stride) {
    std::memcpy(to, from, kRun > 0 ? kRun : run);
  }
}

// A length that the compiler knows turns memcpy into one load and one store.
auto copier_for(size_t run) {
  if (run == 1) return copy_runs<1>;
  if (run == 2) return copy_runs<2>;
  if (run == 4) return copy_runs<4>;
  return run == 8 ? copy_runs<8> : copy_runs<0>;
}

}  // namespace

Buffer::Buffer(void* data, size_t element_bytes, std::span<const int64_t> sizes,
               std::span<const int64_t> strides)
    : Buffer(data, element_bytes) {
  Layout layout{element_bytes, {}};
  for (size_t d = sizes.size(); d-- > 0;) {
    const size_t size = sizes[d];
    const size_t stride = strides[d] * element_bytes;
    size_ *= size;
    if (size == 1) continue;
    if (layout.axes.empty() && stride == layout.run) {
      layout.run *= size;
    } else if (!layout.axes.empty() && stride == layout.axes.back().size * layout.axes.back().stride) {
      layout.axes.back().size *= size;
    } else {
      layout.axes.push_back({size, static_cast<ptrdiff_t>(stride)});
    }
  }
  if (size_ > 0 && !layout.axes.empty()) layout_ = std::make_shared<Layout>(std::move(layout));
}

size_t Buffer::strided_extent() const {
  size_t bytes = layout_->run;
  for (const auto& axis : layout_->axes) bytes += (axis.size - 1) * axis.stride;
  return bytes;
}

void Buffer::move_strided(std::byte* packed, bool into_buffer) const {
  const auto& [run, axes] = *layout_;
  for (size_t at = skip_, end = skip_ + size_; at < end;) {
    const size_t within = at % run;
    size_t index = at / run;
    const size_t left_in_row = axes[0].size - index % axes[0].size;
    std::byte* place = data_ + within;
    for (const auto& axis : axes) {
      place += static_cast<ptrdiff_t>(index % axis.size) * axis.stride;
      index /= axis.size;
    }
    const size_t length = std::min(run - within, end - at);
    const size_t count = length < run ? 1 : std::min(left_in_row, (end - at) / run);
    if (into_buffer) {
      copier_for(length)(place, axes[0].stride, packed, length, length, count);
    } else {
      copier_for(length)(packed, length, place, axes[0].stride, length, count);
    }
    packed += length * count;
    at += length * count;
  }
}

}  // namespace lockstep::kernels
