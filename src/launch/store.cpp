#include "launch/store.h"

#include <dlfcn.h>

#include <filesystem>

namespace lockstep::launch {

const TorchModule& load_torch_module() {
  static const TorchModule* const module = [] {
    Dl_info this_library = {};
    dladdr(&module, &this_library);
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

}  // namespace lockstep::launch
