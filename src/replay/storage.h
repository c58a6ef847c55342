#pragma once

#include <c10/core/Storage.h>

#include <exception>

namespace lockstep::replay {

/// A storage that has a size, but no memory yet.
c10::Storage empty_storage(size_t bytes, c10::Device device);

/// Unseals such a storage, and gives it the memory of another.
void fill(const c10::Storage& empty, const c10::Storage& donor);
/// A storage that does not own its memory.
c10::Storage borrowed(std::byte* address, size_t bytes, c10::Device device);

/// Makes any access to a storage's memory throw. This is how host code that goes around the dispatcher, as
/// tolist() and data_ptr() do, is kept from reading values that are not there yet.
void seal(const c10::Storage& storage);
void unseal(const c10::Storage& storage);

/// Whether this is the error of a sealed storage, also after it has been through Python.
bool is_from_seal(const std::exception& error);

/// Unlike is_alias_of, this works on sealed storages.
inline bool is_same(const c10::Storage& a, const c10::Storage& b) {
  return a.unsafeGetStorageImpl() == b.unsafeGetStorageImpl();
}

/// The memory of a storage, sealed or not.
inline c10::DataPtr& memory_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}

}  // namespace lockstep::replay
