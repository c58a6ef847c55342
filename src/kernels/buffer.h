#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

namespace lockstep::kernels {

/// The bytes of an array in its logical order, or a range of them, wherever its strides put them.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, size_t size) : data_(static_cast<std::byte*>(data)), size_(size) {}
  /// `strides` count elements.
  Buffer(void* data, size_t element_bytes, std::span<const int64_t> sizes, std::span<const int64_t> strides);

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  bool is_contiguous() const { return layout_ == nullptr; }
  /// The first byte of a contiguous buffer.
  std::byte* data() const { return data_ + skip_; }
  /// Addresses between which all of its bytes lie.
  std::pair<uintptr_t, uintptr_t> extent() const {
    const auto first = reinterpret_cast<uintptr_t>(layout_ ? data_ : data());
    return {first, first + (layout_ ? strided_extent() : size_)};
  }

  /// As much of the range as the buffer has. Both numbers are multiples of the element's size.
  Buffer slice(size_t offset, size_t size) const {
    Buffer part = *this;
    offset = std::min(offset, size_);
    part.skip_ += offset;
    part.size_ = std::min(size, size_ - offset);
    return part;
  }

  void read(std::byte* to) const {
    if (layout_) return move_strided(to, /*into_buffer=*/false);
    if (size_ > 0) std::memcpy(to, data(), size_);
  }
  void write(const std::byte* from) const {
    if (layout_) return move_strided(const_cast<std::byte*>(from), /*into_buffer=*/true);
    if (size_ > 0 && from != data()) std::memcpy(data(), from, size_);
  }

  /// The bytes in one piece: where they lie if they are contiguous, and else copied to `scratch`.
  const std::byte* packed(std::byte* scratch) const {
    if (!layout_) return data();
    read(scratch);
    return scratch;
  }

 private:
  struct Layout;

  size_t strided_extent() const;
  void move_strided(std::byte* packed, bool into_buffer) const;

  std::byte* data_ = nullptr;
  size_t size_ = 0;
  size_t skip_ = 0;
  std::shared_ptr<const Layout> layout_;
};

}  // namespace lockstep::kernels
