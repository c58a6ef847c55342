#include "replay/storage.h"

#include <string_view>

namespace lockstep::replay {
namespace {

constexpr std::string_view kMessage = "replay has not computed this tensor";

// Earlier releases of LibTorch can set this flag but not clear it. An explicit instantiation may name a
// private member.
bool& flag_of(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* member>
struct Flag {
  friend bool& flag_of(c10::StorageImpl& storage) { return storage.*member; }
};
template struct Flag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void clear_flag(auto& storage) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    storage.clear_data_ptr_access_error_msg_();
  } else {
    flag_of(storage) = false;
  }
}

}  // namespace

c10::Storage empty_storage(size_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, device),
          c10::GetAllocator(device.type()), /*resizable=*/true};
}

void fill(const c10::Storage& empty, const c10::Storage& donor) {
  unseal(empty);
  empty.set_data_ptr_noswap(std::move(memory_of(donor)));
}

c10::Storage borrowed(std::byte* address, size_t bytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(address, device)};
}

void seal(const c10::Storage& storage) {
  // Whatever its name says, this releases nothing.
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::string(kMessage));
}

void unseal(const c10::Storage& storage) { clear_flag(*storage.unsafeGetStorageImpl()); }

bool is_from_seal(const std::exception& error) {
  return std::string_view(error.what()).find(kMessage) != std::string_view::npos;
}

}  // namespace lockstep::replay
