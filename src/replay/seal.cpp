#include "replay/seal.h"

#include <c10/core/CPUAllocator.h>

#include <string_view>

namespace lockstep::replay {
namespace {

constexpr std::string_view kMessage = "replay has not computed this tensor";

// LibTorch can set this flag but not clear it. An explicit instantiation may name a private member.
bool& flag_of(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* member>
struct Flag {
  friend bool& flag_of(c10::StorageImpl& storage) { return storage.*member; }
};
template struct Flag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

c10::Storage empty_storage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, c10::kCPU), c10::GetCPUAllocator(),
          /*resizable=*/true};
}

void seal(const c10::Storage& storage) {
  // Whatever its name says, this releases nothing.
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(std::string(kMessage));
}

void unseal(const c10::Storage& storage) { flag_of(*storage.unsafeGetStorageImpl()) = false; }

bool is_from_seal(const std::exception& error) {
  return std::string_view(error.what()).find(kMessage) != std::string_view::npos;
}

}  // namespace lockstep::replay
