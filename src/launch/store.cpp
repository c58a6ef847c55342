#include "launch/store.h"

#include <dlfcn.h>

#include <filesystem>
#include <thread>

namespace lockstep::launch {

const TorchModule& load_torch_module() {
  static const TorchModule* const module = [] {
    Dl_info this_library = {};
    dladdr(reinterpret_cast<const void*>(&load_torch_module), &this_library);
    const auto path = std::filesystem::path(this_library.dli_fname).replace_filename("liblockstep_store.so");
    void* library = dlopen(path.c_str(), RTLD_LAZY);
    void* entry = library != nullptr ? dlsym(library, "lockstep_torch_module") : nullptr;
    if (entry == nullptr) throw Error(std::string("cannot load LibTorch: ") + dlerror());
    const TorchModule* loaded = reinterpret_cast<decltype(&lockstep_torch_module)>(entry)();
    loaded->silence();
    return loaded;
  }();
  return *module;
}

void StoreServer::start(std::shared_ptr<const cluster::Listener> listener) {
  // Detached, so that a job that is over does not wait for it.
  std::packaged_task task([listener = std::move(listener)] { return load_torch_module().serve(*listener); });
  starting_ = task.get_future();
  std::thread(std::move(task)).detach();
}

void StoreServer::stop() {
  if (starting_.valid()) store_ = starting_.get();
  store_.reset();
}

void StoreServer::check() {
  if (starting_.valid() && starting_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    store_ = starting_.get();
}

}  // namespace lockstep::launch
